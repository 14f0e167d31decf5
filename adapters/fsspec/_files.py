"""The store's files, with what fsspec expects of a file on top."""

from __future__ import annotations

import functools
import io
from contextlib import suppress
from typing import Any

from gds_store import Store
from gds_store.errors import Operation
from gds_store.files import ReadFile, WriteFile
from gds_store.plans import Plan, Tuning
from gds_store.services.contract import Writer
from gds_store.services.secrets import redact
from gds_store.store.read_ahead import ReadAhead
from gds_store.store.read_file import resumed

_AFTER_JUMP_BYTES = 4 << 20


class ReadingFile(ReadFile):
    """A pickled copy opens the path anew, at the same position, if it is still this version."""

    def __init__(
        self,
        store: Store,
        key: str,
        fs: Any,
        path: str,
        block_bytes: int | None,
        adapts: bool = False,
    ) -> None:
        """It reads `block_bytes` ahead; if it `adapts`, less after a jump."""
        self.blocksize, self._adapts = block_bytes or io.DEFAULT_BUFFER_SIZE, adapts
        if store.remote and self.blocksize > _AFTER_JUMP_BYTES:
            request_bytes = self.blocksize + -self.blocksize % _AFTER_JUMP_BYTES
            store = store.variant(
                tuning=store.settings.tuning._replace(request_bytes=request_bytes)
            )
        self._remote = store.remote
        with Operation("open", key):
            super().__init__(store, key)
        self.fs, self.path, self.size = fs, path, self._version.size
        self._version.name = redact(path)
        if block_bytes:
            most_bytes = io.DEFAULT_BUFFER_SIZE if store.remote else self.size
            io.BufferedReader.__init__(self, self._version, max(1, min(block_bytes, most_bytes)))

    def _read_ahead(self) -> ReadAhead | None:
        block = self.blocksize
        least = min(block, _AFTER_JUMP_BYTES) if self._adapts else block
        return ReadAhead(least, block, block) if self._remote else None

    @functools.cached_property
    def details(self) -> dict[str, Any]:
        """What the filesystem says of the path, with the size of the version that is open."""
        found: dict[str, Any] = {}
        with suppress(OSError):
            found = self.fs.info(self.path)
        return found | {"name": self.path, "type": "file", "size": self.size}

    def info(self) -> dict[str, Any]:
        return self.details

    def __reduce__(self) -> tuple[Any, ...]:
        block_bytes = None if self._adapts else self.blocksize
        return _reopen, (self.fs, self.path, block_bytes, self._version.stamp(), self.tell())

    # `io` has one of these that refuses.
    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.__reduce__()


def _reopen(fs: Any, path: str, block_bytes: int | None, stamp: object, position: int) -> ReadFile:
    return resumed(fs.open(path, "rb", block_size=block_bytes), stamp, position)


class WritingFile(WriteFile):
    """Without `autocommit`, `close` completes it and `commit` publishes it."""

    def __init__(
        self, store: Store, key: str, fs: Any, path: str, mode: str, autocommit: bool
    ) -> None:
        with Operation("open", key):
            super().__init__(store, key, mode)
        self.fs, self.path, self.name = fs, path, redact(path)
        self._held: _Held | None = None
        if not autocommit:
            self._writer = self._held = _Held(self._usable_writer())

    def info(self) -> dict[str, Any]:
        if not self.closed:
            raise ValueError("a file has no info while it is written")
        return dict(self.fs.info(self.path))

    def commit(self) -> None:
        """Publish the file, unless it was discarded: see `WriteFile`."""
        self.close()
        if self._held:
            with Operation("commit", self.name):
                self._held.release(publish=True)

    def discard(self) -> None:
        self.abandon()
        if self._held:
            self._held.release(publish=False)

    def __del__(self) -> None:
        super().__del__()
        if held := getattr(self, "_held", None):
            held.release(publish=False)


class CompressingFile(io.BufferedIOBase):
    """fsspec's compressors leave their file open, and ours is discarded unless it is closed."""

    def __init__(self, file: WritingFile, compressor: Any) -> None:
        self._file, self._compressor = file, compressor

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        self._compressor.write(data)
        return memoryview(data).nbytes

    def tell(self) -> int:
        return int(self._compressor.tell())

    def close(self) -> None:
        if not self.closed:
            super().close()
            with self._file:
                self._compressor.close()

    def abandon(self) -> None:
        if not self.closed:
            super().close()
            with suppress(OSError, ValueError):  # It would write to the file when it is collected.
                self._compressor.close()
            self._file.discard()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close() if kind is None else self.abandon()

    def _dealloc_warn(self, wrapper: object) -> None:
        """`io` calls this when a text file is dropped and will close us."""
        self._file._dealloc_warn(wrapper)

    def __del__(self) -> None:
        if not self.closed:
            self._dealloc_warn(self)
            with suppress(OSError, ValueError):
                self.close()


class WritingText(io.TextIOWrapper):
    """Discards its file if its `with` block raises, as the file's own does."""

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        file: Any = self.buffer
        if kind is None:
            return self.close()
        with suppress(OSError, ValueError):
            self.flush()  # An append keeps what it was given.
        file.abandon()
        return None


class _Held(Writer):
    """Puts off a writer's commit until it is released."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._complete = False

    def plan(self, offset: int, nbytes: int, tuning: Tuning) -> Plan:
        return self._writer.plan(offset, nbytes, tuning)

    def descriptor(self) -> int | None:
        return self._writer.descriptor()

    def commit(self) -> None:
        self._complete = True

    def close(self) -> None:
        if not self._complete:
            self._writer.close()

    def release(self, *, publish: bool) -> None:
        if self._complete:
            self._complete = False
            try:
                if publish:
                    self._writer.commit()
            finally:
                self._writer.close()
