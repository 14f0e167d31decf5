"""What the index of the disk tier records, and how it keeps the budget.

A file loses its name before its row goes, and gets its bytes only after its row has come. So
wherever a process is killed, the rows count at least what the files hold.
"""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gds_store.layers.cache.folder import Entry, Folder
from gds_store.layers.cache.memory import BLOCK_BYTES, PROTECTED_SHARE

if TYPE_CHECKING:
    from sqlite3 import Connection

# The most of an object that one file holds.
RUN_BYTES = 8 * BLOCK_BYTES

_UNIT_BYTES = 4096
# An entry's share of the index, of its journal and of the directory.
_ROW_BYTES = 768
# What a cache takes when it is empty.
_FIXED_BYTES = 64 << 10
# Evicted entries are remembered in a table of slots, one for so much of the budget.
_BYTES_PER_GHOST = 64 << 10
_GHOST_BYTES = 64

_COLUMNS = "name, start, nbytes, checksum, protected, used"
_COUNT = """UPDATE totals SET
    entries = entries {sign} 1,
    cost = cost {sign} {row}.cost,
    protected_cost = protected_cost {sign} {row}.cost * {row}.protected;"""
_ADD, _SUBTRACT = _COUNT.format(sign="+", row="new"), _COUNT.format(sign="-", row="old")
SCHEMA = (
    f"CREATE TABLE entries ({_COLUMNS}, cost, PRIMARY KEY (name, start)) WITHOUT ROWID",
    "CREATE INDEX by_use ON entries (protected, used)",
    "CREATE TABLE ghosts (slot INTEGER PRIMARY KEY, hash, evicted)",
    "CREATE TABLE totals (entries, cost, protected_cost, evicted, budget, boot)",
    "INSERT INTO totals VALUES (0, 0, 0, 0, 0, '')",
    f"CREATE TRIGGER added AFTER INSERT ON entries BEGIN {_ADD} END",
    f"CREATE TRIGGER removed AFTER DELETE ON entries BEGIN {_SUBTRACT} END",
    f"CREATE TRIGGER moved AFTER UPDATE OF protected ON entries BEGIN {_SUBTRACT} {_ADD} END",
)


def cost_of(nbytes: int) -> int:
    return nbytes + -nbytes % _UNIT_BYTES + _ROW_BYTES


def _ghost(entry: Entry, budget_bytes: int) -> tuple[int, int]:
    mark = zlib.crc32(f"{entry.name}-{entry.start}".encode())
    return mark % (budget_bytes // _BYTES_PER_GHOST + 1), mark


class Ledger:
    """The rows and their files. Whatever changes them needs a transaction around it."""

    def __init__(self, connection: Connection, folder: Folder) -> None:
        self._execute = connection.execute
        self._folder = folder

    def _select(self, clauses: str, *values: object) -> list[Entry]:
        rows = self._execute(f"SELECT {_COLUMNS} FROM entries {clauses}", values).fetchall()
        return list(map(Entry._make, rows))

    def total(self, column: str) -> Any:
        return self._execute(f"SELECT {column} FROM totals").fetchall()[0][0]

    def overlapping(self, name: str, start: int, end: int) -> list[Entry]:
        clauses = "WHERE name = ? AND start > ? AND start < ? AND start + nbytes > ?"
        return self._select(clauses, name, start - RUN_BYTES, end, start)

    def beginning(self, prefix: str) -> list[Entry]:
        return self._select("WHERE name >= ? AND name < ?", prefix, f"{prefix}~")

    def remove(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._folder.unlink(entry)
            where = "name = ? AND start = ? AND nbytes = ? AND checksum = ?"
            self._execute(f"DELETE FROM entries WHERE {where}", entry[:4])

    def add(self, entry: Entry, budget_bytes: int) -> bool:
        """Record an entry in place of those that it overlaps, unless it exceeds the budget."""
        replaced = self.overlapping(entry.name, entry.start, entry.start + entry.nbytes)
        self.remove(replaced)
        if cost_of(entry.nbytes) > self._room(budget_bytes):
            return False
        lately = "slot = ? AND hash = ? AND evicted > (SELECT evicted FROM totals) - ?"
        values = (*_ghost(entry, budget_bytes), budget_bytes)
        returns = self._execute(f"DELETE FROM ghosts WHERE {lately}", values).rowcount
        self.evict(budget_bytes, cost_of(entry.nbytes))
        self._insert(entry)
        if returns or any(old.protected for old in replaced):
            self.protect([entry], budget_bytes)
        return True

    def _insert(self, entry: Entry) -> None:
        row = (*entry[:4], time.time_ns(), cost_of(entry.nbytes))
        self._execute("INSERT INTO entries VALUES (?, ?, ?, ?, 0, ?, ?)", row)

    def _room(self, budget_bytes: int) -> int:
        """How much of a budget is left for entries. A directory does not shrink with them."""
        ghost_bytes = budget_bytes // _BYTES_PER_GHOST * _GHOST_BYTES
        return budget_bytes - _FIXED_BYTES - ghost_bytes - os.stat(self._folder.files).st_size

    def note_budget(self, budget_bytes: int) -> None:
        if self.total("budget") != budget_bytes:
            self._execute("UPDATE totals SET budget = ?", (budget_bytes,))
            self._execute("DELETE FROM ghosts")

    def evict(self, budget_bytes: int, wanted_bytes: int = 0) -> None:
        down_to_bytes = self._room(budget_bytes) - wanted_bytes
        while self.total("cost") > down_to_bytes and (
            oldest := self._select("ORDER BY protected, used LIMIT 1")
        ):
            self.remove(oldest)
            self._execute("UPDATE totals SET evicted = evicted + ?", (cost_of(oldest[0].nbytes),))
            ghost = _ghost(oldest[0], budget_bytes)
            self._execute("REPLACE INTO ghosts SELECT ?, ?, evicted FROM totals", ghost)

    def protect(self, entries: Iterable[Entry], budget_bytes: int) -> None:
        self._move(entries, protected=True)
        while self.total("protected_cost") > PROTECTED_SHARE * budget_bytes and (
            oldest := self._select("WHERE protected = 1 ORDER BY used LIMIT 1")
        ):
            self._move(oldest, protected=False)

    def _move(self, entries: Iterable[Entry], *, protected: bool) -> None:
        for entry in entries:
            self._execute(
                "UPDATE entries SET protected = ?, used = ? WHERE name = ? AND start = ?",
                (protected, time.time_ns(), entry.name, entry.start),
            )

    def reconcile(self, boot: str) -> None:
        """Make the rows agree with the files, which a loss of power may have parted."""
        strays = set(self._folder.entries())
        for entry in self._select(""):
            if (bare := Entry(*entry[:4])) in strays:
                strays.remove(bare)
            else:
                self.remove([entry])
        disputed: list[Entry] = []
        for entry in strays:
            if rivals := self.overlapping(entry.name, entry.start, entry.start + entry.nbytes):
                disputed += [entry, *rivals]  # Nothing tells which is the newer.
            else:
                self._insert(entry)
        self.remove(disputed)
        self._execute("UPDATE totals SET boot = ?", (boot,))
