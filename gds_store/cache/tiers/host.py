"""The tier in host memory."""

from __future__ import annotations

import weakref

from gds_store.cache.tiers.memory import Block, Charge, MemoryTier, lock
from gds_store.errors import DeviceError
from gds_store.memory import host, pinned
from gds_store.memory.blocks import CachePool
from gds_store.memory.copies import PINNED_FROM_BYTES
from gds_store.memory.cuda import Gpu
from gds_store.memory.pinned import SLAB_BYTES
from gds_store.runtime.process import after_fork

_pinning_tiers: weakref.WeakSet[HostTier] = weakref.WeakSet()


class HostTier(MemoryTier):
    """Blocks on the host. In a large tier those for a GPU are pinned, and so need no staging."""

    def _reset(self) -> None:
        super()._reset()
        self._pool, self._slabs = CachePool(self.budget_bytes), pinned.Slabs()
        self._pins = self.budget_bytes >= 2 * SLAB_BYTES
        self._has_pinned = False

    def recount(self) -> None:
        with lock:
            super().recount()
            self._slabs.recount()

    def clear(self) -> None:
        slabs = self._slabs  # They are freed once the lock is.
        with lock:
            super().clear()
            self._pool, self._slabs = CachePool(self.budget_bytes), pinned.Slabs()
        del slabs

    def _allocate(self, nbytes: int, gpu: Gpu | None, charge: Charge) -> Block:
        pins = gpu and self._pins and nbytes >= PINNED_FROM_BYTES
        while self._has_pinned:
            self._pool.trim()
            with lock:
                if pins and (taken := self._slabs.take(nbytes)):
                    return Block(taken[0], None, charge, taken[1])
                self._count_freed()
                # The gaps in the slabs count against the budget, but for one slab's worth.
                if self._charged_bytes + self._slabs.idle_bytes <= self.budget_bytes + SLAB_BYTES:
                    break
                if not ((freed := self._slabs.trim()) or self._empty_a_slab()):
                    break
            del freed
        if gpu and pins and (block := self._in_new_slab(nbytes, gpu, charge)):
            return block
        return Block(self._pool.take(nbytes).data, None, charge)

    def _empty_a_slab(self) -> bool:
        """Move the entries of the slab with the most gaps to pageable memory, if it has any."""
        blocks, gaps = (*self._probation.values(), *self._protected.values()), self._slabs.gaps()
        sparse = [block.slab for block in blocks if gaps[block.slab]]
        emptiest = max(sparse, key=gaps.__getitem__, default=None)
        for block in blocks if sparse else ():
            if block.slab is emptiest:
                host.copy(view := self._pool.take(len(block.view)).data, block.view)
                block.view = view
                block.slab = None
        return bool(sparse)

    def _in_new_slab(self, nbytes: int, gpu: Gpu, charge: Charge) -> Block | None:
        try:
            slab = pinned.new_slab(gpu, nbytes)
        except DeviceError:  # The driver pins no more. The ring serves the other blocks.
            self._pins = False
            return None
        with lock:
            self._has_pinned = True
            _pinning_tiers.add(self)
            return Block(self._slabs.take_from(slab, nbytes), None, charge, slab.slab)

    def abandon(self) -> None:
        """In a forked child, which does not have its parent's pinned memory."""
        for key, block in (*self._probation.items(), *self._protected.items()):
            if block.slab:
                self.discard(key)
        self._slabs, self._pins = pinned.Slabs(), False


def _abandon_pinned() -> None:
    for tier in tuple(_pinning_tiers):
        tier.abandon()


after_fork(_abandon_pinned)
