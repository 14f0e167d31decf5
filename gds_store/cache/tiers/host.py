"""The tier in host memory."""

from __future__ import annotations

from gds_store.cache.tiers.memory import Block, Charge, MemoryTier, lock
from gds_store.errors import DeviceError
from gds_store.memory import host
from gds_store.memory.blocks import SLAB_BYTES, CachePool
from gds_store.memory.copies import PINNED_FROM_BYTES
from gds_store.memory.cuda import Gpu
from gds_store.memory.pinned import PinnedPool, Slab


class HostTier(MemoryTier):
    """Blocks on the host. In a large tier those for a GPU are pinned, and so need no staging."""

    def _reset(self) -> None:
        super()._reset()
        self._pool, self._pinned = CachePool(self.budget_bytes), PinnedPool()
        self._pins = self.budget_bytes >= 2 * SLAB_BYTES
        self._has_pinned = False

    def recount(self) -> None:
        with lock:
            super().recount()
            self._pinned.recount()

    def clear(self) -> None:
        slabs = self._pinned  # They are freed once the lock is.
        with lock:
            super().clear()
            self._pool, self._pinned = CachePool(self.budget_bytes), PinnedPool()
        del slabs

    def _allocate(self, nbytes: int, gpu: Gpu | None, charge: Charge) -> Block:
        pins = gpu and self._pins and nbytes >= PINNED_FROM_BYTES
        while self._has_pinned:
            self._pool.trim()
            with lock:
                if pins and (block := self._in_slab(nbytes, charge)):
                    return block
                self._pinned.trim()
                self._count_freed()
                # The gaps in the slabs count against the budget, but for one slab's worth.
                if (
                    self._charged_bytes + self._pinned.gaps.total()
                    <= self.budget_bytes + SLAB_BYTES
                ):
                    break
                if not ((freed := self._pinned.remove_unused()) or self._empty_a_slab()):
                    break
            del freed
        if gpu and pins and (block := self._in_new_slab(nbytes, gpu, charge)):
            return block
        return Block(self._pool.take(nbytes).data, None, charge)

    def _empty_a_slab(self) -> bool:
        """Move the entries of the slab with the most gaps to pageable memory, if it has any."""
        blocks, gaps = self._blocks().values(), self._pinned.gaps
        sparse = [block.slab for block in blocks if block.slab in gaps]
        emptiest = max(sparse, key=gaps.__getitem__, default=None)
        for block in blocks if sparse else ():
            if block.slab is emptiest:
                host.copy(view := self._pool.take(len(block.view)).data, block.view)
                block.view = view
                block.slab = None
        return bool(sparse)

    def _in_slab(self, nbytes: int, charge: Charge) -> Block | None:
        found = self._pinned.find(nbytes)
        return Block(found[0].data, None, charge, found[1]) if found else None

    def _in_new_slab(self, nbytes: int, gpu: Gpu, charge: Charge) -> Block | None:
        try:
            slab = Slab(gpu, nbytes)
        except DeviceError:  # The driver pins no more. The ring serves the other blocks.
            self._pins = False
            return None
        with lock:
            self._has_pinned = True
            self._pinned.add(slab)
            return self._in_slab(nbytes, charge)

    def abandon(self) -> None:
        if self._has_pinned:
            for key, block in self._blocks().items():
                if block.slab:
                    self.discard(key)
            self._pinned, self._pins = PinnedPool(), False
