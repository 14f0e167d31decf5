"""The memory that arrays are read into: new, or the caller's, contiguous or not."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from gds_store.formats.arrays.selection import strides_of
from gds_store.formats.headers import Stored
from gds_store.formats.headers.safetensors import TORCH_F4
from gds_store.memory import host
from gds_store.memory.allocators import Array, allocator, normalize
from gds_store.memory.arrays import is_contiguous
from gds_store.memory.borrow import borrow, is_instance
from gds_store.memory.copies import copy
from gds_store.memory.dtypes import DType
from gds_store.memory.regions import DeviceRegion, HostRegion, Memory, host_memory
from gds_store.memory.strided import Items, bounding_buffer, copy_items
from gds_store.system import PAGE_BYTES

_ALIGNMENT_BYTES = 64  # as PyTorch's and JAX's own arrays have
_MAX_MAPPINGS = 4096  # A process may have 65,530, and each of ours counts twice.
# One more huge page is quicker to touch than a tail of small ones, unless that is short. A call
# may leave so much of them unused.
_MAX_PADDING_BYTES = 3 << 19
_SPARE_BYTES = 48 << 20
_SHARED_BYTES = 16 << 20


class Destination(NamedTuple):
    """Items in the contiguous array `flat`: packed in C order, or by `strides` from `start`."""

    flat: Array
    dtype: DType
    strides: tuple[int, ...] | None = None
    start: int = 0

    def put(self, values: np.ndarray[Any, Any]) -> None:
        """Store values from the host, converting their dtype or byte order."""
        if values.dtype != self.dtype:
            values = _converted(values, self.dtype, is_instance(self.flat, "torch", "Tensor"))
        memory = borrow(self.flat, writable=True)
        if isinstance(region := memory.regions[0], DeviceRegion):
            packed = np.ascontiguousarray(values, self.dtype)
            return self._put_on_gpu(borrow(packed, writable=False), values.shape, memory)
        memory.wait()
        strides = self.strides or strides_of(values.shape, self.dtype.itemsize)
        np.ndarray(values.shape, self.dtype, region.views[0], self.start, strides)[...] = values
        return None

    def put_packed(self, source: Memory, dtype: DType, shape: tuple[int, ...]) -> None:
        """As `put`, for values in C order that are one view, on the host or a GPU."""
        if isinstance(region := source.regions[0], HostRegion):
            return self.put(np.ndarray(shape, dtype, region.views[0]))
        if dtype == self.dtype and (memory := borrow(self.flat, writable=True)).gpu:
            return self._put_on_gpu(source, shape, memory)
        copy(source, host_memory((block := host.empty(source.nbytes)).data))
        return self.put(np.ndarray(shape, dtype, block))

    def _put_on_gpu(self, source: Memory, shape: tuple[int, ...], memory: Memory) -> None:
        item_bytes, gpu = self.dtype.itemsize, memory.gpu
        dense = strides_of(shape, item_bytes)
        strides = self.strides or dense
        if all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True)):
            return copy(source, memory.stretches([self.start], source.nbytes))
        if gpu and source.gpu is not gpu:
            _, nearer = allocator(f"cuda:{gpu.index}", None).empty(source.nbytes)
            copy(source, nearer)
            source = nearer
        return copy_items(
            Items(source, 0, dense), Items(memory, self.start, strides), shape, item_bytes
        )


def may_cast(source: DType, target: DType) -> bool:
    """Numbers may be rounded, but never lose their fractions or their imaginary parts."""
    ranks = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
    low, high = (
        2 if "float" in dtype.name else ranks.get(dtype.kind) for dtype in (source, target)
    )
    return low is not None and high is not None and low <= high


def _converted(values: np.ndarray[Any, Any], dtype: DType, by_torch: bool) -> np.ndarray[Any, Any]:
    """PyTorch's tensors get PyTorch's own rounding, which is also several times as quick."""
    if np.can_cast(values.dtype, dtype, "equiv"):
        return values
    if dtype.kind in "iu" or not by_torch:
        if values.dtype.type.__module__ != "numpy":  # ml_dtypes' have no casts among each other.
            values = values.astype(np.float32)
        converted = values.astype(dtype)
        if dtype.kind in "iu" and not np.array_equal(converted, values):
            raise ValueError(f"the file has values that do not fit in {dtype}")
        return converted
    torch = sys.modules["torch"]
    source = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    converted = host.empty(source.size * dtype.itemsize).view(dtype)
    to, of = (
        torch.from_numpy(array.reshape(-1).view(np.uint8)).view(getattr(torch, array.dtype.name))
        for array in (converted, source)
    )
    to.copy_(of)
    return converted.reshape(values.shape)


def destination_of(array: Array, dtype: DType) -> Destination:
    """The caller's array, whose items have this dtype.

    Raises:
        TypeError, ValueError: It cannot be filled.
    """
    dest = Destination(array, dtype)
    if not is_contiguous(array):
        flat, strides, start = bounding_buffer(array, dtype.itemsize)
        dest = Destination(flat, dtype, strides, start)
    borrow(dest.flat, writable=True)
    return dest


def has_dtype(framework: str | None, dtype: DType) -> bool:
    """Whether a framework's arrays, or else CuPy's, may have such items."""
    is_number = dtype.kind in "biufc" and dtype.char not in "gG"
    is_raw = dtype.kind == "V" and dtype.itemsize > 0 and framework is None
    return is_number or is_raw or dtype.type.__module__ == "ml_dtypes"


class ResultDType(NamedTuple):
    """A stored dtype as it is returned: in NumPy's terms, and in the array library's own."""

    dtype: DType
    own: Any


class ArrayFactory:
    """The allocator of one call's new arrays, each with memory of its own.

    Args:
        together: They are a model's, and go when it does. So small ones may share huge pages.
    """

    def __init__(self, device: str, framework: str | None, *, together: bool = False) -> None:
        self._shared = host.Arena(_SHARED_BYTES) if together else None
        device, framework = normalize(device, framework)
        self.device, self.framework = device, framework
        self._allocator = allocator(device, framework)
        self.fences = self._allocator.fences
        self._kinds: dict[tuple[DType, str | None], ResultDType] = {}
        self._mappings = 0
        self._spare_bytes = _SPARE_BYTES
        self.can_copy = framework != "jax" and self._allocator.gpu is None
        self.on_gpu = self._allocator.gpu is not None
        self.is_numpy = framework is None and self._allocator.gpu is None

    def kind(self, stored: Stored) -> ResultDType:
        """Raises `TypeError` or `ValueError`, with the way out, if the library lacks the dtype."""
        key = stored.dtype, stored.packed
        if not (kind := self._kinds.get(key)):
            kind = self._kinds[key] = self._kind(*key)
        return kind

    def _kind(self, dtype: DType, packed: str | None) -> ResultDType:
        if self.is_numpy:
            return ResultDType(dtype, dtype)
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        try:
            if has_dtype(self.framework, native):
                named = TORCH_F4 if packed == "F4" and self.framework == "torch" else native
                return ResultDType(native, self._allocator.dtype(named))
        except TypeError:
            pass
        library = {None: "CuPy", "torch": "PyTorch", "jax": "JAX"}[self.framework]
        raise TypeError(
            f"{library} has no dtype {packed or native}; "
            'load it as a NumPy array, with device="cpu" and no framework'
        )

    def empty(self, kind: ResultDType, shape: tuple[int, ...]) -> Destination:
        flat, _ = self._allocator.empty(math.prod(shape) * kind.dtype.itemsize)
        return Destination(flat, kind.dtype)

    def empty_for(self, stored: Stored, kind: ResultDType) -> Destination:
        """For a whole array, which is there to stay, so that no freed block is waiting for it.

        On the host a large one gets huge pages. Where that leaves it aligned, it also lies within
        its page as it does in the file, and O_DIRECT needs no staging.
        """
        nbytes = stored.nbytes
        skip = 0 if stored.offset % _ALIGNMENT_BYTES else stored.offset % PAGE_BYTES
        is_small = nbytes < host.HUGE_PAGE_BYTES
        if is_small and nbytes > host.SMALL_BYTES and self._shared is not None and self.can_copy:
            return self._wrap(self._shared.take(skip + nbytes)[skip:], kind)
        if self.is_numpy and is_small:
            return Destination(host.empty(nbytes), kind.dtype)
        if is_small or self._allocator.gpu or self._mappings == _MAX_MAPPINGS:
            return Destination(self._allocator.empty(nbytes)[0], kind.dtype)
        self._mappings += 1
        padding = -(skip + nbytes) % host.HUGE_PAGE_BYTES
        if padding > min(self._spare_bytes, _MAX_PADDING_BYTES):
            padding = 0
        self._spare_bytes -= padding
        return self._wrap(host.huge_pages(skip + nbytes + padding)[skip : skip + nbytes], kind)

    def _wrap(self, flat: host.Bytes, kind: ResultDType) -> Destination:
        is_torch = self.framework == "torch"
        return Destination(sys.modules["torch"].from_numpy(flat) if is_torch else flat, kind.dtype)

    def array(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        """A new array that is there to stay, whose items are not set."""
        kind = self.kind(stored := Stored(0, dtype, shape))
        return self.finish(self.empty_for(stored, kind), kind, shape)

    def finish(self, dest: Destination, kind: ResultDType, shape: tuple[int, ...]) -> Array:
        if self.is_numpy:
            return np.ndarray(shape, kind.dtype, dest.flat)
        return self._allocator.finish(dest.flat, kind.own, shape)

    def copied(self, data: Any, offset: int, stored: Stored) -> Array:
        """A small array on the host, from bytes that have been read. It takes a microsecond."""
        if self.is_numpy:
            return np.ndarray(stored.shape, stored.dtype, data, offset).copy()
        kind, torch = self.kind(stored), sys.modules["torch"]
        if kind.dtype.isbuiltin == 1 and not stored.packed:
            array = np.ndarray(stored.shape, stored.dtype, data, offset).astype(kind.dtype)
            return torch.from_numpy(array)
        array = np.ndarray(stored.shape, f"u{kind.dtype.itemsize}", data, offset).copy()
        return torch.from_numpy(array).view(kind.own)

    def transposed(self, array: Array) -> Array:
        return array.permute(*range(array.ndim)[::-1]) if self.framework == "torch" else array.T
