"""The groups of each format, as xarray's own store for that format describes them."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from json import JSONDecodeError
from typing import Any, NamedTuple

import numpy as np
from xarray import Variable, backends

from gds_store import (
    FormatError,
    IsADirectory,
    NotFound,
    PermissionDenied,
    Store,
    StoreError,
    Unsupported,
)
from gds_store.raw import Handle, Operation, need, to_key
from gds_store.raw.arrays import (
    LazyArray,
    classic,
    detection,
    hdf5,
    hdf5_links,
    hdf5_reader,
    netcdf,
    zarr,
)
from gds_store.raw.clients import ReadAhead

from ._arrays import Opener

_UNREADABLE = "the HDF5 file is damaged, or h5netcdf cannot read it"
_PURPOSE = 'the engine "gds"'


class Request(NamedTuple):
    """What to open. `group` has no slash at either end."""

    group: str
    nested: bool
    decode: str
    consolidated: bool | None
    zarr_format: int | None
    phony_dims: str


class Group(NamedTuple):
    """The undecoded `variables`, whose data must not be read, and the way to ours of each."""

    variables: dict[str, Any]
    openers: dict[str, Opener]
    attrs: dict[str, Any]
    encoding: dict[str, Any]


def read_groups(store: Store, path: str, request: Request) -> dict[str, Group]:
    """By their paths below the requested one, whose own is empty."""
    store, key = store.snapshot(), to_key(path)
    # Each look costs a remote store a round trip, so the likelier comes first.
    if not key or ".zarr/" in f"{key}/":
        return _of_zarr(store, key, request)
    try:
        with Handle(store, key, lasting=True, head_bytes=detection.HEAD_BYTES) as file:
            if netcdf.is_classic(file.head):
                return _of_classic(file, request)
            if (start := hdf5.start_of(file)) is not None:
                return _of_hdf5(file, start, request)
            cause = f"it is not NetCDF, HDF5 or a folder of Zarr: it begins with {file.head[:16]!r}"
            failure: StoreError = detection.impostor(file.head) or FormatError(cause)
    except IsADirectory:
        return _of_zarr(store, key, request)
    except (NotFound, PermissionDenied) as error:
        failure = error
    # A bucket has no folders, and a web server answers for one with a page.
    if store.remote:
        with suppress(NotFound, PermissionDenied):
            return _of_zarr(store, key, request)
    raise failure


def _group(theirs: Any, opener_of: Callable[[str], Callable[[], Any]]) -> Group:
    variables, attrs = theirs.load()
    openers: dict[str, Opener] = {name: partial(_lazy, opener_of(name)) for name in variables}
    return Group(dict(variables), openers, dict(attrs), dict(theirs.get_encoding()))


def _lazy(open_variable: Callable[[], Any]) -> LazyArray:
    return LazyArray(open_variable().source, "cpu", None)


def _no_group(request: Request) -> KeyError:
    return KeyError(f"there is no group {request.group!r}")


def _of_classic(file: Handle, request: Request) -> dict[str, Group]:
    if request.group:
        raise _no_group(request)
    header, found = netcdf.read_header(file.read, file.size)
    for variable in found.values():
        netcdf.require_whole(variable, file.size)
    with netcdf.lock, backends.NetCDF4DataStore.open(header) as theirs:
        return {
            "": _group(theirs, lambda name: partial(classic.variable_of, file, found[name], False))
        }


def _of_hdf5(file: Handle, start: int, request: Request) -> dict[str, Group]:
    h5netcdf = need("h5netcdf", _PURPOSE, "xarray")
    # Opening one of our arrays reads the same metadata again, which would be many round trips.
    kept: dict[int, bytes] | None = {} if file.store.remote else None
    source = hdf5_reader.Source(file, start, metadata=kept)
    if file.store.remote:
        source.ahead = ReadAhead(256 << 10, 8 << 20)

    def below(path: str) -> Iterator[tuple[str, Group]]:
        whole = posixpath.join("/", request.group, path).rstrip("/")

        def opener(name: str) -> Callable[[], Any]:
            return partial(_dataset, file, start, kept, f"{whole}/{name}", request.decode)

        theirs = backends.H5NetCDFStore(opened, group=whole or None, mode="r")
        group = _group(theirs, opener)
        _as_netcdf4(group.attrs, None)
        for name, variable in group.variables.items():
            # h5netcdf takes a scalar that has the name of a dimension for its coordinate.
            if variable.dims == (name,) and _is_scalar(root, f"{whole}/{name}"):
                scalar = np.zeros((), variable.dtype)
                encoding = variable.encoding | {"original_shape": ()}
                variable = group.variables[name] = Variable((), scalar, variable.attrs, encoding)
            _as_netcdf4(variable.attrs, variable.encoding)
        yield path, group
        for name in theirs.ds.groups if request.nested else ():
            _check_group(root, f"{whole}/{name}")
            yield from below(posixpath.join(path, name))

    with hdf5_reader.root_of(source, _UNREADABLE) as root:
        # h5netcdf looks at all members of the groups above too.
        paths = accumulate(filter(None, request.group.split("/")), "{}/{}".format, initial="")
        if all(_check_group(root, path) for path in paths):
            with h5netcdf.File(source, "r", phony_dims=request.phony_dims) as opened:
                groups = dict(below(""))
            if kept and any(group.encoding["unlimited_dims"] for group in groups.values()):
                # Our arrays do this to find such a length, but with little read-ahead.
                root.visititems(lambda name, item: None)
            return groups
    raise _no_group(request)


def _check_group(root: Any, path: str) -> bool:
    """False if it is no group. On a file object h5py would take any other file for this one."""
    if not hasattr(group := root.get(path or "/"), "keys"):
        return False
    for member in (f"{path}/{name}" for name in group):
        if isinstance(link := hdf5_links.find(root, member), hdf5_links.Elsewhere):
            cause = f"{member!r} is a link to another file, {link.file!r}"
            raise Unsupported(cause, fix="Open that file, or use open_array, which follows links.")
    return True


def _is_scalar(root: Any, path: str) -> bool:
    return (
        isinstance(found := hdf5_links.find(root, path), hdf5_links.Found)
        and not found.dataset.ndim
    )


def _as_netcdf4(attrs: dict[str, Any], encoding: dict[str, Any] | None) -> None:
    """Where h5netcdf's view would differ from that of xarray's default engine, take that one's."""
    for name, value in attrs.items():
        if isinstance(value, bytes) and name == "missing_value":
            attrs[name] = value.decode(errors="replace")
        elif isinstance(value, str) and not value.isascii():  # h5netcdf takes UTF-8 for ASCII.
            attrs[name] = value.encode(errors="surrogateescape").decode(errors="replace")
    if encoding is None:
        return
    if "least_significant_digit" in attrs:
        encoding["least_significant_digit"] = attrs.pop("least_significant_digit")
    if encoding.get("compression") == "unknown":  # No engine could write that.
        del encoding["compression"], encoding["compression_opts"]


def _dataset(
    file: Handle, start: int, kept: dict[int, bytes] | None, name: str, decode: str
) -> Any:
    source = hdf5_reader.Source(file, start, metadata=kept)
    with Operation("read", file.path), hdf5_reader.root_of(source, _UNREADABLE) as root:
        if not isinstance(found := hdf5_links.find(root, name), hdf5_links.Found):
            raise FormatError(f"h5netcdf has a variable {name!r}, which is no array")
        return hdf5.variable_of(file, start, root, found, False, decode)


def _of_zarr(store: Store, key: str, request: Request) -> dict[str, Group]:
    errors, parent = need("zarr.errors", _PURPOSE, "xarray"), f"/{request.group}"
    try:
        found = _zarr_stores(store, key, request)
    except errors.ContainsArrayError as error:
        if request.group:
            raise _no_group(request) from error
        raise FormatError("it is an array of Zarr, and no group", fix="Use open_array.") from error
    except errors.GroupNotFoundError as error:
        if not zarr.is_zarr(store, key):
            raise NotFound("there is no such file, and no group of Zarr") from error
        if request.group:
            raise _no_group(request) from error
        cause = "it is an array of Zarr, or a group in another zarr_format"
        raise FormatError(cause, fix="Use open_array for an array.") from error
    except (KeyError, AttributeError) as error:  # The latter, if the group is an array.
        if request.group:
            raise _no_group(request) from error
        raise FormatError(f"Zarr cannot read its metadata ({error!r})") from error
    except (JSONDecodeError, errors.MetadataValidationError) as error:
        raise FormatError(f"Zarr cannot read its metadata ({error})") from error

    def opener(theirs: Any, name: str) -> Callable[[], Any]:
        array = theirs.members[name]
        place, document = posixpath.join(key, array.path), array.metadata.to_dict()
        return partial(zarr.described, store, place, document, False, request.decode)

    return {
        path.removeprefix(parent).strip("/"): _group(theirs, partial(opener, theirs))
        for path, theirs in found.items()
    }


def _zarr_stores(store: Store, key: str, request: Request) -> dict[str, Any]:
    """By their whole paths."""
    from ..zarr import GdsStore

    folder, parent = GdsStore((store, key), read_only=True), f"/{request.group}"
    options = {"consolidated": request.consolidated, "zarr_format": request.zarr_format}
    if request.nested:
        return dict(backends.ZarrStore.open_store(folder, group=parent, **options))
    return {parent: backends.ZarrStore.open_group(folder, group=request.group or None, **options)}
