"""The keyword options of each verb. Unlike in `opendal.options`, None may stand for any."""

from collections.abc import Iterable
from datetime import datetime
from typing import TypedDict


class Versioned(TypedDict, total=False):
    version: str | None


class Delete(Versioned, total=False):
    recursive: bool | None
    if_match: str | None


class _Request(TypedDict, total=False):
    if_match: str | None
    if_none_match: str | None
    content_type: str | None
    cache_control: str | None
    content_disposition: str | None


class Stat(Versioned, _Request, total=False):
    if_modified_since: datetime | None
    if_unmodified_since: datetime | None


class _Chunked(TypedDict, total=False):
    chunk: int | None
    concurrent: int | None


class Read(Stat, _Chunked, total=False):
    offset: int | None
    size: int | None
    gap: int | None
    prefetch: int | None


class Upload(_Request, total=False):
    content_encoding: str | None
    if_not_exists: bool | None
    user_metadata: dict[str, str] | None


class Write(Upload, _Chunked, total=False):
    append: bool | None


class Open(Read, Write, total=False):
    pass


class Scan(TypedDict, total=False):
    limit: int | None
    start_after: str | None
    versions: bool | None
    deleted: bool | None


class List(Scan, total=False):
    recursive: bool | None


_NAMES = {
    kind.__name__.lower(): kind.__optional_keys__
    for kind in (Delete, Stat, Read, Write, Scan, List)
}


def check_names(verb: str, options: Iterable[str]) -> None:
    """As in OpenDAL, `open` ignores a keyword that it does not know, and the other verbs do not."""
    for name in options if verb in _NAMES else ():
        if name not in _NAMES[verb]:
            raise TypeError(f"{verb}() got an unexpected keyword argument {name!r}")
