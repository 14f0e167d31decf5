"""Finds the service that a path, a URL or an operator names."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from gds_store.errors import InvalidPath, Operation
from gds_store.services.contract import Service
from gds_store.services.fs.service import FsService
from gds_store.services.memory import MemoryService
from gds_store.services.opendal import forks
from gds_store.services.secrets import has_secret_setting, redact

__all__ = ["label", "local_path", "open_service", "redact", "split", "split_scheme"]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_LOCAL = (None, "file", "fs")
_WEB = ("http", "https")


def split_scheme(url: str) -> tuple[str | None, str]:
    """The scheme in lower case, or None for a plain path, and the rest."""
    match = _URL.fullmatch(url)
    return (match[1].lower(), match[2]) if match else (None, url)


def open_service(url: Any, options: Mapping[str, object]) -> Service:
    # The remote services are imported late: their clients take longer to load than all the rest.
    if hasattr(url, "__gds_store__"):
        url = url.__gds_store__()
    if isinstance(url, Service):
        _check_options("a ready-made service", options)
        return url
    opendal = sys.modules.get("opendal")
    if opendal and isinstance(url, opendal.Operator | opendal.AsyncOperator):
        from gds_store.services.opendal.service import OpendalService

        _check_options("a ready-made operator", options)
        forks.check()
        return OpendalService(url if isinstance(url, opendal.Operator) else url.to_operator(), {})
    if not isinstance(url, str | os.PathLike) or not isinstance(os.fspath(url), str):
        raise TypeError(
            f"a store opens a path, a URL, an operator or a service, not {type(url).__name__}"
        )

    scheme, rest = split_scheme(url) if isinstance(url, str) else (None, os.fspath(url))
    if scheme is None or scheme in _LOCAL:
        _check_options("fs", options, "root")
        return FsService(_root(local_path(scheme, rest), options))
    if scheme == "memory":
        _check_options(scheme, options, "root")
        if rest.strip("/") or options.get("root") not in (None, "", "/"):
            text = 'each "memory://" is a new, empty store: a path or a root does not name one'
            warnings.warn(text, UserWarning, stacklevel=3)
        return MemoryService()
    if scheme in _WEB:
        from gds_store.services import http

        _check_options(scheme, options, *http.OPTIONS)
        return http.HttpService(f"{scheme}://{rest}", _as_text(options))

    from gds_store.services.opendal import settings
    from gds_store.services.opendal.service import OpendalService

    with Operation("open", redact(f"{scheme}://{rest}")):
        return OpendalService(*settings.resolve(scheme, rest, _as_text(options)))


def split(url: str) -> tuple[str, str]:
    """Divide the path or URL of one object into a store's URL and the path within that store.

    In a bucket the path is taken as it stands, as the clouds' own tools do: "#", "?" and "%" are
    parts of names there.
    """
    scheme, rest = split_scheme(url)
    if scheme is None or scheme in _LOCAL:
        folder, name = os.path.split(local_path(scheme, rest))
        return folder or ".", name
    if scheme in _WEB:
        location, mark, query = rest.partition("#")[0].partition("?")
        folder, slash, last = location.rpartition("/")
        name = unquote(last)
        # Unless the name would be spelt the same again, a signature might not hold.
        if slash and quote(name, safe="") == last and "/" not in name and name not in (".", ".."):
            return f"{scheme}://{folder}/{mark}{query}", name
        return url, ""
    if scheme in ("hf", "huggingface"):
        from gds_store.services.opendal.settings import split_hf

        root, path = split_hf(rest)
    else:
        root, _, path = rest.partition("/")
    return f"{scheme}://{root}", path


def label(url: str) -> str:
    """The path or URL of one object, as a message may show it. A key in a bucket keeps its "?"."""
    scheme, rest = split_scheme(url)
    root, _, path = rest.partition("/")
    if scheme in _WEB or re.search("[:@?]", root) or has_secret_setting(path):
        return redact(url)
    return url


def local_path(scheme: str | None, rest: str) -> str:
    """The path in a file:// or fs:// URL, which is percent-encoded. A plain path is not."""
    if scheme is None:
        return rest
    host, slash, path = rest.partition("/")
    if host not in ("", "localhost"):
        raise InvalidPath(f"a {scheme}:// URL cannot name a host", fix=f"Write {scheme}:///path.")
    return unquote(slash + path, errors="surrogateescape")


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
    return _root(os.fspath(option), {})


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
