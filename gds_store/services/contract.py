"""What a service implements. Paths are keys as `paths.to_key` spells them; memory is the host's.

A service raises the library's errors or plain `OSError`s, which the store translates. A
`ConnectionError` or a `TimeoutError` is a fault that may pass.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gds_store.errors import Changed, Unsupported
from gds_store.ranges import Ranges
from gds_store.transfer.movers.requests import LONG_BYTES
from gds_store.transfer.plans import (
    PIECE_BYTES,
    Extent,
    Plan,
    Plans,
    Remote,
    Request,
    Stream,
    Tuning,
)

# Long ranges wait for bandwidth, and short ones for latency.
_LONG_IN_FLIGHT, _SHORT_IN_FLIGHT = 16, 64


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

    def cache_tag(self) -> str | None:
        """Internal. `version_tag`, for a caller that will keep what it reads under that tag."""
        return self.version_tag()

    def catch_up(self) -> None:
        """Internal. Of a `growing` service: have `size` count what has been appended, if it can."""

    def close(self) -> None:
        """Let go of the version. Called once."""

    def locate(self, request: Request) -> Plans:
        """Internal. Where the bytes lie now. It fetches nothing, and counts as no use."""
        yield by_requests(Remote(self.read), request, "ranged requests")

    def plans(self, request: Request) -> Plans:
        """Internal. What a read has to do."""
        return self.locate(request)

    def prefetch(self, request: Request) -> Generator[Plan, None, bool]:
        """Internal. Fetch for a cache, and plan what goes to its GPU. Whether it keeps any."""
        yield from ()
        return False


def by_requests(place: Remote, request: Request, how: str) -> Plan:
    ranges, tuning = request.ranges, request.tuning
    if tuning.request_bytes and len(ranges.parts) == 1 and not request.gpu:
        requests = -(-ranges.nbytes // tuning.request_bytes)
        workers = min(requests, tuning.threads or _LONG_IN_FLIGHT)
        return Plan([Extent(place, ranges, how)], workers, tuning.request_bytes)
    if ranges.nbytes >= len(ranges.parts) * LONG_BYTES:
        piece_bytes, in_flight = 2 * PIECE_BYTES, _LONG_IN_FLIGHT
    else:
        piece_bytes, in_flight = PIECE_BYTES // 2, _SHORT_IN_FLIGHT
    workers = tuning.threads or max(1, min(in_flight, tuning.staging_bytes // piece_bytes))
    return Plan([Extent(place, ranges, how)], workers, piece_bytes)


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

    def plan(self, offset: int, nbytes: int, tuning: Tuning) -> Plan:
        """Internal. Where the next bytes go. They begin where those before them ended."""
        return Plan([Extent(Stream(self.write), Ranges.one(offset, nbytes), self.note)])

    def descriptor(self) -> int | None:
        """Internal. The local file that takes the bytes at their offsets, if there is one."""
        return None

    def divert(self, key: str) -> bool:
        """Internal. Have `commit` create this key of the same directory instead, if it can."""
        return False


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

    def open_or_read(
        self, key: str, offset: int, size: int | None, most_bytes: int
    ) -> Reader | NDArray[np.uint8]:
        """Internal. A reader; or, where one call can do it all, the bytes of a short range."""
        return self.reader(key)

    def read_short(
        self, keys: Sequence[str], most_bytes: int, workers: int
    ) -> Sequence[NDArray[np.uint8] | None]:
        """Internal. The short objects that one call can read, and None for each of the others."""
        return [None] * len(keys)

    def identity(self, key: str) -> str | None:
        """For a cache: a text that means this object in any process, and ends in its path.

        It holds no secret. Without one, what a store has cached is of no use to any other.
        """
        return None

    def credentials_tag(self) -> str | None:
        """For a cache: a text that differs between credentials, and gives none of them away.

        Without one, no other store may take this one's word that an object is current.
        """
        return None

    def has_writer(self, key: str) -> bool:
        """Internal. Whether a program is known to hold this file open for writing."""
        return False

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        raise Unsupported("this service cannot list")

    def names(self, key: str, prefix: str) -> Iterable[str]:
        """Internal. Those in a directory that begin so, which may be much cheaper than `list`."""
        names = (entry.path.rpartition("/")[2] for entry in self.list(key, False))
        return [name for name in names if name.startswith(prefix)]

    def delete(self, key: str, recursive: bool) -> None:
        """What is missing counts as deleted."""
        raise Unsupported("this service cannot delete")

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        """`nbytes` is the size of the new object, if that is known."""
        raise Unsupported("this service is read-only")

    def growing(self) -> Service:
        """Internal. The same without caches, whose readers bear appends where the service can."""
        return self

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
