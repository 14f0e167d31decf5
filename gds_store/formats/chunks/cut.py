"""An index, cut at the edges of a grid of chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np

from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.index import Move, Picks, part_of
from gds_store.formats.arrays.selection import Axis, strides_of
from gds_store.formats.chunks.batch import Box, Chunk
from gds_store.formats.chunks.encoding import Encoding
from gds_store.ranges import Int64s

# A cell's coordinates, and the offset and the axes of its source and its target, as far as known.
_Partial: TypeAlias = tuple[tuple[int, ...], int, tuple[Axis, ...], int, tuple[Axis, ...]]


class _Group(NamedTuple):
    """The places of an axis of the result that lead into one cell.

    Attributes:
        cell: Its coordinates in the grid on the axes that are moved, and 0 on the others.
        within: The first item's coordinates in the cell, likewise.
        table: What each place adds to those, unless that is the move's step.
    """

    places: range | Int64s
    cell: tuple[int, ...]
    within: Sequence[int]
    table: Int64s | None = None


class Cut:
    """The items that an index selects, by the cells of this shape in which they lie."""

    def __init__(self, picks: Picks, shape: tuple[int, ...]) -> None:
        self._picks, self._shape = picks, shape
        moved = [move.moved.tolist() for move in picks.moves]
        self._moved = [[axis for axis, is_so in enumerate(each) if is_so] for each in moved]
        self._still = sorted(set(range(len(shape))).difference(*self._moved))
        first = picks.first.tolist()
        self._groups = [
            _by_steps(move, first, axes, shape)
            if move.table is None
            else _by_table(move.table + picks.first, axes, shape)
            for move, axes in zip(picks.moves, self._moved, strict=True)
        ]
        self._base = _group(range(1), first, self._still, shape)

    def __len__(self) -> int:
        return math.prod(map(len, self._groups))

    def items_in_cells(self, bounds: tuple[int, ...]) -> int:
        """How many items an array of that shape has in the cells that are touched."""
        shape = self._shape
        return math.prod(
            sum(
                math.prod([min(shape[i], bounds[i] - group.cell[i] * shape[i]) for i in axes])
                for group in groups
            )
            for axes, groups in zip(
                [self._still, *self._moved], [[self._base], *self._groups], strict=True
            )
        )

    def chunks(self, encoding: Encoding, dest: Destination) -> Iterator[Chunk]:
        """Where they are stored is left open."""
        strides = _strides_of_chunk(encoding)
        levels = [
            [(g.cell, *_source(g, move, strides), *_target(g, stride)) for g in groups]
            for move, groups, stride in zip(
                self._picks.moves, self._groups, self._strides_in(dest), strict=True
            )
        ]

        start = _dot(self._base.within, strides)
        found: Iterator[_Partial] = iter([(self._base.cell, start, (), dest.start, ())])
        for level in levels:
            found = _extended(found, level)
        return (Chunk(cell, None, Box(s, of), Box(t, to)) for cell, s, of, t, to in found)

    def parts(self, dest: Destination) -> Iterator[tuple[Picks, Box]]:
        """The items of each cell, and their places."""
        strides = self._strides_in(dest)
        for groups in product(*self._groups):
            picks, targets = self._picks, [*map(_target, groups, strides)]
            for axis, group in enumerate(groups):
                picks = picks.only(axis, group.places)
            start = dest.start + sum(offset for offset, _ in targets)
            yield picks, Box(start, tuple(axis for _, axis in targets))

    def slabs(
        self, dest: Destination, nbytes: int, axis: int = 0
    ) -> Iterator[tuple[Picks, Destination]]:
        """Parts of about so many bytes that share no cell, as far as the index allows."""
        picks, lengths = self._picks, self._picks.lengths
        total_bytes = math.prod(lengths) * dest.dtype.itemsize
        if total_bytes <= 2 * nbytes or axis == len(lengths):
            yield picks, dest
        elif picks.moves[axis].table is not None:
            yield from self.slabs(dest, nbytes, axis + 1)
        else:
            first, least = 0, nbytes * lengths[axis] / total_bytes
            for end in (group.places[-1] + 1 for group in self._groups[axis]):
                if end - first >= least or end == lengths[axis]:
                    cut = Cut(picks.only(axis, range(first, end)), self._shape)
                    place = part_of(dest, lengths, axis, first, end - first)
                    yield from cut.slabs(place, nbytes, axis + 1)
                    first = end

    def _strides_in(self, dest: Destination) -> Sequence[int]:
        lengths = self._picks.lengths
        return (dest.strides or strides_of(lengths, dest.dtype.itemsize))[: len(lengths)]


def counts_of(shape: tuple[int, ...], chunk: tuple[int, ...]) -> list[int]:
    """How many chunks lie along each axis."""
    return [-(-length // step) for length, step in zip(shape, chunk, strict=True)]


def numbers_of(picks: Picks, chunk: tuple[int, ...], counts: Sequence[int]) -> Int64s:
    """The chunks that an index touches, each once, as numbers in C order. It has no loop."""
    weights = np.array(strides_of(counts, 1))
    base = picks.first // chunk @ weights
    numbers = np.array([base])
    for length, step, table in picks.moves:
        if table is not None:
            cells = (picks.first + table) // chunk
        elif (abs(step) >= chunk).any():
            cells = (picks.first + np.outer(np.arange(length), step)) // chunk
        else:
            first, last = picks.first // chunk, (picks.first + (length - 1) * step) // chunk
            cells = first + np.outer(np.arange(abs(last - first).max() + 1), np.sign(step))
        keys = np.sort(cells @ weights - base)
        keys = keys[np.append(True, keys[1:] != keys[:-1])]  # np.unique would import numpy.ma now.
        numbers = np.add.outer(numbers, keys).reshape(-1)
    return numbers


def _extended(
    found: Iterator[_Partial], level: list[tuple[tuple[int, ...], int, Axis, int, Axis]]
) -> Iterator[_Partial]:
    for cell, source, source_axes, target, target_axes in found:
        for more, ahead, of, further, to in level:
            at = (*map(add, cell, more),)
            yield at, source + ahead, (*source_axes, of), target + further, (*target_axes, to)


def _group(
    places: range | Int64s, point: Sequence[int], axes: list[int], shape: tuple[int, ...]
) -> _Group:
    cell, within = [0] * len(shape), [0] * len(shape)
    for axis in axes:
        cell[axis], within[axis] = divmod(point[axis], shape[axis])
    return _Group(places, tuple(cell), within)


def _by_steps(
    move: Move, first: list[int], axes: list[int], shape: tuple[int, ...]
) -> list[_Group]:
    if not axes:
        return [_group(range(move.length), first, axes, shape)]
    (axis,), point, groups, start = axes, [*first], [], 0
    step = move.step.item(axis)
    while start < move.length:
        within = point[axis] % shape[axis]
        room = within if step < 0 else shape[axis] - 1 - within
        count = min(room // abs(step) + 1, move.length - start)
        groups.append(_group(range(start, start + count), point, axes, shape))
        start, point[axis] = start + count, point[axis] + count * step
    return groups


def _by_table(points: Int64s, axes: list[int], shape: tuple[int, ...]) -> list[_Group]:
    cells = points // shape
    order = np.lexsort(cells.T[::-1])
    cells, points = cells[order], points[order]
    starts = np.flatnonzero(np.append(True, (cells[1:] != cells[:-1]).any(axis=1)))
    spans, groups = pairwise([*starts.tolist(), len(order)]), []
    firsts = zip(order[starts].tolist(), points[starts].tolist(), strict=True)
    for (start, end), (place, point) in zip(spans, firsts, strict=True):
        if end - start == 1:
            groups.append(_group(range(place, place + 1), point, axes, shape))
        else:
            group = _group(order[start:end], point, axes, shape)
            groups.append(group._replace(table=points[start:end] - points[start]))
    return groups


def _strides_of_chunk(encoding: Encoding) -> list[int]:
    strides = strides_of([encoding.shape[i] for i in encoding.order], encoding.dtype.itemsize)
    return [strides[encoding.order.index(axis)] for axis in range(len(strides))]


def _dot(coordinates: Sequence[int], strides: Sequence[int]) -> int:
    return sum(at * stride for at, stride in zip(coordinates, strides, strict=True))


def _source(group: _Group, move: Move, strides: list[int]) -> tuple[int, Axis]:
    offset, count = _dot(group.within, strides), len(group.places)
    if group.table is not None:
        return offset, Axis(count, table=group.table @ strides)
    return offset, Axis(count, _dot(move.step.tolist(), strides) if count > 1 else 0)


def _target(group: _Group, stride: int) -> tuple[int, Axis]:
    places = group.places
    first, count = int(places[0]), len(places)
    if places[-1] - first < count:
        return first * stride, Axis(count, stride if count > 1 else 0)
    return 0, Axis(count, table=np.asarray(places) * stride)
