"""Our lazy arrays, as the arrays of a backend of xarray."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from xarray import Variable
from xarray.backends import BackendArray

from gds_store import Unsupported
from gds_store.raw import Array, offload
from gds_store.raw.arrays import LazyArray
from gds_store.raw.clients import per_process

from ._indexing import read

Opener: TypeAlias = Callable[[], LazyArray]


class Lazily(BackendArray):  # type: ignore[misc]
    """An array whose reads block, and so take a thread under `load_async`."""

    is_remote: bool

    async def async_getitem(self, key: Any) -> Array:
        return await offload(self.__getitem__, key, remote=self.is_remote)


class StoredArray(Lazily):
    """An array that is opened by its first read, with the shape and dtype that xarray found."""

    def __init__(
        self, opener: Opener, shape: tuple[int, ...], dtype: np.dtype[Any], *, is_remote: bool
    ) -> None:
        self.shape, self.is_remote = shape, is_remote
        self.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        self.reopen(opener)

    def reopen(self, opener: Opener) -> None:
        self.opener, self._opened = opener, per_process(opener)

    def __getitem__(self, key: Any) -> Array:
        if (array := self._opened()).shape != self.shape:
            cause = f"xarray takes {array!r} to have the shape {self.shape}"
            raise Unsupported(cause, fix="Read it with open_array.")
        values = read(array, key)
        # h5py gives strings as bytes, and h5netcdf decodes them.
        if self.dtype.metadata and self.dtype.metadata.get("vlen") in (str, bytes):
            texts = [item.decode() for item in values.flat]
            return np.array(texts, object).reshape(values.shape)
        if values.dtype != self.dtype and self.dtype.names:  # h5netcdf joins a field's characters.
            return np.array(values, order="C").view(self.dtype)
        return values.astype(self.dtype, copy=False)


class UniqueVariable(Variable):  # type: ignore[misc]
    """A variable whose tasks have names of their own.

    xarray names them after the URL alone. Dask would then take the chunks that it holds of a file
    for those of the file that has replaced it.
    """

    __slots__ = ()

    def chunk(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(name := (given := options.get("from_array_kwargs") or {}).get("name"), str):
            options["from_array_kwargs"] = given | {"name": f"{name}-{uuid.uuid4().hex}"}
        return super().chunk(*arguments, **options)
