"""Device buffers that are used again and again, which cuFile registers."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

from gds_store import core
from gds_store.errors import DeviceError, DeviceFull
from gds_store.memory.cuda import Cuda, Gpu


class _Lease:
    """A token that lives as long as a buffer is in use."""


# Held from here, a pool outlives its pointers even when its owner and theirs are in one cycle.
# A tuple lets go of its last item first.
_lent: dict[weakref.ref[_Lease], tuple[DevicePool, Any]] = {}


class DevicePool:
    """A CuPy pool that hands all back to the driver once it and its last buffer are dropped.

    CuPy's alone would lose its free blocks for good, and would run the collector at each limit.

    Args:
        limit_bytes: The most to take from all GPUs together. With a limit, it raises `DeviceFull`
            at once when there is no room, and leaves it to the caller to make some.
    """

    def __init__(self, cuda: Cuda, limit_bytes: int | None = None) -> None:
        self.blocks = _Blocks(cuda, limit_bytes)
        weakref.finalize(self, self.blocks.close).atexit = False

    def malloc(self, gpu: Gpu, nbytes: int) -> Any:
        """A CuPy pointer for the current stream. That GPU must be current."""
        pointer, lease = self.blocks.malloc(gpu, nbytes), _Lease()
        _lent[weakref.ref(lease, _lent.pop)] = self, pointer
        return _pointer(gpu.cuda, pointer.ptr, nbytes, lease, gpu.index)


class _Blocks:
    """The blocks that a pool has taken from the driver."""

    def __init__(self, cuda: Cuda, limit_bytes: int | None) -> None:
        self._cuda, self._limit_bytes = cuda, limit_bytes
        self.gpus: set[Gpu] = set()
        self._pool = cuda.cupy.cuda.MemoryPool(self._allocate)

    def malloc(self, gpu: Gpu, nbytes: int) -> Any:
        if self._limit_bytes is not None and gpu not in self.gpus:
            self._pool.set_limit(size=0)  # Ours takes the place of CUPY_GPU_MEMORY_LIMIT.
        self.gpus.add(gpu)
        return self._pool.malloc(nbytes)

    def total_bytes(self) -> int:
        total = 0
        for gpu in tuple(self.gpus):
            with gpu.current():
                total += self._pool.total_bytes()
        return total

    def trim(self) -> None:
        """Hand back the blocks of which no part is in use."""
        for gpu in tuple(self.gpus):
            with gpu.current():
                self._pool.free_all_blocks()

    def close(self) -> None:
        with suppress(DeviceError):  # After a fork or a fault, nothing can be handed back.
            self.trim()

    def _allocate(self, nbytes: int) -> Any:
        cuda, limit = self._cuda, self._limit_bytes
        if limit is None:
            memory = cuda.cupy.cuda.Memory(nbytes)
        elif self.total_bytes() <= limit:  # It counts this request already, and other threads'.
            memory = cuda.call(cuda.cupy.cuda.Memory, nbytes)
        else:
            raise DeviceFull(f"a pool on the GPU is at its limit of {limit:,} bytes")
        owner = core.ReusedMemory(memory.ptr, nbytes, memory)
        return _pointer(cuda, memory.ptr, nbytes, owner, memory.device_id)


def _pointer(cuda: Cuda, address: int, nbytes: int, owner: object, index: int) -> Any:
    memory = cuda.cupy.cuda.UnownedMemory(address, nbytes, owner, index)
    return cuda.cupy.cuda.MemoryPointer(memory, 0)
