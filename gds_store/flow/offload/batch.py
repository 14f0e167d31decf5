"""A batch on its way to a processor: its items, wherever they are, and how to stack them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gds_store import core
from gds_store.flow.contract import UnreadPart
from gds_store.flow.offload.mappings import Keys, keyed, keys_of
from gds_store.memory import host, rings
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import Layout, contiguous, device_of, layout_of
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy
from gds_store.memory.regions import DeviceRegion, Memory
from gds_store.runtime import workers

# Besides "cpu" and "cuda:N", the places where data can be.
STORAGE = "storage"
REMOTE = "remote"
# From here an item is worth a copy of its own to the GPU.
_LARGE_ITEM_BYTES = 1 << 20


class Column(NamedTuple):
    """The values of one argument of a kernel, for a batch. Nothing ever writes to them.

    Attributes:
        values: A list of numbers, of NumPy arrays, of contiguous CuPy arrays or of `UnreadPart`s;
            or one array in which they are stacked already. No stream is still working on them.
        layout: That of one value.
        memory: "cpu", "cuda:N" or `STORAGE`.
    """

    values: Any
    layout: Layout
    memory: str

    @property
    def stacked(self) -> Layout:
        return Layout(self.layout.dtype, (len(self.values), *self.layout.shape))

    def stack_into(self, out: Array) -> None:
        """Fill a contiguous NumPy or CuPy array of the stacked layout. Parts are read at once."""
        values = self.values
        if self.memory == STORAGE:
            rows: list[tuple[UnreadPart, Array]] = [(p, out[i, ...]) for i, p in enumerate(values)]
            readers = min(len(rows), workers.io_depth())
            workers.for_each(lambda row: row[0].read_into(row[1]), rows, readers)
        elif self.memory != "cpu":
            copy(borrow(values, writable=False), borrow(out, writable=True))
        elif not isinstance(out, np.ndarray):
            self._upload(borrow(out, writable=True), out.dtype)
        elif isinstance(values, list) and self.layout.shape:
            np.concatenate(values, out=out.reshape(len(out) * out.shape[1], *out.shape[2:]))
        else:
            out[...] = values

    def _upload(self, memory: Memory, dtype: np.dtype[Any]) -> None:
        values, item_bytes, region = self.values, self.layout.nbytes, memory.regions[0]
        if not (isinstance(values, list) and 0 < item_bytes < _LARGE_ITEM_BYTES):
            arrays = values if isinstance(values, list) else [values]
            native = [np.asarray(array, dtype, order="C") for array in arrays]
            return copy(borrow(native, writable=False), memory)
        # Small items are stacked in the ring's own slots.
        assert isinstance(region, DeviceRegion)
        memory.wait()
        for first in range(0, len(values), count := core.SLOT_BYTES // item_bytes):
            some = self._replace(values=values[first : first + count])
            views = region.window(first * item_bytes, some.stacked.nbytes)
            region.gpu.ring.lend(views, False, rings.staging_bytes(), some.stack_in_slot)
        return None

    def stack_in_slot(self, slot: memoryview) -> None:
        self.stack_into(shaped(np.frombuffer(slot, np.uint8), self.stacked))


class Batch:
    """Items of one form, as a column for each argument of the kernel.

    Attributes:
        home: Where the results are wanted, "cpu" or "cuda:N". They may come back anywhere.
        keys: Where the items are mappings, the kernel gets the columns as one.
    """

    __slots__ = ("columns", "home", "keys", "nbytes")

    def __init__(
        self, columns: Sequence[Column], home: str = "cpu", keys: Keys | None = None
    ) -> None:
        self.keys = keys
        self.columns = tuple(columns)
        self.home = home
        self.nbytes = len(self) * sum(column.layout.nbytes for column in columns)

    @classmethod
    def of(cls, *arrays: Array, home: str = "cpu") -> Batch:
        """From NumPy or CuPy arrays of one length, whose rows are the items."""
        columns = []
        for array in map(contiguous, arrays):
            dtype, shape = plain_layout(array)
            if not shape or shape[0] != len(arrays[0]):
                raise ValueError("the arrays of a batch need a first axis, of one length")
            borrow(array, writable=False).wait()
            columns.append(Column(array, Layout(dtype, shape[1:]), device_of(array)))
        return cls(columns, home)

    def __len__(self) -> int:
        return len(self.columns[0].values)

    @property
    def in_storage(self) -> bool:
        return any(column.memory == STORAGE for column in self.columns)

    @property
    def portable(self) -> bool:
        """Whether it is all `UnreadPart`s that another machine may be able to read."""
        return all(map(_is_portable, self.columns))

    def moved_bytes(self, memory: str) -> int:
        """About how much has to be copied, both ways, for it to run in this memory."""
        local = memory != REMOTE
        inward = sum(
            column.stacked.nbytes
            for column in self.columns
            if column.memory != memory
            and not (_is_portable(column) or (local and column.memory == STORAGE))
        )
        return inward if self.home == memory else inward + self.nbytes

    def take(self, positions: Sequence[int]) -> Batch:
        """Some of the items of a batch of lists."""
        taken = [c._replace(values=[c.values[i] for i in positions]) for c in self.columns]
        return Batch(taken, self.home, self.keys)


def empty(layout: Layout) -> Array:
    """A new array on the host."""
    return shaped(host.empty(layout.nbytes), layout)


def shaped(block: host.Bytes, layout: Layout) -> Array:
    """The start of a block, as an array."""
    return np.ndarray(layout.shape, layout.dtype, block)


def plain_layout(array: Any) -> Layout:
    """Its layout in this machine's byte order. Raises `TypeError` unless it is plain bytes."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; give its data and mask as a tuple")
    dtype, shape = layout_of(array)
    if dtype.hasobject:
        raise TypeError("the array holds Python objects, which are not plain bytes")
    return Layout(dtype.newbyteorder("="), shape)


def each(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change a value, or each member of a tuple."""
    return keyed(keys_of(value), map(change, value)) if isinstance(value, tuple) else change(value)


def members(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_portable(column: Column) -> bool:
    return column.memory == STORAGE and bool(column.values[0].portable)
