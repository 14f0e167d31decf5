"""The tier on a local disk: files that never change, and what makes one trustworthy.

No file is synced. Instead a whole one is sealed with a modification time that only this boot of the
machine gives it. Any write breaks the seal, and so does a loss of power; a file without a seal has
to match its checksum before it is used.
"""

from __future__ import annotations

import errno
import fcntl
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from typing import TypeAlias

import xxhash

from gds_store import core
from gds_store.cache.tiers import tags
from gds_store.cache.tiers.claims import wait_until
from gds_store.cache.tiers.folder import CacheEntry, Folder, boot_id
from gds_store.cache.tiers.index import Index
from gds_store.cache.tiers.ledger import RUN_BYTES, Ledger, cost_of
from gds_store.errors import FormatError
from gds_store.memory import host
from gds_store.memory.regions import HostRegion
from gds_store.runtime.workers import and_finally
from gds_store.services.fs import syscalls
from gds_store.system import PAGE_BYTES

# The disk's troubles, none of which may fail a read. The folder may have stopped being a cache.
FAULTS = (OSError, FormatError)

_SECOND_NS = 10**9
# Unless their places are contested, the protected entries' order is kept no more finely, which
# spares most hits a write.
_NOTED_EVERY_NS = 10 * _SECOND_NS
# Copying less than this into the page cache is quicker than waiting for the disk.
_DIRECT_FROM_BYTES = 2 << 20
# What is left free on a disk that fills up before the budget does. The index needs some.
_HEADROOM_BYTES = 1 << 20


# The name, the start and the bytes of what is to become an entry.
Item: TypeAlias = tuple[str, int, Sequence[memoryview]]


class DiskTier:
    """The cache's files in one folder, and the index that keeps them within a budget."""

    def __init__(self, folder: Folder, budget_bytes: int) -> None:
        self.folder = folder
        self.budget_bytes = budget_bytes
        self.index = Index(folder)
        self._contested = 0

    @property
    def held_bytes(self) -> int:
        with suppress(*FAULTS):
            return int(self.index.look(lambda ledger: ledger.total("cost")))
        return 0

    def find(self, name: str, start: int = 0, end: int = 1) -> list[CacheEntry]:
        try:
            return self.index.look(lambda ledger: ledger.overlapping(name, start, end))
        except FAULTS:
            return []

    def has(self, entry: CacheEntry) -> bool:
        """Whether no process has replaced, deleted or evicted it."""
        return os.access(self.folder.path_of(entry), os.F_OK)

    def open(self, entry: CacheEntry, *, thorough: bool = False) -> core.File | None:
        """The entry's file, or None if it is gone or damaged. It is then dropped."""
        return self.open_many([entry], thorough=thorough)[0]

    def open_many(
        self, entries: Sequence[CacheEntry], *, thorough: bool = False
    ) -> list[core.File | None]:
        opened = core.open_files(map(self.folder.path_of, entries))
        return [self._validate(e, f, thorough) for e, f in zip(entries, opened, strict=True)]

    def _validate(
        self, entry: CacheEntry, file: core.File | int, thorough: bool
    ) -> core.File | None:
        if isinstance(file, core.File):
            seal = _seal_of(file.inode, file.modified_ns)
            if (file.size, file.modified_ns) == (entry.nbytes, seal) and not thorough:
                return file
            with suppress(OSError):
                if tags.is_tagged(entry):
                    if tags.is_whole(self.folder, entry, file.fd):
                        return file
                elif _examine(file, entry):
                    return file
            file.close()
        elif file != errno.ENOENT:  # Out of descriptors, say, which is no fault of the entry's.
            return None
        self.drop(entry)
        return None

    def drop(self, *entries: CacheEntry) -> None:
        with suppress(*FAULTS):
            if entries:
                self.index.change(lambda ledger: ledger.remove(entries))

    def remove(self, prefixes: Sequence[str]) -> None:
        """Remove the entries whose names begin so, even from a full disk, or raise `OSError`."""

        def remove_rows(ledger: Ledger) -> None:
            for prefix in prefixes:
                ledger.remove(ledger.beginning(prefix))

        try:
            self.index.change(remove_rows)
        except FAULTS:
            self.folder.unlink_many(self.folder.beginning(prefixes))

    def shed(self, nbytes: int) -> None:
        """Evict so much. The files go before the index is written, so a full disk will do."""
        gone: list[CacheEntry] = []

        def unlink(ledger: Ledger) -> None:
            left = nbytes
            with closing(ledger.in_order_of_eviction()) as entries:
                while left > 0 and (entry := next(entries, None)):
                    left -= cost_of(entry.nbytes) * self.has(entry)
                    self.folder.unlink(entry)
                    gone.append(entry)

        self.index.look(unlink)
        self.index.change(lambda ledger: ledger.remove(gone))

    def make_room(self, entries: Iterable[CacheEntry]) -> None:
        """On a full disk the old entries would stay for ever, as the budget is never reached."""
        nbytes = sum(cost_of(e.nbytes) for e in entries if e.nbytes < self.budget_bytes)
        with suppress(*FAULTS):
            space = os.statvfs(self.folder.path)
            short = nbytes + _HEADROOM_BYTES - space.f_bavail * space.f_frsize
            if space.f_blocks and short > 0 and self.held_bytes >= short - _HEADROOM_BYTES:
                self.shed(short)

    def note_use(self, entries: Iterable[CacheEntry], *, afresh: bool = False) -> bool:
        """Protect entries that were used again. Whether that was news for any.

        With `afresh` those that were noted a moment ago become the newest too.
        """
        now = time.time_ns()
        since = now if afresh else max(now - _NOTED_EVERY_NS, self._contested)
        if due := [e for e in entries if not (e.protected and since < e.used <= now)]:
            with suppress(*FAULTS):
                self.index.change(lambda ledger: ledger.protect(due, self.budget_bytes))
        return bool(due)

    def store(self, items: Sequence[Item], *, protected: bool = False) -> list[CacheEntry | None]:
        """The entries that they became, and None for each that there was no room for."""
        state = protected, time.time_ns()
        entries = [
            CacheEntry(name, start, sum(map(len, views)), _checksum(name, start, views), *state)
            for name, start, views in items
        ]
        self.make_room(entries)
        files: dict[CacheEntry, syscalls.Descriptor] = {}

        def close_files() -> None:
            while files:
                file = files.popitem()[1]
                with suppress(OSError):  # A forked child may hold the descriptor too.
                    fcntl.flock(file.fd, fcntl.LOCK_UN)
                file.close()

        def announce(ledger: Ledger) -> None:
            close_files()
            for entry, fits in zip(
                entries, ledger.add_many(entries, self.budget_bytes), strict=True
            ):
                if fits:
                    self.folder.unlink(entry)
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    files[entry] = syscalls.Descriptor(self.folder.path_of(entry), flags, 0o600)
                    fcntl.flock(files[entry].fd, fcntl.LOCK_EX)
            if ledger.contested:
                self._contested = time.time_ns()

        def fill(entry: CacheEntry, item: Item) -> CacheEntry | None:
            if entry not in files:
                return None
            try:
                _write(files[entry].fd, item[2])
                # A hole may be a truncation that came between two writes. The first hit will see.
                if os.lseek(files[entry].fd, 0, os.SEEK_HOLE) == entry.nbytes:
                    _seal(files[entry].fd)
            except OSError:
                with suppress(OSError):
                    self.folder.unlink(entry)  # The index may need this room to record it.
                self.drop(entry)
                return None
            return entry

        def run() -> list[CacheEntry | None]:
            try:
                self.index.change(announce)
            except FAULTS as error:
                for entry in files:
                    with suppress(OSError):
                        self.folder.unlink(entry)
                if error.errno in (errno.EMFILE, errno.ENFILE) and (half := len(items) // 2):
                    close_files()  # Each entry holds a descriptor until it is filled.
                    halves = items[:half], items[half:]
                    return [e for some in halves for e in self.store(some, protected=protected)]
                return [None] * len(items)
            return list(map(fill, entries, items))

        return and_finally(run, close_files)


def _checksum(name: str, start: int, views: Iterable[memoryview]) -> str:
    digest = xxhash.xxh3_64(f"{name}-{start}".encode())
    for view in views:
        digest.update(view)
    return digest.hexdigest()


def _seal_of(inode: int, modified_ns: int) -> int:
    mark = xxhash.xxh3_64_intdigest(f"{boot_id()}-{inode}".encode())
    return modified_ns // _SECOND_NS * _SECOND_NS + mark % _SECOND_NS


def _seal(fd: int) -> None:
    status = os.fstat(fd)
    os.utime(fd, ns=(status.st_atime_ns, _seal_of(status.st_ino, status.st_mtime_ns)))


def _examine(file: core.File, entry: CacheEntry) -> bool:
    """Wait for the file's writer, if it has one. Then seal it if it matches its checksum."""
    fd = file.fd

    def unlocked() -> bool:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        return False

    if not wait_until(unlocked, tags.WRITER_SECONDS) or os.fstat(fd).st_size != entry.nbytes:
        return False
    pieces = (memoryview(os.pread(fd, RUN_BYTES, at)) for at in range(0, entry.nbytes, RUN_BYTES))
    if _checksum(entry.name, entry.start, pieces) != entry.checksum:
        return False
    with suppress(OSError):  # On a read-only disk it is examined each time.
        _seal(fd)
    file.refresh()
    return True


def _write(fd: int, views: Sequence[memoryview]) -> None:
    """The whole pages at the start bypass the page cache, if they are many."""
    region, direct_bytes = HostRegion(list(views)), 0
    for view in views if region.nbytes >= _DIRECT_FROM_BYTES else ():
        if direct_bytes % PAGE_BYTES or host.address_of(view) % PAGE_BYTES:
            break
        direct_bytes += len(view)
    direct_bytes -= direct_bytes % PAGE_BYTES
    # The end goes first, so that a truncation between the two writes leaves the file short.
    syscalls.write_at(fd, region.window(direct_bytes, region.nbytes - direct_bytes), direct_bytes)
    if direct_bytes:
        syscalls.write_at(fd, region.window(0, direct_bytes), 0, direct=True)
