"""The ledger of the disk tier: the rows of its index, and how they keep the budget.

A file loses its name before its row goes, and gets its bytes only after its row has come. So
wherever a process is killed, the rows count at least what the files hold.
"""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from gds_store.cache.tiers.folder import CacheEntry, Folder
from gds_store.cache.tiers.policy import PROTECTED_SHARE, Arrivals, earns_protection, slots
from gds_store.memory.blocks import BLOCK_BYTES

if TYPE_CHECKING:
    from sqlite3 import Connection

# The most of an object that one file holds.
RUN_BYTES = 8 * BLOCK_BYTES

_UNIT_BYTES = 4096
# An entry's share of the index, of its journal and of the directory.
_ROW_BYTES = 768
# What a cache takes when it is empty.
_FIXED_BYTES = 64 << 10
# A row of the history.
_SLOT_BYTES = 64

_COLUMNS = "name, start, nbytes, checksum, protected, used"
_COUNT = """UPDATE totals SET
    entries = entries {sign} 1,
    cost = cost {sign} {row}.cost,
    protected_cost = protected_cost {sign} {row}.cost * {row}.protected;"""
_ADD, _SUBTRACT = _COUNT.format(sign="+", row="new"), _COUNT.format(sign="-", row="old")
SCHEMA = (
    f"CREATE TABLE entries ({_COLUMNS}, cost, PRIMARY KEY (name, start)) WITHOUT ROWID",
    "CREATE INDEX by_use ON entries (protected, used)",
    "CREATE TABLE history (slot INTEGER PRIMARY KEY, hash, last, earlier)",
    "CREATE TABLE totals (entries, cost, protected_cost, budget, boot)",
    "INSERT INTO totals VALUES (0, 0, 0, 0, '')",
    f"CREATE TRIGGER added AFTER INSERT ON entries BEGIN {_ADD} END",
    f"CREATE TRIGGER removed AFTER DELETE ON entries BEGIN {_SUBTRACT} END",
    f"CREATE TRIGGER moved AFTER UPDATE OF protected ON entries BEGIN {_SUBTRACT} {_ADD} END",
)


def cost_of(nbytes: int) -> int:
    return nbytes + -nbytes % _UNIT_BYTES + _ROW_BYTES


def room_in(budget_bytes: int, directory_bytes: int = _UNIT_BYTES) -> int:
    """How much of a budget is left for entries."""
    return budget_bytes - _FIXED_BYTES - slots(budget_bytes) * _SLOT_BYTES - directory_bytes


class Ledger:
    """The rows and their files. Whatever changes them needs a transaction around it.

    Attributes:
        contested: An entry has come back, and was judged against the idlest of the protected.
    """

    def __init__(self, connection: Connection, folder: Folder) -> None:
        self._execute = connection.execute
        self._folder = folder
        self.contested = False

    def _select(self, clauses: str, *values: object) -> list[CacheEntry]:
        rows = self._execute(f"SELECT {_COLUMNS} FROM entries {clauses}", values).fetchall()
        return list(map(CacheEntry._make, rows))

    def total(self, column: str) -> Any:
        return self._execute(f"SELECT {column} FROM totals").fetchall()[0][0]

    def overlapping(self, name: str, start: int, end: int) -> list[CacheEntry]:
        clauses = "WHERE name = ? AND start > ? AND start < ? AND start + nbytes > ?"
        return self._select(clauses, name, start - RUN_BYTES, end, start)

    def beginning(self, prefix: str) -> list[CacheEntry]:
        return self._select("WHERE name >= ? AND name < ?", prefix, f"{prefix}~")

    def in_order_of_eviction(self) -> Generator[CacheEntry]:
        query = f"SELECT {_COLUMNS} FROM entries ORDER BY protected, used"
        with closing(self._execute(query)) as rows:
            yield from map(CacheEntry._make, rows)

    def remove(self, entries: Iterable[CacheEntry]) -> None:
        for entry in entries:
            self._folder.unlink(entry)
            where = "name = ? AND start = ? AND nbytes = ? AND checksum = ?"
            self._execute(f"DELETE FROM entries WHERE {where}", entry[:4])

    def add(self, entry: CacheEntry, budget_bytes: int) -> bool:
        """Record an entry in place of those that it overlaps, unless it exceeds the budget."""
        replaced = self.overlapping(entry.name, entry.start, entry.start + entry.nbytes)
        self.remove(replaced)
        if cost_of(entry.nbytes) > self._room(budget_bytes):
            return False
        reused = any(old.protected for old in replaced)
        if not replaced:
            reused = self._arrive(entry, budget_bytes)
        self.evict(budget_bytes, cost_of(entry.nbytes))
        self._insert(entry)
        if reused or entry.protected:
            self.protect([entry], budget_bytes)
        return True

    def _arrive(self, entry: CacheEntry, budget_bytes: int) -> bool:
        """Record the arrival. Whether it earns the entry protection."""
        mark = zlib.crc32(f"{entry.name}-{entry.start}".encode())
        place = mark % slots(budget_bytes), mark
        rows = self._execute("SELECT last, earlier FROM history WHERE slot = ? AND hash = ?", place)
        arrivals = Arrivals(*next(iter(rows.fetchall()), ()))
        row = (*place, time.time_ns(), arrivals.last)
        self._execute("REPLACE INTO history VALUES (?, ?, ?, ?)", row)
        if not arrivals.last:
            return False
        self.contested = True
        taken_bytes = self.total("protected_cost") + cost_of(entry.nbytes)
        idle_since = sum(idlest.used for idlest in self._idlest_protected())
        return earns_protection(arrivals, PROTECTED_SHARE * budget_bytes - taken_bytes, idle_since)

    def _idlest_protected(self) -> list[CacheEntry]:
        return self._select("WHERE protected = 1 ORDER BY used LIMIT 1")

    def _insert(self, entry: CacheEntry) -> None:
        row = (*entry[:4], time.time_ns(), cost_of(entry.nbytes))
        self._execute("INSERT INTO entries VALUES (?, ?, ?, ?, 0, ?, ?)", row)

    def _room(self, budget_bytes: int) -> int:
        """A directory does not shrink with its files."""
        return room_in(budget_bytes, os.stat(self._folder.files).st_size)

    def note_budget(self, budget_bytes: int) -> None:
        if self.total("budget") != budget_bytes:
            self._execute("UPDATE totals SET budget = ?", (budget_bytes,))
            self._execute("DELETE FROM history")
            self.evict(budget_bytes)
            # A directory keeps the size that it once had, which may be all of a smaller budget.
            if not self.total("entries") and os.stat(self._folder.files).st_size > _UNIT_BYTES:
                with suppress(OSError):
                    os.rmdir(self._folder.files)
                self._folder.make()

    def evict(self, budget_bytes: int, wanted_bytes: int = 0) -> None:
        down_to_bytes = self._room(budget_bytes) - wanted_bytes
        while self.total("cost") > down_to_bytes and (
            oldest := self._select("ORDER BY protected, used LIMIT 1")
        ):
            self.remove(oldest)

    def protect(self, entries: Iterable[CacheEntry], budget_bytes: int) -> None:
        self._move(entries, protected=True)
        while self.total("protected_cost") > PROTECTED_SHARE * budget_bytes and (
            oldest := self._idlest_protected()
        ):
            self._move(oldest, protected=False)

    def _move(self, entries: Iterable[CacheEntry], *, protected: bool) -> None:
        for entry in entries:
            self._execute(
                "UPDATE entries SET protected = ?, used = ? WHERE name = ? AND start = ?",
                (protected, time.time_ns(), entry.name, entry.start),
            )

    def reconcile(self, boot: str) -> None:
        """Make the rows agree with the files, which a loss of power may have parted."""
        strays = set(self._folder.entries())
        for entry in self._select(""):
            if (bare := CacheEntry(*entry[:4])) in strays:
                strays.remove(bare)
            else:
                self.remove([entry])
        disputed: list[CacheEntry] = []
        for entry in strays:
            if rivals := self.overlapping(entry.name, entry.start, entry.start + entry.nbytes):
                disputed += [entry, *rivals]  # Nothing tells which is the newer.
            else:
                self._insert(entry)
        self.remove(disputed)
        self._execute("UPDATE totals SET boot = ?", (boot,))
