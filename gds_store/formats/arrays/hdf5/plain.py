"""Reads of just the selected bytes from chunks that have no filter, straight into place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.hdf5.index import MISSING, ChunkIndex, Grid
from gds_store.formats.arrays.index import Picks
from gds_store.formats.arrays.read import FEW_RUNS, Read, must_go_direct
from gds_store.formats.arrays.selection import strides_of
from gds_store.formats.chunks.cut import counts_of, numbers_of
from gds_store.formats.headers import Stored
from gds_store.store.handle import Handle

# A range costs about as much as reading so many bytes more.
_RANGE_BYTES = 2048


def reads_of(
    file: Handle,
    stored: Stored,
    index: ChunkIndex,
    picks: Picks,
    dest: Destination,
    by_gpu: Callable[[int], bool],
) -> list[Read]:
    """As `Layout.reads`."""
    chunk, item_bytes = index.chunk, stored.dtype.itemsize
    numbers, selection = numbers_of(picks, chunk, index.counts), picks.selection(stored)
    touched_bytes, run_bytes = len(numbers) * math.prod(chunk) * item_bytes, item_bytes
    cut_axis, granule_bytes = _granule(stored, chunk)
    has_decoder, is_rearranged = by_gpu(len(numbers)), dest.dtype != stored.dtype or dest.strides
    if has_decoder and (is_rearranged or (cut_axis and 2 * selection.nbytes > touched_bytes)):
        return []
    for axis in reversed([axis for axis in selection.axes if axis.length > 1]):
        if axis.step != run_bytes:
            break
        run_bytes *= axis.length
    runs = selection.nbytes // min(run_bytes, granule_bytes)
    is_crowded = runs > max(FEW_RUNS, touched_bytes // _RANGE_BYTES)
    if is_crowded and (has_decoder or not must_go_direct(file, dest)):
        return []
    if not (grid := index.find(file, numbers)) or (grid.rows(numbers) == MISSING).any():
        return []
    return [Read(ArrayEntry(_Unchunked(file, stored, chunk, grid), stored), selection, dest)]


def _granule(stored: Stored, chunk: tuple[int, ...]) -> tuple[int, int]:
    """The last axis that chunks cut, and the bytes that they keep together from there on."""
    axis = max((i for i, n in enumerate(stored.shape) if chunk[i] != n), default=0)
    return axis, math.prod(chunk[axis:]) * stored.dtype.itemsize


class _Unchunked(Handle):
    """The plain chunks of an array, as if they were a file that holds it in C order."""

    def __init__(self, file: Handle, stored: Stored, chunk: tuple[int, ...], grid: Grid) -> None:
        vars(self).update(vars(file))
        self._stored, self._chunk, self._grid = stored, chunk, grid

    def read_ranges(self, offsets: Any, sizes: Any, out: object) -> None:
        shape, chunk, grid = self._stored.shape, self._chunk, self._grid
        axis, granule_bytes = _granule(self._stored, chunk)
        weights = strides_of(counts_of(shape, chunk), 1)
        step_bytes = granule_bytes // chunk[axis]
        line_bytes = shape[axis] * step_bytes
        # The array is lines, which each chunk crosses in one granule. Ranges are cut at those.
        starts, per_line = np.asarray(offsets), -(-shape[axis] // chunk[axis])
        ends = starts + sizes
        first, last = (
            at // line_bytes * per_line + at % line_bytes // granule_bytes
            for at in (starts, ends - 1)
        )
        owners = np.repeat(np.arange(len(starts)), counts := last - first + 1)
        granules = np.arange(len(owners)) + (first - counts.cumsum() + counts)[owners]
        lines, across = np.divmod(granules, per_line)
        low = lines * line_bytes + across * granule_bytes
        high = np.minimum(low + granule_bytes, (lines + 1) * line_bytes)
        begin, end = np.maximum(low, starts[owners]), np.minimum(high, ends[owners])
        numbers, within = across * weights[axis], begin - low
        strides = strides_of(chunk, self._stored.dtype.itemsize)
        for outer in reversed(range(axis)):
            lines, coordinate = np.divmod(lines, shape[outer])
            numbers += coordinate // chunk[outer] * weights[outer]
            within += coordinate % chunk[outer] * strides[outer]
        # Gaps that are read along may reach chunks that are not known. Any bytes will do there.
        found = grid.offsets[np.maximum(grid.rows(numbers), 0)]
        super().read_ranges(found + within, end - begin, out)
