"""Pools of host memory. New pages cost several times as much as the copy into them."""

from __future__ import annotations

import mmap
import weakref
from collections import deque
from typing import Any

import numpy as np

from gds_store.memory import host
from gds_store.memory.host import Bytes
from gds_store.runtime.process import fork_safe_lock

# The unit in which a cache fetches and keeps objects. Its disk format depends on it.
BLOCK_BYTES = 1 << 20
# For less, malloc is quicker, and what it keeps of them does not matter.
_POOLED_FROM_BYTES = 256 << 10
SLAB_BYTES = 32 << 20
_MOST_SPARE_BYTES = 8 << 20

_lock = fork_safe_lock()


class _Loan(weakref.ref[Any]):
    """A block in use. It dies with the last view of the block."""

    __slots__ = ("block",)
    __hash__ = object.__hash__
    block: Bytes


class BlockPool:
    """Arrays of bytes, whose memory is used again once nothing refers to them.

    Of the freed blocks it keeps `spare_bytes`, and room for `spare_blocks` more of the size in
    demand. A forked child can go on using it.
    """

    def __init__(self, spare_bytes: int, spare_blocks: int = 0) -> None:
        self._spare_bytes, self._spare_blocks = spare_bytes, spare_blocks
        self._lent: set[_Loan] = set()
        # The collector appends to it from anywhere, with no lock and nothing for Ctrl-C to stop.
        self._returned: deque[_Loan] = deque()
        self._spare: list[Bytes] = []

    def take(self, nbytes: int) -> Bytes:
        """Uninitialised memory. All but small arrays begin on a page."""
        if nbytes < _POOLED_FROM_BYTES:
            return host.empty(nbytes)
        # Rounded up, so that arrays of nearly one size can share blocks.
        step = 1 << (nbytes.bit_length() - 4)
        return self._lend(self._block(nbytes + -nbytes % step), nbytes)

    def clear(self) -> None:
        """Free the spare blocks, and leave those in use to their users."""
        with _lock:
            self._lent, self._returned, self._spare = set(), deque(), []

    def trim(self) -> None:
        """Free what has been returned, as far as it is more than may be spare."""
        if self._returned:
            self._reuse(0)

    def _block(self, nbytes: int) -> Bytes:
        block = self._reuse(nbytes)
        return self._allocate(nbytes) if block is None else block

    def _lend(self, block: Bytes, nbytes: int) -> Bytes:
        # Every view of this array keeps its base alive, which is not so of a slice of `block`.
        array = np.frombuffer(block.data, np.uint8, nbytes)
        loan = _Loan(array.base, self._returned.append)
        loan.block = block
        self._lent.add(loan)
        return array

    def _reuse(self, nbytes: int) -> Bytes | None:
        """The last freed block of this size, if any. It also frees those beyond the bound."""
        with _lock:
            while self._returned:
                if (loan := self._returned.popleft()) in self._lent:
                    self._lent.remove(loan)
                    self._spare.append(loan.block)
            spare, found = self._spare, None
            for index in reversed(range(len(spare))):
                if len(spare[index]) == nbytes:
                    found = spare.pop(index)
                    break
            excess = sum(map(len, spare)) - self._spare_bytes - self._spare_blocks * nbytes
            if found is None:  # So there are never more blocks than were once in use together.
                excess = max(excess, 1)
            unwanted = []
            while spare and excess > 0:
                unwanted.append(spare.pop(0))
                excess -= len(unwanted[-1])
        self._free(unwanted)
        return found

    def _allocate(self, nbytes: int) -> Bytes:
        # What malloc gives to one of many threads, it keeps for that thread when it is freed.
        return host.huge_pages(nbytes) if nbytes >= host.HUGE_PAGE_BYTES else host.empty(nbytes)

    def _free(self, blocks: list[Bytes]) -> None:
        """Dropping them is enough."""


class CachePool(BlockPool):
    """A pool for blocks that stay, within a budget: none is rounded up, and few are spare.

    They may be too many for a mapping each. So under a large budget those of `BLOCK_BYTES` lie in
    slabs of huge pages, and all others come from malloc.
    """

    def __init__(self, budget_bytes: int) -> None:
        super().__init__(min(budget_bytes // 64, _MOST_SPARE_BYTES))
        self._slabs = host.Arena(SLAB_BYTES) if budget_bytes >= 2 * SLAB_BYTES else None
        self._holes: list[Bytes] = []  # the free places in the slabs

    def take(self, nbytes: int) -> Bytes:
        """Uninitialised memory, with no alignment."""
        if nbytes >= _POOLED_FROM_BYTES:
            return self._lend(self._block(nbytes), nbytes)
        self.trim()  # This takes its share of the budget.
        return np.empty(nbytes, np.uint8)

    def _allocate(self, nbytes: int) -> Bytes:
        if self._slabs and nbytes == BLOCK_BYTES:
            # A whole huge page at once: two threads that touched its halves would both clear it.
            with _lock:
                pages = self._holes.pop() if self._holes else self._slabs.take(2 * BLOCK_BYTES)
        else:
            pages = np.empty(nbytes, np.uint8)
        host.advise(pages, host.MADV_POPULATE_WRITE)  # Quicker than a fault for each page.
        if len(pages) == nbytes:
            return pages
        self._holes.append(pages[nbytes:])
        return pages[:nbytes]

    def _free(self, blocks: list[Bytes]) -> None:
        for block in blocks:
            if isinstance(slab := block.base, np.ndarray):
                host.advise(slab, host.MADV_NOHUGEPAGE)  # Or the kernel would fill the hole again.
                host.advise(block, mmap.MADV_DONTNEED)
                self._holes.append(block)
