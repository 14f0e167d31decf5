"""What NetCDF-4 adds to HDF5: dimensions, and variables that are shorter than theirs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from gds_store.formats.arrays.hdf5.reader import H5PY_ERRORS, import_h5py

# The prefix of a variable that has the name of a dimension, and is not its coordinate.
RENAMED = "_nc4_non_coord_"

_BARE = b"This is a netCDF dimension but not"
_DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def is_bare_dimension(dataset: Any) -> bool:
    """Whether it is the blank dataset that stands for a dimension without a coordinate."""
    note = dataset.attrs.get("NAME") if dataset.is_scale else None
    return isinstance(note, bytes) and note.startswith(_BARE)


def shape_of(root: Any, dataset: Any) -> tuple[int, ...]:
    """An unlimited dimension is as long as the longest variable that has it."""
    if None not in dataset.maxshape:
        return dataset.shape  # type: ignore[no-any-return]
    dimensions = _dimensions(root, dataset)
    lengths = {
        dimension: length
        for dimension, length, most in zip(dimensions, dataset.shape, dataset.maxshape, strict=True)
        if most is None and dimension is not None
    }

    def visit(_: str, other: Any) -> None:
        if not isinstance(other, import_h5py().Dataset) or not other.shape:
            return
        growing = [n for n, most in zip(other.shape, other.maxshape, strict=True) if most is None]
        if max(growing, default=0) > min(lengths.values()) and not is_bare_dimension(other):
            for dimension, length in zip(_dimensions(root, other), other.shape, strict=True):
                if dimension in lengths:
                    lengths[dimension] = max(lengths[dimension], length)

    if lengths:
        root.visititems(visit)
    return tuple(map(lengths.get, dimensions, dataset.shape))


def padding_of(dataset: Any) -> Any:
    """The value that a short variable has past its end."""
    plist, h5d = dataset.id.get_create_plist(), import_h5py().h5d
    if plist.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        return dataset.fillvalue
    if dataset.dtype.kind == "O":
        items = dataset.dtype.metadata["vlen"]
        return b"" if items in (str, bytes) else np.empty(0, items)
    return _DEFAULT_FILLS.get(dataset.dtype.str[1:], np.zeros((), dataset.dtype)[()])


def _dimensions(root: Any, dataset: Any) -> list[Any]:
    """For each axis, what tells its dimension from others. It is None in plain HDF5."""
    # A variable keeps this attribute when it is copied to plain HDF5, where it means nothing.
    numbers = np.ravel(dataset.attrs.get("_Netcdf4Coordinates", []))
    if len(numbers) == dataset.ndim and (dataset.is_scale or "_NCProperties" in root.attrs):
        return [*numbers.tolist()]
    scales = [dataset if dataset.is_scale else None, *[None] * (dataset.ndim - 1)]
    for number, axis in enumerate(dataset.dims):
        with suppress(*H5PY_ERRORS):  # The scale may have been deleted, or not copied along.
            if len(axis):
                scales[number] = axis[0]
    return [None if scale is None else _dimension(root, scale) for scale in scales]


def _dimension(root: Any, scale: Any) -> Any:
    if "_Netcdf4Dimid" in scale.attrs:
        return np.ravel(scale.attrs["_Netcdf4Dimid"]).item(0)
    is_netcdf = "_NCProperties" in root.attrs or "_nc3_strict" in root.attrs
    return scale.id if is_netcdf or is_bare_dimension(scale) else None
