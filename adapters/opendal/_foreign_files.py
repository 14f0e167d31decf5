"""The real package's files, which here take any memory and never commit after a failure.

A real writer has no abort: to discard it is to drop it unclosed.
"""

from __future__ import annotations

from typing import Any, ClassVar, cast

import opendal

from gds_store.memory.regions import Memory
from gds_store.store.aio import offload

from ._guard import Guard
from ._staging import fill, pieces
from .file import AsyncFile, File, to_fill

_FAILED = "an earlier write to this file failed, so it is discarded"


class ForeignFile(File):
    def __init__(self, real: opendal.file.File, guard: Guard) -> None:
        self._guard = guard
        self._real: opendal.file.File | None = real
        self._reading = real.readable()
        self._failed = False

    @property
    def closed(self) -> bool:
        return self._real is None

    def close(self) -> None:
        real, self._real = self._real, None
        if real is None or self._reading:
            return
        if self._failed:
            raise OSError(_FAILED)
        with self._guard:
            real.close()

    def readable(self) -> bool:
        return not self.closed and self._reading

    def writable(self) -> bool:
        return not self.closed and not self._reading

    def read(self, size: int | None = None) -> bytes:
        return cast(bytes, self._call("read", _count(size)))

    def readline(self, size: int | None = None) -> bytes:
        return cast(bytes, self._call("readline", _count(size)))

    def readinto(self, buffer: Any) -> int:
        if not self.readable():
            return super().readinto(buffer)
        if isinstance(buffer, bytearray | memoryview) and memoryview(buffer).format == "B":
            return cast(int, self._call("readinto", buffer))
        return fill(to_fill(buffer), self.read)

    def seek(self, pos: int, whence: int = 0) -> int:
        return cast(int, self._call("seek", pos, whence))

    def tell(self) -> int:
        return cast(int, self._call("tell"))

    def flush(self) -> None:
        if self.writable():
            failed, self._failed = self._failed, True
            self._call("flush")
            self._failed = failed

    def _write(self, data: bytes | Memory) -> int:
        if not self.writable():
            raise self._not_open_for("writing")
        if self._failed:
            raise OSError(_FAILED)
        self._failed = True
        nbytes = sum(int(self._call("write", piece)) for piece in pieces(data))
        self._failed = False
        return nbytes

    def _discard(self) -> None:
        self._real = None

    def _call(self, verb: str, *arguments: object) -> Any:
        if self._real is None:
            raise self._not_open_for("reading")
        with self._guard:
            return getattr(self._real, verb)(*arguments)


class AsyncForeignFile(AsyncFile):
    _ONCE_CLOSED: ClassVar[dict[str, bool | None]] = {
        **dict.fromkeys(("readable", "seekable", "writable"), False),
        **dict.fromkeys(("close", "_discard")),
        "closed": True,
    }

    def __init__(self, real: opendal.file.AsyncFile, guard: Guard) -> None:
        super().__init__()
        self._guard = guard
        self._real: Any = real
        self._failed = False

    async def _call(self, verb: str, *arguments: Any) -> Any:
        if (real := self._real) is None:
            if verb not in self._ONCE_CLOSED:
                raise OSError("I/O operation failed on closed file.")
            return self._ONCE_CLOSED[verb]
        if verb in ("close", "_discard"):
            self._real = None
        if verb in ("close", "_write") and self._failed:
            raise OSError(_FAILED)
        with self._guard:
            match verb:
                case "closed":
                    return False
                case "_discard":
                    return None
                case "close":
                    await real.close()
                    return None
                case "read":
                    return await real.read(_count(*arguments))
                case "_write":
                    return await self._write(*arguments)
            return await getattr(real, verb)(*arguments)

    async def _write(self, data: bytes | Memory) -> int:
        try:
            if isinstance(data, bytes):
                return int(await self._real.write(data))
            parts = pieces(data)
            while piece := await offload(next, parts, b""):
                await self._real.write(piece)
        except Exception:
            self._failed = await self._real.writable()
            raise
        return data.nbytes


def _count(size: int | None) -> int | None:
    return None if size is None or size < 0 else size
