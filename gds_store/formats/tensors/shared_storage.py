"""Tensors that share a storage in a file of PyTorch's, loaded as views of one array."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gds_store.errors import FormatError
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import ArrayFactory
from gds_store.formats.arrays.selection import strides_of
from gds_store.formats.headers import Stored, listed
from gds_store.formats.headers.torch_load import Special
from gds_store.formats.headers.zips import MAX_EXPANSION
from gds_store.formats.tensors.allocate import read_tensors
from gds_store.formats.tensors.ranks import ALONE, Ranks
from gds_store.memory.allocators import Array
from gds_store.memory.borrow import is_instance
from gds_store.ranges import group_overlapping

_FREE_COPY_BYTES = 64 << 20


def read_tied_tensors(
    factory: ArrayFactory,
    indices: Mapping[str, Any],
    entries: Sequence[ArrayEntry],
    ranks: Ranks = ALONE,
) -> dict[str, Array]:
    """As `read_tensors`, for a file of PyTorch's. Only whole tensors share; a part is a copy."""
    reads = dict(zip(indices, entries, strict=True))
    whole = {name: entry for name, entry in reads.items() if indices[name] is ...}
    special = {}
    for name, (_, _, source) in reads.items():
        if isinstance(source, Special):
            if not (name in whole and factory.framework == "torch"):
                source.opened()
            sample = factory.array(np.dtype(np.uint8), (0,))
            special[name] = source.tensor.to("meta" if source.tensor.is_meta else sample.device)
    groups = list(_groups({n: e for n, e in whole.items() if n not in special}))
    for group in groups:
        first, entry = next(iter(group.items()))
        end = max(_end(stored) for _, stored, _ in group.values())
        count = (end - entry.stored.offset) // entry.stored.dtype.itemsize
        reads[first] = entry._replace(stored=entry.stored._replace(shape=(count,), strides=None))
    left_out = {*special, *(name for group in groups for name in list(group)[1:])}
    some = {name: index for name, index in indices.items() if name not in left_out}
    arrays = read_tensors(factory, some, [reads[name] for name in some], ranks) | special
    for group in groups:
        arrays |= _views(arrays[next(iter(group))], {n: e.stored for n, e in group.items()})
    return {name: arrays[name] for name in indices}


def _groups(entries: dict[str, ArrayEntry]) -> Iterator[dict[str, ArrayEntry]]:
    """Tensors whose stretches overlap, and those that repeat their items; each group by offset."""
    alike = defaultdict(list)
    for name, (file, stored, source) in entries.items():
        if stored.nbytes:
            alike[file, source, stored.dtype, stored.packed].append(
                (stored.offset, _end(stored), name)
            )
    for (_, source, *_), ranges in alike.items():
        groups = group_overlapping(ranges)
        if source:  # A compressed storage would be expanded anew for each group.
            groups = [[name for names in groups for name in names]]
        for names in groups:
            stored = entries[names[0]].stored
            if len(names) > 1 or stored.nbytes > _end(stored) - stored.offset:
                yield {name: entries[name] for name in names}


def _end(stored: Stored) -> int:
    if not stored.strides:
        return stored.offset + stored.nbytes
    last = sum((n - 1) * step for n, step in zip(stored.shape, stored.strides, strict=True))
    return stored.offset + last + stored.dtype.itemsize


def _views(flat: Any, tensors: dict[str, Stored]) -> dict[str, Array]:
    """`flat` holds the items from the first tensor's offset on."""
    first = next(iter(tensors.values()))
    item_bytes, forms = first.dtype.itemsize, dict.fromkeys(tensors.values())
    has_views = _is_torch(flat) or isinstance(flat, np.ndarray) or _is_cupy(flat)
    nbytes = sum(stored.nbytes for stored in forms)
    if not has_views and nbytes > max(_FREE_COPY_BYTES, MAX_EXPANSION * flat.nbytes):
        cause = f"JAX has no views, and copies of {listed([*tensors])} would take {nbytes} bytes"
        raise FormatError(f"{cause}, past the limit of {MAX_EXPANSION} times their storage")
    for stored in forms:
        shape, start = stored.shape, stored.offset - first.offset
        strides = stored.strides or strides_of(shape, item_bytes)
        steps = [stride // item_bytes for stride in strides]
        if _is_torch(flat):
            forms[stored] = flat[start // item_bytes :].as_strided(shape, steps).detach()
        elif isinstance(flat, np.ndarray):
            forms[stored] = np.ndarray(shape, flat.dtype, flat.view(np.uint8), start, strides)
        elif _is_cupy(flat):
            forms[stored] = type(flat)(shape, flat.dtype, flat.data + start, strides)
        elif stored.strides:
            axes = np.indices(shape, sparse=True)
            forms[stored] = flat[sum(map(np.multiply, axes, steps), start // item_bytes)]
        else:
            items = flat[start // item_bytes : (start + stored.nbytes) // item_bytes]
            forms[stored] = items.reshape(shape)
    return {name: forms[stored] for name, stored in tensors.items()}


def _is_torch(array: Array) -> bool:
    return is_instance(array, "torch", "Tensor")


def _is_cupy(array: Array) -> bool:
    return is_instance(array, "cupy", "ndarray")
