"""Variables on a GPU, in place of those that xarray has decoded lazily for the host."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from xarray import Variable
from xarray.core import indexing

from gds_store.raw import Array, allocator, borrow, copy
from gds_store.raw.arrays import LazyArray, cf, dask_array

from ._arrays import Lazily, Opener, StoredArray

# xarray takes these away too. They name other variables, and change no value.
_RELATED = (
    *("coordinates", "bounds", "grid_mapping", "climatology", "geometry", "node_coordinates"),
    *("node_count", "part_node_count", "interior_ring", "cell_measures", "formula_terms"),
)


def on_gpu(variable: Any, raw: Any, array: StoredArray, device: str) -> Any:
    """The same values as CuPy's. Times and strings, which CuPy lacks, stay as they are.

    Args:
        variable: What xarray has made of `raw`, whose data is `array`.
    """
    if variable.dtype.kind not in "biufc" or variable.dtype.char in "gG":
        return variable
    # xarray takes away each attribute that it applies, whichever of its options say so.
    applied = {name: value for name, value in raw.attrs.items() if name not in variable.attrs}
    decoding = cf.decoding_of(array.dtype, applied)
    is_ours = applied.keys() <= {*cf.ATTRIBUTES, *_RELATED}
    data: Lazily
    if is_ours and (decoding or array).dtype == variable.dtype:
        opener = partial(_decoded, array.opener, decoding, device)
        data = StoredArray(opener, array.shape, variable.dtype, is_remote=array.is_remote)
    else:
        array.reopen(partial(_staged, array.opener))
        data = _Uploaded(variable, device, is_remote=array.is_remote)
    lazy = indexing.LazilyIndexedArray(data)
    return GpuVariable(variable.dims, lazy, variable.attrs, variable.encoding)


def _decoded(opener: Opener, decoding: cf.Decoding | None, device: str) -> LazyArray:
    stored = opener().source.entry
    return LazyArray(cf.Decoded(stored, decoding) if decoding else stored, device, None)


def _staged(opener: Opener) -> LazyArray:
    reason = "xarray decodes the variable on the host"
    return LazyArray(opener().source.entry.refiled(lambda file: file.via_host(reason)), "cpu", None)


class _Uploaded(Lazily):
    """A variable that only xarray can decode."""

    def __init__(self, variable: Any, device: str, *, is_remote: bool) -> None:
        self.shape, self.dtype, self.is_remote = variable.shape, variable.dtype, is_remote
        self._variable, self._device = variable, device

    def __getitem__(self, key: Any) -> Array:
        terms = key.tuple
        if isinstance(key, indexing.VectorizedIndexer):
            dims = [f"points_{n}" for n in range(max(term.ndim for term in terms))]
            terms = tuple(Variable(dims, term) for term in np.broadcast_arrays(*terms))
        values = np.array(self._variable[terms].values, order="C")
        target = allocator(self._device, None)
        flat, memory = target.empty(values.nbytes)
        copy(borrow(values, writable=False), memory)
        return target.finish(flat, values.dtype, values.shape)


class GpuVariable(Variable):  # type: ignore[misc]
    """A lazy variable that stays on its GPU where xarray would take it through NumPy."""

    __slots__ = ()

    def chunk(self, *arguments: Any, **options: Any) -> Any:
        chunked = super().chunk(*arguments, **options)
        if not self._is_lazy or not hasattr(chunked.data, "dask"):
            return chunked
        data = dask_array(_Chunks(self), chunked.chunks, "cuda")
        return Variable(self.dims, data, self.attrs, self.encoding)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._is_lazy:
            # It is a copy, as other variables may share what xarray has cached.
            self.data = self.data.copy()  # type: ignore[misc, has-type]
        super().__setitem__(key, value)

    @property
    def _is_lazy(self) -> bool:
        return isinstance(self._data, indexing.ExplicitlyIndexed)


class _Chunks:
    chunks = None

    def __init__(self, variable: Any) -> None:
        self.shape, self.dtype, self.ndim = variable.shape, variable.dtype, variable.ndim
        self._variable = variable.copy(deep=False)

    def __getitem__(self, index: Any) -> Array:
        return self._variable[index].data
