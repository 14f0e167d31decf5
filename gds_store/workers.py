"""The process's worker threads, and two ways to use them that never outlive their call."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from gds_store import system

T = TypeVar("T")

# Most of them wait for a disk or a network. A machine with more cores gets one for each.
MAX_THREADS = 64
SMALL_CREW = 3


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
    loop = _Loop(task, iter(items))

    def lead() -> None:
        _pool.lend(loop, workers - 1)
        loop.work()

    loop.lead(lead)


class _Team:
    """Work that threads of the pool may join."""

    def __init__(self) -> None:
        self._errors: list[BaseException] = []
        self._scope = Scope()
        self._lock = threading.Lock()
        self._open = True
        self._helpers = 0
        self._left: SimpleQueue[None] = SimpleQueue()

    def _drain(self) -> None:
        """Work until there is nothing more to do."""
        raise NotImplementedError

    def _dismiss(self) -> None:
        """Let `_drain` return, and drop the work: the team may stay queued for a busy pool."""
        raise NotImplementedError

    def work(self) -> None:
        self._scope.run(self._drain)

    def help(self) -> None:
        with self._lock:
            if not self._open:
                return
            self._helpers += 1
        self._attempt(self.work)
        with self._lock:
            self._helpers -= 1
        self._left.put(None)

    def _fail(self, error: BaseException) -> None:
        # Ctrl-C outranks a failure, and a failure the cancellations that follow from it.
        urgent = not isinstance(error, Exception | Cancelled)
        self._errors.insert(0 if urgent else len(self._errors), error)
        self._scope.cancelled = True

    def lead(self, work: Callable[[], None]) -> None:
        """Do the caller's part, wait until every helper has left, and raise the first error."""
        try:
            and_finally(lambda: self._attempt(work), self._join)
        except BaseException as error:
            self._fail(error)
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._fail(error)

    def _join(self) -> None:
        with self._lock:
            self._open = False
        self._dismiss()
        while self._helpers:
            self._left.get()


class _Loop(_Team):
    def __init__(self, task: Callable[[Any], object], items: Iterator[Any]) -> None:
        super().__init__()
        self._steps: Iterator[tuple[Callable[[Any], object], Any]] = ((task, i) for i in items)

    def _drain(self) -> None:
        while True:
            with self._lock:
                step = next(self._steps, None)
            if step is None or self._errors:
                return
            self._scope.check()
            step[0](step[1])

    def _dismiss(self) -> None:
        with self._lock:
            self._steps = iter(())


class Crew(_Team, Generic[T]):
    """Threads that make the blocking calls which one thread submits, and run no other Python.

    Python on many threads queues for the GIL, and runs from caches that each large copy has just
    emptied. So work that needs much of it between the calls is quicker on one thread.

    In a small crew the submitting thread is one of the workers, and alone it calls in order.
    """

    def __init__(self, workers: int) -> None:
        super().__init__()
        self.pending = 0
        self.small = workers <= SMALL_CREW
        self._unhired = workers - self.small
        self._calls: SimpleQueue[tuple[Callable[[], object], T] | None] = SimpleQueue()
        self._returned: SimpleQueue[T | None] = SimpleQueue()

    def submit(self, call: Callable[[], object], token: T) -> None:
        self._calls.put((call, token))
        self.pending += 1
        if self._unhired and self.pending > 1:
            _pool.lend(self, self._unhired)
            self._unhired = 0

    def has_result(self) -> bool:
        return not self._returned.empty()

    def result(self) -> T:
        """The token of a call that has returned, or else the error of one that failed."""
        check_cancelled()
        self.pending -= 1
        # Helpers take a while to wake, and a busy pool may send none.
        if (self.small or not self._helpers) and self._returned.empty():
            with suppress(Empty):
                if job := self._calls.get_nowait():
                    self._make(*job)
        token = self._returned.get()
        if token is None:
            raise self._errors[0]
        return token

    def _make(self, call: Callable[[], object], token: T) -> None:
        call()
        self._returned.put(token)

    def _drain(self) -> None:
        while job := self._calls.get():
            if not self._scope.cancelled:
                self._make(*job)

    def _fail(self, error: BaseException) -> None:
        super()._fail(error)
        self._returned.put(None)

    def _dismiss(self) -> None:
        with suppress(Empty):
            while True:
                self._calls.get_nowait()
        for _ in range(self._helpers):
            self._calls.put(None)


class _Pool:
    """Threads that are started on demand, up to a bound, and help whichever team asks."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._requests: SimpleQueue[_Team] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._busy = 0

    def lend(self, team: _Team, helpers: int) -> None:
        limit = max(helpers, MAX_THREADS, system.cores())
        with self._lock:
            queued = self._requests.qsize()
            while self._threads < min(self._busy + queued + helpers, limit):
                self._threads += 1
                if not self._start():
                    self._threads -= 1
                    break
            # Some wait in line for a busy pool, but the line must not grow without end.
            for _ in range(min(helpers, 2 * self._threads - queued)):
                self._requests.put(team)

    def _start(self) -> bool:
        try:
            threading.Thread(target=self._serve, name="gds-store", daemon=True).start()
        except RuntimeError:  # At exit, or at the limit of processes: the caller does the work.
            return False
        return True

    def _serve(self) -> None:
        while True:
            team = self._requests.get()
            with self._lock:
                self._busy += 1
            team.help()
            with self._lock:
                self._busy -= 1
            del team


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)
