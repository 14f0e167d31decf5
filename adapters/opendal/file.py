"""Open files, as `Operator.open` and `AsyncOperator.open` give them."""

from __future__ import annotations

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from types import TracebackType
from typing import Any, Self

from gds_store.raw.memory import Memory, borrow

from ._staging import payload

__all__ = ["AsyncFile", "File"]


class _BadBuffer(OSError, ValueError):
    """OpenDAL's error for a buffer that cannot be filled, and ours."""


def to_fill(buffer: object) -> Memory:
    try:
        return borrow(buffer, writable=True)
    except ValueError as error:
        words = "Buffer is not writable" if "read-only" in str(error) else "Buffer is not usable"
        words = "Buffer is not C contiguous" if "contiguous" in str(error) else words
        raise _BadBuffer(f"{words}: {error}") from None


class File(ABC):
    """A file for reading or for writing. What it is not open for raises `OSError`.

    A writing file is published or discarded as a store's is.
    """

    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @abstractmethod
    def close(self) -> None:
        """Publish what was written."""

    def readable(self) -> bool:
        return False

    def seekable(self) -> bool:
        return self.readable()

    def writable(self) -> bool:
        return False

    def read(self, size: int | None = None) -> bytes:
        """At most `size` bytes, or all that are left."""
        raise self._not_open_for("reading")

    def readline(self, size: int | None = None) -> bytes:
        raise self._not_open_for("reading")

    def readinto(self, buffer: Any) -> int:
        """Read into host or device memory, and return the count of bytes."""
        raise self._not_open_for("reading")

    def seek(self, pos: int, whence: int = 0) -> int:
        raise self._not_open_for("reading")

    def tell(self) -> int:
        raise self._not_open_for("reading")

    def write(self, bs: object) -> int:
        """Write all of an array, or a list of arrays, from host or device memory."""
        return self._write(payload(bs))

    def flush(self) -> None:  # noqa: B027
        """Pass buffered bytes on. Only `close` publishes them."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(exc_type is not None)

    def _write(self, data: bytes | Memory) -> int:
        raise self._not_open_for("writing")

    def _end(self, raised: bool) -> None:
        """End a `with` block."""
        self.close()

    def _close_during(self, error: BaseException | None) -> None:
        self.close()

    def _not_open_for(self, purpose: str) -> OSError:
        state = "closed" if self.closed else "write only" if purpose == "reading" else "read only"
        return OSError(f"I/O operation failed for {purpose} on {state} file.")


class AsyncFile(ABC):
    """A `File` for asyncio. Calls take effect in the order in which they are made."""

    def __init__(self) -> None:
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
        return self._start("_write", payload(bs))

    async def __aenter__(self) -> Self:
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
        if verb == "_write":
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

    @abstractmethod
    async def _call(self, verb: str, *arguments: Any) -> Any:
        """Do what the attribute of `File` with this name does."""
