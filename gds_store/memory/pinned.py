"""Slabs of pinned host memory, for blocks that travel to and from a GPU."""

from __future__ import annotations

import weakref
from bisect import bisect
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from gds_store import core
from gds_store.memory import host
from gds_store.memory.cuda import Gpu
from gds_store.system import PAGE_BYTES

# Each registration is a call of the driver and a mapping of the kernel's, so they are few.
SLAB_BYTES = 32 << 20


class _Pages(NamedTuple):
    """A run of pages in one slab."""

    address: int
    nbytes: int
    slab: core.Pinned


class _Loan:
    """The owner of lent pages. It lives as long as any view of them."""

    def __init__(self, pages: _Pages) -> None:
        self.pages = pages


class Slabs:
    """An allocator that lends the first free run that fits.

    Its owner holds a lock around each call. A forked child has none of this memory.
    """

    def __init__(self) -> None:
        self._whole: dict[core.Pinned, _Pages] = {}
        self._free: list[_Pages] = []  # by address
        self._lent: dict[weakref.ref[_Loan], _Pages] = {}
        # The collector appends to it from anywhere, with no lock.
        self._returned: deque[weakref.ref[_Loan]] = deque()

    @property
    def idle_bytes(self) -> int:
        self._take_back()
        return sum(pages.nbytes for pages in self._free)

    def take(self, nbytes: int) -> tuple[memoryview, core.Pinned] | None:
        """A view and its slab, or None if no free run is long enough."""
        self._take_back()
        for index, pages in enumerate(self._free):
            if pages.nbytes >= nbytes:
                return self._lend(self._free.pop(index), nbytes), pages.slab
        return None

    def take_from(self, slab: _Pages, nbytes: int) -> memoryview:
        """Add a new slab, and lend its start."""
        self._whole[slab.slab] = slab
        return self._lend(slab, nbytes)

    def gaps(self) -> Counter[object]:
        """The free bytes of each slab."""
        found = Counter[object]()
        for pages in self._free:
            found[pages.slab] += pages.nbytes
        return found

    def recount(self) -> None:
        """Find the free runs anew, as Ctrl-C may have lost one."""
        self._lent = {ref: pages for ref, pages in self._lent.items() if ref() is not None}
        lent, free = defaultdict(list), []
        for pages in self._lent.values():
            lent[pages.slab].append(pages[:2])
        for start, nbytes, slab in self._whole.values():
            for address, used in (*sorted(lent[slab]), (start + nbytes, 0)):
                if address > start:
                    free.append(_Pages(start, address - start, slab))
                start = address + used
        self._free = sorted(free, key=lambda pages: pages.address)

    def _lend(self, pages: _Pages, nbytes: int) -> memoryview:
        """Lend the start of a run that is in no list. The rest of it becomes free."""
        used = nbytes + -nbytes % PAGE_BYTES
        if rest := pages.nbytes - used:
            self._add(pages._replace(address=pages.address + used, nbytes=rest))
        loan = _Loan(pages._replace(nbytes=used))
        self._lent[weakref.ref(loan, self._returned.append)] = loan.pages
        return host.view_at(pages.address, nbytes, loan)

    def trim(self) -> list[_Pages]:
        """Take out the slabs of which no part is in use. Drop them without the lock: it is slow."""
        self._take_back()
        empty = [pages for pages in self._free if pages == self._whole[pages.slab]]
        self._free = [pages for pages in self._free if pages != self._whole[pages.slab]]
        return [self._whole.pop(pages.slab) for pages in empty]

    def _take_back(self) -> None:
        while self._returned:
            if pages := self._lent.pop(self._returned.popleft(), None):
                self._add(pages)

    def _add(self, pages: _Pages) -> None:
        """Make a run free, and join it with its free neighbours."""
        free, index = self._free, bisect(self._free, pages.address, key=lambda e: e.address)
        if index < len(free) and _adjoin(pages, free[index]):
            pages = pages._replace(nbytes=pages.nbytes + free.pop(index).nbytes)
        if index and _adjoin(free[index - 1], pages):
            before = free.pop(index := index - 1)
            pages = before._replace(nbytes=before.nbytes + pages.nbytes)
        free.insert(index, pages)


def new_slab(gpu: Gpu, nbytes: int) -> _Pages:
    """Pin a slab that holds a whole number of blocks of this size.

    Raises:
        DeviceError: The driver does not pin it.
    """
    nbytes += -nbytes % PAGE_BYTES
    nbytes *= max(SLAB_BYTES // nbytes, 1)
    slab = core.Pinned(gpu.live_context, nbytes, -1 if gpu.numa_node is None else gpu.numa_node)
    return _Pages(slab.address, nbytes, slab)


def _adjoin(first: _Pages, second: _Pages) -> bool:
    return first.slab is second.slab and first.address + first.nbytes == second.address
