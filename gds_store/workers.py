"""The process's worker threads, and a parallel loop that never outlives its call."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

from gds_store import system

T = TypeVar("T")


class Cancelled(BaseException):
    """Ends work whose scope was cancelled. Whoever cancelled it discards this."""


class Scope:
    """Work that can be told to stop between two pieces, along with all that it started."""

    def __init__(self) -> None:
        self.cancelled = False
        self._parent = _thread.scope

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled
        if self._parent:
            self._parent.check()

    def run(self, work: Callable[[], T]) -> T:
        outer, _thread.scope = _thread.scope, self
        try:
            self.check()
            return work()
        finally:
            _thread.scope = outer


class _ThreadState(threading.local):
    scope: Scope | None = None


_thread = _ThreadState()


def check_cancelled() -> None:
    """Raise `Cancelled` if the work that this thread is doing is no longer wanted."""
    if scope := _thread.scope:
        scope.check()


def io_depth() -> int:
    """How many threads it takes to keep storage busy. They mostly wait, so they outnumber cores."""
    return max(16, min(system.cores(), 32))


def for_each(task: Callable[[T], object], items: Iterable[T], workers: int) -> None:
    """Call `task` on each item, on up to `workers` threads, of which the caller is one.

    Items are drawn as they are needed. The first error stops the drawing, and is raised once no
    task is running any more; so is Ctrl-C. As the caller works too, loops may be nested.
    """
    if workers <= 1:
        for item in items:
            check_cancelled()
            task(item)
        return
    loop = _Loop(task, iter(items))
    try:
        _pool.lend(loop, workers - 1)
        loop.work()
    except BaseException as error:
        loop.fail(error)
    while True:
        try:
            loop.join()
            break
        except BaseException as error:
            loop.fail(error)
    if loop.errors:
        del loop.errors[1:]
        raise loop.errors.pop()


class _Loop:
    """One call of `for_each`."""

    def __init__(self, task: Callable[[Any], object], items: Iterator[Any]) -> None:
        self.errors: list[BaseException] = []
        self._work: Iterator[tuple[Callable[[Any], object], Any]] = ((task, i) for i in items)
        self._scope = Scope()
        self._lock = threading.Lock()
        self._open = True
        self._helpers = 0
        self._left: SimpleQueue[None] = SimpleQueue()

    def work(self) -> None:
        self._scope.run(self._drain)

    def help(self) -> None:
        with self._lock:
            if not self._open:
                return
            self._helpers += 1
        try:
            self.work()
        except BaseException as error:
            self.fail(error)
        with self._lock:
            self._helpers -= 1
        self._left.put(None)

    def fail(self, error: BaseException) -> None:
        # Ctrl-C outranks a failure, and a failure the cancellations that follow from it.
        urgent = not isinstance(error, Exception | Cancelled)
        self.errors.insert(0 if urgent else len(self.errors), error)
        self._scope.cancelled = True

    def join(self) -> None:
        with self._lock:
            self._open = False
        while self._helpers:
            self._left.get()
        # The loop may stay queued for a busy pool, and must not keep the caller's memory alive.
        self._work = iter(())

    def _drain(self) -> None:
        while True:
            with self._lock:
                step = next(self._work, None)
            if step is None:
                return
            self._scope.check()
            step[0](step[1])


class _Pool:
    """Threads that are started on demand, up to a bound, and help whichever loop asks."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._requests: SimpleQueue[_Loop] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._promised = 0

    def lend(self, loop: _Loop, helpers: int) -> None:
        limit = max(helpers, 2 * io_depth(), system.cores())
        with self._lock:
            while self._threads < min(self._promised + helpers, limit) and self._start():
                self._threads += 1
            # Some wait in line for a busy pool, but the line must not grow without end.
            helpers = min(helpers, 2 * self._threads - self._promised)
            self._promised += helpers
            for _ in range(helpers):
                self._requests.put(loop)

    def _start(self) -> bool:
        try:
            threading.Thread(target=self._serve, name="gds-store", daemon=True).start()
        except RuntimeError:  # At exit, or at the limit of processes: the caller does the work.
            return False
        return True

    def _serve(self) -> None:
        while True:
            self._requests.get().help()
            with self._lock:
                self._promised -= 1


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)
