"""Shards: objects that hold a grid of chunks, and an index of where each lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from operator import floordiv, mod
from typing import NamedTuple

import numpy as np

from gds_store.errors import FormatError
from gds_store.formats.arrays.zarr.steps import Codec, listed
from gds_store.formats.chunks import codecs
from gds_store.formats.chunks.batch import ABSENT, Chunk, Extent
from gds_store.formats.chunks.cache import ChunkCache
from gds_store.formats.chunks.encoding import CHECKSUM_BYTES, Crc32c
from gds_store.formats.chunks.fetch import staged_as
from gds_store.memory.allocators import NUMPY
from gds_store.memory.host import Bytes
from gds_store.runtime.workers import for_each
from gds_store.store.handle import Handle

_OPEN_SHARDS = 64
_ABSENT = 2**64 - 1  # as a chunk's offset and as its size
_BYTES = Codec("bytes", {"endian": "little"})


class Shards(NamedTuple):
    """How an array's shards are made.

    Attributes:
        chunk: The shape of a chunk.
        counts: How many chunks a shard has along each axis.
        codecs: Of a chunk, as Zarr's metadata lists them.
        indexes: Of remote shards, each of which would cost a round trip.
    """

    chunk: tuple[int, ...]
    counts: tuple[int, ...]
    codecs: list[dict[str, object]]
    is_index_first: bool
    has_checksum: bool
    indexes: ChunkCache

    @staticmethod
    def of(shape: tuple[int, ...], all_codecs: list[Codec]) -> Shards | None:
        """None unless the chunks of a shard of this shape can be read by themselves."""
        if [codec.name for codec in all_codecs] != ["sharding_indexed"] or not shape:
            return None
        options = all_codecs[0].options
        chunk, index = tuple(options["chunk_shape"]), listed(options["index_codecs"])
        if index not in ([_BYTES], [_BYTES, Codec("crc32c", {})]):
            return None
        # Zarr reads shards that are transposed within a shard, but refuses them as an array.
        if "sharding_indexed" in [codec.name for codec in listed(options["codecs"])][1:]:
            return None
        counts, is_first = tuple(map(floordiv, shape, chunk)), options["index_location"] == "start"
        return Shards(chunk, counts, [*options["codecs"]], is_first, len(index) > 1, ChunkCache())

    def locate(
        self, file: Handle, chunks: list[Chunk], path_of: Callable[[tuple[int, ...]], str]
    ) -> Iterator[list[Chunk]]:
        """The chunks with their places, in shards that are open until the next list is drawn."""
        by_shard: dict[tuple[int, ...], list[Chunk]] = {}
        for chunk in chunks:
            by_shard.setdefault((*map(floordiv, chunk.coordinates, self.counts),), []).append(chunk)

        def open_shard(at: tuple[int, ...]) -> None:
            try:
                shard = closing.enter_context(Handle(file.store, path_of(at)))
            except ABSENT:
                return
            by_shard[at] = self._placed(staged_as(file, shard), by_shard[at])

        shards = [*by_shard]
        for first in range(0, len(shards), _OPEN_SHARDS):
            some = shards[first : first + _OPEN_SHARDS]
            with ExitStack() as closing:
                for_each(open_shard, some, len(some) if file.store.remote else 1)
                yield [chunk for at in some for chunk in by_shard.pop(at)]

    def _index(self, shard: Handle) -> Bytes:
        is_kept = shard.store.remote and shard.version.strong
        if is_kept and (kept := self.indexes.get(shard.path, shard.version)) is not None:
            return kept
        nbytes = 16 * math.prod(self.counts) + CHECKSUM_BYTES * self.has_checksum
        if shard.size < nbytes:
            raise FormatError("the shard is truncated: it has no whole index", path=shard.path)
        data: Bytes = shard.read_as(
            NUMPY, 0 if self.is_index_first else shard.size - nbytes, nbytes
        )
        if self.has_checksum and codecs.verified(Crc32c(), data) is None:
            raise FormatError("the shard's index does not match its checksum", path=shard.path)
        if is_kept:
            self.indexes.put(shard.path, shard.version, data.copy())
        return data

    def _placed(self, shard: Handle, chunks: list[Chunk]) -> list[Chunk]:
        index, placed = np.ndarray((*self.counts, 2), "<u8", self._index(shard)), []
        for chunk in chunks:
            coordinates, _, source, target = chunk
            offset, size = index[*map(mod, coordinates, self.counts)].tolist()
            if offset == size == _ABSENT:
                placed.append(chunk)
            elif offset + size > shard.size:
                cause = "the shard is damaged: its index places a chunk past its end"
                raise FormatError(cause, path=shard.path)
            else:
                placed.append(Chunk(coordinates, Extent(shard, offset, size), source, target))
        return placed
