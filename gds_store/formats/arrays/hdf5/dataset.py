"""A dataset of an HDF5 or NetCDF-4 file, and the choice between our own reads and h5py.

The fast path takes items that HDF5 would not convert, if they are contiguous, or in chunks with
filters that we have proved. h5py reads all else.
"""

from __future__ import annotations

import posixpath
from functools import partial
from typing import Any

import numpy as np

from gds_store.errors import FormatError, Operation, Unsupported
from gds_store.formats.arrays import cf
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.hdf5 import links, netcdf
from gds_store.formats.arrays.hdf5.external import ByName
from gds_store.formats.arrays.hdf5.index import ChunkIndex
from gds_store.formats.arrays.hdf5.labels import read_labels
from gds_store.formats.arrays.hdf5.layout import Hdf5Layout, steps_of
from gds_store.formats.arrays.hdf5.reader import H5pyReader, Source, import_h5py, overlaps, root_of
from gds_store.formats.arrays.pieces import Pieces, Variable
from gds_store.formats.chunks.array import Chunked
from gds_store.formats.headers import Stored, checked_shape, listed
from gds_store.formats.headers.detection import HDF5_SIGNATURE, HEAD_BYTES, hdf5_starts
from gds_store.store.handle import Handle

_BOX_BYTES = 1 << 20  # The most that h5py is asked for at once, of a dataset without chunks.


def start_of(file: Handle) -> int | None:
    """Where the HDF5 data begins, which a block of the user's may precede, as MATLAB's does."""
    for start in hdf5_starts(file.size):
        if file.read(start, len(HDF5_SIGNATURE)) == HDF5_SIGNATURE:
            return start
    return None


def open_dataset(
    file: Handle, start: int, name: str | None, mask_and_scale: bool, decode: str, depth: int = 0
) -> Variable:
    """`depth` counts the external links that have led to this file."""
    with root_of(Source(file, start), "the HDF5 file is truncated or damaged") as root:
        names = links.names(root) if name is None else [name]
        found = links.find(root, names[0]) if len(names) == 1 else None
        if isinstance(found, links.Found):
            return variable_of(file, start, root, found, mask_and_scale, decode)
        if not found and name is not None:
            names = links.names(root)
    if found:
        return _follow(file, found, mask_and_scale, decode, depth + 1)
    if name is None:
        raise ValueError(f"name must say which array to open; the file has {listed(names)}")
    raise KeyError(f"{file.path!r} lacks an array {name!r}; it has {listed(names)}")


def variable_of(
    file: Handle, start: int, root: Any, found: links.Found, mask_and_scale: bool, decode: str
) -> Variable:
    """A dataset of a file that is open in h5py."""
    source = _source(file, start, root, found, decode)
    attributes = _attributes(found.dataset) if mask_and_scale else {}
    decoding = cf.decoding_of(source.stored.dtype, attributes)
    applied = cf.applied(source.stored.dtype, attributes)
    labels = partial(read_labels, file, start, found.path, len(source.stored.shape), applied)
    return Variable(cf.Decoded(source, decoding) if decoding else source, labels)


def _follow(
    file: Handle, link: links.Elsewhere, mask_and_scale: bool, decode: str, depth: int
) -> Variable:
    """A file's contents never lead out of its store."""
    path = posixpath.normpath(posixpath.join(posixpath.dirname(file.path), link.file))
    if path.split("/")[0] in ("", ".."):
        cause = f"the name is a link to {link.name!r} in {link.file!r}, which is outside the store"
        raise Unsupported(cause, fix="Open that file.")
    if depth > links.MAX_LINKS:
        raise FormatError(f"the name leads through more than {links.MAX_LINKS} external links")
    with (
        Operation("open_array", path),
        Handle(file.store, path, lasting=True, head_bytes=HEAD_BYTES) as other,
    ):
        if (start := start_of(other)) is None:
            raise FormatError(f"{file.path!r} has a link into this file, which is not HDF5")
        return open_dataset(other, start, link.name, mask_and_scale, decode, depth)


def _attributes(dataset: Any) -> dict[str, Any]:
    """Those of CF, as NetCDF gives them."""
    found = {}
    for name in filter(dataset.attrs.__contains__, cf.ATTRIBUTES):
        value = dataset.attrs[name]
        if isinstance(value, import_h5py().Empty):
            value = np.empty(0, value.dtype)
        if (value := np.ravel(value)).dtype.kind in "SUO":
            parts = value.tolist()
            value = "".join(p.decode("latin-1") if type(p) is bytes else str(p) for p in parts)
        found[name] = value
    return found


def _source(
    file: Handle, start: int, root: Any, found: links.Found, decode: str
) -> ArrayEntry | Pieces:
    h5py, dataset = import_h5py(), found.dataset
    if not links.stays_inside(root, dataset):
        return _outside(file, found.path, decode)
    items, shape = _dtype(dataset), netcdf.shape_of(root, dataset)
    stored = _stored(items, shape)
    plist = dataset.id.get_create_plist()
    filters = [plist.get_filter(i) for i in range(plist.get_nfilters())]
    is_short = shape != dataset.shape

    why = None
    if is_short:
        why = "the variable is shorter than its dimension"
    elif items.hasobject or items.shape or not _is_unconverted(dataset):
        why = "HDF5 converts its items"
    elif not stored.nbytes:
        return ArrayEntry(file, stored)
    elif dataset.chunks is None:
        offset = dataset.id.get_offset() if plist.get_layout() == h5py.h5d.CONTIGUOUS else None
        if offset is not None and start + offset + stored.nbytes <= file.size:
            return ArrayEntry(file, stored._replace(offset=start + offset))
        why = "the dataset is compact, virtual or unwritten"

    steps = steps_of(filters)
    codes = [code for code, *_ in filters]
    if steps is None:
        why = why or f"it has the filters {codes}"
    reader = H5pyReader(start, found.path, codes, netcdf.padding_of(dataset) if is_short else None)
    chunk, index = dataset.chunks + items.shape if dataset.chunks else _box(stored), None
    if dataset.chunks and not items.hasobject:
        index = ChunkIndex(file, reader, dataset, stored, chunk)
    layout = Hdf5Layout(
        stored,
        chunk,
        reader,
        index=index,
        steps=() if why else steps or (),
        obstacle=why,
        is_chunked=bool(dataset.chunks),
    )
    return Chunked(file, stored.shape, layout, decode)


def _outside(file: Handle, path: bytes, decode: str) -> Pieces:
    with (reader := ByName(file, path)).dataset(file) as dataset:
        stored = _stored(_dtype(dataset), dataset.shape)
    why = "its data lies in other files"
    layout = Hdf5Layout(stored, _box(stored), reader, obstacle=why, is_chunked=False)
    return Chunked(file, stored.shape, layout, decode)


def _stored(items: np.dtype[Any], shape: tuple[int, ...]) -> Stored:
    # This drops h5py's notes on the dtype, such as an enum's names.
    dtype = items.base if items.base.names or items.hasobject else np.dtype(items.base.str)
    return Stored(0, dtype, checked_shape(shape + items.shape, dtype.itemsize))


def _dtype(dataset: Any) -> np.dtype[Any]:
    if dataset.shape is None:
        raise Unsupported(f"{dataset.name!r} has no shape, and so holds no array")
    if dataset.id.get_type().detect_class(import_h5py().h5t.REFERENCE):
        cause = f"{dataset.name!r} holds references, which mean nothing outside their open file"
        raise Unsupported(cause, fix="Read it with h5py.")
    try:
        dtype: np.dtype[Any] = dataset.dtype
    except (TypeError, ValueError) as error:
        raise Unsupported(f"h5py has no dtype for {dataset.name!r} ({error})") from error
    if overlaps(dtype):
        raise Unsupported(f"h5py has no dtype for {dataset.name!r}, as its fields would overlap")
    return dtype


def _is_unconverted(dataset: Any) -> bool:
    """Whether its items lie in the file as h5py gives them."""
    h5t, kind = import_h5py().h5t, dataset.id.get_type()
    if dataset.dtype.kind in "iu" and kind.get_class() == h5t.ENUM:
        kind = kind.get_super()
    return bool(kind == h5t.py_create(dataset.dtype))


def _box(stored: Stored) -> tuple[int, ...]:
    """The shape of the parts in which h5py reads a dataset that has no chunks."""
    room, box = _BOX_BYTES // stored.dtype.itemsize, list[int]()
    for length in reversed(stored.shape):
        box.insert(0, max(min(length, room), 1))
        room //= box[0]
    return tuple(box)
