"""A file that is open for writing."""

from __future__ import annotations

import atexit
import io
import logging
import operator
import os
import sys
import threading
import weakref
from contextlib import suppress
from time import perf_counter
from typing import Any, Self

from gds_store.errors import Operation, StorageFailure, StoreError
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import HostRegion, Memory
from gds_store.paths import StrPath, to_file_key
from gds_store.runtime.process import Process
from gds_store.services.contract import Writer
from gds_store.store import endings
from gds_store.store.base import StoreBase
from gds_store.store.new_version import NewVersion

_BUFFER_BYTES = 1 << 20

log = logging.getLogger("gds_store")


class WriteFile(io.BufferedIOBase):
    """A new version of an object, published durably when it is closed, or dropped after a write.

    It is discarded if a write failed, or if its own `with` block raised. A close during any other
    exception that began since it was opened replaces nothing: if the object exists, the bytes go
    to NAME.partial. In mode "ab" the bytes go to the object as they are flushed.
    """

    _version: NewVersion | None = None

    def __init__(
        self,
        store: StoreBase,
        path: StrPath,
        mode: str,
        writer: Writer | None = None,
        *,
        nbytes: int | None = None,
    ) -> None:
        self.name = os.fspath(path)
        self.mode = mode
        self.opened = endings.Moment()
        self._engine = engine = store.engine
        self._lock = threading.RLock()
        self._process = Process()
        self._pending = bytearray()
        self._offset = 0
        self._failure: str | None = None
        self._written = self._entered = self._spared = self._dropped = False
        key = engine.tree.checked(to_file_key(path))
        engine.order.wait(key)
        if writer is None and mode == "ab":
            writer, self._offset = engine.service.appender(key)
        elif writer is None:
            exclusive = mode.startswith("x")
            writer = engine.service.writer(
                key, if_not_exists=exclusive, durable=True, nbytes=nbytes
            )
        self._version = NewVersion(engine, key, writer)
        _unclosed[self] = self._version

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        # A text file asks where it begins only if it can seek, and else repeats a byte order mark.
        return self.mode == "ab" or self.descriptor() is not None

    def tell(self) -> int:
        with self._lock:
            self._usable()
            return self._offset + len(self._pending)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        """Only a local file can seek. In mode "ab" a file stays at its end."""
        with self._lock:
            if self.mode == "ab" and (offset, whence) in ((0, os.SEEK_CUR), (0, os.SEEK_END)):
                return self.tell()
            self._flushed_draft("seek")
            origins = {
                os.SEEK_SET: 0,
                os.SEEK_CUR: self._offset,
                os.SEEK_END: self._usable().nbytes,
            }
            if whence not in origins:
                raise ValueError(f"whence must be 0, 1 or 2, not {whence}")
            if (position := origins[whence] + operator.index(offset)) < 0:
                raise ValueError(f"cannot seek to {position}, before the start")
            self._offset = position
            return position

    def truncate(self, size: int | None = None, /) -> int:
        with self._lock:
            fd = self._flushed_draft("truncate")
            size = self._offset if size is None else operator.index(size)
            with Operation("truncate", self.name):
                os.ftruncate(fd, size)
            self._usable().nbytes, self._written = size, True
            return size

    def read(self, size: int | None = -1, /) -> bytes:
        """Read back what a local file has been given, as HDF5 does while it writes."""
        with self._lock:
            fd = self._flushed_draft("read")
            left = max(self._usable().nbytes - self._offset, 0)
            left = left if size is None or size < 0 else min(size, left)
            pieces = []
            with Operation("read", self.name):
                while left and (piece := os.pread(fd, left, self._offset)):
                    pieces.append(piece)
                    self._offset, left = self._offset + len(piece), left - len(piece)
            return b"".join(pieces)

    read1 = read

    def write(self, data: Any, /, *, stream: object = None) -> int:
        """Write all of an array, or a list of arrays, from host or device memory."""
        memory = borrow(data, writable=False, stream=stream)
        with self._lock:
            self._usable()
            self._written = True
            hosts = [region for region in memory.regions if isinstance(region, HostRegion)]
            if memory.nbytes < _BUFFER_BYTES and len(hosts) == len(memory.regions):
                memory.wait()
                for view in (view for region in hosts for view in region.views):
                    self._pending += view
                if len(self._pending) >= _BUFFER_BYTES:
                    self.flush()
            else:
                self.flush()
                self._send(memory)
            return memory.nbytes

    def flush(self) -> None:
        with self._lock:
            if self._pending:
                pending, self._pending = self._pending, bytearray()
                self._send(borrow(pending, writable=False))

    def close(self) -> None:
        self.close_during(sys.exception())

    def close_during(self, error: BaseException | None) -> None:
        """`close`, for a caller that is handling `error`, maybe on another thread."""
        spared, self._spared = self._spared or self._dropped, False
        error = self.opened.later(error)
        # Within its own `with`, the end of that block tells whether the exception mattered.
        if not spared and not (error and self._entered):
            self._finish(error)

    def __enter__(self) -> Self:
        self._entered = True
        return super().__enter__()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self._finish(None)
        else:
            self.abandon()

    def __del__(self) -> None:
        if self._version is None:
            return
        self._dropped = True
        with suppress(Exception):  # At exit anything may be gone already.
            if self in _unclosed or sys.is_finalizing():
                self.drop()
            else:  # It is in a cycle, whose weak references go first. A wrapper may yet flush.
                endings.after_collection(self.drop)

    def _dealloc_warn(self, wrapper: object) -> None:
        """`io` calls this when a wrapper, such as a text file, is dropped and will close us.

        That `close` does nothing: whoever still holds this file decides what becomes of it.
        """
        self._spared = True

    def descriptor(self) -> int | None:
        """The descriptor of the local file that takes the bytes, if there is one."""
        return self._usable().writer.descriptor()

    def abandon(self) -> None:
        """Close it, and publish nothing."""
        if not self._process.is_current:  # The lock may belong to a thread that is gone.
            return self._discard()
        with self._lock, suppress(OSError):
            try:
                if self.mode == "ab":
                    self.flush()
            finally:
                self._discard()
        return None

    def drop(self, error: BaseException | None = None) -> None:
        """End a file that was never closed. Nobody could take an error: it is logged."""
        try:
            if self._written and not self._entered and self._process.is_current:
                later = self.opened.later
                self._finish(error or later(sys.exception()) or later(endings.uncaught()))
            else:
                self.abandon()
        except (StoreError, OSError) as failure:
            log.error("%r was never closed, and could not be published: %s", self.name, failure)

    def drop_at_exit(self) -> None:
        """`drop`, once the text files and archives around it have been closed."""
        if self._version and self._process.is_current:
            self._dropped = True
            if self.opened.thread.daemon and self.opened.thread.is_alive():
                self.drop(SystemExit())  # The thread is cut off wherever it is.
            else:
                endings.close_wrappers(self)
                self.drop()

    def _finish(self, error: BaseException | None) -> None:
        with self._lock:
            try:
                if self._version and self._process.is_current:
                    self.flush()
                    with Operation("close", self.name):
                        self._publish(self._usable(), None if self.mode == "ab" else error)
            finally:
                self._discard()

    def _publish(self, version: NewVersion, error: BaseException | None) -> None:
        version.publish(error)

    def _discard(self) -> None:
        version, self._version, self._pending = self._version, None, bytearray()
        _unclosed.pop(self, None)
        super().close()
        if version:
            version.close()

    def _usable(self) -> NewVersion:
        if self._version is None:
            raise ValueError("the file is closed")
        if not self._process.is_current:
            raise ValueError("the file was opened for writing by another process")
        if self._failure:
            cause = f"an earlier write to this file failed ({self._failure})"
            raise StorageFailure(cause, operation="write", path=self.name)
        return self._version

    def _flushed_draft(self, verb: str) -> int:
        if (fd := self.descriptor()) is None:
            raise io.UnsupportedOperation(
                f"cannot {verb} {self.name!r}, which is written in order: it is not a local file, "
                "or is appended to"
            )
        self.flush()
        return fd

    def _send(self, data: Memory) -> None:
        started, version = perf_counter(), self._usable()
        may_divert = not self._entered and self.mode != "ab"
        try:
            with Operation("write", self.name):
                choice = version.write(self._offset, data, may_divert=may_divert)
        except BaseException as error:
            self._failure = getattr(error, "cause", None) or type(error).__name__
            raise
        self._offset += data.nbytes
        self._engine.report(data.nbytes, started, choice)


# It holds each version, whose descriptor would else be finalized with a cycle that has its file.
_unclosed: weakref.WeakKeyDictionary[WriteFile, NewVersion] = weakref.WeakKeyDictionary()


@atexit.register
def _drop_unclosed() -> None:
    """By the time that Python collects a file left open, it may have torn down our modules."""
    for file in list(_unclosed):
        file.drop_at_exit()
