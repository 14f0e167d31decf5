"""The decoder on the host. Each thread reads some chunks and decodes them, so the two overlap."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeAlias

import numpy as np

from gds_store import system
from gds_store.errors import FormatError, Operation
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.chunks import codecs
from gds_store.formats.chunks.batch import ABSENT, Batch, Chunk, Extent
from gds_store.formats.chunks.fetch import fetch, most_stored_bytes, pool, staged_as
from gds_store.formats.chunks.result import Result
from gds_store.memory.host import Bytes
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store.handle import Handle

Keep: TypeAlias = Callable[[Chunk, Bytes], None]

# How many decoded bytes a thread takes on at a time. Less than the least is not worth a thread.
_LEAST_GROUP_BYTES, _LOCAL_GROUP_BYTES, _REMOTE_GROUP_BYTES = 256 << 10, 4 << 20, 16 << 20
_GROUP_CHUNKS = 256
# Of the groups under way, unless two are more.
_UNDER_WAY_BYTES = max(256 << 20, system.cores() * (32 << 20))
# From here on a chunk that is not encoded gets a read of its own, of just what is needed.
_LOCAL_ALONE_BYTES, _REMOTE_ALONE_BYTES = 256 << 10, 8 << 20


class HostDecoder:
    """The decoder for results on the host. `keep` is given each chunk's decoded bytes."""

    def __init__(self, keep: Keep | None = None) -> None:
        self._keep = keep

    def decode(self, batch: Batch, dest: Destination) -> None:
        """As `Decoder.decode`, but it leaves no chunk. A damaged one raises `FormatError`."""
        file, encoding, chunks = batch
        result = Result(dest, encoding.dtype, encoding.scaling)
        nbytes, cores, is_remote = encoding.nbytes, system.cores(), file.store.remote
        alone_bytes = _REMOTE_ALONE_BYTES if is_remote else _LOCAL_ALONE_BYTES
        if is_remote:
            group_bytes, workers = _REMOTE_GROUP_BYTES, max(io_depth(), cores)
        else:
            fair_bytes = max(len(chunks) * nbytes // (8 * cores), _LEAST_GROUP_BYTES)
            # A few more than there are cores, for those that wait for the disk.
            group_bytes, workers = min(fair_bytes, _LOCAL_GROUP_BYTES), cores + 1 + cores // 4
        count = min(max(group_bytes // nbytes, 1), _GROUP_CHUNKS)
        groups = [*runs_of(chunks, count)]
        workers = min(workers, len(groups), max(_UNDER_WAY_BYTES // (count * nbytes), 2))

        @cache
        def codec_for(skipped: int) -> codecs.Codec:
            return codecs.Codec(encoding.taken(skipped), nbytes, pool.take)

        def place(job: tuple[Chunk, Bytes | None]) -> None:
            (chunk, data), keep = job, self._keep
            if data is None:
                result.fill(chunk.target, encoding.fill)
                return
            room = np.empty(nbytes, np.uint8) if keep else result.room_for(chunk, nbytes)
            codec = codec_for(chunk.stored.skipped if isinstance(chunk.stored, Extent) else 0)
            try:
                items = codec.decode(data, room)
            except FormatError as error:
                raise FormatError(error.cause, path=_path_of(batch, chunk)) from None
            if keep:
                keep(chunk, items)
            if keep or room is None:
                result.put(items, chunk.source, chunk.target)

        def work(group: Sequence[Chunk]) -> None:
            if not encoding.steps and nbytes >= alone_bytes:
                for chunk in group:
                    _read_plain(batch, result, chunk)
                return
            datas = fetch(file, group, most_stored_bytes(nbytes))
            # The threads of a few remote groups would leave cores idle.
            threads = min(-(-cores // workers), len(group) * nbytes // _LEAST_GROUP_BYTES)
            for_each(place, zip(group, datas, strict=True), min(threads, len(group)))

        for_each(work, groups, workers)


def runs_of(chunks: Sequence[Chunk], count: int) -> Iterator[Sequence[Chunk]]:
    return (chunks[first : first + count] for first in range(0, len(chunks), count))


def _path_of(batch: Batch, chunk: Chunk) -> str:
    stored = chunk.stored
    return stored.file.path if isinstance(stored, Extent) else stored or batch.file.path


def _read_plain(batch: Batch, result: Result, chunk: Chunk) -> None:
    nbytes, stored = batch.encoding.nbytes, chunk.stored

    def read(extent: Extent) -> None:
        with Operation("read", extent.file.path):
            codecs.check_size(extent.nbytes, nbytes)
        file = staged_as(batch.file, extent.file)
        if (room := result.room_for(chunk, nbytes)) is not None:
            file.read_into(room, extent.offset)
            return
        start, axes = chunk.source
        low, high = (start + sum(axis.bounds()[end] for axis in axes) for end in (0, 1))
        data = pool.take(high - low + batch.encoding.dtype.itemsize)
        file.read_into(data, extent.offset + low)
        result.put(data, chunk.source._replace(offset=start - low), chunk.target)

    if isinstance(stored, Extent):
        read(stored)
        return
    if stored:
        with suppress(*ABSENT), Handle(batch.file.store, stored) as file:
            read(Extent(file, 0, file.size))
            return
    result.fill(chunk.target, batch.encoding.fill)
