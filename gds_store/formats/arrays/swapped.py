"""Numbers in the other byte order, which go to a GPU as they are and are swapped where they lie."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.selection import Axis
from gds_store.formats.chunks.gpu.items import Move, conversion, place
from gds_store.formats.chunks.gpu.lane import compiles, on_lane
from gds_store.memory.borrow import borrow
from gds_store.memory.dtypes import DType


def is_swappable(stored: DType) -> bool:
    """Whether a GPU that has a compiler would swap such items."""
    return not stored.isnative and conversion(stored) is not None


def gpu_swaps(stored: DType, dest: Destination) -> bool:
    """Whether that place is on a GPU that can make its items of these."""
    if stored.newbyteorder("=") != dest.dtype or not is_swappable(stored):
        return False
    gpu = borrow(dest.flat, writable=True).gpu
    return gpu is not None and compiles(gpu, "items.place")


def swap(dests: Iterable[Destination]) -> None:
    """Swap the items of places for which `gpu_swaps` holds. Tied ones are swapped once."""
    done: set[int] = set()
    for dest in dests:
        memory, item_bytes = borrow(dest.flat, writable=True), dest.dtype.itemsize
        views: list[Any] = [view for region in memory.regions for view in region.views]
        boxes = {v.address: [Axis(len(v) // item_bytes, item_bytes)] for v in views}
        moves = [Move(at, axes, at, axes) for at, axes in boxes.items() if at not in done]
        done.update(boxes)
        how = conversion(dest.dtype.newbyteorder())
        assert how
        assert memory.gpu
        on_lane(memory.gpu, partial(place, how=how, moves=moves))
