"""A batch on its way to a processor: its items, wherever they are, and how to stack them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gds_store import workers
from gds_store.flow.contract import Part
from gds_store.flow.offload.keyed import Keys, keyed, keys_of
from gds_store.memory import host
from gds_store.memory.allocators import NUMPY, Allocator, Array
from gds_store.memory.arrays import Layout, contiguous, device_of, layout_of
from gds_store.memory.borrow import borrow, is_instance
from gds_store.memory.copies import copy
from gds_store.memory.regions import DeviceRegion

# Besides "cpu" and "cuda:N", the places where data can be.
STORAGE = "storage"
REMOTE = "remote"


class Column(NamedTuple):
    """What becomes one argument of a kernel. Nothing ever writes to its values.

    Attributes:
        values: A list of numbers, of NumPy arrays, of contiguous CuPy arrays or of `Part`s; or one
            array in which they are stacked already. No stream is still working on them.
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
            rows: list[tuple[Part, Array]] = [(p, out[i, ...]) for i, p in enumerate(values)]
            readers = min(len(rows), workers.io_depth())
            workers.for_each(lambda row: row[0].read_into(row[1]), rows, readers)
        elif self.memory != "cpu":
            copy(borrow(values, writable=False), borrow(out, writable=True))
        elif not isinstance(out, np.ndarray):
            arrays = values if isinstance(values, list) else [values]
            native = [np.asarray(array, out.dtype, order="C") for array in arrays]
            copy(borrow(native, writable=False), borrow(out, writable=True))
        elif isinstance(values, list) and self.layout.shape:
            np.concatenate(values, out=out.reshape(len(out) * out.shape[1], *out.shape[2:]))
        else:
            out[...] = values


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
            dtype, shape = layout_of(array)
            if not shape or shape[0] != len(arrays[0]):
                raise ValueError("the arrays of a batch need a first axis, of one length")
            borrow(array, writable=False).wait()
            columns.append(
                Column(array, Layout(dtype.newbyteorder("="), shape[1:]), device_of(array))
            )
        return cls(columns, home)

    def __len__(self) -> int:
        return len(self.columns[0].values)

    @property
    def in_storage(self) -> bool:
        return any(column.memory == STORAGE for column in self.columns)

    @property
    def portable(self) -> bool:
        """Whether it is all `Part`s that another machine may be able to read."""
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
        return inward + self.nbytes * (self.home != memory)

    def take(self, positions: Sequence[int]) -> Batch:
        """Some of the items of a batch of lists."""
        taken = [c._replace(values=[c.values[i] for i in positions]) for c in self.columns]
        return Batch(taken, self.home, self.keys)


def empty(layout: Layout) -> Array:
    return shaped(host.empty(layout.nbytes), layout)


def shaped(block: host.Bytes, layout: Layout) -> Array:
    """The start of a block, as an array."""
    return np.ndarray(layout.shape, layout.dtype, block)


def plain(array: Any) -> Array:
    """Any library's array as a contiguous one of NumPy or CuPy, once no stream is working on it."""
    dtype, shape = layout_of(array)
    memory = borrow(array := contiguous(array), writable=False)
    memory.wait()
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if is_instance(array, "cupy", "ndarray"):
        return array
    region = memory.regions[0]
    if not isinstance(region, DeviceRegion):
        return np.ndarray(shape, dtype, region.views[0])
    cupy, view = region.gpu.cuda.cupy, region.views[0]
    unowned = cupy.cuda.UnownedMemory(view.address, view.nbytes, view, region.gpu.index)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(unowned, 0))


def brought(allocator: Allocator, array: Array) -> Array:
    """A NumPy or CuPy array as one of this allocator's. Only from NumPy to NumPy is it no copy."""
    if isinstance(array, np.ndarray):
        if allocator is NUMPY:
            return array
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    # Even on the same GPU: once dropped, a block of the processor's stream would be used again
    # while the consumer's stream may still be reading it.
    dtype = allocator.dtype(array.dtype)
    result, memory = allocator.empty(array.nbytes)
    copy(borrow(array, writable=False), memory)
    return allocator.finish(result, dtype, array.shape)


def each(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change a value, or each member of a tuple."""
    return keyed(keys_of(value), map(change, value)) if isinstance(value, tuple) else change(value)


def members(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_portable(column: Column) -> bool:
    return column.memory == STORAGE and bool(column.values[0].portable)
