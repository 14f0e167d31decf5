"""The chunks of a Zarr array: their objects, and Zarr's decoding of those that we leave to it."""

from __future__ import annotations

import copy
import posixpath
from collections.abc import Callable, Generator, Iterator, Sequence
from time import monotonic
from typing import Any

import numpy as np

from gds_store.errors import Changed, FormatError, Operation
from gds_store.formats.arrays.zarr import metadata
from gds_store.formats.arrays.zarr.metadata import Document
from gds_store.formats.arrays.zarr.shards import Shards
from gds_store.formats.arrays.zarr.steps import codecs_of, encoding_of, listed, step_of
from gds_store.formats.chunks import codecs
from gds_store.formats.chunks.batch import Batch, Chunk
from gds_store.formats.chunks.encoding import Encoding
from gds_store.formats.chunks.fetch import most_stored_bytes
from gds_store.formats.chunks.layout import Layout
from gds_store.formats.headers import checked_shape
from gds_store.memory.host import Bytes
from gds_store.runtime.workers import for_each_made
from gds_store.services.metadata import Version
from gds_store.store.base import StoreBase
from gds_store.store.handle import Handle

# A remote array could have been replaced during a longer read, to which one request adds little.
_RECHECK_SECONDS = 0.5


class Folder(Handle):
    """The folder of a Zarr array, which stands for its objects. It has no bytes of its own."""

    def __init__(self, store: StoreBase, path: str) -> None:
        self.store, self.path = copy.copy(store), path
        self.lasting, self.staging, self.size, self.head = True, None, 0, b""

    @property
    def version(self) -> Version:
        """Another machine may have another local folder under this path."""
        return Version(0, self.path if self.store.remote else None)


class ZarrLayout(Layout):
    """The layout that this metadata describes.

    Args:
        watched: The attributes on which the values depend.
        texts: The documents as they were read, if they were.

    Attributes:
        array: Zarr's, with no chunks.
        meaning: All of the metadata that says what a chunk's bytes mean.
    """

    owner = "Zarr"

    def __init__(self, document: Document, watched: Sequence[str], texts: dict[str, bytes]) -> None:
        self.array = array = metadata.array_of(document)
        self._document: Document = document | {"attributes": {}}
        self._watched = watched
        self.meaning = self._meaning(array)
        self._names = [metadata.NODE]
        if array.metadata.zarr_format == 2:
            self._names = [metadata.ARRAY, metadata.ATTRIBUTES] if watched else [metadata.ARRAY]
        self._texts = {name: texts[name] for name in self._names if name in texts} or None

        is_v3, chain = array.metadata.zarr_format == 3, codecs_of(array)
        shape = array.metadata.chunk_grid.chunk_shape if is_v3 else array.chunks
        shape = tuple(max(length, 1) for length in shape)
        self._shards = Shards.of(shape, chain)
        if self._shards:
            shape, chain = self._shards.chunk, listed(self._shards.codecs)
        checked_shape(shape, array.dtype.itemsize)
        self._outermost = step_of(chain[-1]) if chain else None
        if isinstance(found := encoding_of(array, shape, chain), Encoding):
            self.encoding, self.obstacle = found, None
        else:
            self.encoding = Encoding((), array.dtype, shape, tuple(range(len(shape))), b"")
            self.obstacle = found

    def batches(self, file: Handle, chunks: list[Chunk]) -> Generator[Batch, None, None]:
        prefix, key_of = posixpath.join(file.path, ""), self.array.metadata.encode_chunk_key
        if self._shards:
            for some in self._shards.locate(file, chunks, lambda at: prefix + key_of(at)):
                yield Batch(file, self.encoding, some)
        else:
            some = [Chunk(at, prefix + key_of(at), *boxes) for at, _, *boxes in chunks]
            yield Batch(file, self.encoding, some)

    def decode(
        self, file: Handle, chunks: Sequence[Chunk], datas: Sequence[Bytes | None]
    ) -> Iterator[np.ndarray[Any, Any]]:
        """Zarr gets them as an array of its own, one below the other, and so needs one call."""
        shape, count = self.encoding.shape, len(chunks)
        document = self._document | {"shape": [count * shape[0], *shape[1:]] if shape else []}
        if self._shards:
            grid = {"name": "regular", "configuration": {"chunk_shape": shape}}
            document |= {"chunk_grid": grid, "codecs": self._shards.codecs}
        stored: dict[str, Any] = {}
        array, prototype = metadata.array_of(document, stored), _host_prototype()
        for number, data in enumerate(datas):
            if data is not None:
                if self._outermost and not self.encoding.dtype.hasobject:
                    with Operation("read", file.path):
                        most_bytes = most_stored_bytes(self.encoding.nbytes)
                        codecs.check_claim(self._outermost, data, most_bytes)
                at = (number, *[0] * len(shape))[: len(shape)]
                stored[array.metadata.encode_chunk_key(at)] = prototype.buffer.from_array_like(data)
        try:
            items = array.get_basic_selection(..., prototype=prototype)
        except MemoryError:
            raise
        except Exception as error:  # Each codec has errors of its own.
            cause = f"Zarr cannot read the data ({type(error).__name__}: {str(error)[:200]})"
            raise FormatError(cause, operation="read", path=file.path) from error
        items = np.asarray(items, self.array.dtype).reshape(count, *shape)
        return (items[number, ...] for number in range(count))

    def unchanged(self, file: Handle, work: Callable[[], object]) -> None:
        """Chunks may be written and the array may grow, but they must mean what they did."""

        def meanwhile() -> Iterator[Handle]:
            yield file
            work()

        started = monotonic()
        try:
            if file.store.remote:  # In the same round trip as the first chunks.
                for_each_made(self._check, meanwhile(), 2)
            else:
                work()
            if not file.store.remote or monotonic() - started > _RECHECK_SECONDS:
                self._check(file)
        except FormatError:  # The chunks of another array look damaged.
            self._check(file)
            raise

    def _check(self, file: Handle) -> None:
        store = (
            file.store.variant(on_transfer=None) if file.store.settings.on_transfer else file.store
        )
        for name in self._names:  # A chunk that the cache lacked may be of another array.
            store.revalidate(posixpath.join(file.path, name))
        if (texts := metadata.read_texts(store, file.path, self._names)) == self._texts:
            return
        with Operation("read", file.path):
            now = metadata.array_of(document) if (document := metadata.array_in(texts)) else None
            if (
                now is None
                or self._meaning(now) != self.meaning
                or any(new < old for new, old in zip(now.shape, self.array.shape, strict=True))
            ):
                store.revalidate(file.path, below=True)
                cause = "the array was replaced, shrunk or deleted after its metadata was read"
                raise Changed(cause, fix="Open it again, and consolidate its group if that was.")
        self._texts = texts

    def _meaning(self, array: Any) -> str:
        """As text, in which NaN equals NaN."""
        about, attrs = array.metadata, metadata.labels_of(array).attrs if self._watched else {}
        key = about.encode_chunk_key((0,) * array.ndim)
        facts = array.dtype, array.chunks, array.shards, about.fill_value, key, codecs_of(array)
        return repr((facts, getattr(about, "order", None), [*map(attrs.get, self._watched)]))


def _host_prototype() -> Any:
    """Zarr's settings may ask for a GPU's buffers."""
    metadata.import_zarr()
    from zarr.buffer import cpu

    return cpu.buffer_prototype
