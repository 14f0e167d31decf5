"""Where a dataset of an HDF5 or NetCDF-4 file lies, as h5py tells, and how its chunks decode."""

from __future__ import annotations

import array
import io
import math
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from gds_store.errors import FormatError, StoreError, Unsupported
from gds_store.extras import need
from gds_store.formats.catalog import Entry
from gds_store.formats.chunked import Chunked, Grid
from gds_store.formats.cursor import Cursor, heads
from gds_store.formats.detection import HDF5_SIGNATURE
from gds_store.formats.headers import Stored, checked_shape, listed, truncated
from gds_store.formats.pieces import Pieces
from gds_store.formats.selection import offsets_of, strides_of
from gds_store.ranges import Int64s
from gds_store.store.versions import OpenVersion

_DEFLATE, _SHUFFLE = 1, 2
_CHILDREN = 64  # for which a node of the tree has room, unless its writer chose otherwise
_MAX_CHUNK_BYTES = 1 << 32  # the format's own limit, before HDF5 2.0
# NetCDF keeps a blank dataset for each dimension, and renames a variable that has the same name.
_BLANK, _RENAMED = b"This is a netCDF dimension but not", "_nc4_non_coord_"


def start_of(file: OpenVersion) -> int | None:
    """Where the HDF5 data begins, which a block of the user's may precede, as MATLAB's does."""
    for start in (0, *(1 << power for power in range(9, file.size.bit_length()))):
        if file.read(start, len(HDF5_SIGNATURE)) == HDF5_SIGNATURE:
            return start
    return None


def open_dataset(file: OpenVersion, start: int, name: str | None) -> Entry | Pieces:
    h5py = _h5py()
    with (
        _translating("the HDF5 file is truncated or damaged"),
        h5py.File(_Source(file, start)) as root,
    ):
        dataset = _dataset(h5py, root, name)
        plist, dtype = dataset.id.get_create_plist(), _dtype(h5py, dataset)
        if dataset.is_virtual or dataset.external:
            raise Unsupported(
                f"the data of {dataset.name!r} lies in other files", fix="Open those."
            )
        if scaling := sorted({"scale_factor", "add_offset", "_Unsigned"} & set(dataset.attrs)):
            message = f"{dataset.name!r} gives its stored values, without its {listed(scaling)}"
            warnings.warn(message, stacklevel=2)
        stored = Stored(0, dtype, checked_shape(dataset.shape, dtype.itemsize))
        if not stored.nbytes:
            return Entry(file, stored)
        if dataset.chunks is None and (offset := dataset.id.get_offset()) is not None:
            if (end := start + offset + stored.nbytes) > file.size:
                raise truncated("its data", end, file.size)
            return Entry(file, stored._replace(offset=start + offset))
        fill = np.array(dataset.fillvalue, dtype)
        if dataset.chunks is None:
            # It was never written, or is so small that it lies in its header.
            is_compact = plist.get_layout() == h5py.h5d.COMPACT
            return _Held(file, stored, dataset[...] if is_compact else fill)
        filters = tuple(plist.get_filter(i)[:3] for i in range(plist.get_nfilters()))
        for code, *_ in filters:
            if not h5py.h5z.filter_avail(code):
                fix = "Import the package that has it, such as hdf5plugin."
                raise Unsupported(f"{dataset.name!r} needs the HDF5 filter {code}", fix=fix)
        codec = _Codec(dtype, dataset.chunks, fill, filters, file.path)
        grid = _grid(dataset, start, file.size, codec)
        return Chunked(file, stored, grid, fill, codec.decode if filters else None)


def _h5py() -> Any:
    return need("h5py", "reading HDF5", "hdf5")


class _Source(Cursor):
    """h5py walks the tree of a dataset's chunks node by node, which would be a request for each.

    So when it reads a branch, what look like that one's children are fetched in one batch.
    """

    def __init__(self, file: OpenVersion, start: int) -> None:
        super().__init__(file, start)
        self._nodes: dict[int, bytes] = {}

    def read(self, nbytes: int | None = -1, /) -> bytes:
        offset = self.tell()
        if len(node := self._nodes.pop(offset, b"")) == nbytes:
            self.seek(offset + len(node))
        else:
            node = super().read(nbytes)
        # A signature, the kind of tree, the level, a count, two siblings; then keys and children.
        if node.startswith(b"TREE\1") and len(node) > 24 and node[5]:
            words = np.frombuffer(node, "<i8", len(node) // 8)[3:]
            step = (len(words) + 1) // (_CHILDREN + 1) or 1
            children = words[step - 1 :: step][: int.from_bytes(node[6:8], "little")]
            children = children[(children >= 0) & (children <= self.size - len(node))]
            found = heads(self.file, self.start + children, np.full(len(children), len(node)))
            self._nodes.update(zip(children.tolist(), found, strict=True))
        return node


class _Refusal(Exception):
    """Carries an error of ours past the translation of h5py's."""


def _dataset(h5py: Any, root: Any, name: str | None) -> Any:
    def is_array(item: Any) -> bool:
        if not isinstance(item, h5py.Dataset):
            return False
        note = item.attrs.get("NAME")
        return not (isinstance(note, bytes) and note.startswith(_BLANK))

    def names() -> list[str]:
        found: list[str] = []
        root.visititems(lambda key, item: found.append(key) if is_array(item) else None)
        return [key.replace(_RENAMED, "") for key in found]

    if name is None:
        if len(found := names()) != 1:
            message = f"name must say which array to open; the file has {listed(found)}"
            raise _Refusal(ValueError(message))
        (name,) = found
    item = root
    for step in filter(None, name.split("/")):
        is_group = isinstance(item, h5py.Group)
        key = _RENAMED + step if is_group and _RENAMED + step in item else step
        link = item.get(key, getlink=True) if is_group else None
        if isinstance(link, h5py.ExternalLink):
            raise Unsupported(f"{name!r} is a link into {link.filename!r}", fix="Open that file.")
        item = None if link is None else item.get(key)
    if not is_array(item):
        raise _Refusal(KeyError(f"the file lacks an array {name!r}; it has {listed(names())}"))
    return item


def _dtype(h5py: Any, dataset: Any) -> np.dtype[Any]:
    """Only if its items are in the file as they are in NumPy."""
    dtype = dataset.dtype
    is_plain = not (dtype.hasobject or dtype.shape or dataset.shape is None)
    if not is_plain or (dtype.kind in "iufS" and not _is_same_type(h5py, dataset)):
        cause = f"{dataset.name!r} holds {dtype}, whose items do not lie in the file as in an array"
        raise Unsupported(cause, fix="Read it with h5py.")
    return dtype if dtype.names else np.dtype(dtype.str)  # type: ignore[no-any-return]


def _is_same_type(h5py: Any, dataset: Any) -> bool:
    kind = dataset.id.get_type()
    if isinstance(kind, h5py.h5t.TypeStringID):
        return bool(kind.get_strpad() != h5py.h5t.STR_SPACEPAD)
    if isinstance(kind, h5py.h5t.TypeFloatID):
        return bool(kind == h5py.h5t.py_create(dataset.dtype))
    return (
        not isinstance(kind, h5py.h5t.TypeIntegerID) or kind.get_precision() == 8 * kind.get_size()
    )


def _grid(dataset: Any, start: int, file_bytes: int, codec: _Codec) -> Grid:
    if codec.nbytes > _MAX_CHUNK_BYTES:
        raise FormatError(f"a chunk has {codec.nbytes} bytes, past the limit of {_MAX_CHUNK_BYTES}")
    facts, chunk = array.array("q"), dataset.chunks
    dataset.id.chunk_iter(lambda c: facts.extend((c.byte_offset, c.size, c.filter_mask, *c[0])))
    table = np.array(facts).reshape(-1, 3 + len(chunk))
    table[:, 3:] = _origins(dataset, table[:, 3:])
    table = table[(table[:, 3:] < dataset.shape).all(axis=1)]  # It may have been shrunk.
    counts = [-(-n // c) for n, c in zip(dataset.shape, chunk, strict=True)]
    numbers = table[:, 3:] // chunk @ strides_of(counts, 1)
    offsets, sizes, skipped = table[order := numbers.argsort(), :3].T
    if (end := start + int((offsets + sizes).max(initial=0))) > file_bytes:
        raise truncated("its data", end, file_bytes)
    if not codec.filters and (sizes != codec.nbytes).any():
        raise FormatError(f"a chunk does not have the {codec.nbytes} bytes that its shape needs")
    return Grid(chunk, numbers[order], start + offsets, sizes, skipped)


def _origins(dataset: Any, told: Int64s) -> Int64s:
    """HDF5 misplaces the chunks that it lists, if just one axis is unlimited and is not the first.

    Its newer index keeps that axis outermost, and the list then counts all chunks of the axes
    before it along it. Only looking a chunk up tells whether this index and library do so.
    """
    most, chunk = dataset.maxshape, np.array(dataset.chunks)
    if most.count(None) != 1 or not (axis := most.index(None)) or not len(told):
        return told
    if told[:, :axis].any():
        return told
    with suppress(RuntimeError, OSError):
        dataset.id.read_direct_chunk(told[told[:, axis].argmax()].tolist())
        return told
    counts = (-(-np.array(most[:axis]) // chunk[:axis])).tolist()
    found: Int64s = told // chunk
    found[:, axis], before = np.divmod(found[:, axis], math.prod(counts))
    found[:, :axis] = np.column_stack(np.unravel_index(before, counts))
    found *= chunk
    dataset.id.read_direct_chunk(found[0].tolist())  # It raises if that was not the cause.
    return found


class _Held(Pieces):
    """Its values, or the one that they all have, are in memory."""

    def __init__(self, file: OpenVersion, stored: Stored, values: np.ndarray[Any, Any]) -> None:
        self.file, self.stored, self.values = file, stored, values

    def refiled(self, change: Any) -> _Held:
        return _Held(change(self.file), self.stored, self.values)

    def reads(self, picks: Any, place: Any) -> list[Any]:
        if self.values.ndim:
            _, axes, dtype, _ = selection = picks.selection(self.stored)
            found = self.values.reshape(-1)[offsets_of(selection.offset, axes) // dtype.itemsize]
            place.put(found.reshape(picks.lengths))
        else:
            place.put(np.broadcast_to(self.values, picks.lengths))
        return []


class _Codec(NamedTuple):
    dtype: np.dtype[Any]
    chunk: tuple[int, ...]
    fill: np.ndarray[Any, Any]
    filters: tuple[tuple[int, int, tuple[int, ...]], ...]
    path: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.chunk) * self.dtype.itemsize

    def decode(self, data: Any, skipped: int) -> Any:
        """The usual filters are undone here, on any number of threads. h5py works on one."""
        codes = [code for bit, (code, *_) in enumerate(self.filters) if not skipped >> bit & 1]
        with _translating("a chunk is damaged", self.path):
            if codes not in ([], [_DEFLATE], [_SHUFFLE], [_SHUFFLE, _DEFLATE]):
                return self._by_h5py(data, skipped)
            if _DEFLATE in codes:
                data = (stream := zlib.decompressobj()).decompress(data, self.nbytes + 1)
                if not stream.eof:
                    raise ValueError("it ends early, or is too long")
            if len(data) != self.nbytes:
                raise ValueError(f"it has {len(data)} bytes, and needs {self.nbytes}")
        if _SHUFFLE not in codes:
            return data
        planes = np.frombuffer(data, np.uint8).reshape(self.dtype.itemsize, -1)
        return np.stack(list(planes), axis=1)

    def _by_h5py(self, data: Any, skipped: int) -> Any:
        """It is made the one chunk of a dataset in memory."""
        h5py = _h5py()
        plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        for spec in self.filters:
            plist.set_filter(*spec)
        layout = {"chunks": self.chunk, "dcpl": plist, "fillvalue": self.fill}
        with h5py.File(image := io.BytesIO(), "w") as root:
            dataset = root.create_dataset("chunk", self.chunk, self.dtype, **layout)
            dataset.id.write_direct_chunk((0,) * len(self.chunk), data, skipped)
        with h5py.File(image) as root:
            return root["chunk"][...]


@contextmanager
def _translating(cause: str, path: str | None = None) -> Iterator[None]:
    try:
        yield
    except _Refusal as refusal:
        raise refusal.args[0] from None
    except StoreError:
        raise
    except (
        OSError,
        KeyError,
        ValueError,
        TypeError,
        RuntimeError,
        OverflowError,
        zlib.error,
    ) as error:
        raise FormatError(f"{cause} ({str(error)[:200]})", path=path) from error
