"""Reads tensors into new arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from gds_store.formats.arrays.catalog import Entry
from gds_store.formats.arrays.destinations import Kind, Maker, Place
from gds_store.formats.arrays.read import CarryOut, Read, carry_out, carry_out_in_turn
from gds_store.formats.arrays.selection import Selection, select
from gds_store.formats.headers import Stored
from gds_store.memory.allocators import Array
from gds_store.store.versions import OpenVersion

_Wanted: TypeAlias = tuple[str, Entry, Selection | None, Kind]

# Up to here a further copy costs less than the steps that would put a tensor straight into place.
TINY_BYTES = 32 << 10
_RUN_BYTES = 1 << 20


def make(
    maker: Maker, indices: Mapping[str, Any], entries: Sequence[Entry], carry: CarryOut = carry_out
) -> dict[str, Array]:
    """For each name, that index of its entry. All are checked before any is allocated."""
    tiny: dict[OpenVersion, list[tuple[int, int, str, Stored]]] = defaultdict(list)
    others, sizes = list[_Wanted](), dict[Any, int]()
    for (name, index), entry in zip(indices.items(), entries, strict=True):
        file, stored, compressed = entry
        try:
            if maker.can_copy and index is ... and not compressed:
                if (nbytes := sizes.get(form := stored[1:])) is None:
                    maker.kind(stored)
                    nbytes = sizes[form] = stored.nbytes if is_tiny(entry) else 0
                if nbytes:
                    tiny[file].append((stored[0], nbytes, name, stored))
                    continue
            part = None if index is ... and not stored.strides else select(stored, index)
            others.append((name, entry, part, maker.kind(stored)))
        except (TypeError, ValueError, IndexError) as error:
            raise type(error)(f"{name!r}: {error}" if name else str(error)) from None

    arrays: dict[str, Array] = dict.fromkeys(indices)
    places: dict[str, Place] = {}

    def allocated(some: list[_Wanted]) -> list[Read]:
        for name, (_, stored, _), part, kind in some:
            places[name] = maker.empty(kind, part.shape) if part else maker.empty_for(stored, kind)
        return [Read(entry, part, places[name]) for name, entry, part, _ in some]

    by_file: dict[OpenVersion, list[_Wanted]] = defaultdict(list)
    for wanted in others if maker.on_gpu and carry is carry_out else ():
        by_file[wanted[1].file].append(wanted)
    runs = [run for file, tensors in tiny.items() for run in _runs(file, tensors)]
    if len(by_file) > 1:  # On a GPU each allocation may be a slow call of the driver.
        carry_out_in_turn(map(allocated, by_file.values()))
    else:
        carry([*allocated(others), *(read for read, _ in runs)])
    for name, (_, stored, _), part, kind in others:
        place = places.pop(name)
        if stored.fortran and not part:
            arrays[name] = maker.transposed(maker.finish(place, kind, stored.shape[::-1]))
        else:
            arrays[name] = maker.finish(place, kind, (part or stored).shape)
    while runs:  # Each block is freed as its copies are made.
        ((_, (start, *_), _), _, (block, *_)), tensors = runs.pop()
        for offset, _, name, stored in tensors:
            arrays[name] = maker.copied(block, offset - start, stored)
    return arrays


def is_tiny(entry: Entry) -> bool:
    """Whether `Maker.copied` can make it."""
    _, stored, compressed = entry
    is_plain = not (compressed or stored.fortran or stored.strides or stored.checksum)
    return (
        is_plain
        and stored.dtype.isnative
        and 0 < stored.nbytes <= TINY_BYTES
        and stored.shape != ()
    )


def _runs(file: OpenVersion, tensors: list[Any]) -> Iterator[tuple[Read, list[Any]]]:
    """Neighbours in the file, and the read of their bytes into one block."""
    tensors.sort()
    offsets, sizes = (np.array([tensor[field] for tensor in tensors]) for field in (0, 1))
    apart = (np.diff(offsets) != sizes[:-1]) | (np.diff(offsets // _RUN_BYTES) > 0)
    for first, end in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(tensors)]):
        block = np.empty(sizes[first:end].sum(), np.uint8)
        stored = Stored(tensors[first][0], block.dtype, block.shape)
        yield Read(Entry(file, stored), None, Place(block, block.dtype)), tensors[first:end]
