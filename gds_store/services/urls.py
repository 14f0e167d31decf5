"""The one parser of locations, and the service that a path, a URL or an operator names."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from gds_store.errors import InvalidPath, Operation
from gds_store.services.contract import Service
from gds_store.services.fs.service import FsService
from gds_store.services.memory import MemoryService
from gds_store.services.opendal import forks
from gds_store.services.secrets import has_secret_setting, redact

__all__ = ["Url", "label", "local_path", "open_service", "parse", "redact", "split"]

_NAME = "[A-Za-z][A-Za-z0-9+.-]*"
_URL = re.compile(rf"({_NAME})://(.*)", re.DOTALL)
_CHAIN = re.compile(rf"(?!https?:)(?:{_NAME}(?:://[^:]*)?::)+{_NAME}://").match
_OUR_LINK = re.compile("(?i)gds(://)?::").match
# What `Path`, `abspath`, `join` and stray quotes or spaces make of a URL.
_MANGLED = re.compile(rf"""(?:^|/)[\s"'\ufeff]*(?:{_NAME}::)*({_NAME}):/""")
_WEB = ("http", "https")
_BUCKETS = ("s3", "s3a", "gs", "gcs", "hf")
# Those of fsspec, Hadoop and the clouds' own tools, which OpenDAL lacks or spells otherwise.
_FOREIGN = (
    *("abfs", "abfss", "adl", "wasb", "wasbs", "s3n", "r2", "oci", "lakefs"),
    *("hdfs", "viewfs", "dbfs", "ssh", "sftp", "ftp", "smb"),
)


class Url(NamedTuple):
    """A parsed URL. `scheme` is in lower case: None for a local path, "fsspec" for a chain."""

    scheme: str | None
    rest: str


def parse(location: str | os.PathLike[str]) -> Url:
    """Every entry point reads a location by this.

    Raises:
        InvalidPath: It would be a local path, but was surely meant as a URL.
    """
    text = os.fspath(location)
    if link := _OUR_LINK(text):
        inner = parse(text := text[link.end() :])
        is_ours = inner.scheme is None or (
            inner.scheme in (*_WEB, *_BUCKETS) and not _has_fsspec_settings(inner.scheme)
        )
        return inner if is_ours else Url("fsspec", text)
    if _CHAIN(text):
        return Url("fsspec", text)
    if not (match := _URL.fullmatch(text)):
        refuse_mangled(text, lambda folder: "/" in folder[:-1] and os.path.isdir(folder))
        return Url(None, os.path.expanduser(text))
    scheme, rest = match[1].lower(), match[2]
    if scheme == "gds":
        return parse(rest)
    if scheme not in ("file", "fs"):
        return Url(scheme, rest)
    host, slash, path = rest.partition("/")
    if host not in ("", "localhost"):
        raise InvalidPath(f"a {scheme}:// URL cannot name a host", fix=f"Write {scheme}:///path.")
    return Url(None, unquote(slash + path, errors="surrogateescape"))


def _has_fsspec_settings(scheme: str) -> bool:
    """They may lead to another server, as FSSPEC_S3_ENDPOINT_URL does."""
    import fsspec.config

    aliases = {"s3a": "s3", "s3": "s3a", "gs": "gcs", "gcs": "gs", "https": "http"}
    return bool(fsspec.config.conf.get(scheme) or fsspec.config.conf.get(aliases.get(scheme)))


def refuse_mangled(path: str, exists: Callable[[str], bool]) -> None:
    """Raise if the path holds what is left of a URL, unless a folder of that name `exists`."""
    for match in _MANGLED.finditer(path) if ":/" in path else ():
        from gds_store.services.opendal.settings import is_scheme

        scheme = match[1].lower()
        known = scheme in ("gds", "file", *_WEB, *_FOREIGN) or is_scheme(scheme)
        if known and not exists(path[: match.end()]):
            raise InvalidPath(
                f"this path looks like a damaged {scheme}:// URL",
                fix="Give a URL as a plain str, and not as a path in a store: Path and abspath "
                "drop one of its slashes. A folder of that name must exist, and outside a store "
                'be spelt from "./" or "/".',
            )


def open_service(url: Any, options: Mapping[str, object]) -> Service:
    # The remote services are imported late: their clients take longer to load than all the rest.
    if hasattr(url, "__gds_store__"):
        url = url.__gds_store__()
    if isinstance(url, Service):
        _check_options("a ready-made service", options)
        return url
    opendal = sys.modules.get("opendal")
    if opendal and isinstance(url, opendal.Operator | opendal.AsyncOperator):
        _check_options("a ready-made operator", options)
        forks.check()
        return of_operator(url if isinstance(url, opendal.Operator) else url.to_operator(), {})
    if (fsspec := sys.modules.get("fsspec")) and isinstance(url, fsspec.AbstractFileSystem):
        _check_options("a ready-made filesystem", options)
        return _of_any_filesystem(url, "")
    if not isinstance(url, str | os.PathLike) or not isinstance(os.fspath(url), str):
        raise TypeError(
            f"a store opens a path, a URL, an operator or a filesystem, not {type(url).__name__}"
        )

    scheme, rest = parse(url)
    if scheme is None:
        _check_options("fs", options, "root")
        return FsService(_root(rest, options))
    if scheme == "fsspec":
        from fsspec import url_to_fs

        return _of_any_filesystem(*url_to_fs(rest, **options))
    if scheme == "memory":
        _check_options(scheme, options, "root")
        if rest.strip("/") or options.get("root") not in (None, "", "/"):
            text = 'each "memory://" is a new, empty store: a path or a root does not name one'
            warnings.warn(text, UserWarning, stacklevel=3)
        return MemoryService()
    if scheme in _WEB:
        from gds_store.services.http.service import OPTIONS, HttpService

        _check_options(scheme, options, *OPTIONS)
        return HttpService(f"{scheme}://{rest}", _as_text(options))

    from gds_store.services.opendal import settings

    with Operation("open", redact(f"{scheme}://{rest}")):
        uri, resolved = settings.resolve(scheme, rest, _as_text(options))
        if uri.startswith("s3://"):
            return _of_bucket(uri, resolved)
        from gds_store.services.http import hub
        from gds_store.services.opendal.azure import AzureService
        from gds_store.services.opendal.google import GoogleService
        from gds_store.services.opendal.service import OpendalService

        if uri == "hf://" and hub.can_read(resolved):
            return hub.HubService(resolved)
        kinds = {"azblob": AzureService, "gcs": GoogleService}
        return kinds.get(uri.partition(":")[0], OpendalService)(uri, resolved)


def of_operator(operator: Any, settings: Mapping[str, str]) -> Service:
    """The service of an OpenDAL operator that was made with these settings."""
    from gds_store.services.opendal.service import OpendalService

    return OpendalService(operator, settings)


def _of_bucket(uri: str, given: Mapping[str, str]) -> Service:
    from gds_store.services.s3 import options, settings
    from gds_store.services.s3.service import S3Service

    found = settings.resolve(uri, given)
    if options.suit_botocore(found.bucket, found.options):
        return S3Service(found)
    from gds_store.services.s3.by_opendal import OpendalS3Service

    return OpendalS3Service(uri, found.options)


def _of_any_filesystem(filesystem: Any, root: str) -> Service:
    if type(filesystem).__name__ == "LocalFileSystem":
        return FsService(root or "/")
    return of_filesystem(filesystem, root or filesystem.root_marker)


def of_filesystem(filesystem: Any, root: str) -> Service:
    """The service for the objects below a path of an fsspec filesystem."""
    from gds_store.services.fsspec.service import FsspecService

    # A subclass may read or write in a way of its own.
    if type(filesystem) is getattr(sys.modules.get("s3fs"), "S3FileSystem", None):
        from gds_store.services.fsspec import s3

        if s3.our_options(filesystem) is not None:
            return s3.S3fsService(filesystem, root)
    return FsspecService(filesystem, root)


def split(url: str | os.PathLike[str]) -> tuple[str, str]:
    """Divide the path or URL of one object into a store's URL and the path within that store.

    In a bucket the path is taken as it stands, as the clouds' own tools do: "#", "?" and "%" are
    parts of names there. Only a query of the service's own options is the store's.
    """
    scheme, rest = parse(url)
    if scheme is None:
        folder, name = os.path.split(rest)
        return (rest, "") if name == ".." else (folder or ".", name)
    if scheme == "fsspec":
        links, mark, last = rest.rpartition("::")
        # The path is in an earlier link, as that within an archive is, or a query follows it.
        if "://" in links or (parse(last).scheme in _WEB and "?" in last):
            return f"gds::{rest}", ""
        root, path = ("memory://", last[9:].lstrip("/")) if last[:9] == "memory://" else split(last)
        return f"gds::{links}{mark}{root if '://' in root else f'file://{root}'}", path
    if scheme in _WEB:
        location, mark, query = rest.partition("#")[0].partition("?")
        folder, slash, last = location.rpartition("/")
        name = unquote(last)
        # Unless the name would be spelt the same again, a signature might not hold.
        if slash and quote(name, safe="") == last and "/" not in name and name not in (".", ".."):
            return f"{scheme}://{folder}/{mark}{query}", name
        return f"{scheme}://{rest}", ""
    from gds_store.services.opendal import settings

    location, query = settings.split_query(scheme, rest, strict=False)
    root, path = settings.split_root(scheme, location)
    return f"{scheme}://{root}{'?' * bool(query)}{query}", path


def label(url: str) -> str:
    """The path or URL of one object, as a message may show it. A key in a bucket keeps its "?"."""
    rest = url.partition("://")[2]
    root, _, path = rest.partition("/")
    is_web = re.search("https?://", url, re.IGNORECASE)
    if is_web or "::" in rest or re.search("[:@?]", root) or has_secret_setting(path):
        return redact(url)
    return url


def local_path(location: str | os.PathLike[str]) -> str:
    """Where nothing but a local path will do."""
    scheme, path = parse(location)
    if scheme is not None:
        raise InvalidPath("it must be a local path", path=label(os.fspath(location)))
    return path


def _root(path: str, options: Mapping[str, object]) -> str:
    option = options.get("root")
    if option is None:
        if not path:
            raise InvalidPath("the root is empty", fix='Give a directory, such as ".".')
        return path
    if path not in ("", "/"):
        raise ValueError("the root is given twice, by the URL and by the option")
    if not isinstance(option, str | os.PathLike):
        raise TypeError(f"the root option is a path, not {type(option).__name__}")
    return _root(local_path(option), {})


def _check_options(service: str, options: Mapping[str, object], *known: str) -> None:
    if unknown := sorted(set(options) - set(known)):
        raise ValueError(f"{service} has no option {unknown[0]!r}; it has {list(known)}")


def _as_text(options: Mapping[str, object]) -> dict[str, str]:
    """Options as OpenDAL wants them. None stands for one that is not set."""
    texts = {}
    for name, value in options.items():
        if isinstance(value, str | int | os.PathLike):
            texts[name] = str(value).lower() if isinstance(value, bool) else str(value)
        elif value is not None:
            raise TypeError(f"option {name!r} must be text, not {type(value).__name__}")
    return texts
