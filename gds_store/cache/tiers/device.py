"""The tier in GPU memory."""

from __future__ import annotations

import ctypes
from contextlib import suppress

from gds_store.cache.tiers.memory import Block, Charge, MemoryTier, all_tiers, lock
from gds_store.errors import DeviceFull
from gds_store.memory.allocators import reclaimers
from gds_store.memory.cuda import Gpu
from gds_store.memory.pools import DevicePool
from gds_store.memory.regions import DeviceView


class DeviceTier(MemoryTier):
    """Blocks on whichever GPUs asked for them, from a pool that can hand all back to the driver."""

    _unit_bytes = 512  # of CuPy's pool

    def _reset(self) -> None:
        super()._reset()
        self._pool: DevicePool | None = None

    def clear(self) -> None:
        super().clear()
        self._trim()

    def shrink(self, nbytes: int) -> None:
        """Hand at least so much back to the driver, as far as there is any that is not pinned."""
        goal = max(self.held_bytes - nbytes, 0)
        while self.held_bytes > goal and self._evict():
            pass
        self._trim()

    def give_way(self, gpu: Gpu, nbytes: int) -> bool:
        """`shrink`, if it uses that GPU. Whether there was anything to give up."""
        if not (self._pool and gpu in (blocks := self._pool.blocks).gpus):
            return False
        before = blocks.total_bytes() + self.held_bytes
        self.shrink(nbytes)
        return blocks.total_bytes() + self.held_bytes < before

    def _trim(self) -> None:
        if self._pool:
            self._pool.blocks.trim()

    def _allocate(self, nbytes: int, gpu: Gpu | None, charge: Charge) -> Block:
        assert gpu
        # The pool may hold free blocks of other sizes, or parts of blocks. If not, the GPU is full.
        for share in (0, 0.125, 0.5):
            with suppress(DeviceFull):
                return self._take(nbytes, gpu, charge)
            self.shrink(int(share * self.held_bytes))
        return self._take(nbytes, gpu, charge)

    def _take(self, nbytes: int, gpu: Gpu, charge: Charge) -> Block:
        with lock:
            pool = self._pool = self._pool or DevicePool(gpu.cuda, self.budget_bytes)
        # A pool keeps the blocks of each stream apart, and no work is ever left queued on ours.
        with gpu.current(), gpu.cuda.cupy.cuda.Stream.null:
            pointer = pool.malloc(gpu, nbytes)
        return Block(DeviceView(pointer.ptr, nbytes, (pointer, charge)), gpu, charge)

    def abandon(self) -> None:
        if self._pool:  # The child cannot even free it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(self))))
            self.budget_bytes = 0
            self._reset()


def _give_way(gpu: Gpu, nbytes: int) -> bool:
    with lock:
        tiers = [tier for tier in all_tiers if isinstance(tier, DeviceTier)]
    return sum(tier.give_way(gpu, nbytes) for tier in tiers) > 0


reclaimers.append(_give_way)
