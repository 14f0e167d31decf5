"""The store's files, behind OpenDAL's interface."""

from __future__ import annotations

import os
from collections.abc import Awaitable
from typing import Any, Self

from gds_store import OutOfRange
from gds_store.raw import Moment, ReadFile, WriteFile
from gds_store.raw.memory import Memory
from gds_store.raw.runtime import offload

from ._errors import translating
from .file import AsyncFile, File, to_fill


class Reading(File):
    """A range of one version, which looks like a whole file."""

    def __init__(self, file: ReadFile, offset: int, size: int | None) -> None:
        length = file.seek(0, os.SEEK_END)
        if size and offset + size > length:
            file.close()
            raise OutOfRange(f"the file has {length} bytes", operation="open", path=file.name)
        self._file = file
        self._start = file.seek(offset)
        self._size = max(length - offset, 0) if size is None else size

    @property
    def closed(self) -> bool:
        return self._file.closed

    def close(self) -> None:
        self._file.close()

    def readable(self) -> bool:
        return not self.closed

    def read(self, size: int | None = None) -> bytes:
        with translating:
            return self._file.read(self._clamp(size))

    def readline(self, size: int | None = None) -> bytes:
        with translating:
            return self._file.readline(self._clamp(size))

    def readinto(self, buffer: Any) -> int:
        if self.closed:
            return super().readinto(buffer)
        out = to_fill(buffer)
        with translating:
            return self._file.readinto(out.window(0, self._clamp(out.nbytes)))

    def seek(self, pos: int, whence: int = 0) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._size}
        if whence not in origins:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence}")
        if (position := origins[whence] + pos) < 0:
            raise OSError(f"cannot seek to {position}, before the start")
        return self._file.seek(self._start + position) - self._start

    def tell(self) -> int:
        if self.closed:
            raise self._not_open_for("reading")
        return self._file.tell() - self._start

    def _clamp(self, size: int | None) -> int:
        left = max(self._size - self.tell(), 0)
        return left if size is None or size < 0 else min(size, left)


class Writing(File):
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
