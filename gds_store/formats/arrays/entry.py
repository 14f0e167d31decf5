"""Where an array lies: in one stretch of a file, or in tiles of several."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gds_store.errors import FormatError
from gds_store.formats.headers import Stored, checked_shape
from gds_store.formats.headers.torch_load import Loaded, Special
from gds_store.formats.headers.zips import Compressed
from gds_store.store.handle import Handle

Point: TypeAlias = tuple[int, ...]


class ArrayEntry(NamedTuple):
    """An array in an open file. `compressed` is the way to its bytes, if they are not plain."""

    file: Handle
    stored: Stored
    compressed: Compressed | Loaded | Special | Tiles | None = None

    @property
    def files(self) -> list[Handle]:
        tiles = self.compressed.parts if isinstance(self.compressed, Tiles) else []
        return [self.file, *(tile.file for _, tile in tiles)]

    def refiled(self, change: Callable[[Handle], Handle]) -> ArrayEntry:
        source = self.compressed
        if isinstance(source, Tiles):
            source = Tiles([(corner, tile.refiled(change)) for corner, tile in source.parts])
        return ArrayEntry(change(self.file), self.stored, source)


class Tiles:
    """The arrays that make up a larger one, each with the coordinates of its first item.

    The larger one's offsets are those that it would have in C order, from 0.
    """

    def __init__(self, parts: list[tuple[Point, ArrayEntry]]) -> None:
        self.parts = parts


def tiled(shape: Point, parts: Sequence[tuple[Point, ArrayEntry]]) -> ArrayEntry:
    """The array that these make up. Raises `FormatError` unless each item is in exactly one."""
    first = parts[0][1]
    dtype, packed = first.stored.dtype, first.stored.packed
    if len(parts) == 1 and first.stored.shape == shape and not any(parts[0][0]):
        return first
    if any((tile.stored.dtype, tile.stored.packed) != (dtype, packed) for _, tile in parts):
        raise FormatError("its chunks differ in dtype")
    shape = checked_shape(shape, dtype.itemsize)
    parts = [(corner, tile) for corner, tile in parts if tile.stored.nbytes]
    _check_tiling(shape, tuple((corner, tile.stored.shape) for corner, tile in parts))
    if len(parts) == 1:
        return parts[0][1]
    return ArrayEntry(first.file, Stored(0, dtype, shape, packed=packed), Tiles(parts))


@functools.lru_cache(maxsize=64)
def _check_tiling(shape: Point, boxes: tuple[tuple[Point, Point], ...]) -> None:
    for corner, sizes in boxes:
        is_inside = len(corner) == len(sizes) == len(shape) and all(
            0 <= at <= length - size for at, size, length in zip(corner, sizes, shape, strict=True)
        )
        if not is_inside:
            raise FormatError(f"its chunk {list(sizes)} at {list(corner)} is not in {list(shape)}")
    lows = np.array([corner for corner, _ in boxes], np.int64)
    highs = lows + np.array([sizes for _, sizes in boxes], np.int64)
    for number in range(1, len(boxes)):
        if ((lows[:number] < highs[number]) & (lows[number] < highs[:number])).all(axis=1).any():
            raise FormatError(
                f"its chunk at {list(boxes[number][0])} overlaps another",
                fix="The folder may hold the files of two saves.",
            )
    if (count := sum(math.prod(sizes) for _, sizes in boxes)) != math.prod(shape):
        raise FormatError(
            f"its chunks hold {count} of its {math.prod(shape)} items",
            fix="A rank's files may be missing.",
        )
