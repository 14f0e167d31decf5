"""The threads on which a kernel's CPU function runs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from gds_store.workers import Scope

T = TypeVar("T")


class Cores:
    """Up to `count` threads, which start when they are needed and last until `close`.

    Many more threads wait for storage. Were they to take turns at computing, malloc would keep the
    function's freed arrays in an arena for each, and a core would idle at every change of turn.
    The standard executor will not do, as it refuses work once the main thread has ended.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.Lock()
        self._callers = 0
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[tuple[Scope, Callable[[], Any], Future[Any]] | None]
        self._queue = SimpleQueue()

    def call(self, work: Callable[[], T]) -> T:
        """Wait for `work` to have its turn and return. It is cancelled with the caller."""
        future: Future[T] = Future()
        try:
            with self._lock:
                self._callers += 1
                if len(self._threads) < min(self._callers, self._count):
                    thread = threading.Thread(target=self._serve, name="gds-flow", daemon=True)
                    thread.start()
                    self._threads.append(thread)
                self._queue.put((Scope(), work, future))
            return future.result()
        finally:
            del future  # With an error's traceback it would make a cycle.
            with self._lock:
                self._callers -= 1

    def close(self) -> None:
        """No `call` is in progress. It bears repeating."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()
        self._threads, self._queue = [], SimpleQueue()

    def _serve(self) -> None:
        for scope, work, future in iter(self._queue.get, None):
            try:
                future.set_result(scope.run(work))
            except BaseException as error:
                future.set_exception(error)
            del scope, work, future
