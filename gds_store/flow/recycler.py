"""Reuses the host memory of arrays that are gone."""

from __future__ import annotations

import threading
import weakref

import numpy as np

from gds_store.flow.contract import QUEUE_BYTES
from gds_store.memory import host
from gds_store.memory.allocators import Allocator, Array
from gds_store.memory.regions import Memory, host_memory

# For less, malloc is quicker, and what it keeps of them does not matter.
RECYCLED_FROM_BYTES = 256 << 10


class Recycler(Allocator):
    """NumPy arrays, in blocks that are used again once nothing refers to their last array.

    Fresh pages must be faulted in and zeroed, which takes several times the CPU of a cold read.
    It watches as many of the latest blocks as fill a queue, and `in_use` more. Any older one is
    left to whoever kept it.
    """

    def __init__(self, in_use: int) -> None:
        self._in_use = in_use
        self._lock = threading.Lock()
        # Weak references without callbacks, as a Ctrl-C inside a callback would be lost.
        self._lent: list[tuple[host.Bytes, weakref.ref[object]]] = []

    def empty(self, nbytes: int) -> tuple[Array, Memory]:
        array = self.block(nbytes)
        return array, host_memory(array.data)

    def block(self, nbytes: int) -> host.Bytes:
        if nbytes < RECYCLED_FROM_BYTES:
            return host.empty(nbytes)
        with self._lock:
            block = self._reclaim(nbytes)
            # Every view of this array keeps its base alive, which is not so of a slice of `block`.
            array = np.frombuffer(block.data, np.uint8, nbytes)
            self._lent.append((block, weakref.ref(array.base)))
            del self._lent[: -(self._in_use + QUEUE_BYTES // nbytes)]
        return array

    def _reclaim(self, nbytes: int) -> host.Bytes:
        # Rounded up, so that arrays of nearly one size can share blocks.
        step = 1 << (nbytes.bit_length() - 4)
        nbytes = -(-nbytes // step) * step
        free = [index for index, (_, user) in enumerate(self._lent) if user() is None]
        for index in reversed(free):
            if len(self._lent[index][0]) == nbytes:
                return self._lent.pop(index)[0]
        if free:  # So there are never more blocks than were once in use together.
            del self._lent[free[0]]
        # What malloc gives to one of many threads, it keeps for that thread when it is freed.
        return host.huge_pages(nbytes) if nbytes >= host.HUGE_PAGE_BYTES else host.empty(nbytes)

    def clear(self) -> None:
        self._lent.clear()
