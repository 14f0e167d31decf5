"""The groups of each format, as xarray's own store for that format describes them."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from itertools import accumulate, product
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
    cf,
    classic,
    detection,
    hdf5,
    hdf5_links,
    hdf5_netcdf,
    hdf5_reader,
    local_path,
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
    try:
        return _Hdf5(file, start, request, None).groups()
    except _Linked:
        return _Hdf5(file, start, request, local_path(file.store, file.path)).groups()


class _Linked(Exception):
    """A local file has a link to another, which h5py follows only if it has the file's name."""


class _Hdf5:
    """One pass of h5netcdf over a file. With a `name`, it opens that local file itself."""

    def __init__(self, file: Handle, start: int, request: Request, name: str | None) -> None:
        self._file, self._start, self._request, self._name = file, start, request, name
        # Opening one of our arrays reads the same metadata again, which would be many round trips.
        self._kept: dict[int, bytes] | None = {} if file.store.remote else None
        self._linked: dict[str, Any] = {}

    def groups(self) -> dict[str, Group]:
        h5netcdf, request = need("h5netcdf", _PURPOSE, "xarray"), self._request
        source = hdf5_reader.Source(self._file, self._start, metadata=self._kept)
        if self._file.store.remote:
            source.ahead = ReadAhead(256 << 10, 8 << 20)
        with hdf5_reader.root_of(source, _UNREADABLE, self._name) as self._root:
            # h5netcdf looks at all members of the groups above too.
            paths = accumulate(filter(None, request.group.split("/")), "{}/{}".format, initial="")
            if all(map(self._check_group, paths)):
                with h5netcdf.File(self._name or source, phony_dims=request.phony_dims) as opened:
                    return dict(self._below(opened, ""))
        raise _no_group(request)

    def _below(self, opened: Any, path: str) -> Iterator[tuple[str, Group]]:
        whole = posixpath.join("/", self._request.group, path).rstrip("/")
        theirs = backends.H5NetCDFStore(opened, group=whole or None, mode="r")
        group = _group(theirs, lambda name: self._opener(f"{whole}/{name}"))
        _as_netcdf4(group.attrs, None)
        for name, variable in group.variables.items():
            if (shape := self._shape(f"{whole}/{name}", variable.shape)) != variable.shape:
                blank = np.broadcast_to(np.zeros((), variable.dtype), shape)
                dims, encoding = variable.dims[: len(shape)], variable.encoding
                group.variables[name] = Variable(dims, blank, variable.attrs, encoding)
                group.variables[name].encoding["original_shape"] = shape
            _as_netcdf4(group.variables[name].attrs, group.variables[name].encoding)
        yield path, group
        for name in theirs.ds.groups if self._request.nested else ():
            self._check_group(f"{whole}/{name}")
            yield from self._below(opened, posixpath.join(path, name))

    def _opener(self, path: str) -> Callable[[], Any]:
        if path in self._linked:
            return partial(copy, self._linked[path])
        return partial(_dataset, self._file, self._start, self._kept, path, self._request.decode)

    def _check_group(self, path: str) -> bool:
        """False if it is no group. On a file object h5py would take any other file for this one."""
        if not hasattr(group := self._root.get(path or "/"), "keys"):
            return False
        file, decode = self._file, self._request.decode
        for member in (f"{path}/{name}" for name in group):
            if not isinstance(link := hdf5_links.find(self._root, member), hdf5_links.Elsewhere):
                continue
            if local_path(file.store, file.path) is None:
                cause = f"{member!r} is a link to another file, {link.file!r}, which is not local"
                raise Unsupported(cause, fix="Open that file, or use open_array.")
            if self._name is None:
                raise _Linked
            # This refuses a link out of the store, and holds the other file to its version.
            with suppress(KeyError):  # It is a group.
                self._linked[member] = hdf5.open_dataset(file, self._start, member, False, decode)
        return True

    def _shape(self, path: str, theirs: tuple[int, ...]) -> tuple[int, ...]:
        """NetCDF's, where h5netcdf mistakes it."""
        if not isinstance(found := hdf5_links.find(self._root, path), hdf5_links.Found):
            return theirs
        if not found.dataset.ndim:  # It takes a scalar with a dimension's name for its coordinate.
            return ()
        if None in found.dataset.maxshape and self._has_wide_coordinate:
            return hdf5_netcdf.shape_of(self._root, found.dataset)
        return theirs

    @cached_property
    def _has_wide_coordinate(self) -> bool:
        """One of several axes, which h5netcdf overlooks as it finds an unlimited length.

        Our arrays walk the file so too, with little read-ahead, and then find its metadata kept.
        """

        def visit(name: str, item: Any) -> bool | None:
            return (getattr(item, "is_scale", False) and item.ndim > 1) or None

        return bool(self._root.visititems(visit))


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
        watched = (*cf.ATTRIBUTES, "units", "calendar") if _is_time(array.attrs) else cf.ATTRIBUTES
        return partial(zarr.described, store, place, document, False, request.decode, {}, watched)

    return {
        path.removeprefix(parent).strip("/"): _group(theirs, partial(opener, theirs))
        for path, theirs in found.items()
    }


def _is_time(attrs: Any) -> bool:
    return "since" in str(attrs.get("units")) or "timedelta" in str(attrs.get("dtype"))


def _zarr_stores(store: Store, key: str, request: Request) -> dict[str, Any]:
    """By their whole paths."""
    from ..zarr import GdsStore

    # Each read compares the consolidated metadata with its array's own, which is never stale.
    for name in product({"", request.group}, ("zarr.json", ".zmetadata")):
        store.revalidate(posixpath.join(key, *name))
    folder, parent = GdsStore((store, key), read_only=True), f"/{request.group}"
    options = {"consolidated": request.consolidated, "zarr_format": request.zarr_format}
    if request.nested:
        return dict(backends.ZarrStore.open_store(folder, group=parent, **options))
    return {parent: backends.ZarrStore.open_group(folder, group=request.group or None, **options)}
