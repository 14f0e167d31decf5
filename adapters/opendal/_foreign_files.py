"""The real package's files: its reader for asyncio, and a writer for a store's file."""

from __future__ import annotations

from typing import Any, ClassVar

import opendal

from gds_store.raw.clients import Writer

from ._guard import Guard
from .file import AsyncFile, count


class AsyncForeignFile(AsyncFile):
    """The real package's asynchronous reader, as our `AsyncFile`."""

    _ONCE_CLOSED: ClassVar[dict[str, bool]] = {
        **dict.fromkeys(("readable", "seekable", "writable"), False),
        "closed": True,
    }

    def __init__(self, real: opendal.file.AsyncFile, guard: Guard) -> None:
        super().__init__(real, remote=True)
        self._guard = guard

    async def _call(self, verb: str, *arguments: Any) -> Any:
        if verb in ("_close_during", "_end"):
            self._file = None
            return None
        if (real := self._file) is None:
            if verb not in self._ONCE_CLOSED:
                raise OSError("I/O operation failed on closed file.")
            return self._ONCE_CLOSED[verb]
        with self._guard:
            match verb:
                case "closed":
                    return False
                case "read":
                    return await real.read(count(*arguments))
                case "write":
                    raise OSError("I/O operation failed for writing on read only file.")
            return await getattr(real, verb)(*arguments)


class ForeignWriter(Writer):
    """The real package's writer. It has no abort: to discard it is to drop it unclosed."""

    def __init__(self, real: opendal.file.File, guard: Guard, takes_parts: bool) -> None:
        self._real: Any = real
        self._guard = guard
        self._whole: list[bytes] | None = None if takes_parts else []

    def write(self, data: memoryview) -> None:
        if self._whole is None:
            with self._guard:
                self._real.write(bytes(data))
        else:
            self._whole.append(bytes(data))

    def commit(self) -> None:
        with self._guard:
            if self._whole:
                self._real.write(b"".join(self._whole))
            self._real.close()

    def close(self) -> None:
        self._real = self._whole = None
