"""The stored bytes of chunks, read into a GPU by the store's route, in few transfers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from gds_store.formats.chunks.batch import Batch, Chunk
from gds_store.formats.chunks.gpu.lane import Lane, Spans
from gds_store.paths import StrPath
from gds_store.ranges import Int64s
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store.base import StoreBase
from gds_store.store.handle import Handle
from gds_store.system import PAGE_BYTES

MISSING = -1
_OPEN_FILES = 32

# Of each chunk in a file: its offset, its size and its row.
_Files: TypeAlias = dict[Handle, list[tuple[int, int, int]]]


def fetch(lane: Lane, batch: Batch, chunks: Sequence[Chunk]) -> tuple[Spans, Int64s]:
    """The bytes, whose owners are rows of `chunks`; and each row's `skipped`, or `MISSING`.

    A chunk of a size that no writer makes, or that its file does not hold, is not read.
    """
    most_bytes, skipped = 2 * batch.encoding.nbytes + 4096, np.full(len(chunks), MISSING)
    paths = {row: c.stored for row, c in enumerate(chunks) if isinstance(c.stored, str)}
    missing: set[StrPath] = set()
    found, batch_bytes = [_read_short(lane, batch, paths, most_bytes, missing)], 0
    skipped[found[0].owners] = 0

    rest = [row for row in np.flatnonzero(skipped).tolist() if paths.get(row) not in missing]
    step = _OPEN_FILES if paths else len(chunks)
    for rows in (rest[first : first + step] for first in range(0, len(rest), step)):
        with batch.opened([chunks[row] for row in rows]) as extents:
            files: _Files = defaultdict(list)
            for row, extent in zip(rows, extents, strict=True):
                if extent:
                    skipped[row] = extent.skipped
                    if 0 < extent.nbytes <= min(most_bytes, extent.file.size - extent.offset):
                        files[extent.file].append((extent.offset, extent.nbytes, row))
                        batch_bytes += extent.nbytes
            tuning = batch.file.store.settings.tuning._replace(batch_bytes=batch_bytes)
            found += _read_files(lane, batch.file.store.variant(tuning=tuning), files)
    return Spans.joined(found), skipped


def _read_files(lane: Lane, store: StoreBase, files: _Files) -> list[Spans]:
    """Into one block, in which each file's bytes begin on a page, as suits cuFile."""
    tables = {file: np.array(sorted(table)).T for file, table in files.items()}
    padding_bytes = len(tables) * PAGE_BYTES
    address, memory = lane.empty(padding_bytes + sum(int(t[1].sum()) for t in tables.values()))
    found, reads, end = [], [], address
    for file, (offsets, sizes, rows) in tables.items():
        start = end + -end % PAGE_BYTES
        end = start + int(sizes.sum())
        found.append(Spans(rows, start + sizes.cumsum() - sizes, sizes))
        place = memory.window(start - address, end - start)
        reads.append(partial(file.through(store).read_ranges, offsets, sizes, place))
    for_each(lambda read: read(), reads, min(len(reads), io_depth()))
    return found


def _read_short(
    lane: Lane, batch: Batch, paths: dict[int, str], most_bytes: int, missing: set[StrPath]
) -> Spans:
    """Small objects are opened, read and closed in one call."""
    store, wanted = batch.file.store, [*paths.values()]
    arrays = store.read_short(lane.allocator, wanted, most_bytes, missing) if paths else []
    lane.kept += arrays
    table = [
        (row, a.data.ptr, a.size) for row, a in zip(paths, arrays, strict=True) if a is not None
    ]
    return Spans(*np.array(table, np.int64).reshape(-1, 3).T)
