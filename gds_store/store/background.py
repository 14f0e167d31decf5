"""The threads that run the calls which do not wait."""

from __future__ import annotations

import functools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from gds_store.memory.cuda import Fence
from gds_store.workers import MAX_THREADS

T = TypeVar("T")

log = logging.getLogger("gds_store")


def start(work: Callable[[], T], fences: Sequence[Fence] = ()) -> Future[T]:
    """Run `work` once the fences have passed. Until then it takes no thread.

    The interpreter does not exit before it is done. A failure is logged too.
    """
    call = _Call(work, fences)
    _threads(os.getpid()).start(call)
    return call.future


class _Call(Generic[T]):
    def __init__(self, work: Callable[[], T], fences: Sequence[Fence]) -> None:
        self.future: Future[T] = Future()
        self.fences = fences
        self._work = work
        self._failure: Exception | None = None

    def wait(self) -> None:
        try:
            for fence in self.fences:
                fence.wait()
        except Exception as error:
            self._failure = error

    def run(self) -> None:
        if self.future.set_running_or_notify_cancel():
            try:
                if self._failure:
                    raise self._failure
                self.future.set_result(self._work())
            except BaseException as error:
                log.error("a call with wait=False failed: %s", error)
                self.future.set_exception(error)
                del self  # The traceback would keep the call's buffers in a cycle.


class _Threads:
    """Calls that wait for the same streams stand in one line, and one thread watches its head."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(MAX_THREADS, "gds-background")
        self._lines: dict[Hashable, deque[_Call[Any]]] = {}
        self._lock = threading.Lock()

    def start(self, call: _Call[Any]) -> None:
        if not call.fences:
            return self._submit(call.run)
        streams = frozenset(fence.stream for fence in call.fences)
        with self._lock:
            watched = streams in self._lines
            self._lines.setdefault(streams, deque()).append(call)
        return None if watched else self._submit(functools.partial(self._watch, streams))

    def _watch(self, streams: Hashable) -> None:
        line = self._lines[streams]
        while True:
            (call := line.popleft()).wait()
            with self._lock:
                if not line:
                    del self._lines[streams]
                    break
            self._submit(call.run)
        call.run()

    def _submit(self, run: Callable[[], None]) -> None:
        try:
            self._executor.submit(run)
        except RuntimeError:  # The interpreter is about to exit.
            run()


@functools.cache
def _threads(pid: int) -> _Threads:
    """A forked child has none of its parent's threads, hence `pid`."""
    return _Threads()
