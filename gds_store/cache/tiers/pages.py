"""Memory for the host tier. New pages cost several times as much as the copy into them."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from gds_store.memory import host
from gds_store.system import PAGE_BYTES, libc

T = TypeVar("T")

BLOCK_BYTES = 1 << 20

_SLAB_BYTES = 32 * BLOCK_BYTES
_LARGE_BYTES = 256 << 10
_MADV_NOHUGEPAGE = 15
_MADV_POPULATE_WRITE = 23  # Before Linux 5.14 it is refused, which does no harm.


class Pages:
    """Whole blocks of a large tier lie in slabs of huge pages, and the rest comes from malloc.

    The memory that was freed last is used again, or let go before any other is taken. The collector
    may free memory anywhere, so nothing here takes a lock.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._has_slabs = budget_bytes >= 2 * _SLAB_BYTES
        self._spare: deque[host.Bytes] = deque(maxlen=1)
        self._vacant: deque[tuple[host.Bytes, int]] = deque()

    def take(self, nbytes: int) -> memoryview:
        array = _pop(self._spare)
        if nbytes < _LARGE_BYTES:
            return np.empty(nbytes, np.uint8).data
        if array is None or len(array) != nbytes:
            del array
            in_slab = self._has_slabs and nbytes == BLOCK_BYTES
            array = self._slot() if in_slab else np.empty(nbytes, np.uint8)
            _advise(array, _MADV_POPULATE_WRITE)  # One call is quicker than a fault for each page.
        loan = array[:]  # Views of it may outlive their block.
        self._when_freed(loan, Pages._keep, array)
        return loan.data

    def _keep(self, array: host.Bytes) -> None:
        self._spare.append(array)

    def _slot(self) -> host.Bytes:
        while (place := _pop(self._vacant)) is None:
            slab = host.huge_pages(_SLAB_BYTES)
            self._vacant.extend((slab, at) for at in reversed(range(0, _SLAB_BYTES, BLOCK_BYTES)))
        slot = place[0][place[1] :][:BLOCK_BYTES]
        self._when_freed(slot, Pages._vacate, place)
        return slot

    def _vacate(self, place: tuple[host.Bytes, int]) -> None:
        slab, at = place
        _advise(slab, _MADV_NOHUGEPAGE)  # Or the kernel would fill the hole again.
        _advise(slab[at:][:BLOCK_BYTES], mmap.MADV_DONTNEED)
        self._vacant.append(place)

    def _when_freed(self, array: host.Bytes, method: Callable[[Pages, T], None], of: T) -> None:
        pages = weakref.ref(self)

        def call() -> None:
            if alive := pages():
                method(alive, of)

        weakref.finalize(array, call).atexit = False


def _pop(items: deque[T]) -> T | None:
    with suppress(IndexError):
        return items.pop() if items else None
    return None


def _advise(array: host.Bytes, advice: int) -> None:
    start = array.ctypes.data & -PAGE_BYTES
    libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(len(array)), advice)
