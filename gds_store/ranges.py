"""The byte ranges of a transfer."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gds_store.errors import OutOfRange

T = TypeVar("T")
Int64s: TypeAlias = NDArray[np.int64]


class Span(NamedTuple):
    """One range of an object."""

    offset: int
    nbytes: int


class Ranges(NamedTuple):
    """Ranges of an object, and where their bytes lie in the memory of a transfer.

    Attributes:
        parts: A row for each range, none empty: its position in that memory, offset and size.
        nbytes: The sum of the sizes.
    """

    parts: Int64s
    nbytes: int

    @staticmethod
    def of(parts: ArrayLike) -> Ranges:
        rows = np.ascontiguousarray(parts, np.int64).reshape(-1, 3)
        return Ranges(rows, rows.item(0, 2) if len(rows) == 1 else int(rows[:, 2].sum()))

    @staticmethod
    def one(offset: int, nbytes: int) -> Ranges:
        return Ranges(np.array([(0, offset, nbytes)], np.int64), nbytes) if nbytes else NOTHING

    def split(self, positions: ArrayLike) -> Ranges:
        """The same bytes in the order of their positions, with no range across any of these."""
        starts, offsets, sizes = self.parts[self.parts[:, 0].argsort()].T
        cuts = np.sort(np.concatenate([starts, np.asarray(positions, np.int64)]))
        owners = starts.searchsorted(cuts, "right") - 1
        ends = (starts + sizes)[owners]
        ends[:-1] = np.minimum(ends[:-1], cuts[1:])
        inside = (owners >= 0) & (cuts < ends)  # Of equal cuts, all but the last come out empty.
        parts = np.column_stack([cuts, cuts + (offsets - starts)[owners], ends - cuts])
        return Ranges(parts[inside], self.nbytes)

    def window(self, position: int, nbytes: int) -> Ranges:
        """Those for this stretch of the memory, with positions from its start."""
        starts, offsets, sizes = self.parts.T
        first, last = np.maximum(starts, position), np.minimum(starts + sizes, position + nbytes)
        parts = np.column_stack([first - position, offsets + first - starts, last - first])
        return Ranges.of(parts[first < last])

    def cut(self, piece_bytes: int) -> Ranges:
        """With each range longer than a piece cut where its offsets are multiples of that."""
        long = self.parts[self.parts[:, 2] > piece_bytes].tolist()
        cuts = [
            np.arange(at + -offset % piece_bytes, at + n, piece_bytes) for at, offset, n in long
        ]
        return self.split(np.concatenate(cuts)) if cuts else self


NOTHING = Ranges(np.empty((0, 3), np.int64), 0)


def span_within(object_bytes: int, offset: int, size: int | None) -> Span:
    """The range that the caller asked for, which runs to the end if it has no size."""
    offset = operator.index(offset)
    nbytes = max(object_bytes - offset, 0) if size is None else operator.index(size)
    if offset < 0 or nbytes < 0 or offset + nbytes > object_bytes:
        raise OutOfRange(
            f"{nbytes} bytes at offset {offset} do not lie within the object's {object_bytes} bytes"
        )
    return Span(offset, nbytes)


def clamped_span(object_bytes: int, offset: int, size: int | None) -> Span:
    """As much of the range as there is. A negative offset counts from the end."""
    offset = min(offset, object_bytes) if offset >= 0 else max(object_bytes + offset, 0)
    return span_within(object_bytes, offset, size and min(size, object_bytes - offset))


def ranges_within(object_bytes: int, offsets: ArrayLike, sizes: ArrayLike) -> Ranges:
    """The ranges that the caller asked for, with neighbours joined and empty ones dropped."""
    starts, lengths = _integers("offsets", offsets), _integers("sizes", sizes)
    if starts.ndim != 1 or lengths.shape not in ((), starts.shape):
        raise ValueError(
            "offsets must be one-dimensional, and sizes one number or as many as the offsets; "
            f"their shapes are {starts.shape} and {lengths.shape}"
        )
    lengths = np.broadcast_to(lengths, starts.shape)
    outside = (starts < 0) | (lengths < 0) | (lengths > object_bytes - starts)
    if outside.any():
        index = int(outside.argmax())
        raise OutOfRange(
            f"range {index}, {lengths[index]} bytes at offset {starts[index]}, "
            f"does not lie within the object's {object_bytes} bytes"
        )
    if not lengths.all():
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    if len(starts) > 1:
        firsts = np.flatnonzero(run_starts(starts, lengths))
        starts, lengths = starts[firsts], np.add.reduceat(lengths, firsts)
    parts = np.empty((len(starts), 3), np.int64)
    parts[:, 0], parts[:, 1], parts[:, 2] = lengths.cumsum() - lengths, starts, lengths
    return Ranges.of(parts)


def run_starts(offsets: Int64s, sizes: Int64s) -> NDArray[np.bool_]:
    """For each of at least one range, whether it begins elsewhere than where the last ended."""
    return np.append(True, offsets[1:] != offsets[:-1] + sizes[:-1])


def cluster_starts(offsets: Int64s, ends: Int64s, gap_bytes: int = 0) -> NDArray[np.bool_]:
    """For each range, sorted by offset, whether it begins a gap or more past all earlier ones."""
    starts = np.ones(len(offsets), bool)
    starts[1:] = offsets[1:] - np.maximum.accumulate(ends)[:-1] >= gap_bytes
    return starts


def group_overlapping(ranges: Iterable[tuple[int, int, T]]) -> list[list[T]]:
    """Values that have an offset and an end, in groups that overlap no other; all by offset."""
    ordered = sorted(ranges, key=operator.itemgetter(0))
    offsets, ends = np.array([row[:2] for row in ordered], np.int64).reshape(-1, 2).T
    bounds = [*np.flatnonzero(cluster_starts(offsets, ends)).tolist(), len(ordered)]
    return [[value for *_, value in ordered[first:end]] for first, end in pairwise(bounds)]


def _integers(name: str, values: ArrayLike) -> Int64s:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers of at most 64 bits, not {array.dtype}")
    if array.dtype == np.uint64:
        array = np.minimum(array, np.uint64(2**63 - 1))
    return array.astype(np.int64)
