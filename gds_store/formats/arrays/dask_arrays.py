"""An array in storage as a Dask array, whose chunks are read by the workers that use them."""

from __future__ import annotations

import functools
import importlib.util
import pickle
import sys
import uuid
from typing import Any, Generic, NoReturn, TypeVar

import cloudpickle
import dask.array
import numpy as np
from dask.array import dispatch
from numpy.lib.mixins import NDArrayOperatorsMixin

from gds_store.errors import Changed
from gds_store.memory import cuda, devices
from gds_store.memory.allocators import NUMPY, Array, allocator, brought
from gds_store.memory.arrays import contiguous
from gds_store.memory.borrow import is_instance

T = TypeVar("T")

# Those that Dask calls on chunks and on `_meta`. CuPy's own would give a plain array.
_METHODS = "__getitem__", "astype", "copy", "ravel", "reshape", "squeeze", "sum", "transpose"
_WRITING = "at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"


class Sealed(Generic[T]):
    """A value in a graph, which only the tasks that use it unpickle. It may hold secrets.

    Dask logs a pickle that it fails to load, but not the buffers that travel beside it.
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        return object.__new__, (Sealed,), {"_pickled": self._pickled}

    @functools.cached_property
    def _pickled(self) -> Array:
        return np.frombuffer(cloudpickle.dumps(self.value), np.uint8)

    @functools.cached_property
    def value(self) -> T:
        return pickle.loads(self._pickled.data)  # type: ignore[no-any-return]


def as_dask(array: Any, chunks: Any, *, on_gpu: bool) -> Any:
    """Of a lazy array without a framework."""
    meta = np.empty((0,) * array.ndim, array.dtype)
    # By default Dask would find the name by hashing the store, and the kind of chunk by reading.
    return dask.array.from_array(
        _Source(array),
        chunks,
        name=f"open_array-{uuid.uuid4().hex}",
        asarray=False,
        fancy=False,
        meta=_on_gpu_if_any(meta) if on_gpu else meta,
    )


class _Source:
    def __init__(self, array: Any) -> None:
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self.chunks = array.chunks  # Dask chooses multiples of these.
        self._array = Sealed(array)

    def __getitem__(self, index: Any) -> Array:
        try:
            return as_chunk(self._array.value[index])
        except Changed as error:
            error.fix = "Or else this worker has another file, or none, under that path."
            raise


def _on_gpu_if_any(array: Array) -> Array:
    return as_chunk(_uploaded(array)) if devices.resolve("auto") else array


def as_chunk(value: Any) -> Any:
    """With CuPy's arrays, also in plain containers, as a kind that Dask can mix and send."""
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", type(value))(map(as_chunk, value))
    if type(value) is dict:
        return {name: as_chunk(each) for name, each in value.items()}
    if not is_instance(value, "cupy", "ndarray"):
        return value
    if "distributed" in sys.modules:
        _let_travel()
    return value.view(type=_chunk_type())


def _uploaded(value: Any) -> Any:
    """With plain CuPy arrays for NumPy's and for chunks."""
    if type(value) in (tuple, list):
        return type(value)(map(_uploaded, value))
    if type(value) is dict:
        return {name: _uploaded(each) for name, each in value.items()}
    cupy = cuda.load().cupy
    if isinstance(value, cupy.ndarray):
        return value.view(type=cupy.ndarray)
    if type(value) is not np.ndarray:
        return value
    return brought(allocator("cuda", None), contiguous(value))


def _check_targets(function: Any, arguments: Any, options: dict[str, Any]) -> None:
    """A write to the upload of a NumPy array would be lost."""
    targets = options.get("out") if type(options.get("out")) is tuple else (options.get("out"),)
    if function.__name__ in _WRITING:
        targets = *arguments[:1], *options.values()
    if any(type(target) is np.ndarray for target in targets or ()):
        raise TypeError("a chunk on the GPU cannot be written into a NumPy array; use its get()")


def _with_cupy(function: Any, *arguments: Any, **options: Any) -> Any:
    _check_targets(function, arguments, options)
    return as_chunk(function(*_uploaded(arguments), **_uploaded(options)))


@functools.cache
def _chunk_type() -> type:
    class GpuChunk(NDArrayOperatorsMixin, cuda.load().cupy.ndarray):  # type: ignore[misc]
        """A CuPy array that takes NumPy's as operands, as the chunks of other Dask arrays are.

        It arrives as NumPy's in a process that has no GPU.
        """

        def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
            return _with_cupy(getattr(ufunc, method), *inputs, **options)

        def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
            # Calling `function` anew would lose its `like=`, and so give NumPy's array.
            _check_targets(function, inputs, options)
            plain = _uploaded(self)
            found = plain.__array_function__(
                function, (type(plain),), _uploaded(inputs), _uploaded(options)
            )
            return as_chunk(found)

        def __reduce__(self) -> Any:
            return _on_gpu_if_any, (brought(NUMPY, contiguous(_uploaded(self))),)

    def keeping_type(method: Any) -> Any:
        return lambda *arguments, **options: _with_cupy(method, *arguments, **options)

    for name in _METHODS:
        setattr(GpuChunk, name, keeping_type(getattr(cuda.load().cupy.ndarray, name)))
    for name in ("concatenate", "take", "tensordot", "einsum"):
        getattr(dispatch, f"{name}_lookup").register(GpuChunk, getattr(np, name))
    return GpuChunk


@functools.cache
def _let_travel() -> None:
    """Have Dask pickle these. Its own way needs CuPy at both ends, and Numba or RMM."""
    from distributed.protocol import cuda_serialize, dask_serialize

    def decline(chunk: object) -> NoReturn:
        raise NotImplementedError

    for family in (cuda_serialize, dask_serialize):
        family.register(_chunk_type(), decline)
    if not any(map(importlib.util.find_spec, ("numba", "rmm"))):
        # It would fail to send the plain CuPy arrays that users' functions make of chunks.
        dask_serialize.register(cuda.load().cupy.ndarray, decline)
