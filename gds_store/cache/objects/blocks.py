"""The parts of a transfer, sorted by the blocks that they lie in."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, TypeAlias

from gds_store.memory.blocks import BLOCK_BYTES
from gds_store.ranges import Ranges, Span


class RangePart(NamedTuple):
    """A row of `Ranges.parts`."""

    position: int
    offset: int
    nbytes: int


# By the number of a block, the parts that lie in it.
Wanted: TypeAlias = dict[int, list[RangePart]]


def by_block(ranges: Ranges) -> Wanted:
    wanted: Wanted = {}
    for position, offset, nbytes in ranges.parts.tolist():
        while nbytes:
            block, within = divmod(offset, BLOCK_BYTES)
            step = min(nbytes, BLOCK_BYTES - within)
            wanted.setdefault(block, []).append(RangePart(position, offset, step))
            position, offset, nbytes = position + step, offset + step, nbytes - step
    return wanted


def ranges_in(wanted: Wanted, start: int = 0) -> Ranges:
    """With neighbours in both memory and object made one, and offsets counted from `start`."""
    found: list[list[int]] = []
    ends = None
    for position, offset, nbytes in sorted(chain.from_iterable(wanted.values())):
        if (position, offset) == ends:
            found[-1][2] += nbytes
        else:
            found.append([position, offset - start, nbytes])
        ends = position + nbytes, offset + nbytes
    return Ranges.of(found)


def take(wanted: Wanted, numbers: Iterable[int]) -> Wanted:
    """Move these blocks out."""
    return {number: wanted.pop(number) for number in numbers}


def packed(numbers: Iterable[int], object_bytes: int) -> Wanted:
    """The parts that lay whole blocks end to end. Of the sorted blocks only the last is short."""
    return {
        number: [RangePart(index * BLOCK_BYTES, *span_of(range(number, number + 1), object_bytes))]
        for index, number in enumerate(numbers)
    }


def take_packed(wanted: Wanted, numbers: Iterable[int]) -> Ranges:
    """Move these blocks out, as ranges of memory in which they are `packed`."""
    rows = [
        (position, offset + (index - number) * BLOCK_BYTES, nbytes)
        for index, number in enumerate(numbers)
        for position, offset, nbytes in wanted.pop(number)
    ]
    return Ranges.of(rows)


def covering(offset: int, nbytes: int) -> range:
    return range(offset // BLOCK_BYTES, -(-(offset + nbytes) // BLOCK_BYTES) if nbytes else 0)


def runs(blocks: Iterable[int], longest: int) -> list[range]:
    """The blocks in order, as stretches of neighbours."""
    found: list[range] = []
    for block in sorted(blocks):
        if found and found[-1].stop == block and len(found[-1]) < longest:
            found[-1] = range(found[-1].start, block + 1)
        else:
            found.append(range(block, block + 1))
    return found


def span_of(blocks: range, object_bytes: int) -> Span:
    offset = blocks.start * BLOCK_BYTES
    return Span(offset, min(blocks.stop * BLOCK_BYTES, object_bytes) - offset)
