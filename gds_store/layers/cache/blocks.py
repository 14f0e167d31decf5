"""The parts of a transfer, sorted by the blocks that they lie in."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import TypeAlias

import numpy as np

from gds_store.layers.cache.pages import BLOCK_BYTES
from gds_store.ranges import Ranges, Span
from gds_store.services.holdings import Part, joined

# By the number of a block, the parts that lie in it.
Wanted: TypeAlias = dict[int, list[Part]]


def by_block(parts: Iterable[Part]) -> Wanted:
    wanted: Wanted = {}
    for position, offset, nbytes in parts:
        while nbytes:
            block, within = divmod(offset, BLOCK_BYTES)
            step = min(nbytes, BLOCK_BYTES - within)
            wanted.setdefault(block, []).append(Part(position, offset, step))
            position, offset, nbytes = position + step, offset + step, nbytes - step
    return wanted


def parts_in(wanted: Wanted) -> list[Part]:
    return joined(chain.from_iterable(wanted.values()))


def covering(offset: int, nbytes: int) -> range:
    return range(offset // BLOCK_BYTES, -(-(offset + nbytes) // BLOCK_BYTES) if nbytes else 0)


def touched(ranges: Ranges) -> list[int]:
    """The blocks that hold the ranges, in order."""
    if isinstance(ranges, Span):
        return list(covering(*ranges))
    firsts = ranges.offsets // BLOCK_BYTES
    lasts = (ranges.offsets + ranges.sizes - 1) // BLOCK_BYTES
    long = lasts - firsts > 1
    between = map(np.arange, firsts[long], lasts[long])
    return list(map(int, np.unique(np.concatenate([firsts, lasts, *between]))))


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
