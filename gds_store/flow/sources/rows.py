"""`from_rows`."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gds_store.flow.contract import Item
from gds_store.flow.sources.feed import Feed
from gds_store.flow.sources.stored import StoredFeed, StoredPart, recording, travels
from gds_store.formats.lazy import LazyArray
from gds_store.memory.allocators import Array, allocator
from gds_store.memory.arrays import Layout
from gds_store.memory.caller import Caller


def opener(array: LazyArray, rows: int, seed: int | None) -> Callable[[], Feed]:
    if not isinstance(array, LazyArray):
        raise TypeError(f"from_rows takes what open_array returns, not {type(array).__name__}")
    if not array.shape:
        raise ValueError("an array without axes has no rows")
    if seed is not None and (isinstance(seed, bool) or (seed := operator.index(seed)) < 0):
        raise ValueError(f"shuffle_seed must be None or a number from 0 up, not {seed}")
    return partial(_RowFeed, array, rows, seed)


class _RowFeed(StoredFeed):
    def __init__(self, array: LazyArray, rows: int, seed: int | None) -> None:
        file = copy.copy(array._entry.file)
        file.store = recording(array._store)
        batches = -(-len(array) // rows)
        super().__init__(file.store, batches, allocator(array._device, array._framework))
        self.framework = array._framework
        self._array = LazyArray(array._entry._replace(file=file), self.device, self.framework)
        self._rows = rows
        self._seed = seed
        self._order: NDArray[np.integer] | None = None
        if seed is not None:
            self._order = np.arange(len(array), dtype=np.uint32 if len(array) < 2**32 else np.int64)
            # Unlike the newer generators, this one gives every version of NumPy the same order,
            # without which the shards of two machines could overlap.
            np.random.RandomState(np.random.PCG64(seed)).shuffle(self._order)

    def nbytes(self, number: int) -> int:
        return self._layout(number).nbytes

    def label(self, number: int) -> str:
        start, stop = self._bounds(number)
        shuffled = "" if self._seed is None else f", as shuffled with seed {self._seed}"
        return f"rows {start} to {stop} of {self._array._path!r}{shuffled}"

    def read(self, number: int) -> Array:
        return self._array[self._index(number)]

    def parts(self, numbers: range, caller: Caller) -> Iterator[Item]:
        portable = self._array._entry.file.is_versioned and travels(self._store)
        plain = self._array._on("cpu", None)  # which any machine can unpickle
        for number in numbers:
            fill = partial(plain._read_into, self._index(number))
            yield StoredPart(self._layout(number), self.label(number), portable, fill), number

    def _bounds(self, number: int) -> tuple[int, int]:
        return number * self._rows, min((number + 1) * self._rows, len(self._array))

    def _index(self, number: int) -> slice | NDArray[np.int64]:
        span = slice(*self._bounds(number))
        return span if self._order is None else self._order[span].astype(np.int64)

    def _layout(self, number: int) -> Layout:
        start, stop = self._bounds(number)
        return Layout(self._array.dtype, (stop - start, *self._array.shape[1:]))
