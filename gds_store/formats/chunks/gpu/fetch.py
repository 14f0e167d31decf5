"""The stored bytes of chunks, read into a GPU by the store's route, in few transfers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gds_store.formats.chunks.batch import Batch, Chunk, Extent
from gds_store.formats.chunks.gpu.lane import Lane, Spans
from gds_store.ranges import Int64s
from gds_store.runtime.workers import for_each, io_depth

MISSING = -1
_OPEN_FILES = 32


def fetch(lane: Lane, batch: Batch, chunks: Sequence[Chunk]) -> tuple[Spans, Int64s]:
    """The bytes, whose owners are rows of `chunks`; and each row's `skipped`, or `MISSING`.

    A chunk of a size that no writer makes, or that its file does not hold, is not read.
    """
    most_bytes, skipped = 2 * batch.encoding.nbytes + 4096, np.full(len(chunks), MISSING)
    paths = {row: c.stored for row, c in enumerate(chunks) if isinstance(c.stored, str)}
    found = [_read_short(lane, batch, paths)]
    skipped[found[0].owners] = 0

    def read_file(extents: dict[int, Extent]) -> None:
        table = sorted((extent.offset, extent.nbytes, row) for row, extent in extents.items())
        offsets, sizes, rows = np.array(table).T
        address, memory = lane.empty(int(sizes.sum()))
        extents[rows[0]].file.read_ranges(offsets, sizes, memory)
        found.append(Spans(rows, address + sizes.cumsum() - sizes, sizes))

    rest, step = np.flatnonzero(skipped).tolist(), _OPEN_FILES if paths else len(chunks)
    for rows in (rest[first : first + step] for first in range(0, len(rest), step)):
        with batch.opened([chunks[row] for row in rows]) as extents:
            files: dict[object, dict[int, Extent]] = defaultdict(dict)
            for row, extent in zip(rows, extents, strict=True):
                if extent:
                    skipped[row] = extent.skipped
                    if 0 < extent.nbytes <= min(most_bytes, extent.file.size - extent.offset):
                        files[extent.file][row] = extent
            for_each(read_file, files.values(), min(len(files), io_depth()))
    return Spans.joined(found), skipped


def _read_short(lane: Lane, batch: Batch, paths: dict[int, str]) -> Spans:
    """Small objects are opened, read and closed in one call."""
    arrays = batch.file.store.read_short(lane.allocator, [*paths.values()]) if paths else []
    lane.kept += arrays
    table = [
        (row, a.data.ptr, a.size) for row, a in zip(paths, arrays, strict=True) if a is not None
    ]
    return Spans(*np.array(table, np.int64).reshape(-1, 3).T)
