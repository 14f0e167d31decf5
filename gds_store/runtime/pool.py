"""A pool of threads, and the means to wait for them. No other module starts a thread.

Ctrl-C can leave the locks of `threading.Event`, of `Thread.start` and of the standard executor
held for ever. That executor also refuses work once the main thread has ended.
"""

from __future__ import annotations

import _thread
import logging
import math
import sys
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from gds_store.runtime.process import Process

T = TypeVar("T")


class Latch:
    """An event that is set once, and that bears Ctrl-C."""

    def __init__(self) -> None:
        self.is_set = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._callbacks: list[Callable[[], object]] = []

    def set(self) -> None:
        self.is_set = True
        self._wakeups.put(None)
        for callback in self._callbacks:
            callback()
        self._callbacks.clear()

    def wait(self, timeout_seconds: float | None = None) -> bool:
        try:
            if not self.is_set:
                self._wakeups.get(timeout=timeout_seconds)
        except Empty:
            pass
        finally:
            if self.is_set:
                self._wakeups.put(None)  # for the next waiter
        return self.is_set

    def then(self, callback: Callable[[], object]) -> None:
        """Call it once this is set. As no lock is taken, it may be called twice."""
        self._callbacks.append(callback)
        if self.is_set:
            callback()


class Task(Generic[T]):
    """A call whose result one other thread takes."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.has_begun, self.done = False, Latch()
        self._work = work
        self._value: Any = None
        self._error: BaseException | None = None

    def run(self) -> None:
        self.has_begun = True
        try:
            self._value = self._work()
        except BaseException as error:
            self._error = error
        del self._work
        self.done.set()

    def result(self) -> T:
        """Wait for it, and return or raise. The task keeps neither the value nor the error."""
        self.done.wait()
        try:
            if self._error:
                raise self._error
            return self._value  # type: ignore[no-any-return]
        finally:
            self._value = self._error = None


class ThreadPool:
    """Up to `most` daemon threads, which start when they are needed and last until `close`.

    Attributes:
        unfinished: How many calls are running or queued.
    """

    def __init__(self, name: str, most: float = math.inf) -> None:
        self.most, self.unfinished, self.process = most, 0, Process()
        self._name, self._is_closed, self._blocked = name, False, 0
        self._lock = threading.RLock()  # A signal handler may use the pool too.
        self._threads: dict[threading.Thread, Latch] = {}
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    @property
    def owns_this_thread(self) -> bool:
        return getattr(_here, "pool", None) is self

    def has_thread(self) -> bool:
        """Whether it has one, or can start one now."""
        with self._lock:
            return not self._is_closed and (bool(self._threads) or self._spawn())

    def try_start(self, work: Callable[[], object]) -> bool:
        """Queue `work`, which must not raise. False if no thread would ever take it.

        That is so after `close`, at the limit of processes, and while the interpreter exits.
        """
        with self._lock:
            if self._is_closed:
                return False
            needs_thread = len(self._threads) < min(self.unfinished + 1, self.most)
            may_queue = bool(self._threads) and self.most < math.inf
            if needs_thread and not self._spawn() and not may_queue:
                return False
            self.unfinished += 1
            self._queue.put(work)
        return True

    def start(self, work: Callable[[], object]) -> None:
        """As `try_start`, for work that the caller cannot do itself."""
        if not self.try_start(work):
            raise RuntimeError("can't start new thread")

    def run(self, task: Task[T]) -> Task[T]:
        """Start the task. Without a thread, the caller does it now."""
        if not self.try_start(task.run):
            task.run()
        return task

    def wait_for_own(self, done: Latch) -> None:
        """Wait on one of its threads. If all of them would then wait so, it gets one more."""
        with self._lock:
            self._blocked += 1
            if self._blocked == len(self._threads):
                self._spawn()
        done.wait()
        with self._lock:
            self._blocked -= 1

    def close(self, timeout_seconds: float | None = None) -> None:
        """End the threads after the work that is queued, and wait for each. It bears repeating."""
        if not self.process.is_current:
            return
        with self._lock:
            self._is_closed = True
            self._queue.put(None)
        # The collector may close a pool on any thread, and at exit none of them runs.
        if not (self.owns_this_thread or sys.is_finalizing()):
            for thread, ended in self._threads.items():
                if ended.wait(timeout_seconds) and thread.is_alive():
                    thread.join()

    def _spawn(self) -> bool:
        ended = Latch()
        thread = threading.Thread(target=self._serve, args=[ended], name=self._name, daemon=True)
        try:
            # Ctrl-C strikes only on entry to Python code or after a call, so not between these.
            self._threads[thread] = ended
            _thread.start_new_thread(self._boot, (thread, ended))
        except RuntimeError:
            del self._threads[thread]
            return False
        return True

    def _boot(self, thread: threading.Thread, ended: Latch) -> None:
        """A bare thread starts the named one, out of the reach of Ctrl-C, or stands in for it."""
        try:
            thread.start()
        except RuntimeError:
            self._serve(ended)

    def _serve(self, ended: Latch) -> None:
        _here.pool = self
        while work := self._queue.get():
            try:
                work()
            except BaseException:  # A user's callback must not take the thread with it.
                logging.getLogger("gds_store").exception("a callback raised")
            del work
            with self._lock:
                self.unfinished -= 1
        self._queue.put(None)
        ended.set()


_here = threading.local()


def start_thread(name: str, work: Callable[[], object]) -> None:
    """Run `work` on a thread of its own, which nobody waits for."""
    pool = ThreadPool(name)
    pool.start(work)
    pool.close(0)
