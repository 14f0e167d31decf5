"""Sources with `follow=True`, which wait for more."""

from __future__ import annotations

import time
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial

from gds_store.errors import Changed, NotFound, OutOfRange, StoreError
from gds_store.flow.contract import Item
from gds_store.flow.sources.files import FileFeed
from gds_store.flow.sources.stored import Recorded
from gds_store.memory.allocators import BYTES
from gds_store.memory.caller import Caller
from gds_store.runtime.workers import check_cancelled
from gds_store.services.contract import Entry
from gds_store.services.fs.reader import GROWING
from gds_store.store import Store, globs
from gds_store.store.handle import Handle

_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.05, 1.0
# A local file that has not changed for so long is taken to be complete, unless it has a writer.
SETTLE_SECONDS = 1.0
_GUARD_BYTES = 4096


class _Live(Recorded):
    def _check(self, share: slice) -> None:
        if share.start or share.step > 1:
            raise ValueError(
                "what follow gives depends on timing, so it cannot be sharded or skipped"
            )

    def _wait(self, at_least: float = 0.0) -> None:
        seconds = max(_REMOTE_POLL_SECONDS if self.store.remote else _POLL_SECONDS, at_least)
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            check_cancelled()
            time.sleep(min(left, _POLL_SECONDS))


class LogFeed(_Live):
    """A file that grows. Its first bytes and the last ones that were read must stay as they are."""

    def __init__(
        self, store: Store, path: str, name: str, chunk_bytes: int, record_bytes: int, offset: int
    ) -> None:
        super().__init__(store.growing())
        self._path, self._name, self._offset = path, name, offset
        self._chunk_bytes, self._record_bytes = chunk_bytes, record_bytes
        self._file = self._open()
        self._failure: Changed | None = None
        self._quiet_since: float | None = None
        self._seen: list[tuple[int, bytes]] = []
        if offset > self._file.size:
            self.close()
            cause = f"the offset {offset} is past its {self._file.size} bytes"
            raise OutOfRange(cause, operation="from_chunks", path=name)

    def label(self, number: int) -> str:
        return f"chunk {number} of {self._name!r}"

    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        self._check(share)
        number = 0
        while True:
            nbytes = min(self._file.size - self._offset, self._chunk_bytes)
            nbytes -= nbytes % self._record_bytes
            try:
                chunk = self._read(nbytes) if nbytes else None
            except Changed as error:  # A remote object grows by being written again.
                if error is self._failure:
                    raise
                chunk = None
            if chunk is None:
                self._wait()
                self._reopen()
            else:
                self._offset, number = self._offset + nbytes, number + 1
                yield chunk, number - 1

    def close(self) -> None:
        self._file.close()

    def _read(self, nbytes: int) -> object:
        end = self._offset + nbytes
        before = self._guards(end)
        chunk = self._file.read_as(self.allocator, self._offset, nbytes)
        self._require(self._seen)
        self._require(before)
        self._seen = before
        return self.allocator.finish(chunk)

    def _guards(self, end: int) -> list[tuple[int, bytes]]:
        nbytes = min(end, _GUARD_BYTES)
        return [(at, self._bytes(at, nbytes)) for at in {0, end - nbytes}]

    def _require(self, seen: list[tuple[int, bytes]]) -> None:
        if any(self._bytes(offset, len(data)) != data for offset, data in seen):
            raise self._broken("was rewritten")

    def _bytes(self, offset: int, nbytes: int) -> bytes:
        return self._file.read_as(BYTES, offset, nbytes)  # type: ignore[no-any-return]

    def _open(self) -> Handle:
        try:
            return Handle(self.store, self._path)
        except StoreError as error:
            error.operation, error.path, error.filename = "from_chunks", self._name, self._name
            raise

    def _reopen(self) -> None:
        """The old one stays open meanwhile, so that a new file cannot get its inode."""
        try:
            new = self._open()
        except NotFound:
            return self._drain("was deleted or moved")
        if _inode(new) != _inode(self._file):
            new.close()
            return self._drain("was replaced")
        old, self._file = self._file, new
        old.close()
        return self._require_growth(old.size)

    def _drain(self, what: str) -> None:
        """Go on with a file that has lost its name, until its writer has let it be."""
        if _inode(self._file) is None:
            raise self._broken(what)
        size = self._file.size
        self._file.catch_up()
        self._require_growth(size)
        if self._file.size > size or self._quiet_since is None:
            self._quiet_since = time.monotonic()
        elif time.monotonic() - self._quiet_since >= SETTLE_SECONDS:
            raise self._broken(what)

    def _require_growth(self, old_size: int) -> None:
        if self._file.size < old_size:
            raise self._broken(f"was cut from {old_size} to {self._file.size} bytes")
        if self._file.size - self._offset < self._record_bytes and not self.store.remote:
            self._require(self._seen)

    def _broken(self, what: str) -> Changed:
        fix = f"The flow has given all before byte {self._offset}."
        cause = f"the file {what}"
        self._failure = Changed(cause, fix=fix, operation="from_chunks", path=self._name)
        return self._failure


class FolderFeed(_Live):
    """Each file that matches, once it is complete, and then those that come."""

    def __init__(self, store: Store, pattern: str, prefix: str, with_paths: bool) -> None:
        super().__init__(store)
        self._pattern, self._prefix, self._with_paths = pattern, prefix, with_paths
        self._paths: list[str] = []

    def label(self, number: int) -> str:
        return repr(self._prefix + self._paths[number])

    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        self._check(share)
        given: dict[str, object] = {}
        waiting: dict[Entry, float] = {}
        while True:
            began = time.monotonic()
            entries = globs.find(self.store, self._pattern)
            listing_seconds = time.monotonic() - began
            for path, metadata in entries:
                if given.get(path, metadata) != metadata:
                    raise _unfinished("it changed after the flow gave it", path)
            given = {path: metadata for path, metadata in entries if path in given}
            waiting = {e: waiting.get(e, began) for e in entries if e.path not in given}
            ready = [*filter(partial(self._is_complete, waiting, began), waiting)]
            first = len(self._paths)
            self._paths += [entry.path for entry in ready]
            given |= dict(ready)
            feed = FileFeed(self.store, self._prefix, ready, self._with_paths, {})
            with closing(feed.items(slice(None), False, caller)) as items:
                for value, number in items:
                    self._require_unchanged(ready[number])
                    yield value, first + number
            self.reading_seconds += feed.reading_seconds
            if not ready:
                self._wait(4 * listing_seconds)

    def _is_complete(self, since: dict[Entry, float], now: float, entry: Entry) -> bool:
        """Objects appear whole. A file's time may be an old one that a copy has kept."""
        if self.store.remote:
            return True
        return now - since[entry] >= SETTLE_SECONDS and not self.store.service.has_writer(
            entry.path
        )

    def _require_unchanged(self, entry: Entry) -> None:
        """A slow consumer may come to a file long after it was found complete."""
        with suppress(NotFound):
            if not self.store.remote and self.store.stat(entry.path).size != entry.metadata.size:
                raise _unfinished("it changed while the flow read it", entry.path)


def _inode(file: Handle) -> str | None:
    """Of a local file in a store that is `growing`."""
    tag = file.version.tag
    return tag if tag and tag.startswith(GROWING) else None


def _unfinished(cause: str, path: str) -> Changed:
    fix = "Write a file under another name, and rename it once it is complete."
    return Changed(cause, fix=fix, path=path)
