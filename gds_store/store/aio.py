"""The verbs for asyncio. Each runs on one of the runtime's threads.

Cancelling a call stops its work at the next piece, and the cancellation is raised only once the
work has stopped. So nothing touches a buffer afterwards, and an unfinished write is discarded.

Verbs that touch memory are plain functions that return coroutines. So the current stream and GPU
are those at the call, and not whichever are current when the event loop gets round to it. As with
`wait=False`, a transfer follows the work that the stream held at the call. A change takes its
place in the order of writes when its coroutine starts.
"""

from __future__ import annotations

import asyncio
import builtins
import os
import sys
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

from numpy.typing import ArrayLike

from gds_store.errors import Operation
from gds_store.memory.allocators import Array
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import Memory
from gds_store.paths import StrPath, to_key
from gds_store.routes.choice import Choice
from gds_store.runtime.futures import submit
from gds_store.runtime.order import Place
from gds_store.services.contract import Entry, Metadata
from gds_store.store.base import StoreBase
from gds_store.store.endings import Moment
from gds_store.store.engine import Engine, Transfer
from gds_store.store.order import marker_in
from gds_store.store.read_file import ReadFile, read_ranges
from gds_store.store.write_file import WriteFile

T = TypeVar("T")
Later: TypeAlias = Coroutine[Any, Any, T]
FileT = TypeVar("FileT", ReadFile, WriteFile)

_ENTRIES_AT_ONCE = 256


async def offload(
    work: Callable[..., T], *arguments: object, remote: bool, places: Iterable[Place] = ()
) -> T:
    """Run blocking work on a thread. A cancellation is raised only once it has stopped.

    `remote` and `places` are as for `futures.submit`.
    """
    fences = [fence for one in arguments if isinstance(one, Memory) for fence in one.fences]
    call = partial(work, *arguments)
    future = submit(call, remote=remote, fences=fences, places=places, label=None)
    outcome = asyncio.wrap_future(future)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        future.turn.cancelled = True
        if not future.cancel():
            while not outcome.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([outcome])
            outcome.exception()
        raise


class AsyncStore:
    """`Store`'s verbs as coroutines, with the same arguments, results and errors."""

    def __init__(self, store: StoreBase, open_file: Callable[..., ReadFile | WriteFile]) -> None:
        self._store, self._open_file = store, open_file

    def _run(self, work: Callable[..., T], *arguments: object) -> Later[T]:
        return offload(work, *arguments, remote=self._store.engine.service.remote)

    def _in_turn(
        self, verb: str, paths: Sequence[StrPath], work: Callable[..., T], *arguments: object
    ) -> Later[T]:
        """A verb that changes these paths."""
        engine = self._store.engine

        async def run() -> T:
            with Operation(verb, *paths):
                places = engine.order.places(*map(to_key, paths))
            return await offload(work, *arguments, remote=engine.service.remote, places=places)

        return run()

    async def stat(self, path: StrPath) -> Metadata:
        return await self._run(self._store.engine.tree.stat, path)

    async def exists(self, path: StrPath) -> bool:
        return await self._run(self._store.engine.tree.exists, path)

    def read(
        self, path: StrPath, *, offset: int = 0, size: int | None = None, device: str | None = None
    ) -> Later[Array]:
        engine = self._store.engine
        return self._run(engine.read, path, offset, size, engine.allocator(device))

    def read_into(
        self, path: StrPath, out: object, *, offset: int = 0, stream: object = None
    ) -> Later[Transfer]:
        memory = borrow(out, writable=True, stream=stream).marked()
        return self._run(self._store.engine.read_into, path, offset, memory)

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
        engine = self._store.engine
        target = engine.target(out, device, stream).marked()
        return self._run(engine.read_ranges, path, offsets, sizes, target, out)

    def read_many(
        self, paths: Iterable[StrPath], *, device: str | None = None
    ) -> Later[builtins.list[Array]]:
        engine = self._store.engine
        return self._run(engine.read_many, paths, engine.allocator(device))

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
        return self._in_turn(
            "write", [path], self._store.engine.write_now, path, memory, if_not_exists, durable
        )

    @overload
    async def open(self, path: StrPath, mode: Literal["rb"] = "rb") -> AsyncReadFile: ...
    @overload
    async def open(self, path: StrPath, mode: Literal["wb", "xb", "ab"]) -> AsyncWriteFile: ...
    async def open(self, path: StrPath, mode: str = "rb") -> AsyncReadFile | AsyncWriteFile:
        """Use it as `async with await store.aio.open(path) as file`."""
        opened, engine = Moment(), self._store.engine
        file = await self._run(self._open_file, path, mode)
        if isinstance(file, ReadFile):
            return AsyncReadFile(file, engine)
        file.opened = opened
        return AsyncWriteFile(file, engine)

    def list(self, path: StrPath = "", *, recursive: bool = False) -> Listing:
        """`async for` gives the entries lazily; `await` gives them all, as a list."""
        engine = self._store.engine
        return Listing(partial(engine.tree.entries, path, recursive), engine.service.remote)

    async def create_dir(self, path: StrPath) -> None:
        with Operation("create_dir", path):
            marker = marker_in(path)
        await self._in_turn("create_dir", [marker], self._store.engine.tree.create_dir, path)

    async def delete(self, path: StrPath, *, recursive: bool = False) -> None:
        await self._in_turn("delete", [path], self._store.engine.tree.delete, path, recursive)

    async def copy(self, source: StrPath, target: StrPath) -> None:
        await self._in_turn("copy", [source, target], self._store.engine.tree.copy, source, target)

    async def rename(self, source: StrPath, target: StrPath) -> None:
        await self._in_turn(
            "rename", [source, target], self._store.engine.tree.rename, source, target
        )

    def explain(self, path: StrPath, *, device: str | None = None) -> Later[Choice]:
        engine = self._store.engine
        return self._run(engine.explain, path, engine.allocator(device))


class Listing:
    """A listing to await as a list, or to iterate with `async for`."""

    def __init__(self, start: Callable[[], Iterator[Entry]], remote: bool) -> None:
        self._start, self._remote = start, remote

    async def __aiter__(self) -> AsyncIterator[Entry]:
        entries = await offload(self._start, remote=self._remote)
        while some := await offload(
            list[Entry], islice(entries, _ENTRIES_AT_ONCE), remote=self._remote
        ):
            for entry in some:
                yield entry

    def __await__(self) -> Generator[Any, None, list[Entry]]:
        async def collect() -> list[Entry]:
            return [entry async for entry in self]

        return collect().__await__()


class _AsyncFile(Generic[FileT]):
    """The base of files for asyncio. Calls that use the position take turns."""

    def __init__(self, file: FileT, engine: Engine) -> None:
        self._file: FileT = file
        self._engine, self._remote = engine, engine.service.remote
        self._place: Place = (object(),)  # Not the file, which a finished turn must not keep alive.

    def _run(self, work: Callable[..., T], *arguments: object) -> Later[T]:
        return offload(work, *arguments, remote=self._remote, places=[self._place])

    async def _end(
        self, end: Callable[[BaseException | None], object], error: BaseException | None
    ) -> None:
        """Closing a writing file publishes it, which takes its turn as any write does."""
        places = {self._place}
        if isinstance(self._file, WriteFile):
            places |= self._engine.order.places(to_key(self._file.name))
        try:
            await offload(end, error, remote=self._remote, places=places)
        except asyncio.CancelledError as cancelled:  # It may have come before the thread began.
            end(cancelled)
            raise

    @property
    def closed(self) -> bool:
        return self._file.closed

    async def tell(self) -> int:
        return await self._run(self._file.tell)

    async def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return await self._run(self._file.seek, offset, whence)

    async def __aenter__(self) -> Self:
        self._file.__enter__()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        file = self._file
        await self._end(lambda e: file.__exit__(None if e is None else type(e), e, None), error)


class AsyncReadFile(_AsyncFile[ReadFile]):
    """A `ReadFile` for asyncio."""

    async def close(self) -> None:
        await self._run(self._file.close)

    async def read(self, size: int | None = -1, /) -> bytes:
        return await self._run(self._file.read, size)

    def readinto(self, out: object, /, *, stream: object = None) -> Later[int]:
        return self._run(self._file.readinto, borrow(out, writable=True, stream=stream).marked())

    def read_array(
        self, size: int | None = -1, *, dtype: Any = "uint8", device: str | None = None
    ) -> Later[Array]:
        target = self._engine.allocator(device)
        return self._run(partial(self._file.read_array, size, dtype=dtype, device=target))

    def read_ranges(
        self,
        offsets: ArrayLike,
        sizes: ArrayLike,
        *,
        out: object = None,
        device: str | None = None,
        stream: object = None,
    ) -> Later[Array]:
        target = self._engine.target(out, device, stream).marked()
        handle = self._file.raw.handle
        return offload(read_ranges, handle, offsets, sizes, target, out, remote=self._remote)


class AsyncWriteFile(_AsyncFile[WriteFile]):
    """A `WriteFile` for asyncio."""

    def write(self, data: object, /, *, stream: object = None) -> Later[int]:
        return self._run(self._file.write, borrow(data, writable=False, stream=stream).marked())

    async def flush(self) -> None:
        await self._run(self._file.flush)

    async def close(self) -> None:
        await self._end(self._file.close_during, sys.exception())
