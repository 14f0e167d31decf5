"""The addresses of many arrays, found at a fraction of what `borrow` costs for each.

Only the plainest arrays of NumPy, CuPy and PyTorch qualify. The others are left to `borrow`, which
also says what is wrong with one.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gds_store.memory import host
from gds_store.memory.borrow import borrow, torch_address
from gds_store.memory.dtypes import DType, numpy_dtype
from gds_store.memory.regions import DeviceRegion, DeviceView, HostRegion, Memory

_first_byte = ctypes.c_char.from_buffer


def find(arrays: Sequence[Any], layouts: Sequence[Any]) -> list[int]:
    """The address of each array that is writable, C-contiguous and as its layout says, or else 0.

    A layout is anything with a `dtype` of NumPy's and a `shape`.
    """
    # By the exact class, as a subclass may give its memory another meaning.
    finders: dict[type, Callable[[Any, DType, tuple[int, ...]], int]] = {np.ndarray: _of_numpy}
    if array_class := getattr(sys.modules.get("cupy"), "ndarray", None):
        finders[array_class] = _of_cupy
    if parameter := getattr(sys.modules.get("torch.nn"), "Parameter", None):
        finders[parameter] = finders[sys.modules["torch"].Tensor] = _of_torch
    return [
        finder(array, layout.dtype, layout.shape) if (finder := finders.get(type(array))) else 0
        for array, layout in zip(arrays, layouts, strict=True)
    ]


def device_numbers(arrays: Sequence[Any]) -> list[int]:
    """For each array a number, which is the same for those of one library on one device."""
    if {*map(type, arrays)} == {np.ndarray}:
        return [0] * len(arrays)
    numbers: dict[object, int] = {}
    # NumPy's device is a string, CuPy's cannot be hashed, and PyTorch's is a class of its own.
    devices = (array.device for array in arrays)
    return [numbers.setdefault(getattr(device, "id", device), len(numbers)) for device in devices]


def memory_at(arrays: list[Any], addresses: list[int], sizes: list[int]) -> Memory:
    """As `borrow`, for arrays of one library on one device whose addresses have been found."""
    first = borrow(arrays[0], writable=True)  # They all have its streams.
    # Someone may give a tensor another storage meanwhile, and the old one must then stay.
    owners = [array.detach() for array in arrays] if hasattr(arrays[0], "detach") else arrays
    if first.gpu:
        views = [DeviceView(at, n, owners) for at, n in zip(addresses, sizes, strict=True)]
        return Memory([DeviceRegion(views, first.gpu)], first.fences)
    # A slice is far cheaper than a new view. Nothing touches what lies between the slices.
    low = min(addresses)
    span = host.view_at(low, max(addresses) + max(sizes) - low, owners)
    slices = [span[at - low : at - low + n] for at, n in zip(addresses, sizes, strict=True)]
    return Memory([HostRegion(slices)], first.fences)


def _of_numpy(array: Any, dtype: DType, shape: tuple[int, ...]) -> int:
    if array.shape != shape or array.dtype != dtype:
        return 0
    try:
        return ctypes.addressof(_first_byte(array))
    except TypeError:  # It is read-only or strided.
        return 0
    except ValueError:  # The buffer protocol lacks its dtype. This way takes three times as long.
        return int(array.ctypes.data) if array.flags.carray else 0


def _of_cupy(array: Any, dtype: DType, shape: tuple[int, ...]) -> int:
    fits = array.shape == shape and array.dtype == dtype and array.flags.c_contiguous
    return int(array.data.ptr) if fits else 0


def _of_torch(tensor: Any, dtype: DType, shape: tuple[int, ...]) -> int:
    fits = (
        _is_same(tensor.dtype, dtype)
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is sys.modules["torch"].strided
        and tensor.shape == shape
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )
    return torch_address(tensor) if fits else 0


@functools.lru_cache(maxsize=256)
def _is_same(torch_dtype: Any, dtype: DType) -> bool:
    try:
        return numpy_dtype(torch_dtype) == dtype
    except TypeError:
        return False
