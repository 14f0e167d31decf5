"""Calls that only OpenDAL's asynchronous operator does well, made from any thread.

It keeps many requests in flight with no thread of Python's for each. And the blocking lister
holds the GIL while it waits for the server, and belongs to one thread.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from typing import Any, TypeVar

import opendal

from gds_store.runtime.threads import run_in_thread
from gds_store.runtime.workers import check_cancelled

K = TypeVar("K")
R = TypeVar("R")
T = TypeVar("T")

MOST_IN_FLIGHT = 128
_NAP_SECONDS = 0.03


class _Loop(asyncio.SelectorEventLoop):
    """An event loop that closes only once OpenDAL's thread has left the call that woke it.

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


def as_completed(
    call: Callable[[K], Awaitable[T]], items: Iterable[K], most: int
) -> Generator[list[tuple[K, asyncio.Future[T]]], None, None]:
    """Make a call for each item, so many at a time, and yield batches of those that have ended.

    OpenDAL's own threads carry the calls on between the batches. Closing it cancels the rest.
    """
    waiting, loop = iter(items), _Loop()
    running: dict[asyncio.Future[T], K] = {}

    async def make(item: K) -> T:
        return await call(item)

    async def advance() -> list[tuple[K, asyncio.Future[T]]]:
        for item in islice(waiting, most - len(running)):
            running[loop.create_task(make(item))] = item
        while running and not any(task.done() for task in running):
            check_cancelled()
            await asyncio.wait(running, timeout=_NAP_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        ended = [task for task in running if task.done()]
        for task in ended:
            task.exception()  # If nobody asked for it, asyncio would log it with its secrets.
        return [(running.pop(task), task) for task in ended]

    async def cancel() -> None:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        # OpenDAL's thread takes the GIL once more, which must not be at the interpreter's end.
        await asyncio.sleep(_NAP_SECONDS)

    def run(step: Callable[[], Awaitable[R]]) -> R:
        in_a_loop: object = asyncio._get_running_loop()
        return run_in_thread(
            lambda: loop.run_until_complete(step()), always=bool(in_a_loop), stops=True
        )

    with closing(loop):
        try:
            while batch := run(advance):
                yield batch
        finally:
            if running:
                run(cancel)


def wait(call: Callable[[], Awaitable[T]]) -> T:
    """Make one call."""
    with closing(as_completed(lambda _: call(), [None], 1)) as batches:
        [(_, answer)] = next(batches)
    return answer.result()


class Lister:
    """A listing by the asynchronous operator, taken a page at a time."""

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
