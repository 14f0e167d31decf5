"""The unpublished bytes of a writing file, which can go to its own name or to one beside it."""

from __future__ import annotations

import logging
import os
from contextlib import closing, suppress
from typing import IO

from gds_store.errors import PermissionDenied, Unsupported
from gds_store.memory.regions import Memory, host_memory
from gds_store.routes.choice import Choice
from gds_store.services.contract import Writer
from gds_store.store.engine import Engine
from gds_store.transfer.plans import PIECE_BYTES

_SPOOL_MEMORY_BYTES = 8 << 20
_NAME_BYTES = 255

log = logging.getLogger("gds_store")


class NewVersion:
    """A service's writer, and a copy of its bytes where they may be needed under another name.

    A local draft can take any name. An upload is bound to the one that it began with.
    """

    def __init__(self, engine: Engine, key: str, writer: Writer) -> None:
        self.writer = writer
        self.nbytes = 0
        self._engine, self._key = engine, key
        self._spool: _Spool | None = None

    def write(self, offset: int, data: Memory, *, may_divert: bool) -> Choice:
        choice = self._engine.router.write(self.writer, offset, data)
        before, self.nbytes = self.nbytes, max(self.nbytes, offset + data.nbytes)
        if may_divert and not before and self.writer.descriptor() is None:
            self._spool = _Spool()
        if self._spool:
            # A large upload is worth room on the disk only if it has an object to spare.
            grew_large = before <= _SPOOL_MEMORY_BYTES < self.nbytes
            try:
                if grew_large and not self._is_taken(self._key):
                    self._drop_spool()
                else:
                    self._engine.router.write(self._spool, offset, data)
            except OSError:  # The upload itself is sound.
                self._drop_spool()
        return choice

    def publish(self, error: BaseException | None) -> None:
        """After an `error` the bytes may be incomplete, so they replace nothing."""
        self._engine.order.wait(self._key)
        if error is None:
            self.writer.commit()
            return
        if not self.nbytes:
            return
        where = self._keep()
        name = self._key.rpartition("/")[2]
        note = f"{name!r} was closed during an exception, and may be incomplete."
        if where is None:
            note += " The old object stays, and the new bytes could not be kept."
        elif where != self._key:
            note += f" The old object stays, and the new bytes are in {where.rpartition('/')[2]!r}."
        error.add_note(note)
        log.warning("%s", note)  # The exception may be caught, and never shown.

    def close(self) -> None:
        try:
            self.writer.close()
        finally:
            self._drop_spool()

    def _keep(self) -> str | None:
        """Publish under the first name that is free, and return it."""
        key, number = self._key, 0
        while True:
            with suppress(FileExistsError):
                if not self._is_taken(key):
                    return key if self._create(key) else None
            number += 1
            key = _suffixed(self._key, ".partial" if number == 1 else f".{number}.partial")

    def _create(self, key: str) -> bool:
        if self.writer.divert(key):
            self.writer.commit()
        elif self._spool:
            self._upload(self._spool.file, key)
        elif key == self._key:
            self.writer.commit()
        else:
            return False
        return True

    def _upload(self, file: IO[bytes], key: str) -> None:
        service = self._engine.service
        try:
            writer = service.writer(key, if_not_exists=True, durable=True, nbytes=self.nbytes)
        except Unsupported:
            writer = service.writer(key, if_not_exists=False, durable=True, nbytes=self.nbytes)
        with closing(writer):
            file.seek(0)
            for offset in range(0, self.nbytes, PIECE_BYTES):
                piece = memoryview(file.read(PIECE_BYTES))
                self._engine.router.write(writer, offset, host_memory(piece))
            writer.commit()

    def _is_taken(self, key: str) -> bool:
        try:
            return self._engine.tree.exists(key)
        except PermissionDenied:  # Keys may allow writes alone.
            return key == self._key

    def _drop_spool(self) -> None:
        spool, self._spool = self._spool, None
        if spool:
            with suppress(OSError):
                spool.file.close()


def _suffixed(key: str, suffix: str) -> str:
    """The end of a name that would grow too long for a file system gives way to the suffix."""
    folder, slash, name = key.rpartition("/")
    while len(os.fsencode(name + suffix)) > _NAME_BYTES:
        name = name[:-1]
    return folder + slash + name + suffix


class _Spool(Writer):
    def __init__(self) -> None:
        import tempfile  # It is slow to import.

        self.file: IO[bytes] = tempfile.SpooledTemporaryFile(_SPOOL_MEMORY_BYTES)  # noqa: SIM115

    def write(self, data: memoryview) -> None:
        self.file.write(data)
        self.file.flush()  # A forked child would write what is buffered a second time.

    def commit(self) -> None:
        """It is only ever read back."""
