"""The pool of pinned host blocks, for those that travel to and from a GPU."""

from __future__ import annotations

from collections import Counter
from typing import cast

import numpy as np

from gds_store import core
from gds_store.memory.blocks import SLAB_BYTES, BlockPool
from gds_store.memory.cuda import Gpu
from gds_store.memory.host import Bytes
from gds_store.system import PAGE_BYTES


class Slab:
    """Pinned memory for a whole number of blocks of one size. Other sizes may use it too.

    Each registration is a call of the driver and a mapping of the kernel's, so they are few.

    Raises:
        DeviceError: The driver does not pin it.
    """

    def __init__(self, gpu: Gpu, block_bytes: int) -> None:
        nbytes = block_bytes + -block_bytes % PAGE_BYTES
        nbytes *= max(SLAB_BYTES // nbytes, 1)
        node = -1 if gpu.numa_node is None else gpu.numa_node
        self.memory = core.Pinned(gpu.live_context, nbytes, node)
        self.taken = bytearray(nbytes // PAGE_BYTES)  # 1 for each page that is in use


class _Pages:
    """A run of pages in a slab, and the base of its block."""

    def __init__(self, slab: Slab, first: int, count: int) -> None:
        self.slab, self.first, self.count = slab, first, count
        data, shape = (slab.memory.address + first * PAGE_BYTES, False), (count * PAGE_BYTES,)
        self.__array_interface__ = {"data": data, "shape": shape, "typestr": "|u1", "version": 3}


class PinnedPool(BlockPool):
    """A pool that lends the first free run of pages that fits.

    Its owner holds a lock around each call. A forked child has none of this memory.

    Attributes:
        gaps: The free bytes of each slab that has any.
    """

    def __init__(self) -> None:
        super().__init__(0)
        self.gaps: Counter[Slab] = Counter()

    def add(self, slab: Slab) -> None:
        self.gaps[slab] = len(slab.taken) * PAGE_BYTES

    def find(self, nbytes: int) -> tuple[Bytes, Slab] | None:
        """A block and its slab, or None if no free run is long enough."""
        self.trim()
        count = -(-nbytes // PAGE_BYTES)
        for slab, free_bytes in self.gaps.items():
            if free_bytes >= nbytes and (first := slab.taken.find(bytes(count))) >= 0:
                self._mark(pages := _Pages(slab, first, count), taken=True)
                return self._lend(np.asarray(pages), nbytes), slab
        return None

    def remove_unused(self) -> list[Slab]:
        """Take out the slabs of which no part is in use. Drop them without the lock: it is slow."""
        unused = [slab for slab in self.gaps if 1 not in slab.taken]
        for slab in unused:
            del self.gaps[slab]
        return unused

    def recount(self) -> None:
        """Find the free pages anew, as Ctrl-C may have lost some."""
        self._lent, self._spare = {loan for loan in self._lent if loan() is not None}, []
        lent = [cast(_Pages, loan.block.base) for loan in self._lent]
        for slab in {*self.gaps, *(pages.slab for pages in lent)}:
            slab.taken = bytearray(len(slab.taken))
            self.add(slab)
        for pages in lent:
            self._mark(pages, taken=True)

    def _free(self, blocks: list[Bytes]) -> None:
        for block in blocks:
            self._mark(cast(_Pages, block.base), taken=False)

    def _mark(self, pages: _Pages, *, taken: bool) -> None:
        slab, first, count = pages.slab, pages.first, pages.count
        slab.taken[first : first + count] = bytes([taken]) * count
        self.gaps[slab] += (-count if taken else count) * PAGE_BYTES
        if not self.gaps[slab]:
            del self.gaps[slab]
