"""The real package's files: a reader that fills any memory, and a writer for a store's file."""

from __future__ import annotations

from typing import Any, ClassVar, cast

import opendal

from gds_store.raw.services import Writer

from ._guard import Guard
from ._staging import fill
from .file import AsyncFile, File, to_fill


class ForeignFile(File):
    def __init__(self, real: opendal.file.File, guard: Guard) -> None:
        self._guard = guard
        self._real: opendal.file.File | None = real

    @property
    def closed(self) -> bool:
        return self._real is None

    def close(self) -> None:
        self._real = None

    def readable(self) -> bool:
        return not self.closed

    def read(self, size: int | None = None) -> bytes:
        return cast(bytes, self._call("read", _count(size)))

    def readline(self, size: int | None = None) -> bytes:
        return cast(bytes, self._call("readline", _count(size)))

    def readinto(self, buffer: Any) -> int:
        if self.closed:
            return super().readinto(buffer)
        if isinstance(buffer, bytearray | memoryview) and memoryview(buffer).format == "B":
            return cast(int, self._call("readinto", buffer))
        return fill(to_fill(buffer), self.read)

    def seek(self, pos: int, whence: int = 0) -> int:
        return cast(int, self._call("seek", pos, whence))

    def tell(self) -> int:
        return cast(int, self._call("tell"))

    def _call(self, verb: str, *arguments: object) -> Any:
        if self._real is None:
            raise self._not_open_for("reading")
        with self._guard:
            return getattr(self._real, verb)(*arguments)


class AsyncForeignFile(AsyncFile):
    _ONCE_CLOSED: ClassVar[dict[str, bool]] = {
        **dict.fromkeys(("readable", "seekable", "writable"), False),
        "closed": True,
    }

    def __init__(self, real: opendal.file.AsyncFile, guard: Guard) -> None:
        super().__init__()
        self._guard = guard
        self._real: Any = real

    async def _call(self, verb: str, *arguments: Any) -> Any:
        if verb in ("_close_during", "_end"):
            self._real = None
            return None
        if (real := self._real) is None:
            if verb not in self._ONCE_CLOSED:
                raise OSError("I/O operation failed on closed file.")
            return self._ONCE_CLOSED[verb]
        with self._guard:
            match verb:
                case "closed":
                    return False
                case "read":
                    return await real.read(_count(*arguments))
                case "_write":
                    raise OSError("I/O operation failed for writing on read only file.")
            return await getattr(real, verb)(*arguments)


class ForeignWriter(Writer):
    """A real writer has no abort: to discard it is to drop it unclosed."""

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


def _count(size: int | None) -> int | None:
    return None if size is None or size < 0 else size
