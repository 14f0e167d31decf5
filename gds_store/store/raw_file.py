"""A handle as a Python file, for `Store.open` and for the libraries that parse a format."""

from __future__ import annotations

import io
import os
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from typing import Any

from gds_store.memory import host
from gds_store.memory.allocators import BYTES, NUMPY, Allocator, Array
from gds_store.memory.regions import Memory, host_memory
from gds_store.store.handle import Handle
from gds_store.store.read_ahead import ReadAhead

# A longer read for a GPU is better off in the ring than in the read-ahead.
_AHEAD_FOR_GPU_BYTES = 1 << 20
_NOTHING = host.empty(0)


class RawFile(io.RawIOBase):
    """All of a handle, or `size` bytes from `start`, as a file for one thread at a time.

    Closing it leaves the handle open.

    Args:
        ahead: What to fetch for a short read, as parsers make many: so many bytes, or a policy.
        held: Ranges that have been fetched already, as pairs of an offset in the object and bytes.

    Attributes:
        failure: The first error of a read. A library may hide it, or blame the file for it.
    """

    mode = "rb"
    failure: BaseException | None = None

    def __init__(
        self,
        handle: Handle,
        start: int = 0,
        size: int | None = None,
        *,
        ahead: ReadAhead | int = 64 << 10,
        held: Iterable[tuple[int, host.Bytes]] = (),
    ) -> None:
        self.handle, self.start = handle, start
        self.size = handle.size - start if size is None else size
        self.ahead = ReadAhead(ahead, ahead) if isinstance(ahead, int) else ahead
        self.held = sorted(held, key=itemgetter(0)) if held else []
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise ValueError(f"whence must be 0, 1 or 2, not {whence}")
        position = (0, self._position, self.size)[whence] + offset
        if position < 0:
            # It is a ValueError, as of BytesIO, and an OSError, which zipfile counts on.
            raise io.UnsupportedOperation(f"cannot seek to {position}, before the start")
        self._position = position
        return position

    def read(self, nbytes: int | None = -1, /) -> bytes:
        start, window = self.ahead.latest
        if nbytes and 0 <= (at := self._position - start) < at + nbytes <= len(window):
            self._position += nbytes
            return window[at : at + nbytes].tobytes()
        data: bytes = self._advance(nbytes, BYTES)
        return data

    def read_buffer(self, nbytes: int) -> host.Bytes:
        """As `read`, but with no copy of bytes that are at hand. pyarrow prefers it."""
        start, window = self.ahead.latest
        if 0 <= (at := self._position - start) < at + nbytes <= len(window):
            self._position += nbytes
            return window[at : at + nbytes]
        data: host.Bytes = self._advance(nbytes, None)
        return data

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")[: max(self.size - self._position, 0)]
        if view:
            self._advance(len(view), host_memory(view))
        return len(view)

    def read_at(self, offset: int, nbytes: int, target: Allocator | Memory | None) -> Array:
        """As `Handle.read_as`. Without a target the result is NumPy's, and may be a view."""
        try:
            data = self._at_hand(offset, nbytes, target)
            if data is None:
                return self._fetch(self.handle, offset, nbytes, NUMPY if target is None else target)
        except BaseException as error:
            self.failure = self.failure or error
            raise
        if target is None or target is BYTES:
            return data if target is None else data.tobytes()
        own = data if isinstance(target, Memory) else data.copy()
        return target.take(own, self.handle.store.settings.tuning.staging_bytes)

    def read_through(self, handle: Handle) -> None:
        """Go on with a variant of the handle, whose transfers then tell of all further bytes."""
        if handle.staging != self.handle.staging:
            self.ahead.clear()
        self.handle = handle

    def known(self, offset: int) -> host.Bytes:
        """As many bytes from there on as one of the held ranges has."""
        if index := bisect_right(self.held, self.start + offset, key=itemgetter(0)):
            first, data = self.held[index - 1]
            return data[self.start + offset - first :]
        return _NOTHING

    def _advance(self, nbytes: int | None, target: Allocator | Memory | None) -> Array:
        left = max(self.size - self._position, 0)
        nbytes = left if nbytes is None or nbytes < 0 else min(nbytes, left)
        if not nbytes:
            return _NOTHING if target is None else b""
        array = self.read_at(self._position, nbytes, target)
        self._position += nbytes
        return array

    def _at_hand(
        self, offset: int, nbytes: int, target: Allocator | Memory | None
    ) -> host.Bytes | None:
        """From the held ranges or through the read-ahead, or None to read straight into place."""
        handle = self.handle
        if not (nbytes and (self.held or self.ahead.most_bytes)):
            return None
        if isinstance(target, Memory) and len(target.regions) > 1:
            return None
        if target is not None and target.gpu:
            if nbytes >= _AHEAD_FOR_GPU_BYTES or handle.requires_gds:
                return None
            handle = handle.via_host("a short read goes through the read-ahead")
        if self.held and len(data := self.known(offset)) >= nbytes:
            return data[:nbytes]
        return self.ahead.read(offset, nbytes, self.size, partial(self._fetch, handle))

    def _fetch(
        self, handle: Handle, offset: int, nbytes: int, target: Allocator | Memory = NUMPY
    ) -> Array:
        return handle.read_as(target, self.start + offset, nbytes)
