"""A result on the host, into which the items of chunks are put."""

from __future__ import annotations

import math
from types import NoneType
from typing import Any

import numpy as np

from gds_store.formats.arrays.cf import Decoding
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.selection import Axis, offsets_of, strided_view
from gds_store.formats.chunks.batch import Box, Chunk
from gds_store.memory.borrow import borrow
from gds_store.memory.host import Bytes


class Result:
    """Threads may put items at once. For objects `dest.flat` is a flat array of them.

    Args:
        stored: The dtype of the items that it is given.
        scaling: The way from those to the values.
    """

    def __init__(self, dest: Destination, stored: np.dtype[Any], scaling: Decoding | None) -> None:
        self.dest, self._stored, self._scaling = dest, stored, scaling
        self._flat: Any = dest.flat
        if not stored.hasobject:
            (memory := borrow(dest.flat, writable=True)).wait()
            view: Any = memory.regions[0].views[0]
            self._flat = np.frombuffer(view, np.uint8)
        self._is_as_stored = dest.dtype == stored and not scaling

    def room_for(self, chunk: Chunk, nbytes: int) -> Bytes | None:
        """Its target, if that is to hold all of the chunk's bytes just as they are."""
        source, target = chunk.source, chunk.target
        if source.offset or not self._is_as_stored:
            return None
        selected_bytes = self._stored.itemsize
        for (length, step, table), to in zip(source.axes, target.axes, strict=True):
            if step != to.step or table is not None or to.table is not None:
                return None
            selected_bytes *= length
        room: Bytes = self._flat[target.offset : target.offset + nbytes]
        return room if selected_bytes == nbytes else None

    def fill(self, target: Box, item: bytes) -> None:
        self.put(item, Box(0, tuple(Axis(axis.length) for axis in target.axes)), target)

    def put(self, data: Any, source: Box, target: Box) -> None:
        """`data` is bytes, or a flat array of objects."""
        if self._stored.hasobject:
            to, of = (offsets_of(*box) // self._stored.itemsize for box in (target, source))
            self._flat[to] = data[of]
            return
        lengths, steps, tables = zip(*source.axes, *target.axes, (1, 0, None), strict=True)
        count = len(source.axes)
        if {*map(type, tables)} != {NoneType}:
            # NumPy puts the axes that it picks by arrays first, so both sides have them there.
            picked = sorted({i % count for i, table in enumerate(tables) if table is not None})
            items, index = strided_view(data, self._stored, *source, picked)
            items = items[index]
            places, index = strided_view(self._flat, self.dest.dtype, *target, picked)
        else:
            shape, index = lengths[:count], ...
            items = np.ndarray(shape, self._stored, data, source.offset, steps[:count])
            places = np.ndarray(shape, self.dest.dtype, self._flat, target.offset, steps[count:-1])
        if scaling := self._scaling:
            packed = scaling.packed if self._stored.isnative else scaling.packed.newbyteorder()
            scaling.apply(np, items := items.view(packed).astype(scaling.dtype))
        places[index] = items


def flattened(items: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> Any:
    """An owner's array, as `Result.put` takes it."""
    flat = np.ascontiguousarray(items, dtype).reshape(math.prod(items.shape))
    return flat if dtype.hasobject else flat.view(np.uint8)
