"""The SQLite database that the processes of a machine share, and its repair.

It is never synced, since the names of the files hold all that is needed to make it again.
"""

from __future__ import annotations

import fcntl
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from gds_store.cache.tiers.claims import STUCK_SECONDS
from gds_store.cache.tiers.folder import Folder, boot_id
from gds_store.cache.tiers.ledger import SCHEMA, Ledger
from gds_store.errors import StorageFailure
from gds_store.runtime.process import Process, fork_safe_lock
from gds_store.runtime.workers import and_finally

T = TypeVar("T")

BUSY_SECONDS = 5.0
# Once that wait was in vain the holder may be stopped, and a large read comes here many times.
_STALLED_SECONDS = 0.002
_PASSING = (
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY),
)

# A fork waits for it, so no child inherits a connection that is at work or holds a lock.
_lock = fork_safe_lock()


class Index:
    """A connection to the index. It raises `OSError`, or `FormatError` for a foreign folder."""

    _connection: sqlite3.Connection | None = None

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._opened = (0, 0)
        self._stalled_until = 0.0
        self._wait_seconds = BUSY_SECONDS

    def look(self, work: Callable[[Ledger], T]) -> T:
        return self._run(lambda connection: work(Ledger(connection, self._folder)))

    def change(self, work: Callable[[Ledger], T]) -> T:
        """Call `work` in a transaction. It is called again if the index has to be repaired."""

        def reconciled(connection: sqlite3.Connection) -> T:
            ledger = Ledger(connection, self._folder)
            if ledger.total("boot") != boot_id():
                _require_sound(connection)
                ledger.reconcile(boot_id())
            return work(ledger)

        result = self._run(lambda connection: _transaction(connection, reconciled))
        self._stalled_until = 0.0
        return result

    def audit(self) -> None:
        """Check the database, and bring it into line with the files."""
        self._run(_require_sound)
        self.change(lambda ledger: ledger.reconcile(boot_id()))

    def close(self) -> None:
        with _lock:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()

    __del__ = close

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with _lock:
            try:
                try:
                    return work(self._connected())
                except (sqlite3.DatabaseError, FileNotFoundError) as error:
                    if _may_pass(error):
                        raise
                self._repair()
                return work(self._connected())
            except sqlite3.Error as error:
                if _code(error) == sqlite3.SQLITE_BUSY:
                    self._stalled_until = time.monotonic() + STUCK_SECONDS
                cause = f"the cache's index cannot be used ({error})"
                raise StorageFailure(cause, path=self._folder.path) from error

    def _connected(self) -> sqlite3.Connection:
        wait_seconds = _STALLED_SECONDS if time.monotonic() < self._stalled_until else BUSY_SECONDS
        if wait_seconds != self._wait_seconds:
            self._wait_seconds = wait_seconds
            self.close()
        with suppress(FileNotFoundError):  # It may have been deleted, or made anew.
            if self._connection and self._opened == self._identity():
                return self._connection
        self.close()
        self._folder.make()
        opened, connection = self._identity(), self._connect()
        try:
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("PRAGMA journal_mode = TRUNCATE")
            if not _has_tables(connection):
                connection.execute("PRAGMA auto_vacuum = FULL")
                _transaction(connection, self._create)
        except BaseException:
            connection.close()
            raise
        self._connection, self._opened = connection, opened
        return connection

    def _identity(self) -> tuple[int, int]:
        return Process().pid, os.stat(self._folder.index).st_ino

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._folder.index,
            timeout=self._wait_seconds,
            isolation_level=None,
            check_same_thread=False,
        )

    def _create(self, connection: sqlite3.Connection) -> None:
        if not _has_tables(connection):
            for statement in SCHEMA:
                connection.execute(statement)
            Ledger(connection, self._folder).reconcile(boot_id())

    def _repair(self) -> None:
        """Delete the database if it is damaged, and no other process has done so meanwhile."""
        self.close()
        self._folder.make()
        with open(self._folder.marker, "rb") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                with closing(self._connect()) as connection:
                    _require_sound(connection)
            except sqlite3.DatabaseError as error:
                if _may_pass(error):
                    raise
                for suffix in ("-journal", ""):
                    with suppress(FileNotFoundError):
                        os.unlink(self._folder.index + suffix)


def _transaction(connection: sqlite3.Connection, work: Callable[[sqlite3.Connection], T]) -> T:
    def run() -> T:
        connection.execute("BEGIN IMMEDIATE")
        result = work(connection)
        connection.commit()
        return result

    return and_finally(run, connection.rollback)


def _has_tables(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall())


def _require_sound(connection: sqlite3.Connection) -> None:
    sums = "SELECT (SELECT total(cost) FROM entries) = cost FROM totals"
    if connection.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)] or (
        _has_tables(connection) and connection.execute(sums).fetchall() != [(1,)]
    ):
        raise sqlite3.DatabaseError("it is damaged")


def _may_pass(error: Exception) -> bool:
    return _code(error) in _PASSING


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
