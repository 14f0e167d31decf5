"""Matches the caller's tensors with those of a file. All is checked before a byte is written."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from gds_store.formats.catalog import Catalog, Entry
from gds_store.formats.gathering import Read, carry_out
from gds_store.formats.headers import listed
from gds_store.formats.places import place_of
from gds_store.formats.safetensors import TORCH_F4
from gds_store.formats.selection import select
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import Layout, layout_of
from gds_store.memory.borrow import borrow, is_instance
from gds_store.memory.cuda import Fence


def reads_into(
    catalog: Catalog, indices: Mapping[str, Any], into: Mapping[str, Array]
) -> list[Read]:
    """The reads that fill each name of `indices` from that index of its tensor."""
    if absent := [name for name in indices if name not in into]:
        raise ValueError(f"select has names that into lacks: {listed(absent)}")
    if meta := [name for name in indices if getattr(into[name], "is_meta", False)]:
        raise ValueError(
            f"these are meta tensors, which have no memory to fill: {listed(meta)}; "
            "call to_empty(device=...) on the model first, and tie its weights again"
        )
    # Tied weights are saved under one of their names, and are read once.
    identities = {name: _identity(array) for name, array in into.items()}
    sources = {identities[name]: name for name in (*into, *indices) if name in catalog.names}
    if absent := [name for name in indices if identities[name] not in sources]:
        unused = [name for name in catalog.names if name not in into]
        hint = f"; it has {listed(unused)}, which into lacks" if unused else ""
        raise ValueError(f"into has names that the file lacks: {listed(absent)}{hint}")
    targets = {sources[identities[name]]: name for name in indices}

    reads, problems = [], []
    for (source, name), entry in zip(targets.items(), catalog.entries(list(targets)), strict=True):
        try:
            reads.append(read_into(entry, indices.get(source, indices[name]), into[name]))
        except (TypeError, ValueError, IndexError) as error:
            problems.append((name, error))
    if problems:
        causes = "; ".join(f"{name!r}: {error}" for name, error in problems[:5])
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise type(problems[0][1])(f"into does not fit the file: {causes}{more}")
    return reads


def fill(reads: list[Read]) -> None:
    """Autograd learns of the change, and so refuses a gradient that needs the old values."""
    for read in reads:
        if is_instance(tensor := read.place.flat, "torch", "Tensor") and not tensor.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(tensor)
    carry_out(reads)


def fences_of(arrays: Iterable[Array]) -> list[Fence]:
    """The work that is queued on them. What cannot be filled is left for the load to refuse."""
    fences: dict[Hashable, Fence] = {}
    for array in arrays:
        with suppress(AttributeError, TypeError, ValueError):
            memory = borrow(place_of(array, _layout(array).dtype).flat, writable=True)
            fences |= {fence[:2]: fence for fence in memory.fences}
    return list(fences.values())


def warn_of_unused(names: list[str]) -> None:
    if names:
        message = f"into lacks {listed(names)}, which stay unread; say so with select=list(into)"
        warnings.warn(message, stacklevel=4)


def read_into(entry: Entry, index: Any, array: Array) -> Read:
    """The read that fills an array, if that has the shape and dtype of what the index selects."""
    stored = entry.stored
    dtype, shape = _layout(array)
    place = place_of(array, dtype)
    whole = index is ... and not stored.fortran and not place.strides
    selection = None if whole else select(stored, index)
    if shape != (needed := (selection or stored).shape):
        raise ValueError(f"its shape is {shape}, and the file gives {needed}")
    if not np.can_cast(stored.dtype, dtype, "equiv"):
        raise ValueError(f"its dtype is {dtype}, and the file gives {stored.dtype}")
    if selection and place.strides and len(selection.axes) != len(shape):
        raise ValueError("it must be contiguous to be filled by an index array of several axes")
    return Read(entry, selection, place)


def _layout(array: Array) -> Layout:
    if is_instance(array, "torch", "Tensor") and str(array.dtype).endswith(TORCH_F4):
        return Layout(np.dtype(np.uint8), tuple(array.shape))
    return layout_of(array)


def _identity(array: Array) -> Hashable:
    """The same for arrays that are views of the same items."""
    address, strides = 0, None
    if isinstance(array, np.ndarray):
        address, strides = array.ctypes.data, array.strides
    elif is_instance(array, "cupy", "ndarray"):
        address, strides = array.data.ptr, array.strides
    elif is_instance(array, "torch", "Tensor") and str(array.layout) == "torch.strided":
        address, strides = array.data_ptr(), array.stride()
    return (address, strides, array.shape, array.dtype) if address else id(array)
