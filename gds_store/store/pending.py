"""The writes that did not wait and are still to come, so that none undoes a later one."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from gds_store.memory.cuda import Fence

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


class PendingWrites:
    """A pickled copy, and a forked child, begin with none."""

    def __init__(self) -> None:
        self._futures: dict[Hashable, list[Future[Any]]] = {}
        self._lock, self._pid = threading.RLock(), os.getpid()

    def __reduce__(self) -> tuple[object, ...]:
        return PendingWrites, ()

    def __bool__(self) -> bool:
        return bool(self._futures)

    def start(
        self, keys: Collection[Hashable], write: Callable[[], T], fences: Sequence[Fence]
    ) -> Future[T]:
        """As `background.start`, after the earlier writes to any of these keys."""
        from gds_store.store import background  # concurrent.futures is slow to import

        def forget(done: Future[T]) -> None:
            with self._lock:
                for key in keys:
                    self._futures[key].remove(done)
                    if not self._futures[key]:
                        del self._futures[key]

        future = background.start(write, fences, self._of(keys))
        with self._lock:
            for key in keys:
                self._futures.setdefault(key, []).append(future)
        future.add_done_callback(forget)
        return future

    def wait(self, keys: Collection[Hashable] | None = None) -> None:
        """For the writes to these keys, or to any. Their failures are for their own callers."""
        for future in self._of(keys):
            from concurrent.futures import CancelledError

            with suppress(CancelledError):
                future.exception()

    def _of(self, keys: Collection[Hashable] | None) -> list[Future[Any]]:
        if self._pid != os.getpid():
            self._futures, self._lock, self._pid = {}, threading.RLock(), os.getpid()
        with self._lock:
            wanted = self._futures if keys is None else keys
            return [future for key in wanted for future in self._futures.get(key, ())]
