"""The header of a classic NetCDF file: CDF-1, CDF-2 or CDF-5.

netCDF4 says what it means, from a copy of the header in memory. It does not tell where a variable
begins, nor where the header ends, so we step through the header for those two alone.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from gds_store.errors import FormatError
from gds_store.extras import need
from gds_store.formats.headers import Stored, checked_shape, quoted, truncated
from gds_store.runtime.process import fork_safe_lock

MAX_HEADER_BYTES = 64 << 20

_SIGNATURES = b"CDF\x01", b"CDF\x02", b"CDF\x05"
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_ITEM_BYTES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], start=1))
_MAX_NAME_BYTES, _MAX_AXES = 256, 1024  # NetCDF has buffers of these sizes.
_FIRST_BYTES = 64 << 10
# NetCDF reads a header in pages, and fails where one reaches past the memory's end.
_PADDING = bytes(16 << 10)
lock = fork_safe_lock()  # Hold it for any call of netCDF4.


class Described(NamedTuple):
    """A variable as netCDF4 describes it, and its place."""

    name: str
    stored: Stored
    attrs: dict[str, Any]
    dims: tuple[str, ...]


class Classic(NamedTuple):
    """A file's variables. `header` is what netCDF4 opens in place of the file, as `memory`."""

    header: bytes
    variables: dict[str, Described]


def is_classic(head: bytes) -> bool:
    """Whether a file that begins so is classic NetCDF."""
    return head.startswith(_SIGNATURES)


def read_header(read: Callable[[int, int], bytes], file_bytes: int) -> Classic:
    """That of a classic NetCDF file. Raises `FormatError` if it is damaged.

    The file may end before a variable does.
    """
    netcdf4 = need("netCDF4", "reading classic NetCDF", "netcdf")
    walk = _Walk(read, file_bytes)
    starts = walk.starts()
    header = walk.data[: walk.position] + _PADDING
    # NetCDF is not thread-safe, and xarray has a lock of its own for it.
    theirs = getattr(sys.modules.get("xarray.backends.locks"), "NETCDFC_LOCK", nullcontext())
    try:
        with lock, theirs, netcdf4.Dataset("header", memory=header) as root:
            return Classic(header, _variables(root, starts))
    except FormatError:
        raise
    except (OSError, RuntimeError, ValueError, AttributeError, OverflowError, SystemError) as error:
        raise FormatError(f"netCDF4 refuses its header ({str(error)[:200]})") from error


def require_whole(variable: Described, file_bytes: int) -> None:
    """Raises `FormatError` if the file ends within it, where NetCDF would give zeros."""
    stored, nbytes = variable.stored, variable.stored.nbytes
    if stored.strides:
        records = stored.shape[0]
        nbytes = (records - 1) * stored.strides[0] + nbytes // records
    if nbytes and (end := stored.offset + nbytes) > file_bytes:
        raise truncated(f"its variable {quoted(variable.name)}", end, file_bytes)


def _variables(root: Any, starts: list[int]) -> dict[str, Described]:
    found, record_bytes = {}, {}
    for (name, variable), start in zip(root.variables.items(), starts, strict=True):
        dtype = np.dtype(variable.dtype).newbyteorder(">")
        shape = checked_shape(tuple(map(int, variable.shape)), dtype.itemsize)
        attrs = {key: variable.getncattr(key) for key in variable.ncattrs()}
        found[name] = Described(name, Stored(start, dtype, shape), attrs, variable.dimensions)
        if shape and variable.get_dims()[0].isunlimited():
            record_bytes[name] = math.prod(shape[1:]) * dtype.itemsize
    # A record holds a padded part of each variable. One variable alone is not padded.
    if len(record_bytes) > 1:
        step = sum(map(_padded, record_bytes.values()))
        for name in record_bytes:
            if (stored := found[name].stored).shape[0] > 1:
                axes = range(2, len(stored.shape) + 1)
                inner = (math.prod(stored.shape[n:]) * stored.dtype.itemsize for n in axes)
                found[name] = found[name]._replace(stored=stored._replace(strides=(step, *inner)))
    return found


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % 4


class _Walk:
    """One pass over a header. It checks each count, as NetCDF allocates whatever one claims."""

    def __init__(self, read: Callable[[int, int], bytes], file_bytes: int) -> None:
        self._read, self._file_bytes = read, file_bytes
        self.data, self.position = read(0, _FIRST_BYTES), 4
        self._count_bytes = 8 if self.data[3] == 5 else 4
        self._offset_bytes = 4 if self.data[3] == 1 else 8

    def starts(self) -> list[int]:
        """The offset of each variable, in the header's order."""
        self._take(self._count_bytes)  # the count of records
        for _ in self._list(_DIMENSIONS):
            self._name()
            self._count()
        self._attributes()
        starts = []
        for _ in self._list(_VARIABLES):
            self._name()
            if (axes := self._count()) > _MAX_AXES:
                raise self._damaged(f"a variable claims {axes} dimensions")
            self._take(axes * self._count_bytes)
            self._attributes()
            self._take(4 + self._count_bytes)  # the type and the size
            starts.append(self._number(self._offset_bytes))
        return starts

    def _attributes(self) -> None:
        for _ in self._list(_ATTRIBUTES):
            self._name()
            if (kind := self._number(4)) not in _ITEM_BYTES:
                raise self._damaged(f"an attribute has the unknown type {kind}")
            self._take(_padded(self._count() * _ITEM_BYTES[kind]))

    def _list(self, expected: int) -> range:
        tag, count = self._number(4), self._count()
        if count and tag != expected:
            raise self._damaged(f"a list has the tag {tag}, and not {expected}")
        return range(count)

    def _name(self) -> None:
        if not 0 < (nbytes := self._count()) <= _MAX_NAME_BYTES:
            raise self._damaged(f"a name claims {nbytes} bytes")
        self._take(_padded(nbytes))

    def _count(self) -> int:
        if (count := self._number(self._count_bytes)) >> 63:
            raise self._damaged("a count is negative")
        return count

    def _number(self, nbytes: int) -> int:
        return int.from_bytes(self._take(nbytes), "big")

    def _take(self, nbytes: int) -> bytes:
        start, end = self.position, self.position + nbytes
        if end > self._file_bytes:
            raise truncated("its header", end, self._file_bytes)
        if end > MAX_HEADER_BYTES:
            cause = f"the header claims {end} bytes, past the limit of {MAX_HEADER_BYTES}"
            raise FormatError(cause)
        if end > (held := len(self.data)):
            self.data += self._read(held, max(end - held, 3 * held))
        self.position = end
        return self.data[start:end]

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(f"the header is damaged before offset {self.position}: {cause}")
