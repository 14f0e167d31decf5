"""A bounded stock of things that are dear to make, such as staging buffers."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class Stock(Generic[T]):
    """Items that are made on demand and kept for good.

    The item given back last is taken first, so a light load touches few, and they stay in the
    CPU's caches. Threads that have to wait are served in order.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self.reset()

    def reset(self) -> None:
        """Forget every item, as a forked child must."""
        self._lock = threading.Lock()
        self._made = 0
        self._free: list[T] = []
        self._waiting: deque[SimpleQueue[T]] = deque()

    def take(self, limit: int) -> T:
        """A free item; else a new one if there are fewer than `limit`; else the next one free."""
        with self._lock:
            if (item := self._at_hand(limit)) is not None:
                return item
            turn: SimpleQueue[T] = SimpleQueue()
            self._waiting.append(turn)
        try:
            return turn.get()
        except BaseException:
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
            if not turn.empty():
                self.give(turn.get())
            raise

    def try_take(self, limit: int) -> T | None:
        """Like `take`, but None instead of a wait."""
        with self._lock:
            return self._at_hand(limit)

    def _at_hand(self, limit: int) -> T | None:
        if self._free:
            return self._free.pop()
        if self._made >= limit:
            return None
        item = self._make()
        self._made += 1
        return item

    def give(self, item: T) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(item)
            else:
                self._free.append(item)
