"""Where a cache of arrays puts what it is asked for."""

from __future__ import annotations

import numpy as np

from gds_store.layers.cache.tensors import Description
from gds_store.memory import devices
from gds_store.memory.allocators import Allocator, Array, allocator
from gds_store.memory.arrays import Layout, layout_of
from gds_store.memory.borrow import borrow

_BYTE = np.dtype(np.uint8)


class Target:
    """The caller's array or a new one, for an array of this description."""

    __slots__ = ("_allocator", "_array", "_dtype", "_shape", "memory")

    def __init__(self, description: Description, out: object, device: str | None) -> None:
        layout = description.layout
        if out is None:
            made_by = allocator(device or description.device, description.framework)
            self._allocator: Allocator | None = made_by
            self._dtype, self._shape = made_by.dtype(layout.dtype), layout.shape
            self._array, self.memory = made_by.empty(layout.nbytes)
            return
        if (given := layout_of(out)) != layout and given != Layout(_BYTE, (layout.nbytes,)):
            raise ValueError(f"out is {_spelt(given)}, but the array is {_spelt(layout)}")
        self._allocator, self._array, self.memory = None, out, borrow(out, writable=True)

    def finish(self) -> Array:
        if self._allocator is None:
            return self._array
        return self._allocator.finish(self._array, self._dtype, self._shape)


def _spelt(layout: Layout) -> str:
    return f"{layout.dtype}{list(layout.shape)}"


def check_target(out: object, device: str | None) -> None:
    if device is not None:
        if out is not None:
            raise ValueError("out has a device of its own; give either out or device")
        devices.parse(device)
