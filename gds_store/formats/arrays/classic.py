"""A variable of classic NetCDF: big-endian items, in one stretch or in one for each record."""

from __future__ import annotations

from functools import partial

from gds_store.formats.arrays import cf
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.pieces import Labels, Pieces, Variable
from gds_store.formats.headers import listed, netcdf
from gds_store.store.handle import Handle


def open_variable(file: Handle, name: str | None, mask_and_scale: bool) -> Variable:
    variables = netcdf.read_header(file.read, file.size).variables
    if name is None:
        if len(variables) != 1:
            names = listed([*variables])
            raise ValueError(f"name must say which array to open; the file has {names}")
        (name,) = variables
    if not (found := variables.get(name.removeprefix("/"))):
        raise KeyError(f"{file.path!r} lacks an array {name!r}; it has {listed([*variables])}")
    return variable_of(file, found, mask_and_scale)


def variable_of(file: Handle, found: netcdf.Described, mask_and_scale: bool) -> Variable:
    """The variable that a classic file's header describes so. Nothing is read."""
    netcdf.require_whole(found, file.size)
    source: ArrayEntry | Pieces = ArrayEntry(file, found.stored)
    used = {key: found.attrs[key] for key in cf.ATTRIBUTES if key in found.attrs and mask_and_scale}
    applied = cf.applied(source.stored.dtype, used)
    attrs = {key: value for key, value in found.attrs.items() if key not in applied}
    if decoding := cf.decoding_of(source.stored.dtype, used):
        source = cf.Decoded(source, decoding)
    return Variable(source, partial(Labels, attrs, found.dims))
