"""The decoder that reads chunks into a GPU as they are stored, and decodes them there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from gds_store.errors import DeviceFull, FormatError
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.chunks.batch import Batch, Chunk
from gds_store.formats.chunks.encoding import Blosc, Encoding, Zstd
from gds_store.formats.chunks.gpu.fetch import MISSING, fetch
from gds_store.formats.chunks.gpu.items import Conversion, Move, conversion, place
from gds_store.formats.chunks.gpu.lane import Lane, on_lane
from gds_store.formats.chunks.gpu.steps import undo, unguarded
from gds_store.formats.chunks.gpu.streams import Oversized
from gds_store.memory.borrow import borrow, is_instance
from gds_store.memory.cuda import Gpu
from gds_store.runtime.workers import for_each

# While one lane reads, the others decode.
LANES = 3
# Of all lanes, and at most half of what is free. nvCOMP is quick only on many chunks at once.
MAX_SCRATCH_BYTES = 8 << 30
# For the sake of the lanes, a read is cut into no parts of fewer stored bytes than this.
MIN_PART_BYTES = 16 << 20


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
        how = conversion(encoding.dtype, encoding.scaling)
        if not how or not chunks:
            return list(chunks)
        memory = borrow(dest.flat, writable=True)
        memory.wait()
        address = memory.regions[0].views[0].address  # type: ignore[union-attr]
        parts = self._parts(encoding, chunks)
        # PyTorch cannot have what CuPy's pool keeps.
        frees = is_instance(dest.flat, "torch", "Tensor") and len(parts) > 1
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
        known = (chunk.stored for chunk in chunks if chunk.stored)
        stored_bytes = sum(encoding.nbytes if isinstance(s, str) else s.nbytes for s in known)
        for_lanes = min(LANES, stored_bytes // MIN_PART_BYTES, len(chunks))
        count = max(-(-len(chunks) // most), for_lanes)
        return [
            chunks[len(chunks) * i // count : len(chunks) * (i + 1) // count] for i in range(count)
        ]

    def _decode(
        self, lane: Lane, batch: Batch, chunks: Sequence[Chunk], how: Conversion, address: int
    ) -> list[Chunk]:
        encoding = batch.encoding
        stored, skipped = fetch(lane, batch, chunks)
        sources = np.where(skipped == MISSING, 0, -1)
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
