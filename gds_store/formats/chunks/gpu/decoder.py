"""The decoder that reads chunks into a GPU as they are stored, and decodes them there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from gds_store.errors import DeviceFull, FormatError
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.chunks.batch import Batch, Chunk, Extent
from gds_store.formats.chunks.encoding import Blosc, Encoding, Zstd
from gds_store.formats.chunks.gpu.items import Conversion, Move, conversion, place
from gds_store.formats.chunks.gpu.lane import Lane, Spans, on_lane
from gds_store.formats.chunks.gpu.steps import undo, unguarded
from gds_store.formats.chunks.gpu.streams import Oversized
from gds_store.memory.borrow import borrow, is_instance
from gds_store.memory.cuda import Gpu
from gds_store.ranges import Int64s
from gds_store.runtime.workers import for_each, io_depth

# While one lane reads, the others decode.
LANES = 3
# Of all lanes, and at most half of what is free. nvCOMP is quick only on many chunks at once.
MAX_SCRATCH_BYTES = 8 << 30
# A read is not cut into parts smaller than this for the sake of the lanes.
MIN_PART_BYTES = 32 << 20
_OPEN_FILES = 32


class GpuDecoder:
    """A `Decoder` for results on a GPU.

    Args:
        is_demanded: The user trusts the chunks. Otherwise the host gets those that have skipped
            their checksum, and those for which the GPU has no room.
    """

    def __init__(self, gpu: Gpu, *, is_demanded: bool) -> None:
        self._gpu, self._is_demanded = gpu, is_demanded

    def decode(self, batch: Batch, dest: Destination) -> list[Chunk]:
        encoding, chunks = batch.encoding, batch.chunks
        by_torch = is_instance(dest.flat, "torch", "Tensor")
        how = conversion(encoding.dtype, dest.dtype, encoding.scaling, by_torch=by_torch)
        if not how or not chunks:
            return list(chunks)
        memory = borrow(dest.flat, writable=True)
        memory.wait()
        address = memory.regions[0].views[0].address  # type: ignore[union-attr]
        parts = self._parts(encoding, chunks)
        # PyTorch cannot have what CuPy's pool keeps.
        frees = by_torch and len(parts) > 1
        left: list[Chunk] = []

        def decode_part(part: Sequence[Chunk]) -> None:
            work = partial(self._decode, batch=batch, chunks=part, how=how, address=address)
            try:
                left.extend(on_lane(self._gpu, work, frees=frees))
            except DeviceFull:
                if self._is_demanded:
                    raise
                left.extend(part)

        for_each(decode_part, parts, min(len(parts), LANES))
        return left

    def _parts(self, encoding: Encoding, chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
        """Of equal sizes, so that the last is not too small for cuFile."""
        with self._gpu.current():
            pool = self._gpu.cuda.cupy.get_default_memory_pool()
            free_bytes = self._gpu.runtime.memGetInfo()[0] + pool.free_bytes()
        # A chunk as stored, aligned, decompressed and unshuffled; and Zstandard's own space.
        has_zstd = any(isinstance(s, Zstd) or s == Blosc("zstd") for s in encoding.steps)
        chunk_bytes = encoding.nbytes * (4 + 3 * has_zstd)
        most = max(min(MAX_SCRATCH_BYTES, free_bytes // 2) // LANES // chunk_bytes, 1)
        for_lanes = min(LANES, len(chunks) * encoding.nbytes // MIN_PART_BYTES, len(chunks))
        count = max(-(-len(chunks) // most), for_lanes)
        return [
            chunks[len(chunks) * i // count : len(chunks) * (i + 1) // count] for i in range(count)
        ]

    def _decode(
        self, lane: Lane, batch: Batch, chunks: Sequence[Chunk], how: Conversion, address: int
    ) -> list[Chunk]:
        encoding = batch.encoding
        stored, skipped = _read(lane, batch, chunks)
        sources = np.where(skipped < 0, 0, -1)
        for mask in set(skipped[stored.owners].tolist()):
            steps, some = encoding.taken(mask), stored[skipped[stored.owners] == mask]
            if unguarded(steps) and not self._is_demanded:
                continue
            try:
                decoded = undo(lane, steps, some, encoding.nbytes)
            except Oversized as claim:
                cause = (
                    f"a chunk claims {claim} bytes, but the array's chunks have {encoding.nbytes}"
                )
                raise FormatError(cause, path=batch.file.path) from None
            sources[decoded.owners] = decoded.starts

        moves, left = [], []
        for chunk, source in zip(chunks, sources.tolist(), strict=True):
            if source < 0:
                left.append(chunk)
                continue
            origin, target = source and source + chunk.source.offset, address + chunk.target.offset
            moves.append(Move(origin, chunk.source.axes, target, chunk.target.axes))
        place(lane, how, moves, encoding.fill)
        return left


def _read(lane: Lane, batch: Batch, chunks: Sequence[Chunk]) -> tuple[Spans, Int64s]:
    """The stored bytes, by a transfer for each file; and each chunk's `skipped`, -1 if missing."""
    skipped = np.full(len(chunks), -1)
    found: list[Spans] = []

    def is_plausible(extent: Extent) -> bool:
        most_bytes = min(2 * batch.encoding.nbytes + 4096, extent.file.size - extent.offset)
        return 0 < extent.nbytes <= most_bytes

    def read_file(extents: list[tuple[int, Extent]]) -> None:
        extents.sort(key=lambda pair: pair[1].offset)
        rows, offsets, sizes = np.array([(i, e.offset, e.nbytes) for i, e in extents]).T
        address, memory = lane.empty(int(sizes.sum()))
        extents[0][1].file.read_ranges(offsets, sizes, memory)
        found.append(Spans(rows, address + sizes.cumsum() - sizes, sizes))

    step = _OPEN_FILES if any(isinstance(chunk.stored, str) for chunk in chunks) else len(chunks)
    for first in range(0, len(chunks), step):
        with batch.opened(chunks[first : first + step]) as extents:
            files = defaultdict(list)
            for row, extent in enumerate(extents, first):
                if extent:
                    skipped[row] = extent.skipped
                    if is_plausible(extent):
                        files[id(extent.file)].append((row, extent))
            for_each(read_file, files.values(), min(len(files), io_depth()))
    return Spans.joined(found), skipped
