"""A selection from an array that lies in tiles, as selections from those tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from gds_store.formats.arrays.entry import ArrayEntry, Point, Tiles
from gds_store.formats.arrays.selection import Axis, Selection, strides_in, strides_of
from gds_store.formats.headers import Stored
from gds_store.ranges import Int64s


class _Run(NamedTuple):
    """Neighbouring places of a selection's axis, from `place` on, as an axis in one tile."""

    place: int
    axis: Axis
    offset: int


def split(
    whole: Stored, tiles: Tiles, selection: Selection
) -> Iterator[tuple[ArrayEntry, Selection, list[int]]]:
    """Each tile's part of the selection, and the place on each axis at which that part begins."""
    if not selection.nbytes:
        return
    item_bytes, shape = whole.dtype.itemsize, whole.shape
    strides = strides_of(shape, item_bytes)
    first = [selection.offset // s % length for s, length in zip(strides, shape, strict=True)]
    # Each axis of the selection moves along axes of the array that no other one does.
    fixed = set(range(len(shape)))
    cutters: list[Callable[[Point, Point, Point], list[_Run]]] = []
    for length, step, table in selection.axes:
        if table is not None:
            points = np.column_stack(
                np.unravel_index((selection.offset + table) // item_bytes, shape)
            )
            moved = np.flatnonzero((points != first).any(axis=0)).tolist()
            cutters.append(partial(_runs_of_points, points[:, moved], moved))
            fixed -= {*moved}
        elif length > 1:
            along = next(i for i, stride in enumerate(strides) if stride <= abs(step))
            count, coordinate = step // strides[along], first[along]
            cutters.append(partial(_runs_of_slice, along, coordinate, count, length))
            fixed.remove(along)
        else:
            cutters.append(lambda *tile: [_Run(0, Axis(1), 0)])

    for corner, tile in tiles.parts:
        sizes, steps = tile.stored.shape, strides_in(tile.stored)
        if not all(0 <= first[i] - corner[i] < sizes[i] for i in fixed):
            continue
        start = tile.stored.offset + sum((first[i] - corner[i]) * steps[i] for i in fixed)
        for runs in product(*(cut(corner, sizes, steps) for cut in cutters)):
            offset, axes = start + sum(run.offset for run in runs), tuple(r.axis for r in runs)
            part = Selection(offset, axes, whole.dtype, tuple(axis.length for axis in axes))
            yield tile, part, [run.place for run in runs]


def _runs_of_slice(
    along: int, first: int, step: int, length: int, corner: Point, sizes: Point, strides: Point
) -> list[_Run]:
    at, size = first - corner[along], sizes[along]
    mirrored, pace = at if step > 0 else size - 1 - at, abs(step)
    inside = range(max(0, -(mirrored // pace)), min(length, -((mirrored - size) // pace)))
    offset = (at + inside.start * step) * strides[along]
    return [_Run(inside.start, Axis(len(inside), step * strides[along]), offset)] if inside else []


def _runs_of_points(
    points: Int64s, moved: list[int], corner: Point, sizes: Point, strides: Point
) -> list[_Run]:
    low, size, stride = (np.array(each, np.int64)[moved] for each in (corner, sizes, strides))
    hits = np.flatnonzero(((points >= low) & (points < low + size)).all(axis=1))
    offsets = (points[hits] - low) @ stride
    starts = np.flatnonzero(np.diff(hits, prepend=-2) > 1).tolist()
    return [
        _Run(int(hits[start]), Axis(end - start, table=offsets[start:end]), 0)
        for start, end in pairwise([*starts, len(hits)])
    ]
