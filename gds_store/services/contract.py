"""What a service implements. Paths are keys as `paths.to_key` spells them; memory is the host's.

A service raises the library's errors or plain `OSError`s, which the store translates.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from gds_store.errors import Unsupported
from gds_store.ranges import Batch, Ranges, Span, spans

CHUNK_BYTES = 4 << 20


class Metadata(NamedTuple):
    """What is known of a file or a directory.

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


class Entry(NamedTuple):
    """One item of a listing. Its `path` is relative to the store's root, and has no final "/"."""

    path: str
    metadata: Metadata


class Tuning(NamedTuple):
    """The store's options that bear on how bytes are moved."""

    page_cache: str = "auto"
    threads: int | None = None
    staging_bytes: int = 128 << 20


class Access:
    """The way that a service takes for one transfer. Several threads use it at once.

    Attributes:
        workers: How many concurrent calls suit it.
        chunk_bytes: The most that one call should move.
        busy: Its calls keep a core busy, and do not wait for storage.
        uncached: The bytes travel to or from the storage itself, past any page cache.
        note: How it works and why, for the reason of the transfer.
    """

    workers = 1
    chunk_bytes = CHUNK_BYTES
    busy = False
    uncached = False
    note = ""

    def release(self) -> None:
        """The transfer is over."""


class Source(Access, ABC):
    @abstractmethod
    def read(self, offset: int, views: Sequence[memoryview]) -> None:
        """Fill the views in turn, wholly, with the bytes from `offset` on."""

    def read_batch(self, batch: Batch, out: memoryview) -> None:
        """Fill `out` with many short ranges."""
        for position, span in spans(batch):
            self.read(span.offset, [out[position : position + span.nbytes]])


class Sink(Access, ABC):
    """One that asks for a single worker is written in order, from its first byte to its last."""

    @abstractmethod
    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        """Store the views in turn, wholly, from `offset` on."""


class Reader(ABC):
    """One version of one object, of `size` bytes."""

    size: int

    @abstractmethod
    def plan(self, ranges: Ranges, tuning: Tuning, *, rehearsal: bool = False) -> Source:
        """The way to read ranges that lie within the object. A rehearsal leaves no trace."""

    def descriptor(self) -> int | None:
        """The local file that holds the object from its first byte, if there is one."""
        return None

    def verify(self) -> None:  # noqa: B027
        """Raise `Changed` unless all that was read so far belongs to one version."""

    def close(self) -> None:  # noqa: B027
        """Let go of the version. Called once."""


class Writer(ABC):
    """A new version of one object, which nobody sees before it is committed."""

    @abstractmethod
    def plan(self, span: Span, tuning: Tuning) -> Sink:
        """The way to write a span, which begins where the one before it ended."""

    def descriptor(self) -> int | None:
        """The local file that takes the bytes at their offsets, if there is one."""
        return None

    def local_path(self) -> str:
        """A name for that file, for a library that takes no descriptor."""
        raise Unsupported("the bytes do not go to a local file")

    @abstractmethod
    def commit(self) -> None:
        """Publish all that was written."""

    def close(self) -> None:  # noqa: B027
        """Discard whatever is not committed. Called once, after a commit too."""


class Service(ABC):
    """A tree of objects. It is thread-safe and picklable, and its `repr` shows no secret."""

    @abstractmethod
    def stat(self, key: str) -> Metadata: ...

    @abstractmethod
    def list(self, key: str, recursive: bool) -> Iterator[Entry]: ...

    @abstractmethod
    def delete(self, key: str, recursive: bool) -> None:
        """What is missing counts as deleted."""

    @abstractmethod
    def reader(self, key: str) -> Reader: ...

    @abstractmethod
    def writer(self, key: str, *, if_not_exists: bool, durable: bool) -> Writer: ...

    def appender(self, key: str) -> tuple[Writer, int]:
        """A writer whose bytes join the end of the object at once, and the object's size."""
        raise Unsupported("this service cannot append")

    def create_dir(self, key: str) -> None:
        raise Unsupported("this service has no directories")

    def rename(self, source: str, target: str) -> None:
        raise Unsupported("this service cannot rename")

    def copy(self, source: str, target: str) -> None:
        raise Unsupported("this service cannot copy")
