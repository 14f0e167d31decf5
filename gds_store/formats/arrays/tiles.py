"""A selection from an array that lies in tiles, as selections from those tiles."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from gds_store.formats.arrays.entry import ArrayEntry, Tiles
from gds_store.formats.arrays.selection import Axis, Selection, strides_in, strides_of
from gds_store.formats.headers import Stored


def split(
    whole: Stored, tiles: Tiles, selection: Selection
) -> Iterator[tuple[ArrayEntry, Selection, list[int]]]:
    """Each tile's part of the selection, and the place on each axis at which that part begins."""
    if not selection.nbytes:
        return
    item_bytes, shape = whole.dtype.itemsize, whole.shape
    strides = strides_of(shape, item_bytes)
    first = [selection.offset // s % length for s, length in zip(strides, shape, strict=True)]
    # For each of the array's axes that a slice moves along: the selection's axis, and its step.
    slices: dict[int, tuple[int, int]] = {}
    listing, points = None, np.zeros((0, len(shape)), np.int64)
    for number, (length, step, table) in enumerate(selection.axes):
        if table is not None:
            listing = number
            points = np.column_stack(np.unravel_index(table // item_bytes, shape)) + first
        elif length > 1:
            along = next(i for i, stride in enumerate(strides) if stride <= abs(step))
            slices[along] = number, step // strides[along]
    others = [along for along in range(len(shape)) if along not in slices]

    for corner, tile in tiles.parts:
        sizes, steps = tile.stored.shape, strides_in(tile.stored)
        offset, axes, places = tile.stored.offset, list(selection.axes), [0] * len(selection.axes)
        for along, (number, step) in slices.items():
            at = first[along] - corner[along]
            inside = _places_inside(at, step, axes[number].length, sizes[along])
            axes[number], places[number] = Axis(len(inside), step * steps[along]), inside.start
            offset += (at + inside.start * step) * steps[along]
        if not all(axis.length for axis in axes):
            continue
        if listing is None:
            if all(0 <= first[i] - corner[i] < sizes[i] for i in others):
                offset += sum((first[i] - corner[i]) * steps[i] for i in others)
                yield tile, _selection(offset, axes, whole), places
            continue
        within = (points - corner)[:, others]
        hits = np.flatnonzero(((within >= 0) & (within < np.take(sizes, others))).all(axis=1))
        starts = np.flatnonzero(np.diff(hits, prepend=-2) > 1).tolist()
        offsets = within[hits] @ np.take(steps, others)
        for start, end in pairwise([*starts, len(hits)]):
            axes[listing] = Axis(end - start, table=offsets[start:end])
            places[listing] = int(hits[start])
            yield tile, _selection(offset, axes, whole), list(places)


def _places_inside(first: int, step: int, count: int, size: int) -> range:
    """Those `i` below `count` for which `first + i * step` is in `range(size)`."""
    if step < 0:
        first, step = size - 1 - first, -step
    return range(max(0, -(first // step)), min(count, -((first - size) // step)))


def _selection(offset: int, axes: list[Axis], whole: Stored) -> Selection:
    return Selection(offset, tuple(axes), whole.dtype, tuple(axis.length for axis in axes))
