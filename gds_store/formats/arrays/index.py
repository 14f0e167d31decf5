"""An index as coordinates, for arrays whose items lie in several pieces."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.selection import (
    Axis,
    Selection,
    outer_terms,
    select,
    strides_in,
    strides_of,
)
from gds_store.formats.headers import Stored
from gds_store.memory.borrow import borrow
from gds_store.ranges import Int64s


class Move(NamedTuple):
    """An axis of the result. Its place `i` adds `i * step` to the coordinates, or `table[i]`."""

    length: int
    step: Int64s
    table: Int64s | None

    @property
    def moved(self) -> Any:
        """For each of the array's axes, whether this one changes its coordinate."""
        return self.step != 0 if self.table is None else self.table.any(axis=0)


class Picks(NamedTuple):
    """The items that an index selects: a `Selection` with coordinates for offsets."""

    first: Int64s
    moves: tuple[Move, ...]
    shape: tuple[int, ...]

    @staticmethod
    def of(shape: tuple[int, ...], index: Any) -> Picks:
        """Raises `IndexError` where NumPy would."""
        if not shape:
            return Picks(np.zeros(0, np.int64), (), ())
        units = np.eye(len(shape), dtype=int).tolist()
        each = [select(Stored(0, np.dtype("u1"), shape, strides=(*u,)), index) for u in units]
        moves = []
        for axes in zip(*(selection.axes for selection in each), strict=True):
            table = None if axes[0].table is None else np.column_stack([a.offsets() for a in axes])
            moves.append(Move(axes[0].length, np.array([axis.step for axis in axes]), table))
        return Picks(np.array([s.offset for s in each]), tuple(moves), each[0].shape)

    @staticmethod
    def outer(shape: tuple[int, ...], index: Any) -> Picks:
        """As `of`, but each index array picks along its own axis, as a slice does."""
        first, moves = np.zeros(len(shape), np.int64), []
        units = np.eye(len(shape), dtype=np.int64)
        for axis, (term, unit) in enumerate(zip(outer_terms(shape, index), units, strict=True)):
            if isinstance(term, int):
                first[axis] = term % shape[axis]
            elif isinstance(term, slice):
                chosen = range(shape[axis])[term]
                first[axis] = chosen.start
                moves.append(Move(len(chosen), unit * (chosen.step if chosen[1:] else 1), None))
            else:
                moves.append(Move(len(term), 0 * unit, np.outer(term, unit)))
        return Picks(first, tuple(moves), tuple(move.length for move in moves))

    @property
    def lengths(self) -> list[int]:
        return [move.length for move in self.moves]

    def bounds(self) -> tuple[Int64s, Int64s]:
        """The least and the greatest coordinates of the items."""
        low = high = self.first
        for length, step, table in self.moves:
            ends = np.outer([0, length - 1], step) if table is None else table
            low, high = low + ends.min(axis=0), high + ends.max(axis=0)
        return low, high

    def selection(self, stored: Stored, origin: Int64s | int = 0) -> Selection:
        """In a piece of the array, which begins at those coordinates."""
        strides = np.array(strides_in(stored), np.int64)
        axes = [
            Axis(length, int(step @ strides), None if table is None else table @ strides)
            for length, step, table in self.moves
        ]
        offset = stored.offset + int((self.first - origin) @ strides)
        return Selection(offset, tuple(axes), stored.dtype, tuple(self.lengths))

    def groups(
        self, axis: int, edges: Sequence[Int64s], weights: Int64s
    ) -> list[tuple[int, range | Int64s]]:
        """The places of an axis of the result, by the cell of a grid into which they lead.

        Cells begin at the `edges` of each of the array's axes. A group's key is the sum of its
        cell's numbers by `weights`, over the axes that this one moves.
        """
        length, step, table = move = self.moves[axis]
        if table is not None:
            return list(_grouped(self.keys(self.first + table, move.moved, edges, weights)))
        cuts = [np.zeros(1, np.int64)]
        for moved in np.flatnonzero(step).tolist():
            ends = self.first[moved], self.first[moved] + (length - 1) * step[moved]
            low, high = edges[moved].searchsorted(sorted(ends), "right")
            ahead = edges[moved][low:high] - ends[0]
            cuts.append(-(-ahead // step[moved]) if step[moved] > 0 else ahead // step[moved] + 1)
        starts = np.sort(np.concatenate(cuts))
        starts = starts[np.diff(starts, prepend=-1) > 0]  # np.unique would import numpy.ma now.
        keys = self.keys(self.first + np.outer(starts, step), move.moved, edges, weights).tolist()
        return list(zip(keys, starmap(range, pairwise([*starts.tolist(), length])), strict=True))

    @staticmethod
    def keys(points: Int64s, axes: Any, edges: Sequence[Int64s], weights: Int64s) -> Int64s:
        keys = np.zeros(len(points), np.int64)
        for axis in np.flatnonzero(axes).tolist():
            keys += (edges[axis].searchsorted(points[:, axis], "right") - 1) * weights[axis]
        return keys

    def only(self, axis: int, places: range | Int64s) -> Picks:
        """Along an axis that has no table, the places must follow one another."""
        _, step, table = self.moves[axis]
        move = Move(len(places), step, None if table is None else table[places])
        moves = (*self.moves[:axis], move, *self.moves[axis + 1 :])
        return Picks(self.first + places[0] * step, moves, tuple(move.length for move in moves))


def _grouped(keys: Int64s) -> Iterator[tuple[int, Int64s]]:
    """Each key, and the places that have it, in order."""
    order = keys.argsort(kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield int(keys[places[0]]), places


def part_of(
    dest: Destination, lengths: list[int], axis: int, first: int, count: int
) -> Destination:
    """Of a place for a result of these lengths, so many places along one axis."""
    strides = dest.strides or strides_of(lengths, dest.dtype.itemsize)
    if dest.strides or math.prod(lengths[:axis]) > 1:
        return dest._replace(strides=strides, start=dest.start + first * strides[axis])
    memory = borrow(dest.flat, writable=True)
    return Destination(memory.stretches([first * strides[axis]], count * strides[axis]), dest.dtype)
