"""A dataset of an HDF5 or NetCDF-4 file, and the choice between our own reads and h5py.

The fast path takes items that HDF5 would not convert, if they are contiguous, or in chunks with no
filters but shuffle and gzip. h5py reads all else.
"""

from __future__ import annotations

import array
import math
import posixpath
import zlib
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from gds_store.errors import FormatError, Operation, StoreError, Unsupported
from gds_store.formats.arrays import cf
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.chunked import Chunked, Codec, Grid, chunk_counts
from gds_store.formats.arrays.hdf5 import links, netcdf
from gds_store.formats.arrays.hdf5.external import ByName
from gds_store.formats.arrays.hdf5.reader import (
    H5PY_ERRORS,
    H5pyReader,
    Source,
    import_h5py,
    root_of,
)
from gds_store.formats.arrays.pieces import Pieces
from gds_store.formats.arrays.selection import strides_of
from gds_store.formats.headers import Stored, checked_shape, listed
from gds_store.formats.headers.detection import HDF5_SIGNATURE, HEAD_BYTES, hdf5_starts
from gds_store.ranges import Int64s
from gds_store.store.handle import Handle

_DEFLATE, _SHUFFLE = 1, 2
_OUR_FILTERS: tuple[list[int], ...] = [], [_DEFLATE], [_SHUFFLE], [_SHUFFLE, _DEFLATE]
_BOX_BYTES = 1 << 20  # The most that h5py is asked for at once, of a dataset without chunks.


def start_of(file: Handle) -> int | None:
    """Where the HDF5 data begins, which a block of the user's may precede, as MATLAB's does."""
    for start in hdf5_starts(file.size):
        if file.read(start, len(HDF5_SIGNATURE)) == HDF5_SIGNATURE:
            return start
    return None


def open_dataset(
    file: Handle, start: int, name: str | None, mask_and_scale: bool, depth: int = 0
) -> ArrayEntry | Pieces:
    """`depth` counts the external links that have led to this file."""
    with root_of(Source(file, start), "the HDF5 file is truncated or damaged") as root:
        names = links.names(root) if name is None else [name]
        found = links.find(root, names[0]) if len(names) == 1 else None
        if isinstance(found, links.Found):
            source = _source(file, start, root, found)
            attributes = _attributes(found.dataset) if mask_and_scale else {}
            decoding = cf.decoding_of(source.stored.dtype, attributes)
            return cf.Decoded(source, decoding) if decoding else source
        if not found and name is not None:
            names = links.names(root)
    if found:
        return _follow(file, found, mask_and_scale, depth + 1)
    if name is None:
        raise ValueError(f"name must say which array to open; the file has {listed(names)}")
    raise KeyError(f"{file.path!r} lacks an array {name!r}; it has {listed(names)}")


def _follow(
    file: Handle, link: links.Elsewhere, mask_and_scale: bool, depth: int
) -> ArrayEntry | Pieces:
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
        return open_dataset(other, start, link.name, mask_and_scale, depth)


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


def _source(file: Handle, start: int, root: Any, found: links.Found) -> ArrayEntry | Pieces:
    h5py, dataset = import_h5py(), found.dataset
    if not links.stays_inside(root, dataset):
        return _outside(file, found.path)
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

    chunk = dataset.chunks + items.shape if dataset.chunks else _box(stored)
    grid, codec = Grid(chunk, *np.empty((3, 0), np.int64)), None
    if dataset.chunks and not items.hasobject:
        try:
            grid, skips = _grid(dataset, stored, chunk, start, file.size)
            if not (why := why or _obstacle(stored, grid, filters, skips)):
                codec = _codec(dataset, stored, grid, [code for code, *_ in filters])
        except StoreError:
            raise
        except H5PY_ERRORS:  # Whether that is damage shows when h5py reads the data.
            why = "its chunks cannot be listed"
    padding = netcdf.padding_of(dataset) if is_short else None
    reader = H5pyReader(start, found.path, [code for code, *_ in filters], padding)
    why = f"h5py reads it on the host, as {why or 'a chunk is not as expected'}"
    return Chunked(file, stored, grid, codec, reader, why)


def _outside(file: Handle, path: bytes) -> Pieces:
    with (reader := ByName(file, path)).dataset(file) as dataset:
        stored = _stored(_dtype(dataset), dataset.shape)
    grid = Grid(_box(stored), *np.empty((3, 0), np.int64))
    why = "h5py reads it on the host, as its data lies in other files"
    return Chunked(file, stored, grid, None, reader, why)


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
    if _overlaps(dtype):  # h5py widens a short float in place, and then overruns its buffer.
        raise Unsupported(f"h5py has no dtype for {dataset.name!r}, as its fields would overlap")
    return dtype


def _overlaps(dtype: np.dtype[Any]) -> bool:
    end = 0
    for field, offset, *_ in sorted((dtype.base.fields or {}).values(), key=lambda f: f[1]):
        if offset < end or _overlaps(field):
            return True
        end = offset + field.itemsize
    return False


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


def _grid(
    dataset: Any, stored: Stored, chunk: tuple[int, ...], start: int, file_bytes: int
) -> tuple[Grid, bool]:
    """Also whether any chunk skips a filter."""
    facts, axes = array.array("q"), dataset.ndim
    dataset.id.chunk_iter(lambda c: facts.extend((c.byte_offset, c.size, c.filter_mask, *c[0])))
    table = np.array(facts).reshape(-1, 3 + axes)
    table[:, 3:] = _origins(dataset, table[:, 3:])
    _check_chunks(dataset, table[:, 3:], table[:, 1])
    table = table[(table[:, 3:] < dataset.shape).all(axis=1)]  # It may have been shrunk.
    counts = chunk_counts(stored.shape, chunk)
    numbers = table[:, 3:] // chunk[:axes] @ strides_of(counts, 1)[:axes]
    offsets, sizes, skipped = table[order := numbers.argsort(), :3].T
    if (offsets > file_bytes - start - sizes).any() or not np.diff(numbers[order]).all():
        raise ValueError("the chunks lie outside the file, or one is listed twice")
    return Grid(chunk, numbers[order], start + offsets, sizes), bool(skipped.any())


def _check_chunks(dataset: Any, origins: Int64s, sizes: Int64s) -> None:
    """Raises for damage that h5py would read as fill values, or as memory that nobody has set."""
    most = [np.inf if length is None else length for length in dataset.maxshape]
    if (origins < 0).any() or (origins >= most).any():
        raise FormatError("the index of the dataset's chunks is damaged: one lies outside it")
    # Only an index that keeps a later, unlimited axis outermost has another order.
    is_sorted = (np.lexsort(origins.T[::-1]) == np.arange(len(origins))).all()
    if not is_sorted and None not in dataset.maxshape[1:]:
        raise FormatError("the index of the dataset's chunks is damaged: it is out of order")
    nbytes = math.prod(dataset.chunks) * dataset.id.get_type().get_size()
    if not dataset.id.get_create_plist().get_nfilters() and (sizes < nbytes).any():
        raise FormatError("the dataset is damaged: it has no filter, and a chunk is too short")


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


def _obstacle(stored: Stored, grid: Grid, filters: list[Any], skips: bool) -> str | None:
    """Why the fast path does not take these chunks."""
    codes = [code for code, *_ in filters]
    shuffles = {values for code, _, values, _ in filters if code == _SHUFFLE}
    if codes not in _OUR_FILTERS or shuffles - {(stored.dtype.itemsize,)}:
        return f"it has the filters {codes}"
    if skips:
        return "some chunks skip a filter"
    is_full_size = grid.sizes == math.prod(grid.chunk) * stored.dtype.itemsize
    if not filters:
        return None if is_full_size.all() else "a chunk has an odd size"
    # A writer may leave the chunks at the edges unfiltered, and h5py does not tell whether it has.
    ends = (_coordinates(stored, grid, grid.numbers[is_full_size]) + 1) * grid.chunk
    return "the chunks at its edges may be unfiltered" if (ends > stored.shape).any() else None


def _coordinates(stored: Stored, grid: Grid, numbers: Int64s) -> Int64s:
    """Of chunks in the grid, a row for each."""
    counts = chunk_counts(stored.shape, grid.chunk)
    return numbers[:, None] // strides_of(counts, 1) % counts


def _codec(dataset: Any, stored: Stored, grid: Grid, codes: list[int]) -> Codec:
    fill, count = None, len(grid.numbers)
    if count < math.prod(chunk_counts(stored.shape, grid.chunk)):
        # Whether it is the fill value depends on other settings, so h5py reads one such item.
        missing = np.append(np.flatnonzero(grid.numbers != np.arange(count)), count)[:1]
        (origin,) = (_coordinates(stored, grid, missing) * grid.chunk).tolist()
        fill = dataset[*(slice(at, at + 1) for at in origin)].reshape(())
    item_bytes = stored.dtype.itemsize
    decode = partial(_decode, codes, math.prod(grid.chunk) * item_bytes, item_bytes)
    return Codec(fill, decode if codes else None)


def _decode(codes: list[int], nbytes: int, item_bytes: int, data: Any) -> Any:
    """It runs on any number of threads, where h5py works on one."""
    if _DEFLATE in codes:
        try:
            data = (stream := zlib.decompressobj()).decompress(data, nbytes + 1)
        except zlib.error:
            return None
        if not stream.eof:
            return None
    if len(data) != nbytes:
        return None
    if _SHUFFLE not in codes:
        return data
    return np.stack(list(np.frombuffer(data, np.uint8).reshape(item_bytes, -1)), axis=1)
