"""Pinned memory for the host tier's blocks that travel to and from a GPU."""

from __future__ import annotations

import weakref
from bisect import bisect
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from gds_store import core
from gds_store.memory import host
from gds_store.system import PAGE_BYTES

# Each registration is a call of the driver and a mapping of the kernel's, so they are few.
SLAB_BYTES = 32 << 20


class Extent(NamedTuple):
    """Pages of one slab."""

    address: int
    nbytes: int
    slab: core.Pinned


class _Loan:
    """It lives as long as any view of its extent."""

    def __init__(self, extent: Extent) -> None:
        self.extent = extent


class Slabs:
    """Gives out the first free extent that fits.

    Call it with the tiers' lock. A forked child has none of this memory.
    """

    def __init__(self) -> None:
        self._whole: dict[core.Pinned, Extent] = {}
        self._free: list[Extent] = []  # by address
        self._lent: dict[weakref.ref[_Loan], Extent] = {}
        # The collector appends to it from anywhere, with no lock.
        self._returned: deque[weakref.ref[_Loan]] = deque()

    @property
    def idle_bytes(self) -> int:
        self._take_back()
        return sum(extent.nbytes for extent in self._free)

    def take(self, nbytes: int) -> tuple[memoryview, core.Pinned] | None:
        """None if no extent is long enough."""
        self._take_back()
        for index, extent in enumerate(self._free):
            if extent.nbytes >= nbytes:
                return self._lend(self._free.pop(index), nbytes)
        return None

    def take_from(self, slab: Extent, nbytes: int) -> tuple[memoryview, core.Pinned]:
        """As `take`, from a new slab."""
        self._whole[slab.slab] = slab
        return self._lend(slab, nbytes)

    def gaps(self) -> Counter[object]:
        """The free bytes of each slab."""
        found = Counter[object]()
        for extent in self._free:
            found[extent.slab] += extent.nbytes
        return found

    def recount(self) -> None:
        """Find the free extents anew, as Ctrl-C may have lost one."""
        self._lent = {ref: extent for ref, extent in self._lent.items() if ref() is not None}
        lent, free = defaultdict(list), []
        for extent in self._lent.values():
            lent[extent.slab].append(extent[:2])
        for start, nbytes, slab in self._whole.values():
            for address, used in (*sorted(lent[slab]), (start + nbytes, 0)):
                if address > start:
                    free.append(Extent(start, address - start, slab))
                start = address + used
        self._free = sorted(free, key=lambda extent: extent.address)

    def _lend(self, extent: Extent, nbytes: int) -> tuple[memoryview, core.Pinned]:
        """The start of an extent that is in no list, and its slab. The rest of it becomes free."""
        used = nbytes + -nbytes % PAGE_BYTES
        if rest := extent.nbytes - used:
            self._add(extent._replace(address=extent.address + used, nbytes=rest))
        loan = _Loan(extent._replace(nbytes=used))
        self._lent[weakref.ref(loan, self._returned.append)] = loan.extent
        return host.view_at(extent.address, nbytes, loan), extent.slab

    def trim(self) -> list[Extent]:
        """Take out the slabs of which no part is in use. Drop them without the lock: it is slow."""
        self._take_back()
        empty = [extent for extent in self._free if extent == self._whole[extent.slab]]
        self._free = [extent for extent in self._free if extent != self._whole[extent.slab]]
        return [self._whole.pop(extent.slab) for extent in empty]

    def _take_back(self) -> None:
        while self._returned:
            if extent := self._lent.pop(self._returned.popleft(), None):
                self._add(extent)

    def _add(self, extent: Extent) -> None:
        """It joins its neighbours."""
        free, index = self._free, bisect(self._free, extent.address, key=lambda e: e.address)
        if index < len(free) and _adjoin(extent, free[index]):
            extent = extent._replace(nbytes=extent.nbytes + free.pop(index).nbytes)
        if index and _adjoin(free[index - 1], extent):
            before = free.pop(index := index - 1)
            extent = before._replace(nbytes=before.nbytes + extent.nbytes)
        free.insert(index, extent)


def new_slab(context: int, numa_node: int | None, nbytes: int) -> Extent:
    """One that holds a whole number of blocks of this size.

    Raises:
        DeviceError: The driver does not pin it.
    """
    nbytes += -nbytes % PAGE_BYTES
    nbytes *= max(SLAB_BYTES // nbytes, 1)
    slab = core.Pinned(context, nbytes, -1 if numa_node is None else numa_node)
    return Extent(slab.address, nbytes, slab)


def _adjoin(first: Extent, second: Extent) -> bool:
    return first.slab is second.slab and first.address + first.nbytes == second.address
