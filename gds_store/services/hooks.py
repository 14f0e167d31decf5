"""The hooks by which the built-in services and layers do better than `contract.py` asks.

Each has a default in terms of the contract, so a user's service never needs to know of them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from gds_store.errors import Changed
from gds_store.memory import host
from gds_store.memory.host import Bytes
from gds_store.ranges import Ranges
from gds_store.services.metadata import Entry, Metadata, Version
from gds_store.transfer.plans import (
    LONG_BYTES,
    PIECE_BYTES,
    Extent,
    Plan,
    Plans,
    Remote,
    Request,
    Stream,
    Tuning,
)

R = TypeVar("R")

# Long ranges wait for bandwidth, and short ones for latency.
_LONG_IN_FLIGHT, _SHORT_IN_FLIGHT = 16, 64

# Stands, by its identity, for a remote object that `read_short` has found not to exist.
MISSING = host.empty(0)


class Outdated(Changed):
    """The error for a version that was gone before it was opened. A new reader will do."""


class ReaderHooks:
    """The base of `Reader`. It tells the routes where the bytes lie."""

    size: int

    def read(self, offset: int, out: memoryview) -> None:
        raise NotImplementedError

    def version_tag(self) -> str | None:
        raise NotImplementedError

    def version(self, keep: bool = False) -> Version:
        """The version that is open. With `keep`, a cache will keep the bytes if it is strong."""
        tag = self.version_tag()
        return Version(self.size, tag, strong=tag is not None)

    def catch_up(self) -> None:
        """Of a `growing` service: have `size` count what has been appended, if it can."""

    def read_short(self, offset: int, nbytes: int) -> Bytes | None:
        """A short range, verified, if one call with no plan can read it."""
        return None

    def locate(self, request: Request) -> Plans:
        """Where the bytes lie now. It fetches nothing, and counts as no use."""
        yield by_requests(Remote(self.read), request, "ranged requests")

    def plans(self, request: Request) -> Plans:
        """What a read has to do."""
        return self.locate(request)

    def prefetch(self, request: Request) -> Plans:
        """The plans that fill a cache. There is at least one if the cache keeps any of it."""
        yield from ()


def by_requests(place: Remote, request: Request, how: str) -> Plan:
    """A plan for remote bytes, with as many requests in flight as suits their lengths."""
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


class WriterHooks(ABC):
    """The base of `Writer`. It tells the routes where the bytes go."""

    note: str

    def write(self, data: memoryview) -> None:
        raise NotImplementedError

    @abstractmethod
    def commit(self) -> None: ...

    def plan(self, offset: int, nbytes: int, tuning: Tuning) -> Plan:
        """Where the next bytes go. They begin where those before them ended."""
        return Plan([Extent(Stream(self.write), Ranges.one(offset, nbytes), self.note)])

    def descriptor(self) -> int | None:
        """The local file that takes the bytes at their offsets, if there is one."""
        return None

    def etag(self) -> str | None:
        """After the commit: what a listing gives for this version, if the server has said so."""
        return None

    def divert(self, key: str) -> bool:
        """Have `commit` create this key of the same directory instead, if it can."""
        return False


class ServiceHooks(ABC, Generic[R]):
    """The base of `Service`, whose readers are of the type `R`. It has the short cuts."""

    @abstractmethod
    def stat(self, key: str) -> Metadata: ...

    @abstractmethod
    def reader(self, key: str) -> R: ...

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        raise NotImplementedError

    def delete(self, key: str, recursive: bool) -> None:
        raise NotImplementedError

    def open_or_read(self, key: str, offset: int, size: int | None, most_bytes: int) -> R | Bytes:
        """A reader; or, where one call can do it all, the bytes of a short range."""
        return self.reader(key)

    def presumed_reader(self, key: str, offset: int, size: int) -> R | None:
        """A reader for one transfer of this range, where it pays not to open the object first.

        Its `size` is the end of the range. If it fails, a true reader will say why.
        """
        return None

    def read_short(
        self, keys: Sequence[str], most_bytes: int, workers: int
    ) -> Sequence[Bytes | None]:
        """The short objects that one call can read, and None or `MISSING` for the others."""
        return [None] * len(keys)

    def has_writer(self, key: str) -> bool:
        """Whether a program is known to hold this file open for writing."""
        return False

    def stat_file(self, key: str) -> Metadata:
        """As `stat`, but a directory may count as missing, which spares a bucket a listing."""
        return self.stat(key)

    def delete_file(self, key: str) -> None:
        """As `delete`, for what is no directory, which spares a bucket the look at what it is."""
        self.delete(key, False)

    def delete_dir(self, key: str) -> None:
        """Delete an empty directory. A file of its name stays, which a bucket may have as well."""
        with suppress(FileNotFoundError):
            if self.stat(key).is_dir:
                self.delete(key, False)

    def names(self, key: str, prefix: str) -> Iterable[str]:
        """Those in a directory that begin so, which may be much cheaper than `list`."""
        names = (entry.path.rpartition("/")[2] for entry in self.list(key, False))
        return [name for name in names if name.startswith(prefix)]

    def growing(self) -> Any:
        """The same service without caches, whose readers bear appends where it can."""
        return self

    def files_only(self) -> Any:
        """The same service, whose reads may take a directory for a missing object."""
        return self

    @property
    def is_snapshot(self) -> bool:
        """Whether it is held to one commit, so that none of its files can change."""
        return False

    def snapshot(self) -> Any:
        """Of a service with commits: the same, held to the commit that it first meets."""
        return self

    def scoped(self, scope: str) -> Any:
        """The same service, whose caches trust only versions that were seen in this scope."""
        return self
