"""What only OpenDAL's asynchronous operator does well, for any thread.

Its blocking lister holds the GIL while it waits for the server, and belongs to one thread.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import opendal

from gds_store.runtime.threads import run_in_thread
from gds_store.runtime.workers import Cancelled, check_cancelled

T = TypeVar("T")

_NAP_SECONDS = 0.03


class _Loop(asyncio.SelectorEventLoop):
    """It closes only once OpenDAL's thread has left the call that woke it.

    That thread would crash the process if it were still in Python when the interpreter ends.
    """

    def __init__(self) -> None:
        self._waking = threading.RLock()
        super().__init__()

    def call_soon_threadsafe(self, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        with self._waking:
            return super().call_soon_threadsafe(*arguments, **options)

    def close(self) -> None:
        with self._waking:
            super().close()


def wait(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine on a loop of its own."""
    running: object = asyncio._get_running_loop()
    return run_in_thread(partial(_run, work), always=bool(running), stops=True)


def _run(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    async def watch() -> T:
        task = asyncio.ensure_future(work())
        try:
            while not (await asyncio.wait([task], timeout=_NAP_SECONDS))[0]:
                check_cancelled()
        except Cancelled:
            task.cancel()
            # OpenDAL's thread takes the GIL once more, which must not be at the interpreter's end.
            await asyncio.sleep(_NAP_SECONDS)
            raise
        return task.result()

    with closing(_Loop()) as loop:
        return loop.run_until_complete(watch())


class Lister:
    def __init__(self, operator: opendal.Operator, folder: str, **options: Any) -> None:
        self._start: Callable[[], Any] = lambda: operator.to_async_operator().list(
            folder, **options
        )
        self._entries: AsyncIterator[Any] | None = None

    def take(self, count: int) -> list[Any]:
        """The next entries. Fewer than `count` are the last."""

        async def collect() -> list[Any]:
            if self._entries is None:
                self._entries = aiter(await self._start())
            page: list[Any] = []
            while len(page) < count and (entry := await anext(self._entries, None)) is not None:
                page.append(entry)
            return page

        return wait(collect)
