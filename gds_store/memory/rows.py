"""`Rows`: the memory of many arrays of one size, as a table of addresses."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, repeat
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gds_store.memory import host, rings, strided
from gds_store.memory.arrays import is_contiguous
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy_parts
from gds_store.memory.cuda import Fence
from gds_store.memory.regions import DeviceView, Memory, Region, region_of
from gds_store.ranges import Int64s

# No processor has more addresses, and sums of such numbers cannot overflow.
_ADDRESSES = 1 << 57


class Rows:
    """Blocks that each lie in several pages. A row is a value for `TensorCache`, of plain bytes.

    Nothing can check the addresses. Their memory must stay allocated for as long as a call uses it.

    Args:
        like: An array on the same device as the pages. It is kept alive.
        addresses: A row for each block, with the address of each of its pages.
        sizes: The bytes in each page of a row.
        wait: Whether a transfer waits for the stream that is current now for `like`.
    """

    def __init__(
        self, like: Any, addresses: ArrayLike, sizes: ArrayLike, *, wait: bool = True
    ) -> None:
        table, lengths = _integers("addresses", addresses), _integers("sizes", sizes)
        if table.ndim != 2 or table.shape[1:] != lengths.shape:
            raise ValueError(f"addresses of shape {table.shape} do not suit sizes {lengths.shape}")
        if (table <= 0).any() or (lengths < 0).any():
            raise ValueError("addresses must be positive, and sizes at least 0")
        if int(table.max(initial=0)) + sum(lengths.tolist()) > _ADDRESSES:
            raise ValueError("the addresses or sizes are too large to be those of any memory")
        flat = like if is_contiguous(like) else strided.bounding_buffer(like, like.itemsize)[0]
        near = borrow(flat, writable=False)
        start, end = (int(table.min()), int((table + lengths).max())) if table.size else (0, 0)
        view = (DeviceView if near.gpu else host.view_at)(start, end - start, like)
        memory = Memory([region_of([view], near.gpu)], near.fences if wait else [])
        self._describe(memory, table - start, lengths)

    @classmethod
    def of(cls, memory: Memory, count: int) -> Self:
        """The equal parts of memory that is one view."""
        rows, nbytes = cls.__new__(cls), memory.nbytes // count
        positions = np.arange(count)[:, None] * nbytes
        rows._describe(memory, positions, np.array([nbytes]))  # noqa: SLF001 (It is its own.)
        return rows

    def _describe(self, memory: Memory, positions: Int64s, sizes: Int64s) -> None:
        self.memory, self.positions, self.sizes = memory, positions, sizes
        self.gpu, self.row_bytes = memory.gpu, int(sizes.sum())

    def copy_to(self, array: Any) -> None:
        """Fill a contiguous array with all the rows, end to end."""
        other = self._as_long(array, writable=True)
        views, parts, _ = pack(list(self))
        parts = parts[:, [1, 0, 2]].copy()
        copy_parts(views, self.gpu, parts, other.views, other.gpu, rings.staging_bytes())

    def copy_from(self, array: Any) -> None:
        """Fill all the rows from a contiguous array. On return any stream may use them."""
        other = self._as_long(array, writable=False)
        views, parts, _ = pack(list(self))
        copy_parts(other.views, other.gpu, parts, views, self.gpu, rings.staging_bytes())

    def _as_long(self, array: Any, *, writable: bool) -> Region:
        memory, nbytes = borrow(array, writable=writable), len(self) * self.row_bytes
        if memory.nbytes != nbytes:
            raise ValueError(f"the array has {memory.nbytes} bytes, but the rows have {nbytes}")
        memory.wait()
        (region,) = memory.regions
        return region

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Row:
        return Row(self, range(len(self))[operator.index(index)])

    def __iter__(self) -> Iterator[Row]:
        return map(Row, repeat(self), range(len(self)))


class Row:
    """One block of `Rows`."""

    __slots__ = ("gpu", "index", "nbytes", "rows")

    def __init__(self, rows: Rows, index: int) -> None:
        self.rows, self.index, self.gpu, self.nbytes = rows, index, rows.gpu, rows.row_bytes


# The bytes of one array.
Buffer: TypeAlias = Memory | Row


def memory_of(buffer: Buffer) -> Memory:
    """For a row this costs a view for each page."""
    if isinstance(buffer, Memory):
        return buffer
    rows = buffer.rows
    whole = rows.memory.regions[0].views[0]
    pages = zip(rows.positions[buffer.index].tolist(), rows.sizes.tolist(), strict=True)
    views = [whole[at : at + nbytes] for at, nbytes in pages] or [whole[:0]]
    return Memory([region_of(views, rows.gpu)], rows.memory.fences)


def fences_of(buffers: Sequence[Buffer]) -> list[Fence]:
    """Each only once."""
    memories = {one.rows.memory if isinstance(one, Row) else one for one in buffers}
    return [*{fence[:2]: fence for memory in memories for fence in memory.fences}.values()]


def marked(buffers: Sequence[Buffer]) -> list[Buffer]:
    """As `Memory.marked`, with one mark for each stream."""
    marks = {fence[:2]: fence.marked() for fence in fences_of(buffers)}

    def mark(memory: Memory) -> Memory:
        return Memory(memory.regions, [marks[fence[:2]] for fence in memory.fences])

    tables = {rows: copy.copy(rows) for rows in {b.rows for b in buffers if isinstance(b, Row)}}
    for rows in tables.values():
        rows.memory = mark(rows.memory)
    return [Row(tables[b.rows], b.index) if isinstance(b, Row) else mark(b) for b in buffers]


def pack(buffers: Sequence[Buffer]) -> tuple[list[Any], Int64s, list[int]]:
    """Wait for buffers that all lie on one device, and give their views, parts and bounds.

    A part has a position in the views, and an offset in the buffers laid end to end. Each buffer
    has the parts between two bounds.
    """
    for fence in fences_of(buffers):
        fence.wait()
    if len(buffers) == 1 and isinstance(only := buffers[0], Memory):
        return only.regions[0].views, np.array([(0, 0, only.nbytes)], np.int64), [0, 1]
    views: list[Any] = []
    tables, counts, taken = [], [0], 0
    for rows, group in groupby(buffers, lambda one: one.rows if isinstance(one, Row) else None):
        members: list[Any] = list(group)
        if rows is None:
            sizes = np.array([memory.nbytes for memory in members])
            positions, nbytes = sizes.cumsum() - sizes, int(sizes.sum())
            views += [view for memory in members for view in memory.regions[0].views]
        else:
            positions = _taken(rows.positions, [row.index for row in members])
            sizes, nbytes = rows.sizes, rows.memory.nbytes
            views += rows.memory.regions[0].views
        counts += [1 if rows is None else len(rows.sizes)] * len(members)
        table = np.empty((*positions.shape, 3), np.int64)
        table[..., 0], table[..., 2] = positions + taken, sizes
        tables.append(table.reshape(-1, 3))
        taken += nbytes
    parts = tables[0] if len(tables) == 1 else np.concatenate(tables)
    parts[:, 1] = parts[:, 2].cumsum() - parts[:, 2]
    return views, parts, list(accumulate(counts))


def _taken(table: Int64s, indices: list[int]) -> Int64s:
    """By a slice if it can, as NumPy lets go of the GIL to gather however few rows."""
    start, stop = indices[0], indices[0] + len(indices)
    return table[start:stop] if indices == list(range(start, stop)) else table[indices]


def _integers(name: str, values: ArrayLike) -> Int64s:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    return array.astype(np.int64)
