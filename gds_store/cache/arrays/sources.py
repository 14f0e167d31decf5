"""The source of a `TensorCache.put`: an array, its pieces, or plain memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gds_store.cache.arrays import descriptions
from gds_store.cache.arrays.descriptions import Description
from gds_store.cache.arrays.keys import Key
from gds_store.memory.arrays import contiguous
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import Memory
from gds_store.memory.rows import Buffer, Row

# What one transaction of the disk's index takes in. Strided arrays are copied a batch at a time.
_BATCH_ARRAYS = 1024
_BATCH_BYTES = 128 << 20


class Put(NamedTuple):
    """An array that is to be kept."""

    key: Key
    description: Description
    source: Buffer


def describe(value: object) -> Description:
    if isinstance(value, list | tuple):
        return descriptions.describe_pieces(value)
    return descriptions.describe(value)


def buffer_of(value: object) -> Buffer:
    """Call it on the caller's thread."""
    if isinstance(value, Memory | Row):
        return value
    if isinstance(value, list | tuple):
        return borrow(list(map(contiguous, value)), writable=False)
    return borrow(contiguous(value), writable=False)


def batches(described: Sequence[Description]) -> Iterator[slice]:
    """The last comes first, so that the start of a prefix is the newest, and stays the longest."""
    end, nbytes = len(described), 0
    for start in reversed(range(end)):
        nbytes += described[start].layout.nbytes
        if not start or nbytes >= _BATCH_BYTES or end - start == _BATCH_ARRAYS:
            yield slice(start, end)
            end, nbytes = start, 0
