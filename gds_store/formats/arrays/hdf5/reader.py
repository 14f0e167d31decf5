"""h5py on a file object of ours, which reads whatever is not on the fast path."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from gds_store.errors import FormatError, StoreError, Unsupported
from gds_store.extras import need
from gds_store.store.handle import Handle
from gds_store.store.raw_file import RawFile

# What h5py turns the errors of HDF5 into.
H5PY_ERRORS = OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError

_CHILDREN = 64  # for which a node of the tree has room, unless its writer chose otherwise


def import_h5py() -> Any:
    return need("h5py", "reading HDF5", "hdf5")


@contextmanager
def root_of(source: Source, cause: str, name: str | None = None) -> Iterator[Any]:
    """The file, open in h5py, whose errors become a `FormatError` with this cause.

    With a `name`, h5py opens that local file itself.
    """
    try:
        with import_h5py().File(name or source) as root:
            yield root
    except StoreError:
        raise
    except H5PY_ERRORS as error:
        raise FormatError(f"{cause} ({str(error)[:200]})", path=source.handle.path) from error
    finally:
        # HDF5 and h5py take some failed reads for a "no", and go on.
        if source.failure:
            raise source.failure


class Source(RawFile):
    """The file that h5py reads, from where its HDF5 data begins.

    h5py walks the tree of a dataset's chunks node by node, which would be a request for each.
    So when it reads a branch, what look like that one's children are fetched in one batch.

    Args:
        chunks: Bytes that have been fetched already, by their offsets in the whole file.
        metadata: Keeps all else that is read, for the next `Source` of this file.
    """

    def __init__(
        self,
        file: Handle,
        start: int,
        chunks: Mapping[int, Any] | None = None,
        metadata: dict[int, bytes] | None = None,
    ) -> None:
        super().__init__(file, start, held=(chunks or {}).items())
        self._chunks = chunks or {}
        self._keeps = metadata is not None
        self._metadata = {} if metadata is None else metadata

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        if len(chunk := self._chunks.get(self.start + self._position, b"")) == len(view):
            view[:] = chunk
            self._position += len(view)
            return len(view)
        try:
            return self._read_into(view)
        except BaseException as error:
            self.failure = self.failure or error
            raise

    def _read_into(self, view: memoryview) -> int:
        offset = self.tell()
        kept = self._metadata.get(offset) if self._keeps else self._metadata.pop(offset, None)
        if kept and len(kept) >= len(view):
            view[:] = kept[: len(view)]
            self.seek(offset + len(view))
        else:
            view = view[: super().readinto(view)]
            if self._keeps and len(self.known(offset)) < len(view):
                self._metadata[offset] = bytes(view)
        if bytes(view[:5]) == b"TREE\1":
            self._fetch_children(bytes(view))
        return len(view)

    def _fetch_children(self, node: bytes) -> None:
        # A signature, the kind of tree, the level, a count, two siblings; then keys and children.
        if not (len(node) > 24 and node[5]):
            return
        words = np.frombuffer(node, "<i8", len(node) // 8)[3:]
        step = (len(words) + 1) // (_CHILDREN + 1) or 1
        listed = words[step - 1 :: step][: min(int.from_bytes(node[6:8], "little"), _CHILDREN)]
        last = self.size - len(node)
        if children := [n for n in listed.tolist() if 0 <= n <= last and n not in self._metadata]:
            found = self.handle.read_list(self.start + np.array(children), len(node))
            self._metadata.update(zip(children, map(bytes, found), strict=True))


class H5pyReader:
    """A reader of boxes of one dataset, by h5py. It holds nothing open between calls.

    Args:
        path: Of the dataset, by hard links alone.
        filters: The codes of its filters.
        padding: The value of items past the dataset's end, for a short variable of NetCDF.

    Attributes:
        metadata: As for `Source`.
    """

    def __init__(self, start: int, path: bytes, filters: list[int], padding: Any) -> None:
        self.start, self.path, self._filters, self._padding = start, path, filters, padding
        self.metadata: dict[int, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"metadata": {}}

    @contextmanager
    def opened(
        self, file: Handle, chunks: Mapping[int, Any]
    ) -> Iterator[Callable[[tuple[slice, ...]], Any]]:
        """A function that reads a box. `chunks` are as for `Source`."""
        # Only if h5py gets all its data from `chunks` is the rest sure to be small.
        source = Source(file, self.start, chunks, self.metadata if chunks else None)
        with self._with_filters(file), root_of(source, "h5py cannot read the data") as root:
            h5py = import_h5py()
            access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
            if chunks and self._filters:  # Each is read once, so HDF5's cache would only cost.
                access.set_chunk_cache(1, 0, 1)
            dataset = h5py.Dataset(h5py.h5d.open(root.id, self.path, access), readonly=True)
            yield partial(self._read, dataset)

    @contextmanager
    def _with_filters(self, file: Handle) -> Iterator[None]:
        """Loads the plug-ins, and blames a failure on one that is missing."""
        h5py = import_h5py()
        if not all(map(h5py.h5z.filter_avail, self._filters)):
            with suppress(ModuleNotFoundError):  # A worker process has not imported it yet.
                importlib.import_module("hdf5plugin")
        try:
            yield
        except FormatError as error:
            if absent := [code for code in self._filters if not h5py.h5z.filter_avail(code)]:
                cause = f"the dataset needs the HDF5 filter {absent[0]}"
                fix = "Install hdf5plugin, or import the package that has this filter."
                raise Unsupported(cause, fix=fix, path=file.path) from error
            raise

    def _read(self, dataset: Any, box: tuple[slice, ...]) -> Any:
        # Axes past the dataset's own are those of its items, if these are arrays.
        axes = dataset.ndim
        values = dataset[box[:axes] or ...][..., *box[axes:]]
        if values.shape == (shape := tuple(span.stop - span.start for span in box)):
            return values
        padded = np.empty(shape, values.dtype)
        padded.fill(self._padding)
        padded[*map(slice, values.shape)] = values
        return padded


def overlaps(dtype: np.dtype[Any]) -> bool:
    """Whether h5py has widened a short float of a record in place. It then overruns its buffer."""
    end = 0
    for field, offset, *_ in sorted((dtype.base.fields or {}).values(), key=lambda f: f[1]):
        if offset < end or overlaps(field):
            return True
        end = offset + field.itemsize
    return False
