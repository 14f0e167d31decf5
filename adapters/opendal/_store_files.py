"""Files of the store and of the real package, behind OpenDAL's interface."""

from __future__ import annotations

from collections.abc import Awaitable
from contextlib import AbstractContextManager
from typing import Any, Self, cast

from gds_store import OutOfRange
from gds_store.raw import Moment, ReadFile, WriteFile
from gds_store.raw.memory import Memory
from gds_store.raw.runtime import offload

from ._errors import translating
from ._staging import fill
from .file import AsyncFile, File, to_fill


class Reading(File):
    """A file of the store's or of the real package's, with a context around each of its calls."""

    def __init__(self, file: Any, guard: AbstractContextManager[None] = translating) -> None:
        self._file, self._guard = file, guard

    @property
    def closed(self) -> bool:
        return self._file is None

    def close(self) -> None:
        file, self._file = self._file, None
        if isinstance(file, ReadFile):  # The real one only needs dropping.
            file.close()

    def readable(self) -> bool:
        return not self.closed

    def read(self, size: int | None = None) -> bytes:
        return cast(bytes, self._call("read", count(size)))

    def readline(self, size: int | None = None) -> bytes:
        return cast(bytes, self._call("readline", count(size)))

    def readinto(self, buffer: Any) -> int:
        if self.closed:
            return super().readinto(buffer)
        if isinstance(self._file, ReadFile):
            return cast(int, self._call("readinto", to_fill(buffer)))
        if isinstance(buffer, bytearray | memoryview) and memoryview(buffer).format == "B":
            return cast(int, self._call("readinto", buffer))
        return fill(to_fill(buffer), self.read)

    def seek(self, pos: int, whence: int = 0) -> int:
        return cast(int, self._call("seek", pos, whence))

    def tell(self) -> int:
        return cast(int, self._call("tell"))

    def _call(self, verb: str, *arguments: object) -> Any:
        if (file := self._file) is None:
            raise self._not_open_for("reading")
        with self._guard:
            return getattr(file, verb)(*arguments)


def narrowed(file: ReadFile, offset: int, size: int | None) -> ReadFile:
    """A new file, in which a range of the object looks like all of it."""
    length = file.raw.size
    if size and offset + size > length:
        file.close()
        raise OutOfRange(f"the file has {length} bytes", operation="open", path=file.name)
    file.raw.start = min(offset, length)
    file.raw.size = length - file.raw.start if size is None else size
    return file


def count(size: int | None) -> int | None:
    return None if size is None or size < 0 else size


class Writing(File):
    """A writing file of the store's, as OpenDAL's `File`."""

    def __init__(self, file: WriteFile) -> None:
        self._file = file

    @property
    def closed(self) -> bool:
        return self._file.closed

    def close(self) -> None:
        with translating:
            self._file.close()

    def writable(self) -> bool:
        return not self.closed

    def flush(self) -> None:
        with translating:
            self._file.flush()

    def _write(self, data: bytes | Memory) -> int:
        if self.closed:
            raise self._not_open_for("writing")
        with translating:
            return self._file.write(data)

    def __enter__(self) -> Self:
        self._file.__enter__()
        return self

    def _end(self, raised: bool) -> None:
        with translating:
            self._file.__exit__(Exception if raised else None)

    def _close_during(self, error: BaseException | None) -> None:
        with translating:
            self._file.close_during(error)

    def opened_at(self, moment: Moment) -> None:
        """It was opened for a caller on another thread."""
        self._file.opened = moment


class Threaded(AsyncFile):
    """A `File` for asyncio, whose calls run on threads."""

    def __init__(self, file: File, remote: bool) -> None:
        super().__init__()
        self._file, self._remote = file, remote

    async def __aenter__(self) -> Self:
        self._file.__enter__()
        return self

    async def _call(self, verb: str, *arguments: Any) -> Any:
        found = getattr(self._file, verb)
        return await offload(found, *arguments, remote=self._remote) if callable(found) else found


async def threaded(started: Awaitable[File], opened: Moment, *, remote: bool) -> Threaded:
    file = await started
    if isinstance(file, Writing):
        file.opened_at(opened)
    return Threaded(file, remote)
