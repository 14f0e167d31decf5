"""Datasets, which xarray decodes from its own metadata and our arrays."""

from __future__ import annotations

import os
from typing import Any, Literal

import xarray
from xarray.backends import AbstractDataStore, StoreBackendEntrypoint
from xarray.core import indexing

from gds_store.raw import Location, Operation, for_each, io_depth, locate, redact
from gds_store.raw.arrays import device_for, devices, naming

from ._arrays import StoredArray, UniqueVariable
from ._formats import Group, Request, read_groups
from ._gpu import on_gpu

_MOST_EAGER_BYTES = 16 << 20  # of a coordinate that is fetched while the file is opened


def open_groups(
    url: Location,
    *,
    nested: bool,
    group: str | None = None,
    device: str | None = None,
    decode: Literal["auto", "host", "gpu"] = "auto",
    consolidated: bool | None = None,
    zarr_format: int | None = None,
    phony_dims: Literal["access", "sort"] = "access",
    **decoders: Any,
) -> dict[str, xarray.Dataset]:
    """What the engine does. Pass its options to `xarray.open_dataset` or `xarray.open_datatree`.

    Args:
        url: A path, a URL or a `(store, path)` pair, of a file or of a Zarr group.
        nested: Open the groups below `group` too.
        group: The path of a group. By default it is the root.
        device: Where data variables of numbers are read to. By default it is the store's.
        decode: As for `open_array`.
        consolidated, zarr_format: For Zarr, as for xarray's engine "zarr".
        phony_dims: For HDF5 without dimensions, as for xarray's engine "h5netcdf".
        decoders: `mask_and_scale`, `decode_times`, `drop_variables` and xarray's others.

    Raises:
        NotFound: There is no such file or Zarr group.
        KeyError: It has no such `group`.
        FormatError: The file is damaged, or has another format.
    """
    if isinstance(url, str | os.PathLike):
        url = os.path.expanduser(url)
    if "storage_options" in decoders:
        raise TypeError("in place of storage_options, open (Store(url, options=...), path)")
    if phony_dims not in ("access", "sort"):
        raise ValueError(f'phony_dims must be "access" or "sort", not {phony_dims!r}')
    store, path = locate(url)
    device = device_for(decode, store.settings.device if device is None else device)
    if device == "auto":
        device = "cuda" if devices.resolve(device) else "cpu"
    devices.check(device)
    root = "/".join(filter(None, (group or "").split("/")))
    request = Request(root, nested, decode, consolidated, zarr_format, phony_dims)
    with naming(url), Operation("open_dataset", path):
        groups = read_groups(store, path, request)
    source = (
        path if isinstance(url, tuple) else redact(url) if store.remote else os.path.abspath(url)
    )
    arrays = {name: _arrays_of(found, store.remote) for name, found in groups.items()}
    raw = {name: _variables(found, arrays[name], source) for name, found in groups.items()}
    if store.remote:
        _fetch_coordinates(list(raw.values()), decoders.get("drop_variables"))

    datasets = {}
    for name, found in groups.items():
        dataset = StoreBackendEntrypoint().open_dataset(_Held(raw[name], found), **decoders)
        if isinstance(url, tuple) or "://" in str(url):  # For a path, xarray looks at its time.
            unique = {
                key: UniqueVariable(each.dims, each._data, each.attrs, each.encoding)  # noqa: SLF001
                for key, each in dataset.variables.items()
                if each.dims != (key,)
            }
            dataset.update(unique)
        if device != "cpu":
            moved = {
                key: on_gpu(dataset.variables[key], raw[name][key], array, device)
                for key, array in arrays[name].items()
                if key in dataset.data_vars
            }
            dataset.update(moved)
        dataset.encoding["source"] = source
        # These are the keys that xarray's own engines give.
        datasets[(name or ".") if group else f"/{name}"] = dataset
    return datasets


class _Held(AbstractDataStore):  # type: ignore[misc]
    """A group as a store that holds nothing open."""

    def __init__(self, variables: dict[str, Any], group: Group) -> None:
        self._variables, self._attrs, self._encoding = variables, group.attrs, group.encoding

    def get_variables(self) -> dict[str, Any]:
        """Copies, as xarray takes the fill values out of some that it is given."""
        return {name: variable.copy(deep=False) for name, variable in self._variables.items()}

    def get_attrs(self) -> dict[str, Any]:
        return self._attrs

    def get_encoding(self) -> dict[str, Any]:
        return self._encoding


def _arrays_of(group: Group, is_remote: bool) -> dict[str, StoredArray]:
    described = group.variables
    return {
        name: StoredArray(opener, described[name].shape, described[name].dtype, is_remote=is_remote)
        for name, opener in group.openers.items()
    }


def _variables(group: Group, arrays: dict[str, StoredArray], source: str) -> dict[str, Any]:
    variables = {}
    for name, array in arrays.items():
        theirs = group.variables[name]
        encoding = theirs.encoding | ({"source": source} if "source" in theirs.encoding else {})
        data = indexing.LazilyIndexedArray(array)
        variables[name] = xarray.Variable(theirs.dims, data, theirs.attrs, encoding)
    return variables


def _fetch_coordinates(groups: list[dict[str, Any]], dropped: Any) -> None:
    """In one round trip. xarray would read each in turn, and one of times three times over."""
    dropped = {dropped} if isinstance(dropped, str) else set(dropped or ())
    wanted = [
        variable
        for variables in groups
        for name, variable in variables.items()
        if variable.dims == (name,) and name not in dropped and variable.nbytes <= _MOST_EAGER_BYTES
    ]
    for_each(xarray.Variable.load, wanted, min(len(wanted), io_depth()))
