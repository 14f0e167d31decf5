"""A stretch of an open version as a Python file, for libraries that parse a format."""

from __future__ import annotations

import io
import os
from itertools import pairwise
from typing import Any

from gds_store.errors import FormatError
from gds_store.memory import host
from gds_store.memory.regions import host_memory
from gds_store.ranges import Int64s
from gds_store.store.versions import OpenVersion


class Cursor(io.RawIOBase):
    """One thread at a time.

    Args:
        ahead_bytes: A shorter read fetches so much, as parsers make many tiny ones.
        most_bytes: A longer read is a `FormatError`, since a damaged header has asked for it.
    """

    def __init__(
        self,
        file: OpenVersion,
        start: int = 0,
        size: int | None = None,
        *,
        ahead_bytes: int = 64 << 10,
        most_bytes: int = 1 << 63,
    ) -> None:
        self.file, self.start = file, start
        self.size = file.size - start if size is None else size
        self._ahead_bytes, self._most_bytes = ahead_bytes, most_bytes
        self._position = 0
        self._detour: str | None = None
        self._ahead = 0, b""  # an offset, and the bytes from there on

    def report_as(self, detour: str | None) -> None:
        """`detour` is as for `RawFile.transfer`."""
        if detour != self._detour:
            self._detour, self._ahead = detour, (0, b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self.size)[whence] + offset
        if position < 0:
            raise OSError("an offset lies before the start")
        self._position = position
        return position

    def read(self, nbytes: int | None = -1, /) -> bytes:
        left = max(self.size - self._position, 0)
        if nbytes is None or nbytes < 0:
            nbytes = left
        if nbytes > self._most_bytes:
            cause = f"the directory claims {nbytes} bytes, past the limit of {self._most_bytes}"
            raise FormatError(cause)
        nbytes, (start, ahead) = min(nbytes, left), self._ahead
        if nbytes and not start <= self._position <= start + len(ahead) - nbytes:
            wanted = min(max(nbytes, self._ahead_bytes), self.size)
            # At the end it reaches back, as archives are read from their footers.
            start = min(self._position, self.size - wanted)
            ahead = self.file.read(self.start + start, wanted, self._detour)
            self._ahead = start, ahead if nbytes < self._ahead_bytes else b""
        data = ahead[self._position - start : self._position - start + nbytes]
        self._position += len(data)
        return data

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


def heads(file: OpenVersion, offsets: Int64s, sizes: Int64s) -> list[bytes]:
    """Short ranges, in one transfer."""
    packed = host.empty(int(sizes.sum())).data
    file.read_ranges(offsets, sizes, host_memory(packed))
    return [bytes(packed[a:b]) for a, b in pairwise([0, *sizes.cumsum().tolist()])]
