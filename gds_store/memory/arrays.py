"""The layout, device and framework of an array of any library."""

from __future__ import annotations

import math
import sys
from typing import Any, Literal, NamedTuple

import numpy as np

from gds_store.memory import cuda, sharded
from gds_store.memory.borrow import borrow, is_instance, refuse_masked
from gds_store.memory.dtypes import DType, numpy_dtype
from gds_store.memory.regions import DeviceRegion


class Layout(NamedTuple):
    """An array's dtype and shape."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def layout_of(array: Any) -> Layout:
    """Raises `TypeError` for what is no array."""
    if isinstance(array, np.ndarray):
        refuse_masked(array)
        return Layout(array.dtype, array.shape)
    if hasattr(array, "dtype") and hasattr(array, "shape"):
        return Layout(numpy_dtype(array.dtype), tuple(array.shape))
    if interface := getattr(array, "__cuda_array_interface__", None):
        return Layout(np.dtype(interface["typestr"]), tuple(interface["shape"]))
    try:
        return layout_of(np.asarray(memoryview(array)))
    except TypeError:
        raise TypeError(f"{type(array).__name__} is not an array") from None


def device_of(array: Any) -> str:
    """Either "cpu" or "cuda:N"."""
    if isinstance(array, np.ndarray | np.generic):
        return "cpu"
    if is_instance(array, "cupy", "ndarray"):
        return f"cuda:{array.data.device_id}"
    if is_instance(array, "torch", "Tensor") and array.device.type in ("cpu", "cuda"):
        return str(array.device) if array.is_cuda else "cpu"
    if sharded.is_sharded(array) and len(sharded.shards_of(array)) > 1:
        return "cpu"  # where `borrow` gathers it
    region = borrow(array, writable=False).regions[0]
    return f"cuda:{region.gpu.index}" if isinstance(region, DeviceRegion) else "cpu"


def framework_of(array: Any) -> Literal["torch", "jax"] | None:
    if is_instance(array, "torch", "Tensor"):
        return "torch"
    return "jax" if is_instance(array, "jax", "Array") else None


def is_contiguous(array: Any) -> bool:
    """Whether its memory holds its values in C order. Of unknown libraries `borrow` finds out."""
    if isinstance(array, np.ndarray) or is_instance(array, "cupy", "ndarray"):
        return bool(array.flags.c_contiguous)
    if is_instance(array, "torch", "Tensor"):
        if array.layout != sys.modules["torch"].strided:
            return True  # No copy would help.
        return array.is_contiguous() and not (array.is_conj() or array.is_neg())
    return not isinstance(array, memoryview) or array.c_contiguous


def contiguous(array: Any) -> Any:
    """The array, or else a copy in C order on the same device."""
    if isinstance(array, np.generic):
        return np.asarray(array)
    if is_contiguous(array):
        return array
    if is_instance(array, "torch", "Tensor"):
        return array.detach().resolve_conj().resolve_neg().contiguous()
    if is_instance(array, "cupy", "ndarray"):
        with cuda.load().gpu(array.data.device_id).current():
            return array.copy(order="C")
    return np.array(array, order="C")


def plain(array: Any) -> Any:
    """Any library's array as a contiguous one of NumPy or CuPy, once no stream is working on it."""
    dtype, shape = layout_of(array)
    memory = borrow(array := contiguous(array), writable=False)
    memory.wait()
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if is_instance(array, "cupy", "ndarray"):
        return array
    region = memory.regions[0]
    if not isinstance(region, DeviceRegion):
        return np.ndarray(shape, dtype, region.views[0])
    cupy, view = region.gpu.cuda.cupy, region.views[0]
    unowned = cupy.cuda.UnownedMemory(view.address, view.nbytes, view, region.gpu.index)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(unowned, 0))
