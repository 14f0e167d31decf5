"""Runs: tensors that lie back to back in a file, and are read as one array of bytes.

A mixture of experts has tens of thousands of tensors, and a `Read` for each would take longer than
their bytes do.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.headers import Stored
from gds_store.ranges import Int64s, run_starts


def plain_sizes(entries: Sequence[ArrayEntry]) -> list[int]:
    """The size of each tensor whose items lie in the file as they do in memory, and else 0."""
    return [
        0 if compressed or fortran or checksum or strides else math.prod(shape) * dtype.itemsize
        for _, (_, dtype, shape, fortran, _, checksum, strides), compressed in entries
    ]


def runs_of(
    entries: Sequence[ArrayEntry], sizes: ArrayLike, keys: ArrayLike
) -> Iterator[tuple[ArrayEntry, Int64s]]:
    """Each run's bytes, and the numbers of its tensors in the file's order.

    A tensor whose size is given as 0 is in no run, and the tensors of a run have one key.
    """
    files = [id(entry.file) for entry in entries]
    offsets = [entry.stored.offset for entry in entries]
    table = np.array([offsets, files, keys, sizes], np.int64)
    numbers = np.lexsort(table[:3])  # by key, then file, then offset
    numbers = numbers[table[3, numbers] > 0]
    if not len(numbers):
        return
    table = table[:, numbers]
    starts = run_starts(table[0], table[3])
    starts[1:] |= np.diff(table[1:3]).any(axis=0)  # Another file or key begins a run too.
    for first, end in pairwise([*np.flatnonzero(starts).tolist(), len(numbers)]):
        file, stored, _ = entries[numbers[first]]
        nbytes = int(table[3, first:end].sum())
        yield (
            ArrayEntry(file, Stored(stored.offset, np.dtype(np.uint8), (nbytes,))),
            numbers[first:end],
        )
