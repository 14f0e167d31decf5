"""A bounded pool of things that are dear to make, such as staging buffers."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

from gds_store.runtime.workers import and_finally

T = TypeVar("T")
R = TypeVar("R")


class _Entry(Generic[T]):
    __slots__ = ("holder", "item")

    def __init__(self, item: T) -> None:
        self.item = item
        self.holder: object = None


class ObjectPool(Generic[T]):
    """Items that are made on demand and kept for good.

    The first free item is taken, so a light load touches few, and they stay in the CPU's caches.
    Holders that have to wait are served in order. The pool itself records who holds what, so
    `_release` finds everything wherever Ctrl-C struck.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._entries: list[_Entry[T]] = []
        self._waiting: dict[object, SimpleQueue[None]] = {}

    def using(self, limit: int, work: Callable[[T], R]) -> R:
        """Call `work` with an item."""
        holder = object()
        return and_finally(lambda: work(self._take(holder, limit)), lambda: self._release(holder))

    def _take(self, holder: object, limit: int) -> T:
        """A free item; else a new one if there are fewer than `limit`; else the next one free."""
        while True:
            with self._lock:
                if (item := self._assign(holder, limit)) is not None:
                    if self._waiting.pop(holder, None):
                        self._wake()
                    return item
                bell = self._waiting.setdefault(holder, SimpleQueue())
            bell.get()

    def _release(self, holder: object) -> None:
        """It may be repeated."""
        with self._lock:
            for entry in self._entries:
                if entry.holder is holder:
                    entry.holder = None
            self._waiting.pop(holder, None)
            self._wake()

    def _assign(self, holder: object, limit: int) -> T | None:
        if self._waiting and next(iter(self._waiting)) is not holder:
            return None
        for entry in self._entries:
            if entry.holder is None:
                break
        else:
            if len(self._entries) >= limit:
                return None
            self._entries.append(entry := _Entry(self._make()))
        entry.holder = holder
        return entry.item

    def _wake(self) -> None:
        if bell := next(iter(self._waiting.values()), None):
            bell.put(None)
