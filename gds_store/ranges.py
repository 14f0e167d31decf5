"""The byte ranges of a transfer, and how they are cut into pieces for the workers."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gds_store.errors import OutOfRange
from gds_store.system import PAGE_BYTES

Int64s: TypeAlias = NDArray[np.int64]

# A range this long is worth a request of its own. Shorter ones travel in batches.
LONG_RANGE_BYTES = 512 << 10
# Less than this does not pay for waking another thread.
MIN_PIECE_BYTES = 2 << 20
MIN_PIECE_RANGES = 256
MAX_PIECE_RANGES = 8192


class Span(NamedTuple):
    """One range of an object."""

    offset: int
    nbytes: int


class Batch(NamedTuple):
    """Two or more ranges of an object, none empty, whose bytes are packed in this order."""

    offsets: Int64s
    sizes: Int64s
    nbytes: int


Ranges: TypeAlias = Span | Batch
# Ranges, and where their bytes lie among the packed bytes of the whole transfer.
Piece: TypeAlias = tuple[int, Ranges]


def span_within(object_bytes: int, offset: int, size: int | None) -> Span:
    """The range that the caller asked for, which runs to the end if it has no size."""
    offset = operator.index(offset)
    nbytes = max(object_bytes - offset, 0) if size is None else operator.index(size)
    if offset < 0 or nbytes < 0 or offset + nbytes > object_bytes:
        raise OutOfRange(
            f"{nbytes} bytes at offset {offset} do not lie within the object's {object_bytes} bytes"
        )
    return Span(offset, nbytes)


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
    if not len(starts):
        return Span(0, 0)
    firsts = np.flatnonzero(np.append(True, starts[1:] != starts[:-1] + lengths[:-1]))
    return _pack(starts[firsts], np.add.reduceat(lengths, firsts))


def _integers(name: str, values: ArrayLike) -> Int64s:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers of at most 64 bits, not {array.dtype}")
    if array.dtype == np.uint64:
        array = np.minimum(array, np.uint64(2**63 - 1))
    return array.astype(np.int64)


def _pack(offsets: Int64s, sizes: Int64s) -> Ranges:
    if len(offsets) == 1:
        return Span(int(offsets[0]), int(sizes[0]))
    return Batch(offsets, sizes, int(sizes.sum()))


def count(ranges: Ranges) -> int:
    return 1 if isinstance(ranges, Span) else len(ranges.offsets)


def spans(ranges: Ranges) -> Iterator[tuple[int, Span]]:
    """Each range by itself, with its position among the packed bytes."""
    if isinstance(ranges, Span):
        yield 0, ranges
        return
    position = 0
    for offset, nbytes in zip(ranges.offsets.tolist(), ranges.sizes.tolist(), strict=True):
        yield position, Span(offset, nbytes)
        position += nbytes


def clusters(
    batch: Batch, gap_bytes: int, most_bytes: int
) -> list[tuple[Span, list[tuple[int, Span]]]]:
    """Spans that each cover nearby ranges, with those ranges as `spans` gives them."""
    found: list[tuple[Span, list[tuple[int, Span]]]] = []
    for member in sorted(spans(batch), key=operator.itemgetter(1)):
        offset, nbytes = span = member[1]
        if found:
            (start, covered), members = found[-1]
            grown = max(covered, offset + nbytes - start)
            if offset - start - covered <= gap_bytes and grown <= max(covered, most_bytes):
                members.append(member)
                found[-1] = Span(start, grown), members
                continue
        found.append((span, [member]))
    return found


def window(ranges: Ranges, position: int, nbytes: int) -> Ranges:
    """The ranges that hold `nbytes` of the packed bytes, from `position` on."""
    if nbytes == ranges.nbytes:
        return ranges
    if isinstance(ranges, Span):
        return Span(ranges.offset + position, nbytes)
    ends = np.cumsum(ranges.sizes)
    starts = ends - ranges.sizes
    first, last = np.maximum(starts, position), np.minimum(ends, position + nbytes)
    inside = first < last
    return _pack((ranges.offsets + first - starts)[inside], (last - first)[inside])


def cut(ranges: Ranges, chunk_bytes: int, workers: int) -> tuple[Iterator[Piece], int]:
    """Cut ranges into pieces of at most `chunk_bytes`, and say how many workers they can occupy.

    A long range is cut where the object's pages begin. So a piece fits into `chunk_bytes` even
    if it is placed at its own offset within a page.
    """
    share_bytes = -(-ranges.nbytes // (workers * PAGE_BYTES)) * PAGE_BYTES
    chunk_bytes = min(chunk_bytes, max(share_bytes, MIN_PIECE_BYTES))
    pieces = -(-ranges.nbytes // chunk_bytes)
    if isinstance(ranges, Span):
        return cut_span(0, ranges, chunk_bytes), min(workers, pieces)
    most = min(MAX_PIECE_RANGES, max(-(-count(ranges) // workers), MIN_PIECE_RANGES))
    pieces = max(pieces, -(-count(ranges) // most))
    return _cut_batch(ranges, chunk_bytes, most), min(workers, pieces)


def cut_span(position: int, span: Span, chunk_bytes: int) -> Iterator[Piece]:
    offset, end = span.offset, span.offset + span.nbytes
    while offset < end:
        stop = min(end, offset - offset % PAGE_BYTES + chunk_bytes)
        yield position + offset - span.offset, Span(offset, stop - offset)
        offset = stop


def _cut_batch(batch: Batch, chunk_bytes: int, most_ranges: int) -> Iterator[Piece]:
    ends = np.cumsum(batch.sizes)
    longs = np.flatnonzero(batch.sizes >= min(LONG_RANGE_BYTES, chunk_bytes))
    longs = np.append(longs, len(ends))
    first = position = 0
    while first < len(ends):
        next_long = longs[longs.searchsorted(first)]
        fitting = ends.searchsorted(position + chunk_bytes, side="right")
        stop = max(first + 1, int(min(next_long, fitting, first + most_ranges)))
        piece = _pack(batch.offsets[first:stop], batch.sizes[first:stop])
        if isinstance(piece, Span):
            yield from cut_span(position, piece, chunk_bytes)
        else:
            yield position, piece
        first, position = stop, position + piece.nbytes
