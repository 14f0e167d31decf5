"""The decoder that reads chunks into a GPU as they are stored, and decodes them there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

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
# PyTorch cannot have what CuPy's pool keeps, but to free it waits for the whole GPU.
KEPT_BESIDE_PYTORCH_BYTES = 512 << 20


def chunks_at_once(encoding: Encoding, room_bytes: int) -> int:
    """How many chunks can be under way in so much memory."""
    return room_bytes // _scratch_bytes(encoding)


def _scratch_bytes(encoding: Encoding) -> int:
    """Of a chunk as stored, aligned, decompressed and unshuffled; and Zstandard's own space."""
    has_zstd = any(isinstance(step, Zstd) or step == Blosc("zstd") for step in encoding.steps)
    return encoding.nbytes * (4 + 3 * has_zstd)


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
        left: list[Chunk] = []
        streams: list[Any] = []

        def work(lane: Lane, part: Sequence[Chunk]) -> list[Chunk]:
            streams.append(lane.stream)
            return self._decode(lane, batch, part, how, address)

        def decode_part(part: Sequence[Chunk]) -> None:
            try:
                left.extend(on_lane(self._gpu, partial(work, part=part)))
            except DeviceFull:
                if self._is_demanded:
                    raise
                left.extend(part)

        for_each(decode_part, parts, min(len(parts), LANES))
        is_large = len(chunks) > chunks_at_once(encoding, KEPT_BESIDE_PYTORCH_BYTES)
        if is_large and is_instance(dest.flat, "torch", "Tensor"):
            with self._gpu.current():
                for stream in streams:
                    self._gpu.cuda.cupy.get_default_memory_pool().free_all_blocks(stream)
        return left

    def _parts(self, encoding: Encoding, chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
        """Of equal sizes, so that the last is not too small for cuFile."""
        with self._gpu.current():
            pool = self._gpu.cuda.cupy.get_default_memory_pool()
            free_bytes = self._gpu.runtime.memGetInfo()[0] + pool.free_bytes()
        most = max(chunks_at_once(encoding, min(MAX_SCRATCH_BYTES, free_bytes // 2)) // LANES, 1)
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
