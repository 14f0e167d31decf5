"""The pool's event loop, and waiting for it from other threads.

It is not the client's, which stops with the client and would leave calls waiting for ever.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from gds_store.errors import DeviceError
from gds_store.workers import check_cancelled

T = TypeVar("T")

_GLANCE_SECONDS = 0.1


def closed() -> ValueError:
    return ValueError("the pool is closed")


class Loop:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._run, name="gds-pool", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._process

    def check(self) -> None:
        if self.inherited:
            fix = 'Start processes with the "spawn" method, and make a pool in each.'
            raise DeviceError("a pool does not work in a forked child", fix=fix)
        if self._stopping.is_set():
            raise closed()

    def start(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Without waiting, and not at all once the loop has stopped. Any thread may call it."""

        def begin() -> None:
            if not self._stopping.is_set():
                self._tasks.add(task := self._loop.create_task(work()))
                task.add_done_callback(self._tasks.discard)

        if not self.inherited:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(begin)

    def wait(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Its result. If the wait is interrupted, it is cancelled before that is raised."""
        self.check()
        tasks: list[asyncio.Task[T]] = []
        (ended := threading.Lock()).acquire()

        def begin() -> None:
            tasks.append(task := self._loop.create_task(work()))
            task.add_done_callback(lambda _: ended.release())

        try:
            try:
                self._loop.call_soon_threadsafe(begin)
            except RuntimeError:
                raise closed() from None
            while not ended.acquire(timeout=_GLANCE_SECONDS):
                check_cancelled()
                if not self._thread.is_alive():
                    raise closed()
        except BaseException:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(lambda: tasks and tasks[0].cancel())
                ended.acquire(timeout=1)
            if tasks and tasks[0].done() and not tasks[0].cancelled():
                tasks[0].exception()  # Otherwise asyncio would log it.
            raise
        if tasks[0].cancelled():
            raise closed()
        return tasks.pop().result()

    def stop(self) -> None:
        """Whatever is still running is cancelled."""
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
