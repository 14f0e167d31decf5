"""The base of the sources in storage: reading ahead, and a record of the routes."""

from __future__ import annotations

import io
import operator
import pickle
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from threading import Lock
from typing import Any

import numpy as np

from gds_store.flow.contract import QUEUE_BYTES, Item, StageReport
from gds_store.flow.sources.feed import Feed
from gds_store.memory.allocators import Allocator
from gds_store.memory.caller import Caller
from gds_store.runtime.ahead import Ahead
from gds_store.runtime.workers import check_cancelled, io_depth
from gds_store.services.memory import MemoryService
from gds_store.store import Store
from gds_store.store.base import StoreBase
from gds_store.store.engine import Transfer

# Handing a small local read to a thread costs more than the read, so they go in groups.
_GROUP_BYTES = 1 << 20
_GROUP_ITEMS = 32
# A remote read mostly waits for its answer.
_REMOTE_THREADS = 64

_Group = tuple[list[int], int]
_Outcome = tuple[list[Item], Exception | None]


class Recorded(Feed):
    """A source in a store. Its report names the routes that its reads took.

    Attributes:
        store: A variant for this run.
    """

    device: str

    def __init__(self, store: Store, allocator: Allocator | None = None) -> None:
        self.allocator = allocator or store.allocator()
        self.device = f"cuda:{self.allocator.gpu.index}" if self.allocator.gpu else "cpu"
        self.framework = store.settings.framework
        routes = store.settings.on_transfer
        self._routes = routes if isinstance(routes, _Routes) else _Routes(routes)
        self.store = store if routes is self._routes else store.variant(on_transfer=self._routes)
        self.reading_seconds = 0.0

    def also(self, store: Store) -> Store:
        """A further store's variant for this run, whose routes are in the same report."""
        return store.variant(on_transfer=_Routes(store.settings.on_transfer, self._routes))

    def report(self, name: str, items: int, awaited_seconds: float) -> StageReport:
        note, seconds = str(self._routes), self.reading_seconds
        return StageReport(name, items, reading_seconds=seconds, note=note)


class StoredFeed(Recorded):
    """A feed of a known number of items, each of which can be read by itself, on any thread."""

    count: int

    @abstractmethod
    def nbytes(self, number: int) -> int: ...

    @abstractmethod
    def read(self, number: int) -> Any: ...

    @abstractmethod
    def parts(self, numbers: range, caller: Caller) -> Iterator[Item]: ...

    def read_group(self, numbers: list[int]) -> Iterable[Any]:
        """Several small items. An error comes at its own item's turn."""
        return map(self.read, numbers)

    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        numbers = range(self.count)[share]
        if as_parts:
            yield from self.parts(numbers, caller)
        else:
            yield from self._read_ahead(self.read_group, numbers, caller)

    def _read_ahead(
        self, read: Callable[[list[int]], Iterable[Any]], numbers: range, caller: Caller
    ) -> Generator[Item, None, None]:
        threads = self.store.settings.tuning.threads or (
            _REMOTE_THREADS if self.store.remote else io_depth()
        )
        work = partial(_read_group, read)
        ahead = Ahead(
            work, lambda group: group[1], caller, threads=threads, least=2, limit_bytes=QUEUE_BYTES
        )
        try:
            with closing(ahead.results(self._groups(numbers))) as outcomes:
                for items, error in outcomes:
                    items.reverse()
                    while items:
                        yield items.pop()
                    if error:
                        raise error
        finally:
            self.reading_seconds += ahead.seconds

    def _groups(self, numbers: range) -> Iterator[_Group]:
        most = 1 if self.store.remote else _GROUP_ITEMS
        group, nbytes = list[int](), 0
        for number in numbers:
            group.append(number)
            nbytes += self.nbytes(number)
            if len(group) == most or nbytes >= _GROUP_BYTES:
                yield group, nbytes
                group, nbytes = [], 0
        if group:
            yield group, nbytes


def _read_group(read: Callable[[list[int]], Iterable[Any]], group: _Group) -> _Outcome:
    items: list[Item] = []
    try:
        for item in zip(read(group[0]), group[0], strict=True):
            items.append(item)
            check_cancelled()
    except Exception as error:
        return items, error
    return items, None


class _Routes:
    """An `on_transfer` that adds up the bytes of each route, and then calls the user's."""

    def __init__(
        self, forward: Callable[[Transfer], object] | None, other: _Routes | None = None
    ) -> None:
        """With `other`, it adds to the sums of that."""
        self._forward = forward
        self.lock: Lock = other.lock if other else Lock()
        self.nbytes: Counter[tuple[str, str]] = other.nbytes if other else Counter()

    def __call__(self, transfer: Transfer) -> None:
        with self.lock:
            self.nbytes[transfer.route, transfer.reason] += transfer.nbytes
        if self._forward:
            self._forward(transfer)

    def __reduce__(self) -> tuple[type[_Routes], tuple[object]]:
        return _Routes, (self._forward,)

    def __str__(self) -> str:
        ways = self.nbytes.most_common()
        return "; ".join(f"{n:,} bytes by {route} ({reason})" for (route, reason), n in ways if n)


def checked_seed(seed: int | None) -> int | None:
    if seed is not None and (isinstance(seed, bool) or (seed := operator.index(seed)) < 0):
        raise ValueError(f"shuffle_seed must be None or a number from 0 up, not {seed}")
    return seed


def shuffled(count: int, seed: int | None) -> Any:
    """The numbers up to `count`, in the seed's order."""
    if seed is None:
        return range(count)
    order = np.arange(count, dtype=np.uint32 if count < 2**32 else np.int64)
    # Unlike the newer generators, this one gives every version of NumPy the same order, without
    # which the shards of two machines could overlap.
    np.random.RandomState(np.random.PCG64(seed)).shuffle(order)
    return order


class _Trial(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, MemoryService):
            raise pickle.PicklingError("it would take all of its objects along")
        return NotImplemented


def travels(store: StoreBase) -> bool:
    """Whether it pickles as a reference to its storage."""
    try:
        _Trial(io.BytesIO()).dump(store)
    except Exception:  # A layer or a callback may refuse in any way.
        return False
    return True
