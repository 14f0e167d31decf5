"""The destination of a `TensorCache.get`: the caller's arrays, or a new one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from gds_store.cache.arrays.descriptions import Description
from gds_store.memory import devices, strided
from gds_store.memory.allocators import Allocator, Array, allocator
from gds_store.memory.arrays import Layout, layout_of
from gds_store.memory.regions import Memory

_BYTE = np.dtype(np.uint8)


class Out:
    """The caller's array, contiguous or not, or a list of them. Make it on the caller's thread."""

    __slots__ = ("given", "layouts", "memory")

    def __init__(self, given: Any) -> None:
        self.given = given
        if isinstance(given, Memory):
            self.layouts, self.memory = [Layout(_BYTE, (given.nbytes,))], given
            return
        arrays = given if isinstance(given, list | tuple) else [given]
        self.layouts = [layout_of(array) for array in arrays]
        self.memory = strided.borrow_items(arrays)

    def check(self, layout: Layout) -> None:
        """It must be that array, its pieces along the first axis, or as many plain bytes."""
        if self.layouts == [layout]:
            return
        dtype, rest = layout.dtype, layout.shape[1:]
        are_bytes = all(one.dtype == _BYTE and len(one.shape) == 1 for one in self.layouts)
        are_pieces = isinstance(self.given, list | tuple) and all(
            one.dtype == dtype and rest in (one.shape, one.shape[1:]) for one in self.layouts
        )
        if not (are_bytes or are_pieces) or self.memory.nbytes != layout.nbytes:
            given = " and ".join(map(_format, self.layouts[:3])) or "empty"
            more = f", of {len(self.layouts)} arrays" * (len(self.layouts) > 3)
            raise ValueError(f"out is {given}{more}, but the array is {_format(layout)}")


class Target:
    """The caller's memory or a new array, for an array of this description."""

    __slots__ = ("_allocator", "_array", "_dtype", "_shape", "memory")
    memory: Memory

    def __init__(self, description: Description, out: Out | None, device: str | None) -> None:
        layout = description.layout
        if out is None:
            made_by = allocator(
                description.device if device is None else device, description.framework
            )
            self._allocator: Allocator | None = made_by
            self._dtype, self._shape = made_by.dtype(layout.dtype), layout.shape
            self._array, self.memory = made_by.empty(layout.nbytes)
        else:
            out.check(layout)
            self._allocator, self._array, self.memory = None, out.given, out.memory

    def finish(self) -> Array:
        if self._allocator is None:
            return self._array
        return self._allocator.finish(self._array, self._dtype, self._shape)


def _format(layout: Layout) -> str:
    return f"{layout.dtype}{list(layout.shape)}"


def check_target(out: object, device: str | None) -> None:
    if device is not None:
        if out is not None:
            raise ValueError("out has a device of its own; give either out or device")
        devices.parse(device)


def outs_of(out: Any, count: int) -> list[Out | None]:
    """For so many keys. `out` has an item for each, or is one array with a row for each."""
    rows: Iterable[object] = repeat(None, count)
    if out is not None:
        if len(out) != count:
            raise ValueError(f"out has {len(out)} arrays, for {count} keys")
        # With the dots a row of one dimension less is an array even if it is a single number.
        rows = out if isinstance(out, Sequence) else (out[i, ...] for i in range(count))
    return [None if row is None else Out(row) for row in rows]
