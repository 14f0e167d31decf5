"""The threads that run the calls which do not wait."""

from __future__ import annotations

import concurrent.futures
import functools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from gds_store.errors import Unsupported
from gds_store.memory.cuda import Fence
from gds_store.runtime.workers import MAX_THREADS

T = TypeVar("T")

log = logging.getLogger("gds_store")


def start(
    work: Callable[[], T], fences: Sequence[Fence] = (), after: Iterable[Future[Any]] = ()
) -> Future[T]:
    """Run `work` once the fences have passed and the futures are done.

    Until then it takes no thread. The interpreter does not exit before it is done. A failure is
    logged too.
    """
    call = _Call(work, [fence for fence in fences if not fence.has_passed()], after)
    _threads(os.getpid()).start(call)
    return call.future


class _Future(Future[T]):
    """A forked child lacks the thread that would settle it."""

    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()

    def result(self, timeout: float | None = None) -> T:
        self._check()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check()
        return super().exception(timeout)

    def _check(self) -> None:
        if os.getpid() != self._process and not self.done():
            fix = 'Wait for it before the fork, or start the process with "spawn".'
            raise Unsupported("the call was pending at a fork, and goes on in the parent", fix=fix)


class _Call(Generic[T]):
    def __init__(
        self, work: Callable[[], T], fences: Sequence[Fence], after: Iterable[Future[Any]]
    ) -> None:
        self.future: Future[T] = _Future()
        self.fences = fences
        self.after = list(after)
        self._failure: Exception | None = None
        # Whoever takes the work out settles the future: a thread, or else the cancellation.
        self._work = works = [work]
        self.future.add_done_callback(functools.partial(_withdraw, works))

    def wait(self) -> None:
        try:
            for fence in self.fences:
                fence.wait()
        except Exception as error:
            self._failure = error

    def run(self) -> None:
        work = _take(self._work)
        if work is None or not self.future.set_running_or_notify_cancel():
            return
        try:
            if self._failure:
                raise self._failure
            result = work()
        except BaseException as error:
            log.error("a call with wait=False failed: %s", error)
            self.future.set_exception(error)
            del self  # The traceback would keep the call's buffers in a cycle.
        else:
            del work  # Its buffers are the caller's again.
            self.future.set_result(result)


def _take(works: list[T]) -> T | None:
    try:
        return works.pop()
    except IndexError:
        return None


def _withdraw(works: list[Any], future: Future[Any]) -> None:
    if _take(works):
        future.set_running_or_notify_cancel()


class _Threads:
    """Calls that wait for the same streams stand in one line, and one thread watches its head."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, deque[_Call[Any]]] = {}
        self._lock = threading.RLock()
        self._here = threading.local()

    @functools.cached_property
    def _executor(self) -> concurrent.futures.Executor:
        return concurrent.futures.ThreadPoolExecutor(MAX_THREADS, "gds-background")

    def start(self, call: _Call[Any]) -> None:
        if not call.fences:
            return self._run_in_turn(call)
        streams = frozenset(fence.stream for fence in call.fences)
        with self._lock:
            watched = streams in self._lines
            self._lines.setdefault(streams, deque()).append(call)
        return None if watched else self._submit(functools.partial(self._watch, streams))

    def _watch(self, streams: Hashable) -> None:
        line, more = self._lines[streams], True
        while more:
            (call := line.popleft()).wait()
            with self._lock:
                if not (more := bool(line)):
                    del self._lines[streams]
            self._run_in_turn(call)

    def _run_in_turn(self, call: _Call[Any]) -> None:
        while call.after:
            if not (earlier := call.after.pop()).done():
                return earlier.add_done_callback(lambda _: self._run_in_turn(call))
        return self._submit(call.run)

    def _submit(self, run: Callable[[], None]) -> None:
        runs = [run]  # An executor that cannot start a thread raises, and yet keeps the work.

        def once() -> None:
            if taken := _take(runs):
                taken()

        try:
            self._executor.submit(once)
        except RuntimeError:  # Or the interpreter is about to exit.
            self._run_here(once)

    def _run_here(self, run: Callable[[], None]) -> None:
        """In a loop, as each call of a long chain sets off the next."""
        line = vars(self._here).setdefault("line", deque())
        line.append(run)
        if len(line) == 1:
            try:
                while line:
                    line[0]()
                    line.popleft()
            finally:
                line.clear()


@functools.cache
def _threads(pid: int) -> _Threads:
    """A forked child has none of its parent's threads, hence `pid`."""
    return _Threads()
