"""A service's reader of one version, which is opened again wherever it had to be closed."""

from __future__ import annotations

import weakref
from contextlib import ExitStack, suppress
from typing import Any, cast

from gds_store.errors import Changed, Unsupported
from gds_store.memory.allocators import Allocator, Array
from gds_store.memory.regions import Memory
from gds_store.ranges import Ranges
from gds_store.routes.choice import Choice
from gds_store.runtime.process import Process
from gds_store.services.contract import Reader, Service
from gds_store.services.metadata import Version
from gds_store.store.base import revalidate
from gds_store.store.engine import Engine

_GONE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_HEADER_BYTES = 64 << 10  # Most headers fit, and come as quickly as their first bytes alone.
# Registering a file with cuFile is dear, so this many stay open between reads although they rest.
_MOST_REGISTERED = 32
_registered: weakref.WeakSet[_SharedReader] = weakref.WeakSet()


class _SharedReader:
    """A reader that threads share. It outlives `close` until the reads under way are over.

    It has no lock, which a fork could leave held: each of its steps on a list is atomic.
    """

    _unclosed: list[Reader] | None = None  # for one that was stopped at its start

    def __init__(self, reader: Reader) -> None:
        self.reader, self.process, self.is_open = reader, Process(), True
        self._users: list[None] = []
        self._unclosed = [reader]

    def enter(self) -> bool:
        """Whether it is still open. It must be left either way."""
        self._users.append(None)
        return self.is_open

    def leave(self) -> None:
        self._users.pop()
        if not self.is_open:
            self.close()

    def close(self) -> None:
        self.is_open = False
        if self._unclosed and not self._users:
            try:
                reader = self._unclosed.pop()
            except IndexError:  # Another thread was quicker.
                return
            reader.close()

    def __del__(self) -> None:
        if self._unclosed:
            self._unclosed.pop().close()


class HeldReader:
    """The state that a `Handle` shares with its variants. The arguments are as for that."""

    def __init__(
        self, service: Service, key: str, *, fresh: bool, lasting: bool, head_bytes: int
    ) -> None:
        self._service, self._key = service, key
        self._fresh, self._lasting, self._is_registered = fresh or lasting, lasting, False
        # A local file's own tag has to wait for the clock, and changes with its mode or its links.
        self._by_stat = lasting and not service.remote
        self._version = self._stat() if self._by_stat else None
        self._shared: _SharedReader | None = (shared := self._open(head_bytes))
        if lasting and not self._by_stat:
            self._version = shared.reader.version()
            if self._version.tag is None:  # Only a `stat` from before the opening proves anything.
                shared.close()
                self._by_stat, self._version = True, self._stat()
                self._shared = shared = self._open()
        self.size = shared.reader.size

    def __getstate__(self) -> dict[str, Any]:
        if self.version().tag is None and not self._lasting:
            self.reader.verify()
            cause = "nothing would tell a copy whether the object is still this version"
            raise Unsupported(cause, fix="Open it with lasting=True.", path=self._key)
        copied = {"_shared": None, "_fresh": True, "_lasting": True, "_is_registered": False}
        return vars(self) | copied

    def version(self) -> Version:
        if self._version is None:
            self._version = self.reader.version()
        return self._version

    @property
    def reader(self) -> Reader:
        if not (shared := self._shared):
            raise ValueError("the file is closed")
        return shared.reader

    def fill(
        self, engine: Engine, ranges: Ranges, target: Allocator | Memory
    ) -> tuple[int, Array, Choice]:
        """As `Engine.fill`."""
        shared = self._shared
        if shared and (not self._lasting or shared.process.is_current):
            is_open = shared.enter()
            try:
                if is_open:
                    if self._is_registered:  # It counts as closed, so the path must lead to it.
                        self._require_same(shared.reader)
                    return engine.fill(shared.reader, ranges, target)
            finally:
                shared.leave()
        if not self._lasting:
            raise ValueError("the file is closed")
        if self._service.remote:
            self._shared = self._reopen()
            return self.fill(engine, ranges, target)
        with ExitStack() as closing:
            closing.callback((shared := self._reopen()).close)
            nbytes, array, choice = engine.fill(shared.reader, ranges, target)
            has_room = len(_registered) < _MOST_REGISTERED and not self._shared
            if choice.route == "cufile" and has_room:
                _registered.add(shared)
                self._shared, self._is_registered = shared, True
                closing.pop_all()
        return nbytes, array, choice

    def rest(self) -> None:
        """A remote file has no descriptor, and is dear to open."""
        if not self._service.remote:
            self.close()

    def close(self) -> None:
        shared, self._shared = self._shared, None
        if shared:
            if self._is_registered:
                _registered.discard(shared)
            shared.close()

    def _open(self, head_bytes: int = 0) -> _SharedReader:
        if self._fresh:
            revalidate(self._service, self._key)
            self._fresh = False
        if head_bytes and self._service.remote:
            # With a limit of no bytes it gives a reader, whose first request may bring the range.
            found = self._service.open_or_read(self._key, 0, max(head_bytes, _HEADER_BYTES), 0)
            return _SharedReader(cast(Reader, found))
        return _SharedReader(self._service.reader(self._key))

    def _reopen(self) -> _SharedReader:
        with suppress(*_GONE), ExitStack() as undo:
            undo.callback((shared := self._open()).close)
            self._require_same(shared.reader)
            undo.pop_all()
            return shared
        raise _changed()

    def _require_same(self, reader: Reader) -> None:
        with suppress(*_GONE):
            now = self._stat() if self._by_stat else reader.version()
            if now.tag == self.version().tag and now.size == reader.size == self.size:
                return
        raise _changed()

    def _stat(self) -> Version:
        return Version.of(self._service.stat(self._key))


def _changed() -> Changed:
    return Changed("it was replaced or deleted after its header was read")
