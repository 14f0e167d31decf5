"""What a service implements. Paths are keys as `paths.to_key` spells them; memory is the host's.

A service raises the library's errors or plain `OSError`s, which the store translates. A
`ConnectionError` or a `TimeoutError` is a fault that may pass.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from gds_store.errors import Changed, Unsupported
from gds_store.ranges import Ranges, Span
from gds_store.services.access import InOrder, Requests, Sink, Source, Tuning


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


class Outdated(Changed):
    """Internal. The version was gone before the reader was opened, so a new reader will do."""


class Reader:
    """One version of one object. A subclass sets `size` and implements `read`."""

    size: int

    def read(self, offset: int, out: memoryview) -> None:
        """Fill all of `out` with bytes that lie within the object. Threads call it at once.

        Raises:
            Changed: This version is gone.
        """
        raise NotImplementedError

    def verify(self) -> None:
        """After each transfer: raise `Changed` if `read` may have mixed two versions."""

    def version_tag(self) -> str | None:
        """For a cache: a text that no other content of this object ever has, if there is one."""
        return None

    def close(self) -> None:
        """Let go of the version. Called once."""

    def plan(self, ranges: Ranges, tuning: Tuning, *, rehearsal: bool = False) -> Source:
        """Internal. The way to read these ranges. A rehearsal leaves no trace."""
        return Requests.for_ranges(self.read, ranges, tuning)

    def descriptor(self) -> int | None:
        """Internal. The local file that holds the object from its first byte, if there is one."""
        return None


class Writer(ABC):
    """A new version of one object, which nobody sees before it is committed."""

    note = ""

    def write(self, data: memoryview) -> None:
        """Take the next bytes. The memory is reused after the call."""
        raise NotImplementedError

    @abstractmethod
    def commit(self) -> None:
        """Publish all that was written."""

    def close(self) -> None:  # noqa: B027
        """Discard whatever is not committed. Called once, after a commit too."""

    def plan(self, span: Span, tuning: Tuning) -> Sink:
        """Internal. The way to write a span, which begins where the one before it ended."""
        return InOrder(self.write, self.note)

    def descriptor(self) -> int | None:
        """Internal. The local file that takes the bytes at their offsets, if there is one."""
        return None

    def local_path(self) -> str:
        """Internal. A name for that file, for a library that takes no descriptor."""
        raise Unsupported("the bytes do not go to a local file")


class Service(ABC):
    """A tree of objects. It is thread-safe and picklable, and its `repr` shows no secret.

    Attributes:
        remote: Its calls cross a network, so a store retries them unless told how to.
    """

    remote = False

    @abstractmethod
    def stat(self, key: str) -> Metadata: ...

    @abstractmethod
    def reader(self, key: str) -> Reader: ...

    def identity(self, key: str) -> str | None:
        """For a cache: a text that means this object in any process, and ends in its path.

        It holds no secret. Without one, what a store has cached is of no use to any other.
        """
        return None

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        raise Unsupported("this service cannot list")

    def delete(self, key: str, recursive: bool) -> None:
        """What is missing counts as deleted."""
        raise Unsupported("this service cannot delete")

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        """`nbytes` is the size of the new object, if that is known."""
        raise Unsupported("this service is read-only")

    def limited(self, attempts: int, timeout_seconds: float) -> Service:
        """The same service, whose client gives up on a stalled request after so long.

        `Retry` calls this. It cannot repeat a part of a write, which is up to the service.
        """
        return self

    def appender(self, key: str) -> tuple[Writer, int]:
        """A writer whose bytes join the end of the object at once, and the object's size."""
        raise Unsupported("this service cannot append")

    def create_dir(self, key: str) -> None:
        raise Unsupported("this service has no directories")

    def rename(self, source: str, target: str) -> None:
        raise Unsupported("this service cannot rename")

    def copy(self, source: str, target: str) -> None:
        raise Unsupported("this service cannot copy")
