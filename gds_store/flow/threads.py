"""The threads of a flow."""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue

from gds_store.errors import FlowError


class Threads:
    """Up to `most` threads, which start when they are needed and last until `close`.

    The standard executor will not do: it refuses work once the main thread has ended, and holds up
    the exit for a source that never answers. Nor will the store's, which an idle flow would keep
    from every transfer.
    """

    def __init__(self, most: float = math.inf) -> None:
        self._most, self._process = most, os.getpid()
        self._lock = threading.RLock()
        self._unfinished = 0
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    @property
    def include_this_one(self) -> bool:
        return threading.current_thread() in self._threads

    @property
    def left_behind(self) -> bool:
        """Whether this is a forked child, which has none of them."""
        return os.getpid() != self._process

    def check(self) -> None:
        """Call it before waiting for them."""
        if self.left_behind:
            fix = 'Iterate the flow anew in the child, or start that with "spawn".'
            raise FlowError("a run that began before a fork cannot go on in the child", fix=fix)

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
