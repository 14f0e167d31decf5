"""Keeps a foreign client away from Ctrl-C, which may leave a lock held or a task never ending."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from typing import TypeVar

from gds_store.runtime.workers import Scope, and_finally

T = TypeVar("T")


def run_in_thread(work: Callable[[], T], *, always: bool = False, stops: bool = False) -> T:
    """Run it on another thread, if this is the main one or `always`.

    After Ctrl-C it is left to end by itself, unless it `stops` at a cancellation.
    """
    if not always and threading.get_ident() != threading.main_thread().ident:
        return work()
    scope, started, results, errors = Scope(), list[int](), list[T](), list[BaseException]()
    (done := threading.Lock()).acquire()

    def serve() -> None:
        try:
            results.append(scope.run(work))
        except BaseException as error:
            errors.append(error)
        done.release()

    def start_and_wait() -> T:
        try:  # Unlike `Thread.start`, this is one step to Ctrl-C.
            started.extend(map(_thread.start_new_thread, [serve], [()]))
        except RuntimeError:  # At exit, or at the limit of processes.
            return work()
        done.acquire()
        if errors:
            raise errors[0]
        return results[0]

    def stop() -> None:
        scope.cancelled = True
        while stops and started and not (results or errors):
            done.acquire(timeout=0.01)

    return and_finally(start_and_wait, stop)
