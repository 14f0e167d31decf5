"""The load of tensors into new arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import ArrayFactory, Destination, ResultDType
from gds_store.formats.arrays.read import Read
from gds_store.formats.arrays.selection import Selection, select
from gds_store.formats.headers import Stored
from gds_store.formats.tensors.ranks import ALONE, Ranks
from gds_store.formats.tensors.runs import plain_sizes, runs_of
from gds_store.memory.allocators import Array
from gds_store.ranges import Int64s

_Wanted: TypeAlias = tuple[str, ArrayEntry, Selection | None, ResultDType]

# Up to here a further copy costs less than the steps that would put a tensor straight into place.
TINY_BYTES = 32 << 10
_RUN_BYTES = 1 << 20


def read_tensors(
    factory: ArrayFactory,
    indices: Mapping[str, Any],
    entries: Sequence[ArrayEntry],
    ranks: Ranks = ALONE,
) -> dict[str, Array]:
    """Read each name's index of its entry into a new array. All are checked before any is made.

    Tiny tensors for the host are read in runs and copied out. Each other has a `Read` of its own.
    """
    tiny_sizes = plain_sizes(entries) if factory.can_copy else [0] * len(entries)
    others: list[_Wanted] = []
    for number, (name, index) in enumerate(indices.items()):
        stored = entries[number].stored
        try:
            kind = factory.kind(stored)
            if index is ... and is_tiny(stored, tiny_sizes[number]):
                continue
            part = None if index is ... and not stored.strides else select(stored, index)
        except (TypeError, ValueError, IndexError) as error:
            raise type(error)(f"{name!r}: {error}" if name else str(error)) from None
        tiny_sizes[number] = 0
        others.append((name, entries[number], part, kind))

    dests: dict[str, Destination] = {}

    def allocated(some: list[_Wanted]) -> list[Read]:
        for name, (_, stored, _), part, kind in some:
            dests[name] = (
                factory.empty(kind, part.shape) if part else factory.empty_for(stored, kind)
            )
        return [Read(entry, part, dests[name]) for name, entry, part, _ in some]

    by_file = defaultdict(list)
    for wanted in others:
        by_file[wanted[1].file].append(wanted)
    blocks = _tiny_runs(entries, tiny_sizes) if len(others) < len(entries) else []
    if factory.on_gpu and len(by_file) > 1:  # Each allocation may be a slow call of the driver.
        ranks.read_in_turn(map(allocated, by_file.values()))
    else:
        ranks.read([*allocated(others), *(read for read, _ in blocks)])

    names, arrays = list(indices), dict.fromkeys(indices)
    for name, (_, stored, _), part, kind in others:
        dest = dests.pop(name)
        if stored.fortran and not part:
            arrays[name] = factory.transposed(factory.finish(dest, kind, stored.shape[::-1]))
        else:
            arrays[name] = factory.finish(dest, kind, (part or stored).shape)
    while blocks:  # Each is freed as its copies are made.
        read, numbers = blocks.pop()
        block, start = read.dest.flat, read.entry.stored.offset
        for number in numbers.tolist():
            stored = entries[number].stored
            arrays[names[number]] = factory.copied(block, stored.offset - start, stored)
    return arrays


def is_tiny(stored: Stored, plain_size: int) -> bool:
    """Whether `ArrayFactory.copied` can make a tensor, given what `plain_sizes` says of it."""
    return 0 < plain_size <= TINY_BYTES and stored.dtype.isnative and stored.shape != ()


def _tiny_runs(entries: Sequence[ArrayEntry], sizes: list[int]) -> list[tuple[Read, Int64s]]:
    """For each run of tiny tensors, its read into a new block, and the numbers of its tensors."""
    keys = [entry.stored.offset // _RUN_BYTES for entry in entries]
    return [
        (
            Read(run, None, Destination(np.empty(run.stored.shape, np.uint8), run.stored.dtype)),
            numbers,
        )
        for run, numbers in runs_of(entries, sizes, keys)
    ]
