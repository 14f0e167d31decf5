"""Compressed streams in their frames, around nvCOMP, which checks neither frame nor checksum.

Each function decodes sources into targets, and says for each whether all was as it should be.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gds_store.formats.chunks.gpu import checksums
from gds_store.formats.chunks.gpu.lane import Lane, Spans
from gds_store.formats.chunks.gpu.nvcomp import decompress

Decompress: TypeAlias = Callable[[Lane, Spans, Spans], Any]

_ZSTD_MAGIC = 0xFD2F_B528
_MAX_WINDOW_LOG = 27


class Oversized(Exception):
    """The error for a header that claims more bytes than its chunk has."""


def has_size(claimed: Any, expected: Any) -> Any:
    """Raises `Oversized` with the first claim that is too large."""
    if (is_over := claimed > np.asarray(expected, np.uint64)).any():
        raise Oversized(int(claimed[is_over][0]))
    return claimed == expected


def lz4(lane: Lane, source: Spans, target: Spans) -> Any:
    return decompress(lane, "LZ4", source, target)


def zlib(lane: Lane, source: Spans, target: Spans) -> Any:
    rows = np.flatnonzero(source.sizes > 6)
    header = lane.peek(source.starts[rows], ">u2")
    # Deflate, a window of at most 32 KiB, and no dictionary.
    rows = rows[(header & 0x8F20 == 0x0800) & (header % 31 == 0)]
    rows = rows[decompress(lane, "Deflate", source[rows].inner(2, 4), target[rows])]
    stated = lane.peek(source.ends[rows] - 4, ">u4")
    return _mask(source, rows[checksums.adler32(lane, target[rows]) == stated])


def gzip(lane: Lane, source: Spans, target: Spans) -> Any:
    """One member, without a name or other fields."""
    rows = np.flatnonzero(source.sizes > 18)
    rows = rows[lane.peek(source.starts[rows], ">u4") == 0x1F8B_0800]
    trailer = lane.peek(source.ends[rows] - 8, [("crc", "<u4"), ("nbytes", "<u4")])
    fits = trailer["nbytes"] == target.sizes[rows]
    rows, stated = rows[fits], trailer["crc"][fits]
    made = decompress(lane, "Deflate", source[rows].inner(10, 8), target[rows])
    rows, stated = rows[made], stated[made]
    return _mask(source, rows[checksums.crc32(lane, target[rows]) == stated])


def zstd(lane: Lane, source: Spans, target: Spans) -> Any:
    """One frame, without a dictionary."""
    rows = np.flatnonzero(source.sizes > 9)
    head = lane.peek(source.starts[rows], [("magic", "<u4"), ("flags", "u1"), ("window", "u1")])
    flags = head["flags"].astype(np.int64)
    has_window, tail_bytes = flags & 0x20 == 0, flags & 4
    size_bytes = np.where(has_window & (flags < 64), 0, 1 << (flags >> 6))
    blocks = source[rows].inner(5 + has_window + size_bytes, tail_bytes)
    is_plain = (head["magic"] == _ZSTD_MAGIC) & (flags & 0x0B == 0) & (blocks.sizes > 0)
    is_plain &= ~has_window | (10 + (head["window"] >> 3) <= _MAX_WINDOW_LOG)

    for width in np.unique(size_bytes[is_plain & (size_bytes > 0)]).tolist():
        some = is_plain & (size_bytes == width)
        claimed = lane.peek(blocks.starts[some] - width, f"<u{width}").astype(np.uint64)
        is_plain[some] = has_size(claimed + 256 * (width == 2), target.sizes[rows[some]])
    measured = lane.run("measure_zstd", [blocks.starts, blocks.sizes * is_plain], results=len(rows))
    is_plain &= measured == blocks.sizes

    rows, is_summed = rows[is_plain], tail_bytes[is_plain] > 0
    is_right = _mask(source, rows[decompress(lane, "Zstd", source[rows], target[rows])])
    rows = rows[is_summed & is_right[rows]]
    stated = lane.peek(source.ends[rows] - 4, "<u4")
    is_right[rows] = checksums.xxh64_low(lane, target[rows]) == stated
    return is_right


def _mask(spans: Spans, rows: Any) -> Any:
    mask = np.zeros(len(spans), bool)
    mask[rows] = True
    return mask
