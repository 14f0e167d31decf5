"""Reuses the host memory of items that are gone."""

from __future__ import annotations

import threading
import weakref
from collections import deque

import numpy as np

from gds_store.memory import host
from gds_store.memory.allocators import Allocator, Array
from gds_store.memory.regions import Memory, host_memory


class Recycler(Allocator):
    """NumPy arrays, in blocks that are used again once nothing refers to their last array.

    Fresh pages must be faulted in and zeroed, which takes several times the CPU of a cold read.
    It watches the `most` latest blocks, and leaves any older one to whoever kept it.
    """

    def __init__(self, most: int) -> None:
        self._lock = threading.Lock()
        # Weak references without callbacks, as a Ctrl-C inside a callback would be lost.
        self._lent: deque[tuple[host.Bytes, weakref.ref[object]]] = deque(maxlen=most)

    def empty(self, nbytes: int) -> tuple[Array, Memory]:
        with self._lock:
            block = self._reclaim(nbytes)
            # Every view of this array keeps its base alive, which is not so of a slice of `block`.
            array = np.frombuffer(block.data, np.uint8)
            self._lent.append((block, weakref.ref(array.base)))
        return array, host_memory(array.data)

    def _reclaim(self, nbytes: int) -> host.Bytes:
        for index in reversed(range(len(self._lent))):
            block, user = self._lent[index]
            if user() is None and len(block) == nbytes:
                del self._lent[index]
                return block
        return host.empty(nbytes)

    def clear(self) -> None:
        self._lent.clear()
