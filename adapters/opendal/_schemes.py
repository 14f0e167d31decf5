"""The look-up of the backend that a scheme, a URI or a config names."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from opendal import exceptions
from opendal.services import Scheme

from gds_store import InvalidPath, Unsupported
from gds_store.raw import Operation

from ._backend import Backend
from ._errors import also, translating
from ._foreign import Foreign
from ._local import Local

_LOCAL = {"gds": "gds", "fs": "fs", "file": "fs"}


def from_scheme(scheme: str | Scheme, options: Mapping[str, str]) -> Backend:
    name = scheme.value if isinstance(scheme, Scheme) else scheme
    if local := _local_name(name):
        return _local(local, options)
    return Foreign.open((None, name, options))


def from_uri(uri: str, options: Mapping[str, str]) -> Backend:
    if not (local := _local_name(str.partition(uri, ":")[0])):
        return Foreign.open(("from_uri", uri, options))
    parts = urlsplit(uri if ":" in uri else "")
    if parts.netloc not in ("", "localhost"):
        error = InvalidPath(f"a {local}:// URI cannot name a host", fix=f"Write {local}:///path.")
        raise also(error, exceptions.ConfigInvalid)
    root = unquote(parts.path, errors="surrogateescape")
    return _local(local, {"root": root, **dict(parse_qsl(parts.query)), **options})


def from_config(config: Any) -> Backend:
    if isinstance(config, dict) and (local := _local_name(config.get("scheme"))):
        return _local(local, {name: _text(value) for name, value in config.items()})
    return Foreign.open(("from_config", copy.copy(config), {}))


def _text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    if not isinstance(value, str | int | os.PathLike):
        raise also(Unsupported(f"a config cannot hold a {type(value).__name__}"))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _local_name(scheme: object) -> str | None:
    return _LOCAL.get(scheme.strip().lower()) if isinstance(scheme, str) else None


def _local(scheme: str, options: Mapping[str, str]) -> Local:
    for name, value in options.items():
        if not isinstance(value, str):
            raise TypeError(f"the option {name} must be a str, not {type(value).__name__}")
    if not (root := options.get("root")):
        error = InvalidPath("the root is not given", fix='Pass root="/some/directory".')
        raise also(error, exceptions.ConfigInvalid)
    with translating, Operation("open", root):
        if not os.path.exists(root):
            os.makedirs(root, exist_ok=True)
    return Local(scheme, os.path.realpath(root))
