"""An array in storage as a Dask array, whose chunks are read by the workers that use them."""

from __future__ import annotations

import functools
import pickle
import uuid
from typing import Any

import dask.array
import numpy as np

from gds_store.cluster.shipping import revalidate
from gds_store.cluster.travel import let_cupy_arrive, let_cupy_leave
from gds_store.errors import Changed
from gds_store.flow.sources.stored import travels
from gds_store.formats.lazy import LazyArray
from gds_store.memory.allocators import Array
from gds_store.memory.borrow import is_instance


def as_dask(array: LazyArray, chunks: Any) -> Any:
    if not isinstance(array, LazyArray):
        raise TypeError(f"array takes what open_array returns, not {type(array).__name__}")
    if not travels(array._store):
        raise ValueError(
            'workers cannot open this store: it is "memory://", or a layer or callback of it does '
            "not pickle. Save the array where they can read it."
        )
    let_cupy_arrive()
    # By default Dask would find the name by hashing the store with its secrets, and the kind of
    # chunk by reading one here.
    return dask.array.from_array(
        _Source(array),
        chunks,
        name=f"open_array-{uuid.uuid4().hex}",
        asarray=False,
        fancy=False,
        meta=np.empty((0,) * array.ndim, array.dtype),
    )


class _Source:
    def __init__(self, array: LazyArray) -> None:
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self._title = repr(array)
        # Dask logs a pickle that it fails to load, but not the buffers that travel beside it. So
        # the store and its secrets are one of those.
        pickled = pickle.dumps(array._on("cpu" if array._device == "cpu" else "auto", None))
        self._pickled = np.frombuffer(pickled, np.uint8)

    def __repr__(self) -> str:
        return self._title

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    @functools.cached_property
    def _array(self) -> LazyArray:
        array: LazyArray = pickle.loads(self._pickled.data)
        revalidate(array._store.service)
        return array

    def __getitem__(self, index: Any) -> Array:
        try:
            chunk = self._array[index]
        except Changed as error:
            error.fix = "Or else this worker has another file, or none, under that path."
            raise
        if is_instance(chunk, "cupy", "ndarray"):
            let_cupy_leave()
        return chunk
