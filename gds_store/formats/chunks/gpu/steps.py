"""The steps of an encoding, undone on a GPU."""

from __future__ import annotations

from typing import assert_never

from gds_store.formats.chunks.encoding import (
    CHECKSUM_BYTES,
    BitshuffleLz4,
    Blosc,
    Checksum,
    Crc32c,
    Deflate,
    Fletcher32,
    Lz4,
    Shuffle,
    Step,
    Zstd,
)
from gds_store.formats.chunks.gpu import blocks, checksums, streams
from gds_store.formats.chunks.gpu.lane import Lane, Spans


def unguarded(steps: tuple[Step, ...]) -> str | None:
    """The codec, if any, whose damage is undefined and whose bytes no checksum covers."""
    for step in reversed(steps):
        if isinstance(step, Checksum):
            return None
        if isinstance(step, Zstd) or step == Blosc("zstd"):
            return "Zstandard"
        if isinstance(step, Deflate) or step == Blosc("zlib"):
            return "Deflate"
    return None


def undo(lane: Lane, steps: tuple[Step, ...], chunks: Spans, nbytes: int) -> Spans:
    """The items of those chunks that pass every check. One that fails gets no further step.

    Raises:
        Oversized: One claims more than `nbytes`.
    """
    for index, step in reversed([*enumerate(steps)]):
        added = CHECKSUM_BYTES * sum(isinstance(earlier, Checksum) for earlier in steps[:index])
        chunks = _undo(lane, step, chunks, nbytes + added)
    return chunks[chunks.sizes == nbytes]


def _undo(lane: Lane, step: Step, chunks: Spans, nbytes: int) -> Spans:
    """`nbytes` is what a compression took in."""
    match step:
        case Crc32c() | Fletcher32():
            checksum = checksums.crc32c if isinstance(step, Crc32c) else checksums.fletcher32
            chunks = chunks[chunks.sizes > CHECKSUM_BYTES].inner(0, CHECKSUM_BYTES)
            return chunks[checksum(lane, chunks) == lane.peek(chunks.ends, "<u4")]
        case Shuffle(item_bytes):
            if item_bytes <= 1:
                return chunks
            target = lane.spans(chunks.owners, chunks.sizes)
            lane.unshuffle(chunks, target.starts, item_bytes)
            return target
        case Zstd() | Deflate():
            decompress = streams.zstd
            if isinstance(step, Deflate):
                decompress = streams.zlib if step.framing == "zlib" else streams.gzip
            target = lane.spans(chunks.owners, nbytes)
            return target[decompress(lane, chunks, target)]
        case Lz4(framing):
            decode = blocks.hdf5_lz4 if framing == "hdf5" else blocks.numcodecs_lz4
            return decode(lane, chunks, nbytes)
        case BitshuffleLz4(item_bytes):
            return blocks.bitshuffle_lz4(lane, chunks, nbytes, item_bytes)
        case Blosc(compressor):
            return blocks.blosc(lane, chunks, nbytes, compressor)
        case _:
            assert_never(step)
