"""The source of `from_chunks`: one file in chunks of whole records."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gds_store.errors import FormatError, Operation, OutOfRange
from gds_store.flow.contract import QUEUE_BYTES, Item, UnreadPart
from gds_store.flow.sources.feed import Feed
from gds_store.flow.sources.live import LogFeed
from gds_store.flow.sources.stored import StoredFeed, travels
from gds_store.formats.headers.detection import require_raw
from gds_store.memory.allocators import NUMPY, Array, Pooled
from gds_store.memory.arrays import Layout
from gds_store.memory.blocks import BlockPool
from gds_store.memory.caller import Caller
from gds_store.ranges import Span
from gds_store.services.secrets import redact
from gds_store.store import Store
from gds_store.store.handle import Handle
from gds_store.store.locations import Location, locate

_BYTE = np.dtype(np.uint8)
_CHUNKS_IN_USE = 8  # beyond those in the source's queue


def opener(
    url: Location, chunk_bytes: int, record_bytes: int, offset: int | None, follow: bool
) -> Callable[[], Feed]:
    store, path = locate(url)
    name = path if isinstance(url, tuple) else redact(os.fspath(url))
    chunk_bytes = max(chunk_bytes - chunk_bytes % record_bytes, record_bytes)
    if follow:
        return partial(LogFeed, store, path, name, chunk_bytes, record_bytes, offset or 0)
    return partial(_ChunkFeed, store, path, name, chunk_bytes, record_bytes, offset)


class _ChunkFeed(StoredFeed):
    def __init__(
        self,
        store: Store,
        path: str,
        name: str,
        chunk_bytes: int,
        record_bytes: int,
        offset: int | None,
    ) -> None:
        super().__init__(store)
        self._file = Handle(self.store, path, lasting=True)
        self._name, self.version = name, self._file.version
        self._chunk_bytes, self._offset = chunk_bytes, offset or 0
        self._pool = BlockPool(QUEUE_BYTES, _CHUNKS_IN_USE)
        if self.allocator is NUMPY:
            self.allocator = Pooled(self._pool)
        try:
            with Operation("from_chunks", name):
                if offset is None and record_bytes > 1:
                    fix = "Use open_array, or give the offset at which the records begin."
                    require_raw(self._file.read, may_be_text=True, fix=fix)
                if (left := self._file.size - self._offset) < 0:
                    raise OutOfRange(f"the offset {offset} is past its {self._file.size} bytes")
                if odd := left % record_bytes:
                    raise FormatError(
                        f"it ends with {odd} bytes that are no whole record of {record_bytes}"
                    )
        except BaseException:
            self.close()
            raise
        self.count = -(-left // chunk_bytes)

    def identity(self) -> object:
        return self._file.path, self._file.size, self._offset, self._chunk_bytes

    def nbytes(self, number: int) -> int:
        return self._span(number).nbytes

    def label(self, number: int) -> str:
        offset, nbytes = self._span(number)
        return f"bytes {offset} to {offset + nbytes} of {self._name!r}"

    def read(self, number: int) -> Array:
        return self.allocator.finish(self._file.read_as(self.allocator, *self._span(number)))

    def parts(self, numbers: range, caller: Caller) -> Iterator[Item]:
        portable = self._file.version.tag is not None and travels(self.store)
        for number in numbers:
            span = self._span(number)
            fill = partial(self._file.read_into, offset=span.offset)
            layout = Layout(_BYTE, (span.nbytes,))
            yield UnreadPart(layout, self.label(number), portable, fill), number

    def close(self) -> None:
        self._file.close()
        self._pool.clear()

    def _span(self, number: int) -> Span:
        offset = self._offset + number * self._chunk_bytes
        return Span(offset, min(self._chunk_bytes, self._file.size - offset))
