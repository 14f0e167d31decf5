"""A file that is open for reading."""

from __future__ import annotations

import io
import operator
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from gds_store.errors import Changed
from gds_store.memory.allocators import Allocator, Array
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import Memory
from gds_store.paths import StrPath
from gds_store.services.metadata import Version
from gds_store.store.base import StoreBase
from gds_store.store.handle import Handle
from gds_store.store.raw_file import RawFile
from gds_store.store.read_ahead import ReadAhead

_BUFFER_BYTES = 64 << 10
_NO_AHEAD = ReadAhead(0, 0)  # It never holds a window, so all local files share it.


class _OwnFile(RawFile):
    """A file that closes its handle."""

    @property
    def name(self) -> str:
        return self.handle.path

    def read_at(self, offset: int, nbytes: int, target: Allocator | Memory | None) -> Array:
        try:
            return super().read_at(offset, nbytes, target)
        finally:
            self.failure = None  # Its traceback would keep the caller's arrays alive.

    def close(self) -> None:
        super().close()
        self.ahead.clear()
        self.handle.close()


class ReadFile(io.BufferedReader):
    """One version of an object, whatever replaces it meanwhile. Reads stop at its end."""

    raw: RawFile

    def __init__(
        self,
        store: StoreBase,
        path: StrPath,
        ahead: ReadAhead | None = None,
        buffer_bytes: int = _BUFFER_BYTES,
    ) -> None:
        self._handle = handle = Handle(store, path)
        self._reopen: Callable[[], ReadFile] = partial(ReadFile, handle.store, path)
        self._position_lock = threading.RLock()
        if store.remote:
            super().__init__(_OwnFile(handle, ahead=ahead or ReadAhead()), buffer_bytes)
        else:
            super().__init__(_OwnFile(handle, ahead=_NO_AHEAD), min(buffer_bytes, handle.size or 1))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """The copy opens the path anew, at the same position, if it is still this version."""
        self._handle.verify()
        return _resumed, (self._reopen, self._handle.version, self.tell())

    def read1(self, size: int = -1, /) -> bytes:
        # A text file reads by this, and the inherited one would pass by an empty buffer.
        return self.read(_BUFFER_BYTES if size < 0 else size)

    def read(self, size: int | None = -1, /) -> bytes:
        with self._position_lock:
            if size is None or not 0 <= size <= _BUFFER_BYTES:
                size = self._clamp(size)
            position = self.tell()
            try:
                return super().read(size)
            except BaseException:
                with suppress(ValueError):  # It was closed meanwhile.
                    self.seek(position)  # `io` has dropped what it had gathered.
                raise

    def readinto(self, out: Any, /, *, stream: object = None) -> int:
        """Fill host or device memory as far as the file goes, and return the count of bytes."""
        memory = borrow(out, writable=True, stream=stream)
        with self._position_lock:
            nbytes = self._clamp(memory.nbytes)
            self._advance(nbytes, memory.window(0, nbytes))
            return nbytes

    def read_array(
        self, size: int | None = -1, *, dtype: Any = "uint8", device: Any = None
    ) -> Array:
        """Read `size` bytes, or as many as are left, as a one-dimensional array.

        Raises:
            ValueError: They are no whole number of items. The position has not moved.
        """
        # asyncio's file binds the stream on its caller's thread, and gives the allocator.
        target = device if isinstance(device, Allocator) else self._handle.store.allocator(device)
        dtype = target.dtype(dtype)
        with self._position_lock:
            nbytes = self._clamp(size)
            if nbytes % dtype.itemsize:
                raise ValueError(f"{nbytes} bytes are not a whole number of {dtype} items")
            return target.finish(self._advance(nbytes, target), dtype)

    def read_ranges(
        self,
        offsets: ArrayLike,
        sizes: ArrayLike,
        *,
        out: object = None,
        device: str | None = None,
        stream: object = None,
    ) -> Array:
        """As `Store.read_ranges`. The position plays no part, so threads may call it at once."""
        target = self._handle.store.engine.target(out, device, stream)
        return read_ranges(self._handle, offsets, sizes, target, out)

    def _clamp(self, size: int | None) -> int:
        left = max(self.raw.size - self.tell(), 0)
        return left if size is None or operator.index(size) < 0 else min(operator.index(size), left)

    def _advance(self, nbytes: int, target: Allocator | Memory) -> Array:
        position = self.tell()
        array = self.raw.read_at(min(position, self.raw.size), nbytes, target)
        self.seek(position + nbytes)
        return array


def read_ranges(
    handle: Handle, offsets: ArrayLike, sizes: ArrayLike, target: Allocator | Memory, out: object
) -> Array:
    """Returns `out`, if that is what the target stands for."""
    array = handle.read_ranges(offsets, sizes, target)
    return target.finish(array) if isinstance(target, Allocator) else out


def _resumed(reopen: Callable[[], ReadFile], version: Version, position: int) -> ReadFile:
    if (file := reopen()).raw.handle.version[:2] != version[:2]:
        file.close()
        cause = "it was replaced after the file was pickled"
        raise Changed(cause, operation="open", path=file.name)
    file.seek(position)
    return file
