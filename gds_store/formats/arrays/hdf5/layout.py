"""The chunks of an HDF5 dataset: their filters as steps, their places, and h5py's reads."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.hdf5 import plain
from gds_store.formats.arrays.hdf5.index import MISSING, ChunkIndex
from gds_store.formats.arrays.hdf5.reader import H5pyReader
from gds_store.formats.arrays.index import Picks
from gds_store.formats.arrays.read import Read
from gds_store.formats.arrays.selection import strides_of
from gds_store.formats.chunks.batch import Batch, Box, Chunk, Extent
from gds_store.formats.chunks.cut import Cut, numbers_of
from gds_store.formats.chunks.encoding import (
    BitshuffleLz4,
    Blosc,
    Deflate,
    Encoding,
    Fletcher32,
    Lz4,
    Shuffle,
    Step,
    Zstd,
    proved,
)
from gds_store.formats.chunks.fetch import POOLED
from gds_store.formats.chunks.layout import UNKNOWN_STEPS, Layout
from gds_store.formats.chunks.result import Result, flattened
from gds_store.formats.headers import Stored
from gds_store.memory.host import Bytes
from gds_store.runtime.workers import check_cancelled
from gds_store.store.handle import Handle

TILE_BYTES = 4 << 20  # The most that h5py is asked for at once, unless a chunk is more.
_FETCH_BYTES = 32 << 20
# For fewer, a call of h5py's for each costs less than to work out their tile.
_LEAST_TILE_CHUNKS = 8
_BLOSC_COMPRESSORS = {0: "blosclz", 1: "lz4", 2: "lz4hc", 4: "zlib", 5: "zstd"}  # but not Snappy


def steps_of(filters: list[Any]) -> tuple[Step, ...] | None:
    """For what h5py tells of each filter. None if we have not proved these."""
    return proved([_step(code, values) for code, _, values, _ in filters])


def _step(code: int, values: tuple[int, ...]) -> Step | None:
    match code, values:
        case 1, _:
            return Deflate("zlib")
        case 2, (item_bytes,) if item_bytes:
            return Shuffle(item_bytes)
        case 3, _:
            return Fletcher32()
        case 32001, _ if name := _BLOSC_COMPRESSORS.get(values[6] if len(values) > 6 else 0):
            return Blosc(name)
        case 32004, _:
            return Lz4("hdf5")
        case 32008, (_, _, item_bytes, _, 2, *_) if 0 < item_bytes < 256:  # as Blosc takes
            return BitshuffleLz4(item_bytes)
        case 32015, _:
            return Zstd()
    return None


class Hdf5Layout(Layout):
    """Without an index, h5py fetches the bytes too."""

    owner = "h5py"
    is_one_file = True

    def __init__(
        self,
        stored: Stored,
        chunk: tuple[int, ...],
        reader: H5pyReader,
        *,
        index: ChunkIndex | None = None,
        steps: tuple[Step, ...] = (),
        obstacle: str | None,
        is_chunked: bool,
    ) -> None:
        self._stored, self._reader, self._index = stored, reader, index
        self.obstacle, self.is_chunked = obstacle, is_chunked
        order, fill = tuple(range(len(chunk))), bytes(stored.dtype.itemsize)
        self.encoding = Encoding(steps, stored.dtype, chunk, order, fill)

    def batches(self, file: Handle, chunks: list[Chunk]) -> Generator[Batch, None, None]:
        index, encoding = self._index, self.encoding
        assert index  # Without one, `fill` has read it all.
        coordinates = np.array([chunk.coordinates for chunk in chunks])
        numbers = coordinates @ strides_of(index.counts, 1)
        places: list[Extent | None] = [None] * len(chunks)
        if not (grid := index.find(file, numbers)):
            places = [Extent(file, 0, 0, UNKNOWN_STEPS)] * len(chunks)
        elif len(present := np.flatnonzero((rows := grid.rows(numbers)) != MISSING)):
            offsets, sizes, skipped = (column[rows[present]] for column in grid[1:4])
            skipped &= (1 << len(encoding.steps)) - 1
            # A writer may leave the chunks at the edges unfiltered, and h5py does not tell if so.
            is_edge = ((coordinates[present] + 1) * encoding.shape > self._stored.shape).any(axis=1)
            skipped[is_edge & (sizes == encoding.nbytes) & bool(encoding.steps)] = UNKNOWN_STEPS
            for number, *place in np.column_stack([present, offsets, sizes, skipped]).tolist():
                places[number] = Extent(file, *place)
        if grid and grid.fill and not self.obstacle:
            encoding = replace(encoding, fill=grid.fill)
        placed = zip(chunks, places, strict=True)
        yield Batch(file, encoding, [Chunk(at, place, s, t) for (at, _, s, t), place in placed])

    def decode(
        self, file: Handle, chunks: Sequence[Chunk], datas: Sequence[Bytes | None]
    ) -> Iterator[np.ndarray[Any, Any]]:
        held = {
            chunk.stored.offset: data
            for chunk, data in zip(chunks, datas, strict=True)
            if isinstance(chunk.stored, Extent) and chunk.stored.nbytes
        }
        shape = self.encoding.shape
        with self._reader.opened(file, held) as read:
            for chunk in chunks:
                axes = zip(chunk.coordinates, shape, self._stored.shape, strict=True)
                items = read(tuple(slice(at * n, min(at * n + n, end)) for at, n, end in axes))
                if items.shape != shape:
                    whole = np.zeros(shape, items.dtype)
                    whole[*map(slice, items.shape)], items = items, whole
                yield items

    def reads(
        self, file: Handle, picks: Picks, dest: Destination, by_gpu: Callable[[int], bool]
    ) -> list[Read]:
        assert self._index
        return plain.reads_of(file, self._stored, self._index, picks, dest, by_gpu)

    def fill(self, file: Handle, picks: Picks, result: Result, is_wanted: bool) -> bool:
        tile, count = self._tile(picks)
        if self._index and not (is_wanted and count >= _LEAST_TILE_CHUNKS):
            return False
        parts, dtype = Cut(picks, tile).parts(result.dest), self._stored.dtype
        while some := [*islice(parts, max(_FETCH_BYTES // (count * self.encoding.nbytes), 1))]:
            with self._reader.opened(file, self._fetch(file, [part for part, _ in some])) as read:
                for part, target in some:
                    check_cancelled()
                    low, high = part.bounds()
                    box = read(tuple(map(slice, low.tolist(), (high + 1).tolist())))
                    offset, axes, _, _ = part.selection(Stored(0, dtype, box.shape), low)
                    result.put(flattened(box, dtype), Box(offset, axes), target)
        return True

    def _tile(self, picks: Picks) -> tuple[tuple[int, ...], int]:
        """A shape of whole chunks that the index leaves none out of, and how many it touches."""
        tile, count, (low, high) = [*self.encoding.shape], 1, picks.bounds()
        steps = sum(abs(move.step) for move in picks.moves) + np.zeros_like(low)
        for axis in reversed(range(len(tile) if self.is_chunked else 0)):
            if 0 < steps[axis] <= tile[axis]:
                touched = int(high[axis] // tile[axis] - low[axis] // tile[axis]) + 1
                room = max(TILE_BYTES // (count * self.encoding.nbytes), 1)
                tile[axis] = self._stored.shape[axis] if touched <= room else tile[axis] * room
                count *= min(touched, room)
        return tuple(tile), count

    def _fetch(self, file: Handle, parts: list[Picks]) -> dict[int, Bytes]:
        """The chunks that these touch, by their offsets."""
        if not (index := self._index):
            return {}
        numbers = np.concatenate([numbers_of(part, index.chunk, index.counts) for part in parts])
        if not (grid := index.find(file, numbers)):
            return {}
        rows = grid.rows(numbers)
        offsets, sizes = (column[rows[rows != MISSING]] for column in grid[1:3])
        return dict(zip(offsets.tolist(), file.read_list(offsets, sizes, POOLED), strict=False))
