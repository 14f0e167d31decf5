"""Checksums of spans of device memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from gds_store.formats.chunks.gpu.lane import Lane, Spans

# Of one thread. It is even, for Fletcher's words.
_SEGMENT_BYTES = 2048
_LOW_HALF = 0xFFFF_FFFF


def crc32(lane: Lane, spans: Spans) -> Any:
    return _by_segments(lane, "crc", spans, 0xEDB8_8320, 1)[0] ^ _LOW_HALF


def crc32c(lane: Lane, spans: Spans) -> Any:
    return _by_segments(lane, "crc", spans, 0x82F6_3B78, 1)[0] ^ _LOW_HALF


def adler32(lane: Lane, spans: Spans) -> Any:
    first, second = _by_segments(lane, "running_sums", spans, 65521, 2)
    return (second + spans.sizes) % 65521 << 16 | (first + 1) % 65521


def fletcher32(lane: Lane, spans: Spans) -> Any:
    """HDF5's, in which a sum is 0 only if all words are."""
    sums = _by_segments(lane, "running_sums", spans, 65535, 2)
    first, second = (sums - 1) % 65535 + 1
    return np.where(sums[0] == 0, 0, second << 16 | first)


def xxh64_low(lane: Lane, spans: Spans) -> Any:
    return lane.run("xxh64", [spans.starts, spans.sizes], results=len(spans)) & _LOW_HALF


def _by_segments(lane: Lane, kernel: str, spans: Spans, parameter: int, width: int) -> Any:
    columns: list[Any] = [spans.starts, spans.sizes, _SEGMENT_BYTES, parameter]
    found = lane.run(kernel, columns, spans.sizes // _SEGMENT_BYTES + 1, width * len(spans))
    return found.reshape(-1, width).T
