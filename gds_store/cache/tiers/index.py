"""The SQLite database that the processes of a machine share, and its repair.

It is never synced, since the names of the files hold all that is needed to make it again.
"""

from __future__ import annotations

import fcntl
import os
import sqlite3
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from threading import RLock
from typing import TypeVar

from gds_store.cache.tiers import schema
from gds_store.cache.tiers.claims import STUCK_SECONDS
from gds_store.cache.tiers.folder import CacheEntry, Folder, boot_id
from gds_store.cache.tiers.ledger import Ledger, stamps_for
from gds_store.cache.tiers.pins import DiskPins
from gds_store.errors import FormatError, StorageFailure
from gds_store.runtime.process import Process, after_fork, fork_safe_lock
from gds_store.runtime.workers import and_finally

T = TypeVar("T")

BUSY_SECONDS = 5.0
# Once that wait was in vain the holder may be stopped, and a large read comes here many times.
_STALLED_SECONDS = 0.002
_PASSING = (
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY),
)

# How long the uses of arrays are gathered, if no change takes them along.
_GATHER_SECONDS = 1.0
_MOST_UNWRITTEN_USES = 1 << 18
# Enough for the inner pages of a million rows, and the leaves that a batch changes.
_CACHE_KIB = 16 << 10

# A fork waits for them, so no child inherits a connection that is at work or holds a lock. No
# thread takes one while it has the other.
_looking, _changing = fork_safe_lock(), fork_safe_lock()
_with_pins: weakref.WeakSet[DiskPins] = weakref.WeakSet()


class Index:
    """The index of a folder. It raises `OSError`, or `FormatError` for a foreign folder.

    Look-ups have a connection of their own, so they wait only while a change is being committed.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._stall = _Stall()
        self._reader = _Reader(folder, _looking, self._stall)
        self._writer = _Connection(folder, _changing, self._stall)
        self._pins = DiskPins(folder)
        self._uses: dict[str, int] = {}
        self._uses_due = 0.0

    def look(self, work: Callable[[Ledger], T]) -> T:
        return self._reader.run(lambda connection: work(Ledger(connection, self._folder)))

    def change(self, work: Callable[[Ledger], T], *, wait: bool = True) -> T:
        """Call `work` in a transaction. It is called again if the index has to be repaired.

        Without `wait` it fails at once if another process is changing the index.
        """

        def up_to_date(connection: sqlite3.Connection) -> T:
            ledger = Ledger(connection, self._folder)
            if ledger.total("boot") != boot_id():
                _require_sound(connection)
                ledger.reconcile(boot_id())
            if self._uses:
                uses, self._uses = self._uses, {}
                ledger.touch(uses)
            self._pins.write(ledger)
            return work(ledger)

        with _changing:
            result = self._writer.run(lambda c: _transaction(c, up_to_date, wait))
            self._pins.settle(written=True)
        self._stall.until, self._uses_due = 0.0, time.monotonic() + _GATHER_SECONDS
        return result

    def touch(self, names: Sequence[str]) -> None:
        """Note that arrays were used, with the first as the newest. It never fails.

        This object's next change writes that down, or else a call a second after its last one.
        """
        self._gather(names)
        if self._uses and time.monotonic() >= self._uses_due:
            _if_free(_changing, 0, self._write_uses)

    def _gather(self, names: Sequence[str]) -> None:
        self._uses.update(zip(reversed(names), reversed(stamps_for(len(names))), strict=True))

    def _write_uses(self) -> None:
        with suppress(OSError, FormatError):
            self.change(lambda ledger: None, wait=False)
        self._uses_due = time.monotonic() + _GATHER_SECONDS
        if len(self._uses) > _MOST_UNWRITTEN_USES:
            self._uses = {}

    def pin(self, names: Sequence[str]) -> list[CacheEntry | None]:
        """Keep every process from evicting these, now or once they are added, until `unpin`.

        Returns their entries. If the index cannot be written they are all None, and the pins take
        effect with this object's next change.
        """
        with _changing:
            _with_pins.add(self._pins)
            self._pins.add(names)
            with suppress(OSError, FormatError):
                return self.change(lambda ledger: ledger.find(names))
        return [None] * len(names)

    def unpin(self, names: Sequence[str]) -> None:
        """Undo one `pin` of each, which counts as a use. It never fails."""
        with _changing:
            self._gather(names)
            if self._pins.remove(names):
                with suppress(OSError, FormatError):
                    self.change(lambda ledger: None)
                self._pins.settle(written=False)

    def audit(self) -> None:
        """Check the database, and bring it into line with the files."""
        self._writer.run(_require_sound)
        self.change(lambda ledger: ledger.reconcile(boot_id()))

    def close(self) -> None:
        """Pins outlast it."""
        if self._uses and os.path.exists(self._folder.index):
            self._write_uses()
        self._reader.close()
        self._writer.close()


class _Stall:
    """Until when the waits are short, since a long one was in vain."""

    until = 0.0


class _Connection:
    """A connection that is opened when it is needed, and repairs a damaged database."""

    _connection: sqlite3.Connection | None = None

    def __init__(self, folder: Folder, lock: RLock, stall: _Stall) -> None:
        self._folder, self._lock, self._stall = folder, lock, stall
        self._opened = (0, 0)
        self._wait_seconds = BUSY_SECONDS

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()

    def __del__(self) -> None:
        # The collector may run in a thread that has the other lock, which must not wait for this.
        if self._connection:
            _if_free(self._lock, _GATHER_SECONDS, self.close)

    def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._lock:
            start = time.monotonic()
            try:
                try:
                    return work(self._connected())
                except (sqlite3.DatabaseError, FileNotFoundError) as error:
                    if _may_pass(error):
                        raise
                self._repair()
                return work(self._connected())
            except sqlite3.Error as error:
                has_waited = time.monotonic() - start > self._wait_seconds / 2
                if _code(error) == sqlite3.SQLITE_BUSY and has_waited:
                    self._stall.until = time.monotonic() + STUCK_SECONDS
                cause = f"the cache's index cannot be used ({error})"
                raise StorageFailure(cause, path=self._folder.path) from error

    def _connected(self) -> sqlite3.Connection:
        wait_seconds = _STALLED_SECONDS if time.monotonic() < self._stall.until else BUSY_SECONDS
        if wait_seconds != self._wait_seconds:
            self._wait_seconds = wait_seconds
            self.close()
        with suppress(FileNotFoundError):  # It may have been deleted, or made anew.
            if self._connection and self._opened == self._identity():
                return self._connection
        self.close()
        self._make_folder()
        opened, connection = self._identity(), self._connect()
        try:
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("PRAGMA journal_mode = TRUNCATE")
            # Nothing is written before the commit, as that would lock the readers out.
            connection.execute("PRAGMA cache_spill = OFF")
            connection.execute("PRAGMA temp_store = MEMORY")
            connection.execute("PRAGMA secure_delete = OFF")
            connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            if not schema.is_current(connection):
                self._make_tables(connection)
        except BaseException:
            connection.close()
            raise
        self._connection, self._opened = connection, opened
        return connection

    def _make_folder(self) -> None:
        self._folder.make()

    def _make_tables(self, connection: sqlite3.Connection) -> None:
        if schema.is_empty(connection):
            connection.execute("PRAGMA auto_vacuum = FULL")
        _transaction(connection, self._install)

    def _identity(self) -> tuple[int, int]:
        return Process().pid, os.stat(self._folder.index).st_ino

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._folder.index,
            timeout=self._wait_seconds,
            isolation_level=None,
            check_same_thread=False,
        )

    def _install(self, connection: sqlite3.Connection) -> None:
        is_new = schema.is_empty(connection)
        schema.install(connection)
        if is_new:
            Ledger(connection, self._folder).reconcile(boot_id())

    def _repair(self) -> None:
        """Delete the database if it is damaged, and no other process has done so meanwhile."""
        self.close()
        self._folder.make()
        with open(self._folder.marker, "rb") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                with closing(self._connect()) as connection:
                    if not (schema.is_empty(connection) or schema.is_current(connection)):
                        _transaction(connection, schema.install)
                    _require_sound(connection)
            except sqlite3.DatabaseError as error:
                if _may_pass(error):
                    raise
                for suffix in ("-journal", ""):
                    with suppress(FileNotFoundError):
                        os.unlink(self._folder.index + suffix)


class _Reader(_Connection):
    """It also reads format 1, for as long as a read-only or full disk forbids the migration.

    Once another connection has migrated the index, its view fails, and the repair opens it anew.
    """

    def _make_folder(self) -> None:
        self._folder.make_readable()

    def _make_tables(self, connection: sqlite3.Connection) -> None:
        try:
            if not self._folder.is_old:
                return super()._make_tables(connection)
        except sqlite3.DatabaseError as error:
            if not _may_pass(error) or schema.is_empty(connection):
                raise
        return schema.view_as_current(connection)


def _if_free(lock: RLock, seconds: float, work: Callable[[], object]) -> None:
    """Call `work` with the lock, if that can be had in time."""
    held: list[bool] = []

    def run() -> None:
        # With `map`, Ctrl-C cannot come between taking the lock and noting it.
        held.extend(filter(None, map(lock.acquire, [True], [seconds])))
        if held:
            work()

    def release() -> None:
        if held:
            held[:] = ()
            lock.release()

    and_finally(run, release)


def _transaction(
    connection: sqlite3.Connection, work: Callable[[sqlite3.Connection], T], wait: bool = True
) -> T:
    def run() -> T:
        if wait:
            connection.execute("BEGIN IMMEDIATE")
        else:
            ((milliseconds,),) = connection.execute("PRAGMA busy_timeout").fetchall()
            and_finally(
                lambda: connection.executescript("PRAGMA busy_timeout = 0; BEGIN IMMEDIATE"),
                lambda: connection.execute(f"PRAGMA busy_timeout = {milliseconds}").fetchall(),
            )
        result = work(connection)
        connection.commit()
        return result

    return and_finally(run, connection.rollback)


def _require_sound(connection: sqlite3.Connection) -> None:
    sums = "SELECT (SELECT total(cost) FROM files) = cost FROM totals"
    if connection.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)] or (
        not schema.is_empty(connection) and connection.execute(sums).fetchall() != [(1,)]
    ):
        raise sqlite3.DatabaseError("it is damaged")


def _abandon_pins() -> None:
    for pins in tuple(_with_pins):
        pins.abandon()


after_fork(_abandon_pins)


def _may_pass(error: Exception) -> bool:
    return _code(error) in _PASSING


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
