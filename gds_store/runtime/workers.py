"""Threads for work that runs Python, such as requests, and how such work is cancelled."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from gds_store import system
from gds_store.runtime.pool import ThreadPool
from gds_store.runtime.process import per_process

T = TypeVar("T")

# Most of them wait for a disk or a network. A machine with more cores gets one for each.
MAX_THREADS = 64

_pool = per_process(lambda: ThreadPool("gds-store", max(MAX_THREADS, system.cores())))


class Cancelled(BaseException):
    """The exception that ends work whose scope was cancelled. Whoever did that discards it."""


class Scope:
    """Work that can be told to stop between two pieces, along with all that it started."""

    def __init__(self) -> None:
        self.cancelled = False
        self.parent = _thread.scope

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled
        if self.parent:
            self.parent.check()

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


def current_scopes() -> Iterator[Scope]:
    """Those that this thread's work is part of, from the innermost."""
    scope = _thread.scope
    while scope:
        yield scope
        scope = scope.parent


def shielded(work: Callable[[], T]) -> T:
    """Run a clean-up outside the current scope, whose cancellation would stop it."""
    scope = Scope()
    scope.parent = None
    return scope.run(work)


def check_cancelled() -> None:
    """Raise `Cancelled` if the work that this thread is doing is no longer wanted."""
    if scope := _thread.scope:
        scope.check()


def and_finally(work: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Like `try` and `finally`, but Ctrl-C cannot skip the clean-up, which must bear repeating.

    Python may raise `KeyboardInterrupt` on entry to any function, an `__exit__` included.
    """
    try:
        result = work()
        cleanup()
    except BaseException:
        while True:
            with suppress(KeyboardInterrupt):
                cleanup()
                break
        raise
    return result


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
    _Loop(task, items).lead(workers - 1)


def for_each_made(task: Callable[[T], object], items: Iterable[T], workers: int) -> None:
    """As `for_each`, but the caller draws all the items first, while the others begin on them."""
    made: SimpleQueue[T | None] = SimpleQueue()

    def make() -> None:
        for item in items:
            made.put(item)
            check_cancelled()

    _Loop(task, iter(made.get, None)).lead(workers - 1, make, partial(made.put, None))


class _Loop:
    """One call of `for_each`, which threads of the pool may join."""

    def __init__(self, task: Callable[[Any], object], items: Iterable[Any]) -> None:
        self._steps: Iterator[Callable[[], object]] = (partial(task, item) for item in items)
        self._errors: list[BaseException] = []
        self._scope = Scope()
        self._lock = threading.Lock()
        self._open = True
        self._helpers = 0
        self._left: SimpleQueue[None] = SimpleQueue()

    def lead(
        self,
        helpers: int,
        make: Callable[[], object] = lambda: None,
        end: Callable[[], object] = lambda: None,
    ) -> None:
        """Do the caller's part, wait until every helper has left, and raise the first error.

        Args:
            make: What the caller does before it works on the items.
            end: Ends the items, where drawing one may wait for `make`. It must bear repeating.
        """

        def work() -> None:
            pool = _pool()
            pool.most = max(pool.most, helpers)
            # Some wait in line for a busy pool, but the line must not grow without end.
            for _ in range(min(helpers, int(3 * pool.most) - pool.unfinished)):
                pool.try_start(self.help)
            make()
            end()
            self._drain()

        try:
            and_finally(partial(self._work, work), partial(self._join, end))
        except BaseException as error:
            self._fail(error)
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()

    def help(self) -> None:
        with self._lock:
            if not self._open:
                return
            self._helpers += 1
        self._work(self._drain)
        with self._lock:
            self._helpers -= 1
        self._left.put(None)

    def _work(self, work: Callable[[], None]) -> None:
        try:
            self._scope.run(work)
        except BaseException as error:
            self._fail(error)

    def _drain(self) -> None:
        while True:
            with self._lock:
                step = next(self._steps, None)
            if step is None or self._errors:
                return
            self._scope.check()
            step()

    def _fail(self, error: BaseException) -> None:
        # Ctrl-C outranks a failure, and a failure the cancellations that follow from it.
        urgent = not isinstance(error, Exception | Cancelled)
        self._errors.insert(0 if urgent else len(self._errors), error)
        self._scope.cancelled = True

    def _join(self, end: Callable[[], object]) -> None:
        end()
        with self._lock:
            self._open = False
            # The loop may stay queued for a busy pool, and must keep nothing alive meanwhile.
            self._steps = iter(())
        while self._helpers:
            try:
                self._left.get()
            except BaseException:
                self._scope.cancelled = True
                raise
