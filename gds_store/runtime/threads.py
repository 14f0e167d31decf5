"""A call on another thread, for foreign clients in which Ctrl-C could leave a lock held."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from gds_store.runtime.pool import Task, ThreadPool
from gds_store.runtime.process import per_process
from gds_store.runtime.workers import Scope, and_finally

T = TypeVar("T")

_pool = per_process(partial(ThreadPool, "gds-call"))


def run_in_thread(work: Callable[[], T], *, always: bool = False, stops: bool = False) -> T:
    """Run it on another thread, if this is the main one or `always`.

    After Ctrl-C it is left to end by itself, unless it `stops` at a cancellation.
    """
    if not always and threading.get_ident() != threading.main_thread().ident:
        return work()
    scope = Scope()
    task = Task(partial(scope.run, work))

    def stop() -> None:
        scope.cancelled = True
        if stops and task.has_begun:
            task.done.wait()

    return and_finally(lambda: _pool().run(task).result(), stop)
