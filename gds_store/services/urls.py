"""Finds the service that a path or a URL names."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from gds_store.errors import InvalidPath, Unsupported
from gds_store.paths import StrPath
from gds_store.services.contract import Service
from gds_store.services.fs.service import FsService
from gds_store.services.memory import MemoryService

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)


def split_scheme(url: str) -> tuple[str | None, str]:
    """The scheme in lower case, or None for a plain path, and the rest."""
    match = _URL.fullmatch(url)
    return (match[1].lower(), match[2]) if match else (None, url)


def open_service(url: StrPath | Service, options: Mapping[str, object]) -> Service:
    if isinstance(url, Service):
        _check_options("a ready-made service", options)
        return url
    if not isinstance(url, str | os.PathLike) or not isinstance(os.fspath(url), str):
        raise TypeError(f"a store opens a path, a URL or a service, not {type(url).__name__}")
    scheme, rest = split_scheme(url) if isinstance(url, str) else (None, os.fspath(url))
    if scheme == "memory":
        _check_options(scheme, options, "root")
        return MemoryService()
    if scheme in (None, "file", "fs"):
        _check_options("fs", options, "root")
        return FsService(_root(local_path(scheme, rest), options))
    # Only the scheme is shown, as the rest may hold a password.
    raise Unsupported(f"no service has the scheme {scheme!r}", fix='Use a path or "memory://".')


def local_path(scheme: str | None, rest: str) -> str:
    """The path in a file:// or fs:// URL, which is percent-encoded. A plain path is not."""
    if scheme is None:
        return rest
    from urllib.parse import unquote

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
