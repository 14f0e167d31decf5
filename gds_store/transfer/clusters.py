"""The requests for a transfer's ranges: long ones are cut, and short neighbours joined."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gds_store.ranges import Int64s, Ranges, Span, cluster_starts
from gds_store.transfer.plans import LONG_BYTES

# Less than this does not pay for another request. Pieces are multiples of a cache's blocks.
_LEAST_PIECE_BYTES, _PIECE_UNIT_BYTES = 2 << 20, 1 << 20
# More gains little on a request's wait, and makes the last ones end far apart.
_MOST_PIECE_BYTES = 16 << 20
# As many as the remote engine starts at once.
_FIRST_LEVEL = 192
_CLUSTER_BYTES = 2 << 20


class Clusters(NamedTuple):
    """A request for the parts between each two bounds.

    Attributes:
        parts: As those of `Ranges`, in the order of their offsets.
        nbytes: What the requests fetch, with the gaps between their parts.
    """

    parts: Int64s
    bounds: list[int]
    nbytes: int

    def groups(self) -> list[Int64s]:
        return [self.parts[first:end] for first, end in pairwise(self.bounds)]


def share_bytes(nbytes: int, requests: int) -> int:
    """The length of a request, if so many are to share the bytes."""
    return max(-(-nbytes // (requests * _PIECE_UNIT_BYTES)) * _PIECE_UNIT_BYTES, _LEAST_PIECE_BYTES)


def request_bytes(nbytes: int) -> int:
    """The length of the remote engine's requests, for a transfer of so many bytes."""
    return min(share_bytes(nbytes, _FIRST_LEVEL), _MOST_PIECE_BYTES)


def cluster(ranges: Ranges, gap_bytes: int, piece_bytes: int) -> Clusters:
    """Each long range by itself, and short ones with those that are less than a gap away."""
    parts = ranges.cut(piece_bytes).parts
    if len(parts) < 2:
        return Clusters(parts, [0, 1][: len(parts) + 1], ranges.nbytes)
    parts = parts[parts[:, 1].argsort(kind="stable")]
    _, offsets, sizes = parts.T
    long = sizes >= min(LONG_BYTES, piece_bytes)
    starts = cluster_starts(offsets, np.where(long, 0, offsets + sizes), gap_bytes)
    starts[1:] |= long[1:] | long[:-1] | (np.diff(offsets // min(_CLUSTER_BYTES, piece_bytes)) > 0)
    firsts = np.flatnonzero(starts)
    nbytes = int((np.maximum.reduceat(offsets + sizes, firsts) - offsets[firsts]).sum())
    return Clusters(parts, [*firsts.tolist(), len(parts)], nbytes)


def divide(ranges: Ranges, span: Span) -> tuple[Ranges, Ranges]:
    """What lies within the span, and what does not."""
    positions, offsets, sizes = ranges.parts.T
    ends = offsets + sizes

    def between(first: int, end: int) -> Int64s:
        starts, stops = np.maximum(offsets, first), np.minimum(ends, end)
        parts: Int64s = np.column_stack([positions + starts - offsets, starts, stops - starts])
        return parts.compress(starts < stops, axis=0)

    first, end = span.offset, span.offset + span.nbytes
    outside = np.concatenate([between(0, first), between(end, np.iinfo(np.int64).max)])
    return Ranges.of(between(first, end)), Ranges.of(outside)
