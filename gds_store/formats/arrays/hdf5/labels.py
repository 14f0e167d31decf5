"""The attributes of an HDF5 dataset and the names of its axes, as NetCDF gives them."""

from __future__ import annotations

import posixpath
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from gds_store.formats.arrays.hdf5 import netcdf
from gds_store.formats.arrays.hdf5.reader import (
    H5PY_ERRORS,
    Source,
    import_h5py,
    overlaps,
    root_of,
)
from gds_store.formats.arrays.pieces import Labels
from gds_store.store.handle import Handle

# HDF5 and NetCDF keep their dimensions in these.
_OF_SCALES = "CLASS", "NAME"
_HIDDEN = "DIMENSION_LABELS", "_Netcdf4Coordinates", "_Netcdf4Dimid", "_nc3_strict"


def read_labels(
    file: Handle, start: int, path: bytes, ndim: int, applied: Collection[str]
) -> Labels:
    """Without the attributes that have been `applied` to the values."""
    with root_of(Source(file, start), "the HDF5 file is truncated or damaged") as root:
        dataset, attrs = root[path], {}
        hidden = {*applied, *_HIDDEN, *(_OF_SCALES if dataset.is_scale else ())}
        for name in dataset.attrs:
            with suppress(TypeError):  # h5py has no dtype for it.
                if name not in hidden and _is_plain(dataset.attrs.get_id(name)):
                    attrs[name] = _value(dataset.attrs[name], "_NCProperties" in root.attrs)
        dims = [_dimension(dataset, axis) for axis in range(dataset.ndim)]
    dims += [None] * (ndim - len(dims))
    return Labels(attrs, tuple(dims) if any(dims) or not dims else None)


def _is_plain(attribute: Any) -> bool:
    """A reference means nothing outside its open file."""
    has_references = attribute.get_type().detect_class(import_h5py().h5t.REFERENCE)
    return not (has_references or overlaps(attribute.dtype))


def _value(value: Any, is_netcdf: bool) -> Any:
    if isinstance(value, import_h5py().Empty):
        return "" if value.dtype.kind in "SO" else np.empty(0, value.dtype)
    if is_netcdf and np.shape(value) == (1,):
        value = value[0]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _dimension(dataset: Any, axis: int) -> str | None:
    with suppress(
        IndexError, *H5PY_ERRORS
    ):  # The scale may have been deleted, or not copied along.
        if label := dataset.dims[axis].label:
            return str(label)
        if not dataset.is_scale:
            return _name(dataset.dims[axis][0])
        if not axis:
            return _name(dataset)
        # No scale can be attached to a scale, so NetCDF gives the numbers of its dimensions.
        number, group = dataset.attrs["_Netcdf4Coordinates"][axis], dataset
        while group.name != "/":
            for other in (group := group.parent).values():
                if getattr(other, "is_scale", False) and other.attrs.get("_Netcdf4Dimid") == number:
                    return _name(other)
    return None


def _name(scale: Any) -> str:
    return posixpath.basename(str(scale.name or "")).removeprefix(netcdf.RENAMED)
