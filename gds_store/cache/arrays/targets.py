"""The destination of a `TensorCache.get`: the caller's arrays, or a new one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any

from gds_store.cache.arrays.descriptions import BYTE, Description, format_layout
from gds_store.memory import devices, strided
from gds_store.memory.allocators import Allocator, Array, allocator
from gds_store.memory.arrays import Layout, is_contiguous, layout_of
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import Memory
from gds_store.memory.rows import Buffer, Row, Rows, memory_of


class Out:
    """The caller's array, contiguous or not, or a list of them. Make it on the caller's thread.

    Attributes:
        layouts: Those of the arrays. Plain memory has none.
    """

    __slots__ = ("buffer", "given", "layouts")

    def __init__(self, given: Any, layouts: Sequence[Layout], buffer: Buffer) -> None:
        self.given, self.layouts, self.buffer = given, layouts, buffer

    @classmethod
    def of(cls, given: Any) -> Out:
        if isinstance(given, Memory | Row):
            return cls(given, (), given)
        arrays = given if isinstance(given, list | tuple) else [given]
        return cls(given, [layout_of(array) for array in arrays], strided.borrow_items(arrays))

    def check(self, layout: Layout) -> None:
        """It must be that array, its pieces along the first axis, or as many plain bytes."""
        if self.layouts == [layout]:
            return
        if self.buffer.nbytes != layout.nbytes or (self.layouts and not self._can_hold(layout)):
            given = " and ".join(map(format_layout, self.layouts[:3]))
            given = given or (f"{self.buffer.nbytes} bytes" if self.buffer.nbytes else "empty")
            more = f", of {len(self.layouts)} arrays" * (len(self.layouts) > 3)
            raise ValueError(f"out is {given}{more}, but the array is {format_layout(layout)}")

    def _can_hold(self, layout: Layout) -> bool:
        dtype, rest = layout.dtype, layout.shape[1:]
        if all(one.dtype == BYTE and len(one.shape) == 1 for one in self.layouts):
            return True
        return isinstance(self.given, list | tuple) and all(
            one.dtype == dtype and rest in (one.shape, one.shape[1:]) for one in self.layouts
        )


class Target:
    """The caller's memory or a new array, for an array of this description."""

    __slots__ = ("_allocator", "_array", "_dtype", "_shape", "buffer", "description")
    buffer: Buffer

    def __init__(self, description: Description, out: Out | None, device: str | None) -> None:
        self.description, layout = description, description.layout
        if out is None:
            made_by = allocator(
                description.device if device is None else device, description.framework
            )
            self._allocator: Allocator | None = made_by
            self._dtype, self._shape = made_by.dtype(layout.dtype), layout.shape
            self._array, self.buffer = made_by.empty(layout.nbytes)
        else:
            out.check(layout)
            self._allocator, self._array, self.buffer = None, out.given, out.buffer

    @property
    def memory(self) -> Memory:
        return memory_of(self.buffer)

    def finish(self) -> Array:
        if self._allocator is None:
            return self._array
        return self._allocator.finish(self._array, self._dtype, self._shape)


def check_target(out: object, device: str | None) -> None:
    if device is not None:
        if out is not None:
            raise ValueError("out has a device of its own; give either out or device")
        devices.parse(device)


def outs_of(out: Any, count: int) -> Sequence[Out | None]:
    """For so many keys. `out` has an item for each, or is one array with a row for each."""
    if out is None:
        return [None] * count
    if isinstance(out, Mapping | Set) or not hasattr(out, "__len__"):
        raise TypeError(
            "out must be a list with an item for each key, or an array with a row for each, "
            f"not {type(out).__name__}"
        )
    if len(out) != count:
        raise ValueError(f"out has {len(out)} arrays, for {count} keys")
    if isinstance(out, Sequence | Rows):
        return [None if item is None else Out.of(item) for item in out]
    # With the dots a row of one dimension less is an array even if it is a single number.
    given = [out[index, ...] for index in range(count)]
    if not (count and is_contiguous(out)):
        return list(map(Out.of, given))
    layouts, rows = [layout_of(given[0])], Rows.of(borrow(out, writable=True), count)
    return [Out(array, layouts, row) for array, row in zip(given, rows, strict=True)]
