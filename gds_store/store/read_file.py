"""A file that is open for reading."""

from __future__ import annotations

import io
import operator
import os
import threading
from contextlib import suppress
from time import perf_counter
from typing import Any

from numpy.typing import ArrayLike

from gds_store.errors import Changed, Operation
from gds_store.memory.allocators import NUMPY, Allocator, Array
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import Memory, host_memory
from gds_store.paths import StrPath, to_readable_key
from gds_store.ranges import Ranges, ranges_within
from gds_store.routes.choice import HOST, Choice, OnHost
from gds_store.services.fs.reader import GROWING
from gds_store.store.base import StoreBase
from gds_store.store.read_ahead import ReadAhead

_BUFFER_BYTES = 64 << 10
# A longer read for a GPU is better off in the ring than in the read-ahead.
_AHEAD_FOR_GPU_BYTES = 1 << 20


class RawFile(io.RawIOBase):
    """The unbuffered file. Its reader outlives `close` until the reads under way are over."""

    mode = "rb"

    def __init__(self, store: StoreBase, path: StrPath, ahead: ReadAhead | None = None) -> None:
        self.name = os.fspath(path)
        self._ahead = ahead
        self._engine = engine = store._engine
        self._position = 0
        self._users = 1
        self.went_by_cufile = False
        self._lock = threading.Lock()
        self._reader = engine.service.reader(to_readable_key(path))
        self.size = self._reader.size

    @property
    def inode(self) -> str | None:
        """Of a local file in a store that is `growing`."""
        tag = self._reader.version_tag()
        return tag if tag and tag.startswith(GROWING) else None

    def catch_up(self) -> None:
        """Have `size` count what has been appended to such a file, whatever its name is now."""
        with Operation("read", self.name):
            self._reader.catch_up()
        self.size = self._reader.size

    def transfer(
        self, ranges: Ranges, target: Allocator | Memory, detour: str | None = None
    ) -> Array:
        """`detour` says why bytes that are meant for a GPU are read into host memory first."""
        started = perf_counter()
        with self._lock:
            if self.closed:
                raise ValueError("the file is closed")
            self._users += 1
        try:
            with Operation("read", self.name):
                nbytes, array, choice = self._engine.fill(self._reader, ranges, target)
        finally:
            self._leave()
        self.went_by_cufile |= choice.route == "cufile"
        if detour:
            route = "host" if isinstance(detour, OnHost) else "bounce"
            choice = Choice(route, detour + choice.reason.removeprefix(HOST.reason))
        self._engine.report(nbytes, started, choice)
        return array

    def read_at(self, offset: int, nbytes: int, target: Allocator | Memory) -> Array:
        """As `transfer`, through the read-ahead if there is one. One thread at a time."""
        ahead, settings = self._ahead, self._engine.settings
        simple = not isinstance(target, Memory) or len(target.regions) == 1
        if target.gpu and (nbytes >= _AHEAD_FOR_GPU_BYTES or settings.gds == "require"):
            simple = False
        if ahead and nbytes and simple:
            detour = "a short read goes through the read-ahead" if target.gpu else None
            data = ahead.read(
                offset, nbytes, self.size, lambda *at: self.transfer(Ranges.one(*at), NUMPY, detour)
            )
            if data is not None:
                own = data if isinstance(target, Memory) else data.copy()
                return target.take(own, settings.tuning.staging_bytes)
        return self.transfer(Ranges.one(offset, nbytes), target)

    def stamp(self) -> tuple[int, str | None]:
        """What tells this version from others, as far as the service can."""
        with Operation("read", self.name):
            self._reader.verify()
            return self.size, self._reader.version_tag()

    def _leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._reader.close()

    def close(self) -> None:
        was_open = not self.closed and hasattr(self, "_reader")
        super().close()
        self._ahead = None
        if was_open:
            self._leave()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise ValueError(f"whence must be 0, 1 or 2, not {whence}")
        position = (0, self._position, self.size)[whence] + offset
        if position < 0:
            raise ValueError(f"cannot seek to {position}, before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self.size - self._position, 0)]
        if view:
            self.read_at(self._position, len(view), host_memory(view))
            self._position += len(view)
        return len(view)


class ReadFile(io.BufferedReader):
    """One version of an object, whatever replaces it meanwhile. Reads stop at its end."""

    def __init__(self, store: StoreBase, path: StrPath) -> None:
        self._engine = store._engine
        self._version = RawFile(store, path, self._read_ahead())
        self._position_lock = threading.RLock()
        super().__init__(self._version, _BUFFER_BYTES)

    def _read_ahead(self) -> ReadAhead | None:
        return ReadAhead() if self._engine.service.remote else None

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """The copy opens the path anew, at the same position, if it is still this version."""
        store = StoreBase()
        store._open_engine = self._engine
        return _reopened, (store, self._version.name, self._version.stamp(), self.tell())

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
            self._advance(nbytes, memory.prefix(nbytes))
            return nbytes

    def read_array(
        self, size: int | None = -1, *, dtype: Any = "uint8", device: str | None = None
    ) -> Array:
        """Read `size` bytes, or as many as are left, as a one-dimensional array.

        Raises:
            ValueError: They are no whole number of items. The position has not moved.
        """
        return self._read_array(size, dtype, self._engine.allocator(device))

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
        return self._read_ranges(offsets, sizes, self._engine.target(out, device, stream), out)

    def _clamp(self, size: int | None) -> int:
        left = max(self._version.size - self.tell(), 0)
        return left if size is None or operator.index(size) < 0 else min(operator.index(size), left)

    def _advance(self, nbytes: int, target: Allocator | Memory) -> Array:
        position = self.tell()
        array = self._version.read_at(min(position, self._version.size), nbytes, target)
        self.seek(position + nbytes)
        return array

    def _read_array(self, size: int | None, dtype: Any, target: Allocator) -> Array:
        dtype = target.dtype(dtype)
        with self._position_lock:
            nbytes = self._clamp(size)
            if nbytes % dtype.itemsize:
                raise ValueError(f"{nbytes} bytes are not a whole number of {dtype} items")
            return target.finish(self._advance(nbytes, target), dtype)

    def _read_ranges(
        self, offsets: ArrayLike, sizes: ArrayLike, target: Allocator | Memory, out: object
    ) -> Array:
        with Operation("read_ranges", self._version.name):
            ranges = ranges_within(self._version.size, offsets, sizes)
        array = self._version.transfer(ranges, target)
        return target.finish(array) if isinstance(target, Allocator) else out


def _reopened(store: StoreBase, path: str, stamp: object, position: int) -> ReadFile:
    with Operation("open", path):
        return resumed(ReadFile(store, path), stamp, position)


def resumed(file: ReadFile, stamp: object, position: int) -> ReadFile:
    """A newly opened file, at the position of a pickled one of the same version."""
    with Operation("open", file._version.name):
        if file._version.stamp() != stamp:
            file.close()
            raise Changed("it was replaced after the file was pickled")
    file.seek(position)
    return file
