"""`open_array`, which opens an array in a file of any format, or in several."""

from __future__ import annotations

import math
import operator
import posixpath
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

from gds_store import checks
from gds_store.errors import FormatError, NotFound, Operation, PermissionDenied, Unsupported
from gds_store.formats.arrays import classic
from gds_store.formats.arrays.catalog import ArrayEntry, Catalog, with_catalog
from gds_store.formats.arrays.entry import Tiles
from gds_store.formats.arrays.hdf5 import dataset
from gds_store.formats.arrays.pieces import Joined, Variable
from gds_store.formats.arrays.zarr.metadata import ARRAY, CONSOLIDATED, GROUP, NODE
from gds_store.formats.arrays.zarr.open import is_zarr, open_zarr
from gds_store.formats.headers import Stored, checked_shape, listed, netcdf, truncated
from gds_store.formats.headers.detection import require_raw
from gds_store.formats.lazy import LazyArray
from gds_store.memory.allocators import NUMPY
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store import Store
from gds_store.store.handle import Handle
from gds_store.store.locations import Location, locate, naming


def open_array(
    url: Location | list[Location],
    *,
    name: str | None = None,
    dtype: Any = None,
    shape: int | tuple[int, ...] | None = None,
    offset: int | None = None,
    mask_and_scale: bool = True,
    decode: Literal["auto", "host", "gpu"] = "auto",
    device: str | None = None,
    framework: Literal["torch", "jax"] | None = None,
) -> LazyArray:
    """Open an array of Zarr, HDF5, NetCDF, .npy or raw items, or a tensor of what `load` reads.

    Args:
        url: As for `load`; or a list of such, whose arrays are joined on the first axis.
        name: Which array. It may be left out where there is only one.
        dtype: Take the file as raw items of this dtype, in C order.
        shape: Of a raw file; by default flat. One length may be -1, for as many as there are.
        offset: Where a raw file's items begin, in bytes. Without it, a file that has a known
            header is refused.
        mask_and_scale: Give xarray's values for a dataset that has CF's `scale_factor`,
            `add_offset`, `_FillValue`, `missing_value` or `_Unsigned`. `False` gives those stored.
        decode: Where the chunks of a result on a GPU are decoded. "auto" takes the GPU where that
            pays and a damaged chunk is sure to raise. "gpu" takes it wherever there is a decoder,
            for files that you trust, and otherwise reading raises `Unsupported`.
        device, framework: As for `load`.

    Raises:
        KeyError: There is no array of that name.
        FormatError: The file is damaged, or a raw one has a header or does not fit the shape.
        Unsupported: The array cannot be read in parts, as a compressed member of .npz cannot,
            or it is an HDF5 dataset whose data lies in other files that are remote or outside
            the store.
    """
    if dtype is None and (shape is not None or offset):
        raise TypeError("shape and offset are for a raw file, which needs a dtype too")
    if dtype is not None and name is not None:
        raise TypeError("a raw file holds one array, which has no name")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {name!r}")
    device_for(decode, "auto")
    if not (urls := url if isinstance(url, list) else [url]):
        raise ValueError("there are no files to join")
    parts: list[Any] = [None] * len(urls)

    def open_part(number: int) -> None:
        store, path = locate(urls[number])
        with naming(urls[number]), Operation("open_array", path):
            if dtype is None:
                parts[number] = _named(store, path, name, mask_and_scale, decode)
            else:
                parts[number] = Variable(_raw(store, path, dtype, shape, offset))

    for_each(open_part, range(len(urls)), min(len(urls), io_depth()))
    found = parts[0]
    if isinstance(url, list):
        found = Variable(Joined([source for source, _ in parts]), found.labels)
    device = found.source.file.store.settings.device if device is None else device
    return _lazy(found, device_for(decode, device), framework)


def device_for(decode: str, device: str) -> str:
    """The device of results that are decoded so. Raises `ValueError` if the two do not fit."""
    if decode not in ("auto", "host", "gpu"):
        raise ValueError(f'decode must be "auto", "host" or "gpu", not {decode!r}')
    if decode == "gpu" and device == "cpu":
        raise ValueError('decode="gpu" is for results on a GPU, and the device is "cpu"')
    return "cuda" if decode == "gpu" and device == "auto" else device


def array_at(
    file: Handle,
    offset: int,
    dtype: Any,
    shape: tuple[int, ...],
    *,
    device: str | None = None,
    framework: Literal["torch", "jax"] | None = None,
) -> LazyArray:
    """The lazy array whose items lie in C order from that offset of a lasting handle.

    Raises:
        FormatError: No array has that shape, or the file ends before the array does.
    """
    if not file.lasting:
        raise ValueError("a lazy array outlives its handle, so open that with lasting=True")
    with Operation("open_array", file.path):
        entry = _at(file, checks.natural("offset", offset), NUMPY.dtype(dtype), shape)
    return _lazy(Variable(entry), device, framework)


def _lazy(found: Variable, device: str | None, framework: str | None) -> LazyArray:
    settings = found.source.file.store.settings
    device = settings.device if device is None else device
    return LazyArray(found.source, device, framework or settings.framework, found.labels)


def _named(
    store: Store, path: str, name: str | None, mask_and_scale: bool, decode: str
) -> Variable:
    def otherwise(file: Handle) -> Variable | None:
        if netcdf.is_classic(file.head):
            return classic.open_variable(file, name, mask_and_scale)
        if (start := dataset.start_of(file)) is None:
            return None
        return dataset.open_dataset(file, start, name, mask_and_scale, decode)

    def work(catalog: Catalog) -> Variable:
        return Variable(_entry(catalog, name))

    if posixpath.basename(path) in (NODE, ARRAY, GROUP, CONSOLIDATED):
        raise FormatError("it is Zarr's metadata", fix="Open the folder in which it lies.")
    # Each look costs a remote store a round trip, so the likelier comes first.
    in_folder = partial(open_zarr, store, path, name, mask_and_scale, decode)
    is_named_zarr, has_suffix = ".zarr/" in f"{path}/", bool(posixpath.splitext(path)[1])
    if (is_named_zarr or (not has_suffix and is_zarr(store, path))) and (found := in_folder()):
        return found
    try:
        return with_catalog("open_array", store, path, work, lasting=True, otherwise=otherwise)
    except (NotFound, PermissionDenied, FormatError):  # A web server has a page for a folder.
        if has_suffix and not is_named_zarr and is_zarr(store, path) and (found := in_folder()):
            return found
        raise


def _entry(catalog: Catalog, name: str | None) -> ArrayEntry:
    if catalog.is_array and name is not None:
        raise KeyError(f"a .npy file holds one array, which has no name such as {name!r}")
    names = list(catalog.names) if name is None else [name]
    if len(names) != 1:
        raise ValueError(f"name must say which array to open; the file has {listed(names)}")
    catalog.require(names)
    (entry,) = catalog.entries(names)
    if entry.compressed and not isinstance(entry.compressed, Tiles):
        raise Unsupported(
            f"member {names[0]!r} is compressed or needs torch.load, so it cannot be read in parts",
            fix="Use load, or save it with numpy.savez or as safetensors.",
        )
    return entry


def _raw(store: Store, path: str, dtype: Any, shape: Any, start: int | None) -> ArrayEntry:
    dtype, offset = NUMPY.dtype(dtype), 0 if start is None else checks.natural("offset", start)
    given = [-1] if shape is None else shape if isinstance(shape, tuple | list) else [shape]
    lengths = [checks.integer("shape", length) for length in given]
    if lengths.count(-1) > 1 or min(lengths, default=0) < -1 or {-1, 0} <= set(lengths):
        raise ValueError(f"shape must be lengths, of which one may be -1, and not {shape}")
    with Handle(store, path, lasting=True) as file:
        if start is None:
            fix = "Leave out dtype, or give the offset at which the items begin, even if it is 0."
            may_be_text = dtype.base.itemsize == 1 or dtype.base.kind in "SV"
            require_raw(file.read, may_be_text=may_be_text, fix=fix)
    if offset > file.size:
        raise truncated("its offset", offset, file.size)
    if -1 in lengths:
        row_bytes = -math.prod(lengths) * dtype.itemsize
        lengths[lengths.index(-1)], odd = divmod(file.size - offset, row_bytes)
        if odd:
            raise FormatError(f"it ends with {odd} bytes that are no whole row of {row_bytes}")
    return _at(file, offset, dtype, lengths)


def _at(file: Handle, offset: int, dtype: Any, lengths: Iterable[int]) -> ArrayEntry:
    shape = checked_shape([*map(operator.index, lengths), *dtype.shape], dtype.base.itemsize)
    if (end := offset + (stored := Stored(offset, dtype.base, shape)).nbytes) > file.size:
        raise truncated("its shape", end, file.size)
    return ArrayEntry(file, stored)
