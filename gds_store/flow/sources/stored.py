"""What the sources in storage share: reading ahead, parts, and a record of the routes."""

from __future__ import annotations

import copy
import io
import pickle
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import chain
from threading import Lock
from time import perf_counter, thread_time
from typing import Any

from gds_store.engine import Transfer
from gds_store.flow.ahead import Ahead
from gds_store.flow.caller import Caller
from gds_store.flow.contract import QUEUE_BYTES, Item, Part, StageReport
from gds_store.flow.sources.feed import Feed
from gds_store.formats.pinned import PinnedFile
from gds_store.memory.allocators import Allocator, Array
from gds_store.memory.arrays import Layout
from gds_store.services.memory import MemoryService
from gds_store.store import Store
from gds_store.workers import check_cancelled, io_depth

# Handing a small local read to a thread costs more than the read, so they go in groups.
_GROUP_BYTES = 1 << 20
_GROUP_ITEMS = 32
# Small reads stay on the thread that wants them, until they have waited this much more than worked.
_PATIENCE_SECONDS = 0.01

_Group = tuple[list[int], int]
_Outcome = tuple[list[Item], Exception | None]


class StoredFeed(Feed):
    """So many items, each of which can be read by itself, on any thread."""

    device: str

    def __init__(self, store: Store, count: int, allocator: Allocator) -> None:
        self.device = f"cuda:{allocator.gpu.index}" if allocator.gpu else "cpu"
        self.framework = store._engine.settings.framework
        self._allocator = allocator
        self._store = store
        self._numbers = range(count)
        self._reading_seconds = 0.0

    @abstractmethod
    def nbytes(self, number: int) -> int: ...

    @abstractmethod
    def read(self, number: int) -> Any: ...

    @abstractmethod
    def parts(self, numbers: range, caller: Caller) -> Iterator[Item]: ...

    def total(self, share: slice) -> int:
        return len(self._numbers[share])

    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        numbers = self._numbers[share]
        if as_parts:
            yield from self.parts(numbers, caller)
        else:
            yield from self._read_ahead(self.read, numbers, caller)

    def report(self, name: str, items: int, awaited_seconds: float) -> StageReport:
        routes = self._store._engine.settings.on_transfer
        note = str(routes) if isinstance(routes, _Routes) else ""
        return StageReport(name, items, reading_seconds=self._reading_seconds, note=note)

    def _read_ahead(
        self, read: Callable[[int], Any], numbers: range, caller: Caller
    ) -> Generator[Item, None, None]:
        outcomes = self._outcomes(partial(_read_group, read), self._groups(numbers), caller)
        try:
            for items, error in outcomes:
                items.reverse()
                while items:
                    yield items.pop()
                if error:
                    raise error
        finally:
            outcomes.close()

    def _outcomes(
        self, read: Callable[[_Group], _Outcome], groups: Iterator[_Group], caller: Caller
    ) -> Generator[_Outcome, None, None]:
        engine = self._store._engine
        # Small reads from the page cache are all Python, so threads would only queue for the GIL.
        waited = 0.0
        for group in groups if self.device == "cpu" and not engine.service.remote else ():
            if group[1] >= _GROUP_BYTES or waited > _PATIENCE_SECONDS:
                groups = chain([group], groups)
                break
            started, cpu_started = perf_counter(), thread_time()
            outcome = read(group)
            self._reading_seconds += (seconds := perf_counter() - started)
            waited = max(waited + seconds - 2 * (thread_time() - cpu_started), 0.0)
            yield outcome

        threads = engine.settings.tuning.threads or io_depth()
        ahead = Ahead(
            read, lambda g: g[1], caller, threads=threads, least=2, limit_bytes=QUEUE_BYTES
        )
        try:
            yield from ahead.results(groups)
        finally:
            self._reading_seconds += ahead.seconds

    def _groups(self, numbers: range) -> Iterator[_Group]:
        most = 1 if self._store._engine.service.remote else _GROUP_ITEMS
        group, nbytes = list[int](), 0
        for number in numbers:
            group.append(number)
            nbytes += self.nbytes(number)
            if len(group) == most or nbytes >= _GROUP_BYTES:
                yield group, nbytes
                group, nbytes = [], 0
        if group:
            yield group, nbytes


def _read_group(read: Callable[[int], Any], group: _Group) -> _Outcome:
    items: list[Item] = []
    try:
        for number in group[0]:
            check_cancelled()
            items.append((read(number), number))
    except Exception as error:
        return items, error
    return items, None


class StoredPart(Part):
    def __init__(
        self, layout: Layout, label: str, portable: bool, fill: Callable[[Array], object]
    ) -> None:
        self.layout = layout
        self.label = label
        self.portable = portable
        self._fill = fill

    def read_into(self, out: Array) -> None:
        self._fill(out)


class _Routes:
    """An `on_transfer` that adds up the bytes of each route, and then calls the user's."""

    def __init__(self, forward: Callable[[Transfer], object] | None) -> None:
        self._forward = forward
        self._lock = Lock()
        self._nbytes: Counter[tuple[str, str]] = Counter()

    def __call__(self, transfer: Transfer) -> None:
        with self._lock:
            self._nbytes[transfer.route, transfer.reason] += transfer.nbytes
        if self._forward:
            self._forward(transfer)

    def __reduce__(self) -> tuple[type[_Routes], tuple[object]]:
        return _Routes, (self._forward,)

    def __str__(self) -> str:
        ways = self._nbytes.most_common()
        return "; ".join(f"{n:,} bytes by {route} ({reason})" for (route, reason), n in ways if n)


def recording(store: Store) -> Store:
    """The same store for one run, whose report names the routes that its reads took."""
    engine = copy.copy(store._engine)
    engine.settings = engine.settings._replace(on_transfer=_Routes(engine.settings.on_transfer))
    twin = copy.copy(store)
    twin._open_engine = engine
    return twin


class _Trial(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, MemoryService):
            raise pickle.PicklingError("it would take all of its objects along")
        return NotImplemented


def is_versioned(file: PinnedFile) -> bool:
    """Whether another machine could tell it from another file of its size."""
    return bool(file._stamp and file._stamp[1])


def travels(store: Store) -> bool:
    """Whether it pickles as a reference to its storage."""
    try:
        _Trial(io.BytesIO()).dump(store)
    except Exception:  # A layer or a callback may refuse in any way.
        return False
    return True
