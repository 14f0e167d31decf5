"""How the routes reach a service's bytes during one transfer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from gds_store.memory import host
from gds_store.ranges import LONG_RANGE_BYTES, Batch, Ranges, Span, clusters, count, spans
from gds_store.services.holdings import Holdings
from gds_store.workers import for_each

CHUNK_BYTES = 4 << 20

# Makes a call that moves so many bytes, and may watch it or repeat it.
Around: TypeAlias = Callable[[int, Callable[[], None]], None]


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

    def bypass(self, nbytes: int, move: Callable[[], None]) -> None:
        """Run a transfer that goes straight to the local file, where the layers can see it."""
        move()

    def release(self) -> None:
        """The transfer is over."""


class Source(Access, ABC):
    holdings: Holdings | None = None

    @abstractmethod
    def read(self, offset: int, views: Sequence[memoryview]) -> None:
        """Fill the views in turn, wholly, with the bytes from `offset` on."""

    def read_batch(self, batch: Batch, out: memoryview) -> None:
        """Fill `out` with many short ranges."""
        for position, span in spans(batch):
            self.read(span.offset, [out[position : position + span.nbytes]])

    def through(self, around: Around) -> Source:
        """The same source, with each of its calls to the storage made by `around`."""
        return _Intercepted(self, around)

    def noting(self, remark: str) -> Source:
        """The same source, with a remark after its note."""
        return _Intercepted(self, lambda _, call: call(), remark)


class Sink(Access, ABC):
    """One that asks for a single worker is written in order, from its first byte to its last."""

    @abstractmethod
    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        """Store the views in turn, wholly, from `offset` on."""

    def through(self, around: Around) -> Sink:
        return _Intercepted(self, around)


class _Intercepted(Source, Sink):
    def __init__(self, inner: Access, around: Around, remark: str = "") -> None:
        self._inner = inner
        self._remark = remark
        self.holdings = inner.holdings if isinstance(inner, Source) else None
        self._around = around
        self.workers, self.chunk_bytes = inner.workers, inner.chunk_bytes
        self.busy, self.uncached = inner.busy, inner.uncached

    @property
    def note(self) -> str:  # type: ignore[override]
        return "; ".join(filter(None, (self._inner.note, self._remark)))

    def read(self, offset: int, views: Sequence[memoryview]) -> None:
        assert isinstance(self._inner, Source)
        self._around(sum(map(len, views)), partial(self._inner.read, offset, views))

    def read_batch(self, batch: Batch, out: memoryview) -> None:
        assert isinstance(self._inner, Source)
        self._around(batch.nbytes, partial(self._inner.read_batch, batch, out))

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        assert isinstance(self._inner, Sink)
        self._around(sum(map(len, views)), partial(self._inner.write, offset, views))

    def bypass(self, nbytes: int, move: Callable[[], None]) -> None:
        self._around(nbytes, partial(self._inner.bypass, nbytes, move))

    def through(self, around: Around) -> _Intercepted:
        return _Intercepted(self, around)

    def release(self) -> None:
        self._inner.release()


class Requests(Source):
    """Storage in which each range is a request: many go at once, and nearby ones go as one."""

    chunk_bytes = 2 * CHUNK_BYTES
    note = "ranged requests"

    # Fetching a gap this long costs about as much as one more request among many.
    GAP_BYTES = 128 << 10
    LONG_IN_FLIGHT = 16
    # Short ranges wait for latency, not for bandwidth.
    SHORT_IN_FLIGHT = 64

    @classmethod
    def for_ranges(
        cls, fetch: Callable[[int, memoryview], None], ranges: Ranges, tuning: Tuning
    ) -> Requests:
        if ranges.nbytes >= count(ranges) * LONG_RANGE_BYTES or isinstance(ranges, Span):
            most = max(1, tuning.staging_bytes // cls.chunk_bytes)
            return cls(fetch, tuning.threads or min(cls.LONG_IN_FLIGHT, most), fan=1)
        # Few pieces, so that neighbours meet in one, and each fans out.
        in_flight = tuning.threads or cls.SHORT_IN_FLIGHT
        workers = min(2, in_flight)
        return cls(fetch, workers, fan=in_flight // workers)

    def __init__(self, fetch: Callable[[int, memoryview], None], workers: int, fan: int) -> None:
        self.workers = workers
        self._fetch = fetch
        self._fan = fan

    def read(self, offset: int, views: Sequence[memoryview]) -> None:
        if len(views) == 1:
            return self._fetch(offset, views[0])
        packed = host.empty(sum(map(len, views))).data
        self._fetch(offset, packed)
        return host.scatter(packed, views)

    def read_batch(self, batch: Batch, out: memoryview) -> None:
        def fetch(cluster: tuple[Span, list[tuple[int, Span]]]) -> None:
            whole, members = cluster
            fetched = host.empty(whole.nbytes).data
            self._fetch(whole.offset, fetched)
            for position, (offset, nbytes) in members:
                out[position : position + nbytes] = fetched[offset - whole.offset :][:nbytes]

        merged = clusters(batch, self.GAP_BYTES, most_bytes=self.chunk_bytes // 4)
        for_each(fetch, merged, min(self._fan, len(merged)))

    def through(self, around: Around) -> Source:
        """A layer sees single requests, so that a retry repeats only the one that failed."""

        def fetch(offset: int, out: memoryview) -> None:
            around(len(out), partial(self._fetch, offset, out))

        watched = Requests(fetch, self.workers, self._fan)
        watched.note = self.note
        return watched


class InOrder(Sink):
    """Storage that takes a stream of bytes."""

    def __init__(self, send: Callable[[memoryview], None], note: str) -> None:
        self.note = note
        self._send = send

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        for view in views:
            self._send(view)
