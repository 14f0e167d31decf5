"""The source of `from_rows`: batches of the rows of an array."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gds_store.errors import FormatError
from gds_store.flow.contract import Item, UnreadPart
from gds_store.flow.sources.feed import Feed
from gds_store.flow.sources.stored import StoredFeed, shuffled, travels
from gds_store.formats.arrays.destinations import ArrayFactory
from gds_store.formats.arrays.pieces import is_encoded
from gds_store.formats.headers import Stored
from gds_store.formats.lazy import LazyArray
from gds_store.memory.allocators import Array, allocator
from gds_store.memory.arrays import Layout, device_of
from gds_store.memory.borrow import borrow, is_instance
from gds_store.memory.caller import Caller
from gds_store.memory.copies import copy
from gds_store.store import Store
from gds_store.store.handle import Handle

# Batches that share chunks are read together, up to the edge of a chunk. Where the edges of the two
# do not meet, a group ends after so many chunks or bytes, and inside a chunk only after the most.
_GROUP_CHUNKS, _GROUP_BYTES, _MOST_GROUP_BYTES = 8, 32 << 20, 256 << 20


def opener(array: Any, rows: int, seed: int | None) -> Callable[[], Feed]:
    is_zarr = is_instance(array, "zarr", "Array")
    if not (is_zarr or isinstance(array, LazyArray)):
        kind = type(array).__name__
        raise TypeError(f"from_rows takes what open_array returns, or Zarr's array, not {kind}")
    if not array.shape:
        raise ValueError("an array without axes has no rows")
    return partial(_ZarrFeed if is_zarr else _LazyFeed, array, rows, seed=seed)


class _RowFeed(StoredFeed):
    def _divide(self, array: Any, name: str, rows: int, seed: int | None) -> None:
        self._array, self._name, self._rows, self._seed = array, name, rows, seed
        self.count = -(-array.shape[0] // rows)
        self._order = None if seed is None else shuffled(array.shape[0], seed)

    def identity(self) -> object:
        return self._name, [*map(int, self._array.shape)], str(self._array.dtype), self._rows

    def nbytes(self, number: int) -> int:
        return self._layout(number).nbytes

    def label(self, number: int) -> str:
        start, stop = self._bounds(number)
        shuffled = "" if self._seed is None else f", as shuffled with seed {self._seed}"
        return f"rows {start} to {stop} of {self._name!r}{shuffled}"

    def _bounds(self, number: int) -> tuple[int, int]:
        return number * self._rows, min((number + 1) * self._rows, self._array.shape[0])

    def _index(self, number: int) -> slice | NDArray[np.int64]:
        span = slice(*self._bounds(number))
        return span if self._order is None else self._order[span].astype(np.int64)

    def _layout(self, number: int) -> Layout:
        start, stop = self._bounds(number)
        return Layout(self._array.dtype, (stop - start, *self._array.shape[1:]))


class _LazyFeed(_RowFeed):
    def __init__(self, array: LazyArray, rows: int, seed: int | None) -> None:
        entry, device, framework = array.source
        super().__init__(cast(Store, entry.file.store), allocator(device, framework))
        self.framework, routes = framework, self.store.settings.on_transfer
        self._files: list[tuple[str, int]] = []

        def recorded(file: Handle) -> Handle:
            self._files.append((file.path, file.size))
            return file.through(file.store.variant(on_transfer=routes))

        self._entry = entry.refiled(recorded)
        self._divide(LazyArray(self._entry, self.device, framework), entry.file.path, rows, seed)
        span = array.chunks[0] if array.chunks and is_encoded(entry) else 1
        shares = (
            span > 1
            and (seed is not None or rows % span)
            and rows < _GROUP_CHUNKS * span
            and all(array.shape)
        )
        self._chunk_rows = span if shares and not array.dtype.hasobject else None

    def identity(self) -> object:
        return super().identity(), self._entry.stored.offset, self._files

    def read(self, number: int) -> Array:
        return self._array[self._index(number)]

    def read_group(self, numbers: list[int]) -> Iterable[Array]:
        if not self._chunk_rows or len(numbers) == 1:
            return super().read_group(numbers)
        index: Any = slice(self._bounds(numbers[0])[0], self._bounds(numbers[-1])[1])
        if self._order is not None or numbers[-1] - numbers[0] >= len(numbers):
            index = np.r_[*map(self._index, numbers)]
        try:
            rows = borrow(self._array[index], writable=False)
        except FormatError:  # The batches before the damage are still due.
            return super().read_group(numbers)
        # Each gets memory of its own, so that one that is kept does not keep the others.
        factory, start, batches = ArrayFactory(self.device, self.framework), 0, []
        for number in numbers:
            layout = self._layout(number)
            dest = factory.empty(kind := factory.kind(Stored(0, *layout)), layout.shape)
            copy(rows.stretches([start], layout.nbytes), borrow(dest.flat, writable=True))
            batches.append(factory.finish(dest, kind, layout.shape))
            start += layout.nbytes
        return batches

    def _groups(self, numbers: range) -> Iterator[tuple[list[int], int]]:
        if not (span := self._chunk_rows):
            yield from super()._groups(numbers)
            return
        group, nbytes = list[int](), 0
        for number in numbers:
            group.append(number)
            nbytes += self.nbytes(number)
            first, last = group[0] * self._rows, self._bounds(number)[1] - 1
            if self._order is None:
                shares_on = (number + numbers.step) * self._rows // span == last // span
                is_long = last - first >= _GROUP_CHUNKS * span or nbytes >= _GROUP_BYTES
                ends = not shares_on or (is_long and last // span > first // span)
            else:
                ends = nbytes >= _GROUP_BYTES
            if ends or nbytes >= _MOST_GROUP_BYTES or number == numbers[-1]:
                yield group, nbytes
                group, nbytes = [], 0

    def parts(self, numbers: range, caller: Caller) -> Iterator[Item]:
        if self._chunk_rows and self._chunk_rows > self._rows:  # Each would decode them again.
            yield from self._read_ahead(self.read_group, numbers, caller)
            return
        portable = self._entry.file.version.tag is not None and travels(self.store)
        for number in numbers:
            fill = partial(self._array.source.read_into, self._index(number))
            yield UnreadPart(self._layout(number), self.label(number), portable, fill), number


class _ZarrFeed(_RowFeed):
    """A Zarr array's rows. Zarr reads and decodes them, into the memory that its settings name."""

    def __init__(self, array: Any, rows: int, seed: int | None) -> None:
        super().__init__(Store("memory://", device=device_of(array[:0])))
        self._divide(array, array.name, rows, seed)

    def identity(self) -> object:
        """An array that is the root of its store has no name but that of its folder."""
        store = self._array.store
        folder = getattr(store, "root", None) or getattr(store, "path", "")
        return super().identity(), PurePosixPath(str(folder)).name

    def read(self, number: int) -> Array:
        return self._array.oindex[self._index(number)]

    def parts(self, numbers: range, caller: Caller) -> Iterator[Item]:
        return self._read_ahead(self.read_group, numbers, caller)
