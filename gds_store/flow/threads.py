"""The threads of a flow."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue


class Threads:
    """Up to `most` threads, which start when they are needed and last until `close`.

    The standard executor will not do: it refuses work once the main thread has ended, and holds up
    the exit for a source that never answers. Nor will the store's, which an idle flow would keep
    from every transfer.
    """

    def __init__(self, most: float = math.inf) -> None:
        self._most = most
        self._lock = threading.RLock()
        self._unfinished = 0
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    @property
    def include_this_one(self) -> bool:
        return threading.current_thread() in self._threads

    def start(self, work: Callable[[], object]) -> None:
        """`work` must not raise. If there is a limit, it may wait for any of the threads.

        Raises:
            RuntimeError: It needs a thread, and the process is exiting or may have no more.
        """
        with self._lock:
            if len(self._threads) <= self._unfinished and len(self._threads) < self._most:
                thread = threading.Thread(target=self._serve, name="gds-flow", daemon=True)
                self._threads.append(thread)
                try:
                    thread.start()
                except RuntimeError:
                    self._threads.pop()
                    if not self._threads or self._most == math.inf:
                        raise
            self._unfinished += 1
            self._queue.put(work)

    def close(self, patience_seconds: float | None = None) -> None:
        """Wait for the work to end. It bears repeating, and none may be started afterwards."""
        with self._lock:
            self._queue.put(None)
        # The collector may close a dropped flow on any thread, and at exit none of them runs.
        if not (self.include_this_one or sys.is_finalizing()):
            for thread in self._threads:
                if thread.is_alive():
                    thread.join(patience_seconds)

    def _serve(self) -> None:
        while work := self._queue.get():
            work()
            del work
            with self._lock:
                self._unfinished -= 1
        self._queue.put(None)
