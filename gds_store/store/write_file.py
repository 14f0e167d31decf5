"""A file that is open for writing."""

from __future__ import annotations

import atexit
import io
import logging
import os
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from time import perf_counter
from typing import Any

from gds_store.errors import Operation, StorageFailure
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import HostRegion, Memory
from gds_store.paths import StrPath, to_file_key
from gds_store.services.contract import Writer
from gds_store.store.base import StoreBase

_BUFFER_BYTES = 1 << 20

log = logging.getLogger("gds_store")


class WriteFile(io.BufferedIOBase):
    """A new version of an object, which `close` publishes, durably.

    It is discarded instead if a write failed, if its own `with` block raised, or if it is dropped
    unclosed. In mode "ab" there is nothing to discard: the bytes go to the object.
    """

    def __init__(self, store: StoreBase, path: StrPath, mode: str) -> None:
        self.name = os.fspath(path)
        self.mode = mode
        self._engine = engine = store._engine
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._pending = bytearray()
        self._offset = 0
        self._failure: str | None = None
        self._spared = False
        self._writer: Writer | None = None
        self._handling = id(sys.exception())
        self._key = key = to_file_key(path)
        if mode == "ab":
            engine.pending.wait([key])
            self._writer, self._offset = engine.service.appender(key)
            _appending.add(self)
        else:
            self._writer = engine.service.writer(
                key, if_not_exists=mode == "xb", durable=True, nbytes=None
            )

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        with self._lock:
            self._usable_writer()
            return self._offset + len(self._pending)

    def write(self, data: Any, /, *, stream: object = None) -> int:
        """Write all of an array, or a list of arrays, from host or device memory."""
        memory = borrow(data, writable=False, stream=stream)
        with self._lock:
            self._usable_writer()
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
        if self._spared:
            self._spared = False
            return
        if (
            self._writer
            and self.mode != "ab"
            and id(sys.exception()) not in (self._handling, id(None))
        ):
            log.warning("%r is closed amid an exception, and is published as it is", self.name)
        with self._lock:
            try:
                if self._writer and self._pid == os.getpid():
                    self.flush()
                    self._engine.pending.wait([self._key])
                    with Operation("close", self.name):
                        self._usable_writer().commit()
            finally:
                self._discard()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abandon()

    def __del__(self) -> None:
        try:
            unclosed = self._writer is not None
            lost = (self._offset or self._pending) and self._pid == os.getpid()
            self.abandon()
            if unclosed and self.mode != "ab":
                text = f"{self.name!r} was never closed, and is discarded"
                if lost:  # Python hides a ResourceWarning by default.
                    log.warning(text)
                warnings.warn(text, ResourceWarning, 1)
        except Exception:  # At exit anything may be gone already.
            pass

    def _dealloc_warn(self, wrapper: object) -> None:
        """`io` calls this when a wrapper, such as a text file, is dropped and will close us.

        That `close` does nothing: whoever still holds this file decides what becomes of it.
        """
        self._spared = True

    def descriptor(self) -> int | None:
        """Internal. The local file that takes the bytes, if there is one."""
        return self._usable_writer().descriptor()

    def abandon(self) -> None:
        """Internal. Close it, and publish nothing."""
        if self._pid != os.getpid():  # The lock may belong to a thread that the fork left behind.
            return self._discard()
        with self._lock, suppress(OSError):
            try:
                if self.mode == "ab":
                    self.flush()
            finally:
                self._discard()
        return None

    def _discard(self) -> None:
        writer, self._writer, self._pending = self._writer, None, bytearray()
        super().close()
        if writer:
            writer.close()

    def _usable_writer(self) -> Writer:
        if self._writer is None:
            raise ValueError("the file is closed")
        if self._pid != os.getpid():
            raise ValueError("the file was opened for writing by another process")
        if self._failure:
            cause = f"an earlier write to this file failed ({self._failure})"
            raise StorageFailure(cause, operation="write", path=self.name)
        return self._writer

    def _send(self, data: Memory) -> None:
        started, writer = perf_counter(), self._usable_writer()
        try:
            with Operation("write", self.name):
                choice = self._engine.router.write(writer, self._offset, data)
        except BaseException as error:
            self._failure = getattr(error, "cause", None) or type(error).__name__
            raise
        self._offset += data.nbytes
        self._engine.report(data.nbytes, started, choice)


_appending: weakref.WeakSet[WriteFile] = weakref.WeakSet()


@atexit.register
def _flush_appends() -> None:
    """By the time that Python collects a file left open, it may have torn down our modules."""
    for file in list(_appending):
        if file._pid == os.getpid():
            file.flush()
