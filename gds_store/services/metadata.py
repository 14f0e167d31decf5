"""An object's metadata, its entry in a listing, and its version."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple


class Metadata(NamedTuple):
    """The metadata of a file or a directory.

    Attributes:
        size: In bytes; 0 for a directory.
        is_dir: Whether it is a directory.
        modified: When it last changed, in UTC, if the service knows.
        etag: An opaque text that differs between versions of a file, if the service has one.
    """

    size: int
    is_dir: bool
    modified: datetime | None
    etag: str | None


DIRECTORY = Metadata(0, True, None, None)


class Entry(NamedTuple):
    """One item of a listing. Its `path` is relative to the store's root, and has no final "/"."""

    path: str
    metadata: Metadata


def with_directories(folder: str, listed: Iterable[tuple[str, Metadata]]) -> Iterator[Entry]:
    """A folder's listing, with each directory below it once, whether it is listed or implied.

    An object store lists no directories above its objects. A listed one may end in "/".
    """
    directories = {folder}
    for name, metadata in listed:
        path = name.removesuffix("/")
        directory = path if metadata.is_dir else path.rpartition("/")[0]
        while directory not in directories and len(directory) > len(folder):
            directories.add(directory)
            yield Entry(directory, DIRECTORY)
            directory = directory.rpartition("/")[0]
        if not metadata.is_dir:
            yield Entry(path, metadata)


class Version(NamedTuple):
    """The identity of an object's content. Two are the same version if they are equal.

    Attributes:
        size: In bytes.
        tag: A local file's inode and times, an ETag, a commit, or else the time of the last change.
            None if the service cannot tell versions of one size apart.
        strong: No other content of the object ever has this tag, so a cache may keep bytes under
            it. A weak ETag or a time is not strong.
    """

    size: int
    tag: str | None
    strong: bool = False

    @classmethod
    def of(cls, metadata: Metadata) -> Version:
        """The version that `stat` or a listing has seen."""
        size, _, modified, etag = metadata
        return cls(size, etag or (modified.isoformat() if modified else None))
