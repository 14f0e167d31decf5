"""The store's files, with what fsspec expects of a file on top."""

from __future__ import annotations

import functools
import io
import weakref
from contextlib import closing, suppress
from typing import Any, Self

from gds_store import Store
from gds_store.raw import Operation, redact
from gds_store.raw.clients import NewVersion, ReadAhead, ReadFile, WriteFile, close_wrappers

_AFTER_JUMP_BYTES = 4 << 20


class ReadingFile(ReadFile):
    """A file to read. A pickled copy opens it anew at the same position, if it is unchanged."""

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
        self.blocksize = block_bytes or io.DEFAULT_BUFFER_SIZE
        if store.remote and self.blocksize > _AFTER_JUMP_BYTES:
            request_bytes = self.blocksize + -self.blocksize % _AFTER_JUMP_BYTES
            store = store.variant(
                tuning=store.settings.tuning._replace(request_bytes=request_bytes)
            )
        block = self.blocksize
        ahead = ReadAhead(min(block, _AFTER_JUMP_BYTES) if adapts else block, block, block)
        buffer_bytes = min(block, io.DEFAULT_BUFFER_SIZE) if store.remote else block
        super().__init__(store, key, ahead, buffer_bytes if block_bytes else 64 << 10)
        self.fs, self.path, self.size = fs, path, self._handle.size
        self._handle.path = redact(path)
        self._reopen = functools.partial(fs.open, path, block_size=None if adapts else block_bytes)

    @functools.cached_property
    def details(self) -> dict[str, Any]:
        """What the filesystem says of the path, with the size of the version that is open."""
        found: dict[str, Any] = {}
        with suppress(OSError):
            found = self.fs.info(self.path)
        return found | {"name": self.path, "type": "file", "size": self.size}

    def info(self) -> dict[str, Any]:
        return self.details


class WritingFile(WriteFile):
    """A file to write. Without `autocommit`, `close` completes it and `commit` publishes it."""

    _held: tuple[NewVersion, BaseException | None] | None = None

    def __init__(
        self, store: Store, key: str, fs: Any, path: str, mode: str, autocommit: bool
    ) -> None:
        with Operation("open", key):
            super().__init__(store, key, mode)
        self.fs, self.path, self.name = fs, path, redact(path)
        self.autocommit = autocommit

    def readable(self) -> bool:
        return "+" in self.mode

    def info(self) -> dict[str, Any]:
        if not self.closed:
            raise ValueError("a file has no info while it is written")
        return dict(self.fs.info(self.path))

    def _publish(self, version: NewVersion, error: BaseException | None) -> None:
        if self.autocommit:
            version.publish(error)
        else:
            self._held, self._version = (version, error), None

    def commit(self) -> None:
        """Publish the file, unless it was discarded: see `WriteFile`."""
        if not self.closed:
            close_wrappers(self)
            self.close()
        held, self._held = self._held, None
        if held:
            with closing(held[0]), Operation("commit", self.name):
                held[0].publish(held[1])

    def discard(self) -> None:
        self.abandon()
        held, self._held = self._held, None
        if held:
            held[0].close()

    def __del__(self) -> None:
        if getattr(self, "autocommit", True):
            super().__del__()
        else:
            self.discard()


class CompressingFile(io.BufferedIOBase):
    """A compressor that ends as its file does. Those of fsspec leave their file open."""

    def __init__(self, file: WritingFile, compressor: Any) -> None:
        self._file, self._compressor = file, compressor
        self._written = self._dropped = False
        _compressors[self] = compressor

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        self._written = True
        self._compressor.write(data)
        return memoryview(data).nbytes

    def tell(self) -> int:
        return int(self._compressor.tell())

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        try:
            self._compressor.close()
        except BaseException:
            self._file.abandon()
            raise
        if not self._dropped:
            self._file.close()
        elif self._written:
            self._file.drop()
        else:  # A header alone must not replace a file.
            self._file.abandon()

    def __enter__(self) -> Self:
        self._file.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        _end(self, self._file, kind)

    def _dealloc_warn(self, wrapper: object) -> None:
        """`io` calls this when a text file is dropped and will close us."""
        self._dropped = True
        self._file._dealloc_warn(wrapper)

    def __del__(self) -> None:
        if not self.closed:
            self._dealloc_warn(self)
            with suppress(OSError, ValueError):
                self.close()


# Held from outside, a compressor is not finalized ahead of its owner when that is in a cycle.
_compressors: weakref.WeakKeyDictionary[CompressingFile, Any] = weakref.WeakKeyDictionary()


class WritingText(io.TextIOWrapper):
    """A text file whose `with` block is that of the file below it."""

    def __enter__(self) -> Self:
        file: Any = self.buffer
        file.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        _end(self, self.buffer, kind)


def _end(wrapper: io.IOBase, file: Any, kind: type[BaseException] | None) -> None:
    """End the `with` block of a file once its wrapper has flushed, which an append keeps."""
    try:
        wrapper.close()
    except BaseException as error:
        file.__exit__(type(error), error, None)
        if kind is None:
            raise
    else:
        file.__exit__(kind, None, None)
