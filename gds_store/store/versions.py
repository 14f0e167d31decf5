"""One version of a file, for longer than a descriptor should be held."""

from __future__ import annotations

import os
import weakref
from contextlib import ExitStack, suppress
from typing import Any

from numpy.typing import ArrayLike

from gds_store.errors import Changed, IsADirectory, NotADirectory, NotFound, Operation
from gds_store.layers.cached_service import caches_of
from gds_store.memory import host
from gds_store.memory.regions import Memory, host_memory
from gds_store.paths import to_readable_key
from gds_store.ranges import Ranges, ranges_within
from gds_store.store.read_file import RawFile
from gds_store.store.store import Store

_GONE = (NotFound, IsADirectory, NotADirectory)
# Registering a file with cuFile is dear, so this many stay open between reads although they rest.
_MOST_REGISTERED = 32
_registered: weakref.WeakSet[RawFile] = weakref.WeakSet()


class OpenVersion:
    """Reads give the version that was opened, or raise `Changed`. Threads may read at once.

    Only a `lasting` one may be pickled, or read after a fork or `rest`. It then opens the file
    again, and compares what the service says of it with what it said before the first opening.
    """

    def __init__(self, store: Store, path: str, *, lasting: bool, head_bytes: int) -> None:
        self.store, self.path = store, path
        self.stamp = self._stamp_now() if lasting else None
        # The stamp is the origin's, and a cache may yet vouch for an older version.
        self._in_doubt = lasting
        self._held: tuple[int, RawFile] | None = (os.getpid(), self._open())
        self._resting = False
        self.size = self._held[1].size
        self.head = b""
        try:
            self.head = self.read(0, head_bytes)
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None, "_resting": True, "head": b"", "_in_doubt": True}

    @property
    def is_versioned(self) -> bool:
        """Whether another machine could tell it from another file of its size."""
        return bool(self.stamp and self.stamp[1])

    def read(self, offset: int, nbytes: int, detour: str | None = None) -> bytes:
        """Bytes of a header. They stop at the end of the file."""
        nbytes = max(min(nbytes, self.size - offset), 0)
        if offset + nbytes <= len(self.head) or not nbytes:
            return self.head[offset : offset + nbytes]
        result, view = host.empty_bytes(nbytes)
        self._transfer(Ranges.one(offset, nbytes), host_memory(view), detour)
        return result

    def read_ranges(
        self, offsets: ArrayLike, sizes: ArrayLike, out: Memory, detour: str | None = None
    ) -> None:
        """`detour` is as for `RawFile.transfer`."""
        self._transfer(ranges_within(self.size, offsets, sizes), out, detour)

    def rest(self) -> None:
        """Hold no descriptor between reads. A remote file has none, and is dear to open."""
        if not self.store.remote:
            self._resting = True
            self.close()

    def close(self) -> None:
        held, self._held = self._held, None
        if held:
            _registered.discard(held[1])
            held[1].close()

    def _transfer(self, ranges: Ranges, out: Memory, detour: str | None) -> None:
        held = self._held
        if held and held[0] == os.getpid():
            if self._resting and not self.store.remote:
                self._require_same(self.size)
            held[1].transfer(ranges, out, detour)
        elif self.store.remote:
            self._held = held = os.getpid(), self._reopen()
            held[1].transfer(ranges, out, detour)
        else:
            with ExitStack() as closing:
                file = closing.enter_context(self._reopen())
                file.transfer(ranges, out, detour)
                if file.went_by_cufile and len(_registered) < _MOST_REGISTERED and not self._held:
                    _registered.add(file)
                    self._held, self._resting = (os.getpid(), file), True
                    closing.pop_all()

    def _open(self) -> RawFile:
        with Operation("open", self.path):
            if self._in_doubt:
                distrust_caches(self.store, to_readable_key(self.path))
                self._in_doubt = False
            return RawFile(self.store, self.path)

    def _reopen(self) -> RawFile:
        with suppress(*_GONE), ExitStack() as undo:
            file = undo.enter_context(self._open())
            self._require_same(file.size)
            undo.pop_all()
            return file
        raise self._changed()

    def _require_same(self, size: int) -> None:
        with suppress(*_GONE):
            if self._stamp_now() == self.stamp and size == self.size:
                return
        raise self._changed()

    def _changed(self) -> Changed:
        cause = "it was replaced or deleted after its header was read"
        return Changed(cause, operation="read", path=self.path)

    def _stamp_now(self) -> tuple[int, object]:
        metadata = self.store.stat(self.path)
        return metadata.size, metadata.etag or metadata.modified


def distrust_caches(store: Store, key: str) -> None:
    """Have the next read ask the origin, even if the cached version has time to live."""
    for cache in caches_of(store.service):
        cache.doubt(key)
