"""DLPack capsules, read for where an array lies, whatever its dtype."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged

_READ_ONLY = 1
_IS_COPIED = 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_named = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)


class Export(NamedTuple):
    """An array as its DLPack capsule describes it."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes
    item_bytes: int
    read_only: bool
    # Never marked as consumed, so it holds the array, and lets go of it when it is collected.
    capsule: object


def export(array: Any, stream: int | None) -> Export:
    """Borrow an array. Its library makes `stream` wait for the work that is queued on it."""
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
        except TypeError:  # A producer from before DLPack 1.0.
            capsule = array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{type(array).__name__} does not lend its memory: {error}") from error

    if _is_named(capsule, b"dltensor_versioned"):
        versioned = _VersionedTensor.from_address(_pointer(capsule, b"dltensor_versioned"))
        if versioned.version[0] != 1:
            raise ValueError(f"DLPack version {versioned.version[0]} is not supported")
        tensor, flags = versioned.tensor, versioned.flags
    else:
        tensor, flags = _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    item_bytes, odd_bits = divmod(tensor.bits * tensor.lanes, 8)
    if odd_bits:
        raise ValueError(f"items of {tensor.bits} bits have no fixed layout; view them as uint8")
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    return Export(
        address=tensor.data + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (),
        strides=None if strides is None else tuple(step * item_bytes for step in strides),
        item_bytes=item_bytes,
        read_only=bool(flags & (_READ_ONLY | _IS_COPIED)),
        capsule=capsule,
    )
