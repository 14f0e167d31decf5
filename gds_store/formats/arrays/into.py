"""The read into an array of the caller's, once its shape and dtype are checked."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import destination_of, may_cast
from gds_store.formats.arrays.read import Read, carry_out
from gds_store.formats.arrays.selection import select
from gds_store.formats.headers.safetensors import TORCH_F4
from gds_store.formats.headers.torch_load import Special
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import Layout, layout_of
from gds_store.memory.borrow import is_instance


def fill(reads: list[Read]) -> None:
    """Carry out reads from `read_into`, in as few transfers as can be."""
    mark_changed([read.dest.flat for read in reads])
    carry_out(reads)


def mark_changed(arrays: Iterable[Array]) -> None:
    """Tell autograd of a change, so that it refuses a gradient that needs the old values."""
    if tensor_class := getattr(sys.modules.get("torch"), "Tensor", None):
        tensors = [a for a in arrays if isinstance(a, tensor_class) and not a.is_inference()]
        if tensors:
            sys.modules["torch"].autograd.graph.increment_version(tensors)


def read_into(entry: ArrayEntry, index: Any, array: Array, cast: bool = False) -> Read:
    """Make the `Read` that would fill an array, if that fits what the index selects."""
    if isinstance(entry.compressed, Special):
        entry.compressed.opened()
    stored = entry.stored
    dtype, shape = stored_layout(array)
    dest = destination_of(array, dtype)
    whole = index is ... and not (stored.fortran or stored.strides or dest.strides)
    selection = None if whole else select(stored, index)
    if shape != (needed := (selection or stored).shape):
        raise ValueError(f"its shape is {shape}, and the file gives {needed}")
    if stored.dtype != dtype and not np.can_cast(stored.dtype, dtype, "equiv"):
        possible = may_cast(stored.dtype, dtype) and not stored.packed
        if not (cast and possible):
            hint = "; see cast" if possible else ", which cannot be cast to it" if cast else ""
            raise ValueError(f"its dtype is {dtype}, and the file gives {stored.dtype}{hint}")
    if selection and dest.strides and len(selection.axes) != len(shape):
        raise ValueError("it must be contiguous to be filled by an index array of several axes")
    return Read(entry, selection, dest)


def stored_layout(array: Array) -> Layout:
    if is_instance(array, "torch", "Tensor") and str(array.dtype).endswith(TORCH_F4):
        return Layout(np.dtype(np.uint8), tuple(array.shape))
    return layout_of(array)
