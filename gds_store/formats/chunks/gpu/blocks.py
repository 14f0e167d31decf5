"""Chunks that are cut into blocks: Blosc's, bitshuffle's, and LZ4 in HDF5 and in numcodecs.

Each function takes chunks of `nbytes` decoded bytes, and gives those that it has decoded.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gds_store.formats.chunks.gpu import streams
from gds_store.formats.chunks.gpu.lane import Lane, Spans
from gds_store.formats.chunks.gpu.streams import Decompress, has_size
from gds_store.ranges import Int64s

# By the name in the metadata: the number in a frame's flags, and what decodes its streams.
BLOSC_COMPRESSORS: dict[str, tuple[int, Decompress]] = {
    "lz4": (1, streams.lz4),
    "lz4hc": (1, streams.lz4),
    "zlib": (3, streams.zlib),
    "zstd": (4, streams.zstd),
}
_BLOSC_HEADER = np.dtype(
    [("versions", "<u2"), ("flags", "u1"), ("item_bytes", "u1")]
    + [(name, "<u4") for name in ("nbytes", "block_bytes", "stored_bytes")]
)
_SHUFFLED, _COPIED, _BITS_SHUFFLED, _RESERVED, _UNSPLIT = 1, 2, 4, 8, 16
_HDF5_HEADER = np.dtype([("nbytes", ">u8"), ("block_bytes", ">u4")])
# A record takes a size and a byte at least, so no header makes the tables outgrow its chunk.
_RECORD_BYTES = 5


def numcodecs_lz4(lane: Lane, chunks: Spans, nbytes: int) -> Spans:
    chunks = chunks[chunks.sizes > 4]
    chunks = chunks[has_size(lane.peek(chunks.starts, "<u4"), nbytes)]
    target = lane.spans(chunks.owners, nbytes)
    return target[streams.lz4(lane, chunks.inner(4), target)]


def hdf5_lz4(lane: Lane, chunks: Spans, nbytes: int) -> Spans:
    chunks, block_bytes = _after_hdf5_header(lane, chunks, nbytes, nbytes)
    target = lane.spans(chunks.owners, nbytes)
    blocks = _cut(target, block_bytes)
    records = _records(lane, chunks, _counts(blocks, len(chunks)), is_big_endian=True)
    return _without(target, blocks.owners[~_decode(lane, streams.lz4, records, blocks)])


def bitshuffle_lz4(lane: Lane, chunks: Spans, nbytes: int, item_bytes: int) -> Spans:
    """Items past the last multiple of 8 follow the blocks as they are."""
    group_bytes = 8 * item_bytes
    rest_bytes = nbytes % group_bytes
    chunks, block_bytes = _after_hdf5_header(lane, chunks, nbytes, nbytes - rest_bytes)
    fits = (block_bytes % group_bytes == 0) & (nbytes % item_bytes == 0)
    fits &= chunks.sizes >= rest_bytes
    chunks, block_bytes = chunks[fits].inner(0, rest_bytes), block_bytes[fits]

    shuffled, target = (lane.spans(chunks.owners, nbytes) for _ in range(2))
    blocks = _cut(shuffled.inner(0, rest_bytes), block_bytes)
    counts = _counts(blocks, len(chunks))
    records = _records(lane, chunks, counts, is_big_endian=True)
    is_right = streams.lz4(lane, records, blocks)
    _unshuffle_bits(lane, blocks, _moved(blocks, shuffled, target), item_bytes)
    if rest_bytes:
        rests = Spans(chunks.owners, chunks.ends, np.full(len(chunks), rest_bytes))
        lane.copy(rests, target.ends - rest_bytes)
    used = np.bincount(blocks.owners, records.sizes + 4, len(chunks))
    return _without(target, np.r_[blocks.owners[~is_right], np.flatnonzero(used != chunks.sizes)])


def blosc(lane: Lane, chunks: Spans, nbytes: int, compressor: str) -> Spans:
    """A frame whose header names another compressor is left."""
    number, decompress = BLOSC_COMPRESSORS[compressor]
    chunks = chunks[chunks.sizes > _BLOSC_HEADER.itemsize]
    header = lane.peek(chunks.starts, _BLOSC_HEADER)
    is_known = (header["versions"] == 0x0102) & (header["stored_bytes"] == chunks.sizes)
    chunks, header = chunks[is_known], header[is_known]
    flags, block_bytes = header["flags"], header["block_bytes"].astype(np.int64)
    fits = has_size(header["nbytes"], nbytes) & (header["item_bytes"] > 0)
    fits &= (block_bytes > 0) & (block_bytes <= nbytes) & (flags & _RESERVED == 0)

    bodies = chunks.inner(_BLOSC_HEADER.itemsize)
    is_copied = flags & _COPIED > 0
    copied = bodies[fits & is_copied & (bodies.sizes == nbytes)]
    fits &= ~is_copied & (flags >> 5 == number) & (~flags & (_SHUFFLED | _BITS_SHUFFLED) > 0)
    fits &= -(-nbytes // np.maximum(block_bytes, 1)) * (4 + _RECORD_BYTES) <= bodies.sizes
    decoded = _blosc_blocks(lane, chunks[fits], header[fits], nbytes, decompress)
    return Spans.joined([copied, decoded])


def _blosc_blocks(
    lane: Lane, chunks: Spans, header: Any, nbytes: int, decompress: Decompress
) -> Spans:
    shuffled = lane.spans(chunks.owners, nbytes)
    blocks = _cut(shuffled, header["block_bytes"].astype(np.int64))
    frames, header = chunks[blocks.owners], header[blocks.owners]
    flags, item_bytes = header["flags"], header["item_bytes"].astype(np.int64)
    entries = frames.starts + _BLOSC_HEADER.itemsize + 4 * _places(_counts(blocks, len(chunks)))
    chains = frames.inner(lane.peek(entries, "<u4").astype(np.int64))

    # A whole block may have a stream for each byte of an item.
    is_split = (flags & _UNSPLIT == 0) & (blocks.sizes == header["block_bytes"])
    is_split &= (item_bytes <= 16) & (blocks.sizes // item_bytes >= 128)
    splits = np.where(is_split, item_bytes, 1)
    parts = _cut(blocks, blocks.sizes // splits)
    records = _records(lane, chains, _counts(parts, len(blocks)), is_big_endian=False)
    wrong = np.r_[
        parts.owners[~_decode(lane, decompress, records, parts)],
        np.flatnonzero(blocks.sizes % splits),
    ]

    widths = np.where(flags & _SHUFFLED, item_bytes, 1)
    items = blocks.sizes // item_bytes
    by_bits = (flags & _BITS_SHUFFLED > 0) & (items % 8 == 0)
    if not by_bits.any() and (widths == 1).all():
        return _without(shuffled, blocks.owners[wrong])
    target = lane.spans(chunks.owners, nbytes)
    targets, done = _moved(blocks, shuffled, target), by_bits * items * item_bytes
    _unshuffle_bits(lane, blocks[by_bits], targets[by_bits], item_bytes[by_bits])
    rest = done < blocks.sizes
    lane.unshuffle(blocks.inner(done)[rest], (targets + done)[rest], widths[rest])
    return _without(target, blocks.owners[wrong])


def _after_hdf5_header(
    lane: Lane, chunks: Spans, nbytes: int, blocked_bytes: int
) -> tuple[Spans, Int64s]:
    chunks = chunks[chunks.sizes > _HDF5_HEADER.itemsize]
    header, chunks = lane.peek(chunks.starts, _HDF5_HEADER), chunks.inner(_HDF5_HEADER.itemsize)
    block_bytes = header["block_bytes"].astype(np.int64)
    fits = has_size(header["nbytes"], nbytes) & (block_bytes > 0) & (block_bytes < 1 << 31)
    fits &= -(-blocked_bytes // np.maximum(block_bytes, 1)) * _RECORD_BYTES <= chunks.sizes
    return chunks[fits], block_bytes[fits]


def _cut(spans: Spans, step_bytes: Int64s) -> Spans:
    """Pieces of these sizes, of which the last may be short. Their owners are rows of `spans`."""
    counts = -(-spans.sizes // step_bytes)
    rows = np.repeat(np.arange(len(spans)), counts)
    offsets = _places(counts) * step_bytes[rows]
    sizes = np.minimum(step_bytes[rows], spans.sizes[rows] - offsets)
    return Spans(rows, spans.starts[rows] + offsets, sizes)


def _counts(pieces: Spans, rows: int) -> Int64s:
    return np.bincount(pieces.owners, minlength=rows)


def _places(counts: Int64s) -> Int64s:
    """From 0 up to each count."""
    firsts: Int64s = np.repeat(counts.cumsum() - counts, counts)
    return np.arange(len(firsts)) - firsts


def _moved(pieces: Spans, old: Spans, new: Spans) -> Int64s:
    return pieces.starts + (new.starts - old.starts)[pieces.owners]


def _without(spans: Spans, rows: Int64s) -> Spans:
    return spans[np.bincount(rows, minlength=len(spans)) == 0]


def _records(lane: Lane, chains: Spans, counts: Int64s, is_big_endian: bool) -> Spans:
    """So many in each chain, each after its size. One that does not fit has the size -1."""
    columns: list[Any] = [
        chains.starts,
        chains.sizes,
        counts.cumsum() - counts,
        counts,
        int(is_big_endian),
    ]
    rows = np.repeat(np.arange(len(chains)), counts)
    if not len(rows):
        return Spans(rows, rows, rows)
    found = lane.run("find_records", columns, results=2 * len(rows))
    return Spans(rows, found[::2], found[1::2])


def _decode(lane: Lane, decompress: Decompress, records: Spans, target: Spans) -> Any:
    """A record of its target's size is not compressed."""
    is_right = records.sizes == target.sizes
    lane.copy(records[is_right], target.starts[is_right])
    packed = np.flatnonzero(~is_right)
    is_right[packed] = decompress(lane, records[packed], target[packed])
    return is_right


def _unshuffle_bits(lane: Lane, source: Spans, targets: Int64s, item_bytes: Any) -> None:
    columns = [source.starts, targets, source.sizes, item_bytes]
    lane.run("unshuffle_bits", columns, source.sizes // 8)
