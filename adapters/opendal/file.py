"""Open files, as `Operator.open` and `AsyncOperator.open` give them."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self, cast

from gds_store.raw import Memory, borrow, check_cancelled, copy, offload
from gds_store.raw.clients import Moment, ReadFile, WriteFile

from ._errors import translating

__all__ = ["AsyncFile", "File"]

# The real package takes and gives only `bytes` soundly, so other memory is copied in such pieces.
PIECE_BYTES = 8 << 20


class _BadBuffer(OSError, ValueError):
    """OpenDAL's error for a buffer that cannot be filled, and ours."""


def _to_fill(buffer: object) -> Memory:
    try:
        return borrow(buffer, writable=True)
    except ValueError as error:
        words = "Buffer is not writable" if "read-only" in str(error) else "Buffer is not usable"
        words = "Buffer is not C contiguous" if "contiguous" in str(error) else words
        raise _BadBuffer(f"{words}: {error}") from None


def payload(data: object) -> bytes | Memory:
    """What to write. Call it on the thread whose CUDA stream is meant."""
    return data if isinstance(data, bytes) else borrow(data, writable=False)


def count(size: int | None) -> int | None:
    return None if size is None or size < 0 else size


class File:
    """A file for reading or for writing. What it is not open for raises `OSError`.

    It is a store's file, and so is published or discarded as that is, or the real package's reader.
    """

    def __init__(self, file: Any, guard: AbstractContextManager[None] = translating) -> None:
        self._guard = guard
        self._reader = None if isinstance(file, WriteFile) else file
        self._writer = file if isinstance(file, WriteFile) else None

    @property
    def closed(self) -> bool:
        return not (self.readable() or self.writable())

    def close(self) -> None:
        """Publish what was written."""
        self._close_during(sys.exception())

    def readable(self) -> bool:
        return self._reader is not None

    def seekable(self) -> bool:
        return self.readable()

    def writable(self) -> bool:
        return self._writer is not None and not self._writer.closed

    def read(self, size: int | None = None) -> bytes:
        """At most `size` bytes, or all that are left."""
        return cast(bytes, self._reading("read", count(size)))

    def readline(self, size: int | None = None) -> bytes:
        return cast(bytes, self._reading("readline", count(size)))

    def readinto(self, buffer: Any) -> int:
        """Read into host or device memory, and return the count of bytes."""
        if isinstance(self._reader, ReadFile):
            return cast(int, self._reading("readinto", _to_fill(buffer)))
        is_plain = isinstance(buffer, bytearray | memoryview) and memoryview(buffer).format == "B"
        if is_plain or not self.readable():
            return cast(int, self._reading("readinto", buffer))
        out, total = _to_fill(buffer), 0
        while total < out.nbytes and (piece := self.read(min(PIECE_BYTES, out.nbytes - total))):
            copy(borrow(piece, writable=False), out.window(total, len(piece)))
            total += len(piece)
            check_cancelled()
        return total

    def seek(self, pos: int, whence: int = 0) -> int:
        return cast(int, self._reading("seek", pos, whence))

    def tell(self) -> int:
        return cast(int, self._reading("tell"))

    def write(self, bs: object) -> int:
        """Write all of an array, or a list of arrays, from host or device memory."""
        data = payload(bs)
        if self._writer is None or self.closed:
            raise self._not_open_for("writing")
        with translating:
            return self._writer.write(data)

    def flush(self) -> None:
        """Pass buffered bytes on. Only `close` publishes them."""
        if self._writer is not None:
            with translating:
                self._writer.flush()

    def __enter__(self) -> Self:
        if self._writer is not None:
            self._writer.__enter__()
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(exc_type is not None)

    def _end(self, raised: bool) -> None:
        """End a `with` block."""
        if self._writer is None:
            return self.close()
        with translating:
            return self._writer.__exit__(Exception if raised else None)

    def _close_during(self, error: BaseException | None) -> None:
        reader, self._reader = self._reader, None
        if isinstance(reader, ReadFile):  # The real one only needs dropping.
            reader.close()
        elif self._writer is not None:
            with translating:
                self._writer.close_during(error)

    def _reading(self, verb: str, *arguments: object) -> Any:
        if (reader := self._reader) is None:
            raise self._not_open_for("reading")
        with self._guard:
            return getattr(reader, verb)(*arguments)

    def _not_open_for(self, purpose: str) -> OSError:
        state = "closed" if self.closed else "write only" if purpose == "reading" else "read only"
        return OSError(f"I/O operation failed for {purpose} on {state} file.")


class AsyncFile:
    """A `File` for asyncio. Calls take effect in the order in which they are made."""

    def __init__(self, file: Any, remote: bool) -> None:
        self._file, self._remote = file, remote
        self._turn = asyncio.Lock()
        self._writes: set[asyncio.Task[Any]] = set()  # those under way, and those cancelled

    @property
    def closed(self) -> Awaitable[bool]:
        return self._start("closed")

    def close(self) -> Awaitable[None]:
        return self._start("_close_during", sys.exception())

    def readable(self) -> Awaitable[bool]:
        return self._start("readable")

    def seekable(self) -> Awaitable[bool]:
        return self._start("seekable")

    def writable(self) -> Awaitable[bool]:
        return self._start("writable")

    def read(self, size: int | None = None) -> Awaitable[bytes]:
        return self._start("read", size)

    def seek(self, pos: int, whence: int = 0) -> Awaitable[int]:
        return self._start("seek", pos, whence)

    def tell(self) -> Awaitable[int]:
        return self._start("tell")

    def write(self, bs: object) -> Awaitable[int]:
        return self._start("write", payload(bs))

    async def __aenter__(self) -> Self:
        if isinstance(self._file, File):
            self._file.__enter__()
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._start("_end", exc_type is not None)

    def _start(self, verb: str, *arguments: object) -> Awaitable[Any]:
        task = asyncio.get_running_loop().create_task(self._in_turn(verb, arguments))
        if verb == "write":
            self._writes.add(task)
            task.add_done_callback(self._forget_unless_cancelled)
        return task

    def _forget_unless_cancelled(self, write: asyncio.Task[Any]) -> None:
        if not write.cancelled():
            self._writes.discard(write)

    async def _in_turn(self, verb: str, arguments: tuple[object, ...]) -> Any:
        async with self._turn:
            publishes = verb == "_close_during" or (verb, arguments) == ("_end", (False,))
            if publishes and any(write.cancelled() for write in self._writes):
                self._writes.clear()
                await self._call("_end", True)
                raise OSError("a write to this file was cancelled, so it is discarded")
            return await self._call(verb, *arguments)

    async def _call(self, verb: str, *arguments: Any) -> Any:
        """Do what the attribute of `File` with this name does."""
        found = getattr(self._file, verb)
        return await offload(found, *arguments, remote=self._remote) if callable(found) else found


async def threaded(started: Awaitable[Any], opened: Moment, *, remote: bool) -> AsyncFile:
    """A store's file for asyncio. It was opened on another thread, for a caller at `opened`."""
    if isinstance(file := await started, WriteFile):
        file.opened = opened
    return AsyncFile(File(file), remote)
