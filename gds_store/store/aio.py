"""The verbs for asyncio. Each runs on a thread of the event loop's default executor.

Cancelling a call stops its work at the next piece, and the cancellation is raised only once the
work has stopped. So nothing touches a buffer afterwards, and an unfinished write is discarded.

Verbs that touch memory are plain functions that return coroutines. So the current stream and GPU
are those at the call, and not whichever are current when the event loop gets round to it. As with
`wait=False`, a transfer follows the work that the stream held at the call.
"""

from __future__ import annotations

import asyncio
import builtins
import functools
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

from numpy.typing import ArrayLike

from gds_store.memory.allocators import Array
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import Memory
from gds_store.paths import StrPath
from gds_store.routes.choice import Choice
from gds_store.runtime.workers import Cancelled, Scope
from gds_store.services.contract import Entry, Metadata
from gds_store.store import background
from gds_store.store.base import StoreBase
from gds_store.store.endings import Moment
from gds_store.store.engine import Transfer
from gds_store.store.files import open_file
from gds_store.store.read_file import ReadFile
from gds_store.store.write_file import WriteFile

T = TypeVar("T")
Later: TypeAlias = Coroutine[Any, Any, T]
FileT = TypeVar("FileT", ReadFile, WriteFile)

_ENTRIES_AT_ONCE = 256


async def offload(work: Callable[..., T], *arguments: object) -> T:
    """Run blocking work on a thread. A cancellation is raised only once it has stopped."""
    # A busy stream must not keep the loop's few threads waiting.
    memories = (one for one in arguments if isinstance(one, Memory))
    if fences := [f for memory in memories for f in memory.fences if not f.has_passed()]:
        await asyncio.wrap_future(background.start(tuple, fences))
    scope, claim = Scope(), threading.Lock()

    def run() -> T:
        if not claim.acquire(blocking=False):
            raise Cancelled
        return scope.run(lambda: work(*arguments))

    future = asyncio.get_running_loop().run_in_executor(None, run)
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        scope.cancelled = True
        if claim.acquire(blocking=False):  # It is still queued, and now it never starts.
            future.cancel()
            raise
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()
        raise
    return future.result()


class AsyncStore:
    """`Store`'s verbs as coroutines, with the same arguments, results and errors."""

    def __init__(self, store: StoreBase) -> None:
        self._store = store

    async def stat(self, path: StrPath) -> Metadata:
        return await offload(self._store._engine.stat, path)

    async def exists(self, path: StrPath) -> bool:
        return await offload(self._store._engine.exists, path)

    def read(
        self, path: StrPath, *, offset: int = 0, size: int | None = None, device: str | None = None
    ) -> Later[Array]:
        engine = self._store._engine
        return offload(engine.read, path, offset, size, engine.allocator(device))

    def read_into(
        self, path: StrPath, out: object, *, offset: int = 0, stream: object = None
    ) -> Later[Transfer]:
        memory = borrow(out, writable=True, stream=stream).marked()
        return offload(self._store._engine.read_into, path, offset, memory)

    def read_ranges(
        self,
        path: StrPath,
        offsets: ArrayLike,
        sizes: ArrayLike,
        *,
        out: object = None,
        device: str | None = None,
        stream: object = None,
    ) -> Later[Array]:
        engine = self._store._engine
        target = engine.target(out, device, stream).marked()
        return offload(engine.read_ranges, path, offsets, sizes, target, out)

    def read_many(
        self, paths: Iterable[StrPath], *, device: str | None = None
    ) -> Later[builtins.list[Array]]:
        engine = self._store._engine
        return offload(engine.read_many, paths, engine.allocator(device))

    def write(
        self,
        path: StrPath,
        data: object,
        *,
        if_not_exists: bool = False,
        durable: bool = True,
        stream: object = None,
    ) -> Later[Transfer]:
        memory = borrow(data, writable=False, stream=stream).marked()
        return offload(self._store._engine.write, path, memory, if_not_exists, durable)

    @overload
    async def open(self, path: StrPath, mode: Literal["rb"] = "rb") -> AsyncReadFile: ...
    @overload
    async def open(self, path: StrPath, mode: Literal["wb", "xb", "ab"]) -> AsyncWriteFile: ...
    async def open(self, path: StrPath, mode: str = "rb") -> AsyncReadFile | AsyncWriteFile:
        """Use it as `async with await store.aio.open(path) as file`."""
        opened = Moment()
        file = await offload(open_file, self._store, path, mode)
        if isinstance(file, ReadFile):
            return AsyncReadFile(file)
        file.opened = opened
        return AsyncWriteFile(file)

    def list(self, path: StrPath = "", *, recursive: bool = False) -> Listing:
        """`async for` gives the entries lazily; `await` gives them all, as a list."""
        return Listing(functools.partial(self._store._engine.entries, path, recursive))

    async def create_dir(self, path: StrPath) -> None:
        await offload(self._store._engine.create_dir, path)

    async def delete(self, path: StrPath, *, recursive: bool = False) -> None:
        await offload(self._store._engine.delete, path, recursive)

    async def copy(self, source: StrPath, target: StrPath) -> None:
        await offload(self._store._engine.copy, source, target)

    async def rename(self, source: StrPath, target: StrPath) -> None:
        await offload(self._store._engine.rename, source, target)

    def explain(self, path: StrPath, *, device: str | None = None) -> Later[Choice]:
        engine = self._store._engine
        return offload(engine.explain, path, engine.allocator(device))


class Listing:
    def __init__(self, start: Callable[[], Iterator[Entry]]) -> None:
        self._start = start

    async def __aiter__(self) -> AsyncIterator[Entry]:
        entries = await offload(self._start)
        while some := await offload(lambda: list(islice(entries, _ENTRIES_AT_ONCE))):
            for entry in some:
                yield entry

    def __await__(self) -> Generator[Any, None, list[Entry]]:
        async def collect() -> list[Entry]:
            return [entry async for entry in self]

        return collect().__await__()


class _AsyncFile(Generic[FileT]):
    def __init__(self, file: FileT) -> None:
        self._file: FileT = file

    @property
    def closed(self) -> bool:
        return self._file.closed

    async def tell(self) -> int:
        return await offload(self._file.tell)

    async def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return await offload(self._file.seek, offset, whence)

    async def __aenter__(self) -> Self:
        self._file.__enter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await offload(self._file.__exit__, *exception)
        except asyncio.CancelledError as cancelled:  # It may have come before the thread began.
            self._file.__exit__(type(cancelled), cancelled, None)
            raise


class AsyncReadFile(_AsyncFile[ReadFile]):
    async def close(self) -> None:
        await offload(self._file.close)

    async def read(self, size: int | None = -1, /) -> bytes:
        return await offload(self._file.read, size)

    def readinto(self, out: object, /, *, stream: object = None) -> Later[int]:
        return offload(self._file.readinto, borrow(out, writable=True, stream=stream).marked())

    def read_array(
        self, size: int | None = -1, *, dtype: Any = "uint8", device: str | None = None
    ) -> Later[Array]:
        target = self._file._engine.allocator(device)
        return offload(self._file._read_array, size, dtype, target)

    def read_ranges(
        self,
        offsets: ArrayLike,
        sizes: ArrayLike,
        *,
        out: object = None,
        device: str | None = None,
        stream: object = None,
    ) -> Later[Array]:
        target = self._file._engine.target(out, device, stream).marked()
        return offload(self._file._read_ranges, offsets, sizes, target, out)


class AsyncWriteFile(_AsyncFile[WriteFile]):
    def write(self, data: object, /, *, stream: object = None) -> Later[int]:
        return offload(self._file.write, borrow(data, writable=False, stream=stream).marked())

    async def flush(self) -> None:
        await offload(self._file.flush)

    async def close(self) -> None:
        error = sys.exception()
        try:
            await offload(self._file.close_during, error)
        except asyncio.CancelledError as cancelled:  # It may have come before the thread began.
            self._file.close_during(cancelled)
            raise
