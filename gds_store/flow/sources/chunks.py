"""`from_chunks`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gds_store.errors import Changed, FormatError
from gds_store.flow.caller import Caller
from gds_store.flow.contract import QUEUE_BYTES, Item
from gds_store.flow.sources.feed import Feed
from gds_store.flow.sources.recycler import Recycler
from gds_store.flow.sources.stored import StoredFeed, StoredPart, recording, travels
from gds_store.locations import Location, locate
from gds_store.memory.allocators import NUMPY, Array
from gds_store.memory.arrays import Layout
from gds_store.memory.borrow import borrow
from gds_store.ranges import Span
from gds_store.services.contract import Metadata
from gds_store.services.secrets import redact
from gds_store.store import Store

_BYTE = np.dtype(np.uint8)
_RECYCLED_FROM_BYTES = 1 << 20
_CHUNKS_IN_USE = 8  # beyond those in the source's queue


def opener(url: Location, chunk_bytes: int, record_bytes: int) -> Callable[[], Feed]:
    store, path = locate(url)
    name = path if isinstance(url, tuple) else redact(os.fspath(url))
    return partial(_ChunkFeed, store, path, name, chunk_bytes, record_bytes)


class _ChunkFeed(StoredFeed):
    def __init__(
        self, store: Store, path: str, name: str, chunk_bytes: int, record_bytes: int
    ) -> None:
        store = recording(store)
        allocator = store._engine.allocator(None)
        self._file = _HeldFile(store, path)
        self._name = name
        self._chunk_bytes = max(chunk_bytes - chunk_bytes % record_bytes, record_bytes)
        self._recycler = Recycler(QUEUE_BYTES // self._chunk_bytes + _CHUNKS_IN_USE)
        if allocator is NUMPY and self._chunk_bytes >= _RECYCLED_FROM_BYTES:
            allocator = self._recycler
        if odd := self._file.size % record_bytes:
            self.close()
            cause = f"it ends with {odd} bytes that are no whole record of {record_bytes}"
            raise FormatError(cause, operation="from_chunks", path=name)
        super().__init__(store, -(-self._file.size // self._chunk_bytes), allocator)

    def nbytes(self, number: int) -> int:
        return min(self._chunk_bytes, self._file.size - number * self._chunk_bytes)

    def label(self, number: int) -> str:
        offset, nbytes = self._span(number)
        return f"bytes {offset} to {offset + nbytes} of {self._name!r}"

    def read(self, number: int) -> Array:
        array = self._file.opened._version.transfer(self._span(number), self._allocator)
        return self._allocator.finish(array)

    def parts(self, numbers: range, caller: Caller) -> Iterator[Item]:
        portable = self._file.identified and travels(self._store)
        for number in numbers:
            span = self._span(number)
            fill = partial(self._file.read_into, span)
            layout = Layout(_BYTE, (span.nbytes,))
            yield StoredPart(layout, self.label(number), portable, fill), number

    def close(self) -> None:
        self._file.opened.close()
        self._recycler.clear()

    def _span(self, number: int) -> Span:
        return Span(number * self._chunk_bytes, self.nbytes(number))


class _HeldFile:
    """One version of a file. Unpickled, it reads that version or raises `Changed`."""

    def __init__(self, store: Store, path: str) -> None:
        # If the file is replaced between these two, then it will never again look as it did.
        self._elsewhere = _Version(store, path, store.stat(path))
        self.opened = store.open(path)
        self.size = self.opened._version.size
        metadata = self._elsewhere.metadata
        self.identified = metadata.size == self.size and bool(metadata.etag or metadata.modified)

    def read_into(self, span: Span, out: Array) -> None:
        self.opened._version.transfer(span, borrow(out, writable=True))

    def __reduce__(self) -> tuple[type[_Version], tuple[Store, str, Metadata]]:
        version = self._elsewhere
        return _Version, (version.store, version.path, version.metadata)


class _Version:
    def __init__(self, store: Store, path: str, metadata: Metadata) -> None:
        self.store = store
        self.path = path
        self.metadata = metadata

    def read_into(self, span: Span, out: Array) -> None:
        with self.store.open(self.path) as file:
            if self.store.stat(self.path) != self.metadata:
                cause = "the file is not the version with which the flow began"
                raise Changed(cause, operation="read", path=self.path)
            file._version.transfer(span, borrow(out, writable=True))
