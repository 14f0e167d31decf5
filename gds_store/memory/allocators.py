"""The allocators of the arrays that reads return, for each device and framework."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gds_store import core
from gds_store.errors import DeviceError, DeviceFull
from gds_store.extras import check_release
from gds_store.memory import devices, host, pytorch
from gds_store.memory.blocks import BlockPool
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy, spread
from gds_store.memory.cuda import Fence, Gpu
from gds_store.memory.dtypes import numpy_dtype
from gds_store.memory.regions import DeviceRegion, DeviceView, Memory, host_memory
from gds_store.ranges import Ranges

# NumPy's, CuPy's, PyTorch's or JAX's, by options that are known only at run time.
Array: TypeAlias = Any

_FRAMEWORKS = {
    None: None,
    "torch": "torch",
    "pt": "torch",
    "pytorch": "torch",
    "jax": "jax",
    "flax": "jax",
}
_BYTE = np.dtype(np.uint8)
_JAX_ALIGNMENT_BYTES = 64  # It copies a host array that is aligned any less.

# For when a GPU is full. Each frees about so many bytes there, and says whether it had any.
reclaimers: list[Callable[[Gpu, int], bool]] = []


class Allocator:
    """The allocator of NumPy arrays, and the base of the others. Any thread may use it."""

    gpu: Gpu | None = None
    fences: Sequence[Fence] = ()  # what a new array waits for

    def empty(self, nbytes: int) -> tuple[Array, Memory]:
        """An array of bytes, and its memory to be filled."""
        if not self.gpu:
            return self._empty(nbytes)
        wanted = nbytes
        while True:
            try:
                return self._empty(nbytes)
            except DeviceFull:
                if not any(reclaim(self.gpu, wanted) for reclaim in reclaimers):
                    raise
            wanted = 2 * wanted + 1

    def _empty(self, nbytes: int) -> tuple[Array, Memory]:
        return _on_host(host.empty(nbytes))

    def marked(self) -> Allocator:
        """As `Memory.marked`. A new array must wait for whatever used its block until then."""
        return self

    def take(self, data: host.Bytes, staging_bytes: int) -> Array:
        """An array as `empty` gives them, of bytes that nobody else has."""
        if not self.gpu:
            return self._adopt(data)
        array, memory = self.empty(len(data))
        memory.take(data, staging_bytes)
        return array

    def take_all(self, datas: list[host.Bytes], staging_bytes: int) -> list[Array]:
        """As `take`, with one wait for all the copies."""
        if not self.gpu:
            return datas if self is NUMPY else list(map(self._adopt, datas))
        made = [self.empty(len(data)) for data in datas]
        made[-1][1].wait()  # They are all of one stream.
        views: list[Any] = [memory.regions[0].views[0] for _, memory in made]
        region = DeviceRegion(views, self.gpu)
        spread(datas, Ranges.one(0, region.nbytes).parts, region, staging_bytes)
        return [array for array, _ in made]

    def _adopt(self, data: host.Bytes) -> Array:
        return data

    def dtype(self, dtype: Any) -> Any:
        """The framework's own dtype for what the caller named."""
        resolved = numpy_dtype(dtype)
        if resolved.hasobject or not resolved.itemsize:
            raise TypeError(f"dtype {resolved} is not made of plain bytes")
        return resolved

    def finish(
        self, array: Array, dtype: Any = None, shape: tuple[int, ...] | None = None
    ) -> Array:
        """What the caller gets for a filled array. `dtype` is one that `self.dtype` gave."""
        typed = array if dtype is None else array.view(dtype)
        return typed if shape is None else typed.reshape(shape)


class Pooled(Allocator):
    """NumPy arrays in the blocks of a pool."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool

    def _empty(self, nbytes: int) -> tuple[Array, Memory]:
        return _on_host(self._pool.take(nbytes))


class _CuPy(Allocator):
    gpu: Gpu

    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self.gpu = gpu
        # The pool hands out blocks that earlier work on this stream may still be using.
        self._stream = stream
        self.fences = [gpu.fence(stream)]

    def _array(self, nbytes: int) -> Array:
        cupy = self.gpu.cuda.cupy
        with self.gpu.current():
            if cupy.cuda.get_current_stream(self.gpu.index) is self._stream:
                return cupy.ndarray(nbytes, _BYTE)
            with self._stream:
                return cupy.ndarray(nbytes, _BYTE)

    def take(self, data: host.Bytes, staging_bytes: int) -> Array:
        """The same in fewer steps, each of which shows in a read of microseconds."""
        try:
            array = self._array(nbytes := len(data))
        except DeviceFull:
            return super().take(data, staging_bytes)
        self.fences[0].wait()
        core.fill([DeviceView(array.data.ptr, nbytes, None)], data, self.gpu.ring, staging_bytes)
        return array

    def _empty(self, nbytes: int) -> tuple[Array, Memory]:
        array = self._array(nbytes)
        region = DeviceRegion([DeviceView(array.data.ptr, nbytes, array)], self.gpu)
        return array, Memory([region], [*self.fences])

    def dtype(self, dtype: Any) -> Any:
        return _native(super().dtype(dtype))


class _Torch(Allocator):
    def __init__(self, gpu: Gpu | None) -> None:
        self.gpu = gpu
        self._torch = importlib.import_module("torch")
        if gpu:
            with gpu.current():
                self._stream = self._torch.cuda.current_stream(gpu.index)
            self.fences = [gpu.fence(self._stream)]

    def _empty(self, nbytes: int) -> tuple[Array, Memory]:
        torch = self._torch
        if not self.gpu:
            array, memory = super()._empty(nbytes)
            if nbytes:
                return torch.from_numpy(array), memory
            return torch.empty(0, dtype=torch.uint8, device="cpu"), memory
        try:
            # PyTorch may only now select its current GPU, and that must not be undone.
            selects = torch.cuda.current_device() != self.gpu.index
            with self.gpu.current(selects), pytorch.on_stream(self._stream):
                tensor = torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{self.gpu.index}")
        except torch.cuda.OutOfMemoryError as error:
            raise DeviceFull(f"PyTorch cannot allocate {nbytes} bytes on the GPU") from error
        region = DeviceRegion([DeviceView(tensor.data_ptr(), nbytes, tensor)], self.gpu)
        return tensor, Memory([region], [*self.fences])

    def _adopt(self, data: host.Bytes) -> Array:
        return self._torch.from_numpy(data) if len(data) else self._empty(0)[0]

    def dtype(self, dtype: Any) -> Any:
        named = getattr(self._torch, dtype, None) if isinstance(dtype, str) else dtype
        # "float" and "int" are 32 bits to PyTorch, but 64 to NumPy and so to the other frameworks.
        if not isinstance(named, self._torch.dtype) or dtype in ("float", "int"):
            named = getattr(self._torch, _native(super().dtype(dtype)).name, None)
        if not isinstance(named, self._torch.dtype):
            raise TypeError(f"PyTorch has no dtype {dtype}")
        return named

    def finish(
        self, array: Array, dtype: Any = None, shape: tuple[int, ...] | None = None
    ) -> Array:
        if dtype is not None and not array.numel():  # Its stride may be 0, which `view` refuses.
            return array.new_empty(0 if shape is None else shape, dtype=dtype)
        return super().finish(array, dtype, shape)


class _Jax(Allocator):
    """The allocator of JAX's arrays. They are immutable, so another library's is filled first."""

    def __init__(self, gpu: Gpu | None) -> None:
        self.gpu = gpu
        self._jax = importlib.import_module("jax")
        check_release(self._jax, 'framework="jax"')
        self._cupy = _cupy(gpu) if gpu else None
        self.fences = self._cupy.fences if self._cupy else ()

    def _adopt(self, data: host.Bytes) -> Array:
        (array := self._empty(len(data))[0])[:] = data
        return array

    def _empty(self, nbytes: int) -> tuple[Array, Memory]:
        if self._cupy:
            return self._cupy.empty(nbytes)
        array = host.empty(nbytes)
        if array.ctypes.data % _JAX_ALIGNMENT_BYTES:
            array = host.aligned(nbytes, _JAX_ALIGNMENT_BYTES)
        return _on_host(array)

    def dtype(self, dtype: Any) -> Any:
        resolved = _native(super().dtype(dtype))
        if self._jax.dtypes.canonicalize_dtype(resolved) != resolved:
            raise ValueError(f"JAX would narrow {resolved}; set jax_enable_x64")
        return resolved

    def finish(
        self, array: Array, dtype: Any = None, shape: tuple[int, ...] | None = None
    ) -> Array:
        if self.gpu:
            # CuPy's DLPack has no codes for these, so they cross as integers.
            exotic = dtype is not None and dtype.type.__module__ == "ml_dtypes"
            exotic = exotic and dtype.name != "bfloat16"
            array = super().finish(array, f"u{dtype.itemsize}" if exotic else dtype, shape)
            with self.gpu.current():
                handed = self._jax.dlpack.from_dlpack(array)
                # XLA may let go of another library's buffer once its last use is queued. Either of
                # these makes one of JAX's own, and CuPy's block is kept until that is full.
                own = (
                    handed.view(dtype) if exotic else self._jax.device_put(handed, may_alias=False)
                )
                return own.block_until_ready()
        array = super().finish(array, dtype, shape)
        return self._jax.device_put(
            array, self._jax.local_devices(backend="cpu")[0], may_alias=True
        )


class _Bytes(Allocator):
    def _empty(self, nbytes: int) -> tuple[Array, Memory]:
        result, view = host.empty_bytes(nbytes)
        return result, host_memory(view)

    def _adopt(self, data: host.Bytes) -> Array:
        return data.tobytes()


NUMPY = Allocator()
BYTES = _Bytes()


def brought(allocator: Allocator, array: Array) -> Array:
    """A contiguous NumPy or CuPy array as one of this allocator's.

    Only from NumPy to NumPy is it no copy. Even on the same GPU it is one: once dropped, a block of
    the producer's stream would be used again while the consumer's stream may still be reading it.
    """
    if isinstance(array, np.ndarray):
        if allocator is NUMPY:
            return array
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    dtype = allocator.dtype(array.dtype)
    result, memory = allocator.empty(array.nbytes)
    copy(borrow(array, writable=False), memory)
    return allocator.finish(result, dtype, array.shape)


def normalize(device: Any, framework: Any) -> tuple[str, str | None]:
    """These two options in our own words. They take those of safetensors and PyTorch too."""
    device = devices.name_of(device)
    if framework in ("np", "numpy"):
        if device.startswith("cuda"):
            raise ValueError(f"NumPy's arrays cannot be on {device}; leave out framework")
        return "cpu", None
    if not isinstance(framework, str | None) or framework not in _FRAMEWORKS:
        raise ValueError(f"framework must be one of None, 'torch', 'jax', not {framework!r}")
    return device, _FRAMEWORKS[framework]


def allocator(device: str, framework: str | None) -> Allocator:
    """Bind the calling thread's current GPU and stream for the arrays that are to come."""
    gpu = None if device == "cpu" else devices.resolve(device, framework)
    if framework is None:
        return _cupy(gpu) if gpu else NUMPY
    if gpu and not _sees_gpus(framework):
        problem = DeviceError(
            f"{framework} cannot use the GPU", fix=f"Install a CUDA build of {framework}."
        )
        if device != "auto":
            raise problem
        devices.warn_of_host(problem)
        gpu = None
    return _Torch(gpu) if framework == "torch" else _Jax(gpu)


def _cupy(gpu: Gpu) -> _CuPy:
    stream = gpu.cuda.call(gpu.cuda.cupy.cuda.get_current_stream, gpu.index)
    return _CuPy(gpu, stream) if stream.ptr else _on_default_stream(gpu, stream)


_on_default_stream = functools.lru_cache(maxsize=16)(_CuPy)


def _sees_gpus(framework: str) -> bool:
    module = importlib.import_module(framework)
    if framework == "torch":
        return bool(module.cuda.is_available())
    try:
        return bool(module.local_devices(backend="cuda"))
    except RuntimeError:
        return False


def _on_host(array: host.Bytes) -> tuple[Array, Memory]:
    return array, host_memory(array.data)


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if not dtype.isnative:
        raise ValueError(f"only NumPy understands the byte order of {dtype}")
    return dtype
