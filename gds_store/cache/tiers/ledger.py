"""The ledger of the disk tier: the rows of its index, and how they keep the budget.

A file loses its name before its row goes, and gets its bytes only after its row has come. So
wherever a process is killed, the rows count at least what the files hold.

A batch goes into a statement, and comes out of one, as JSON. Python's `sqlite3` would give up the
GIL for each row, and beside a busy thread wait milliseconds to get it back.
"""

from __future__ import annotations

import json
import os
import time
import zlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from itertools import chain, groupby, pairwise
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from gds_store.cache.tiers.claims import may_be_locked
from gds_store.cache.tiers.folder import CacheEntry, Folder, entries_named
from gds_store.cache.tiers.policy import (
    ARRAY_PREFIX,
    PROTECTED_SHARE,
    Arrivals,
    earns_protection,
    slots,
)
from gds_store.cache.tiers.schema import COLUMNS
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

# SQLite before 3.32 binds no more than 999 values.
_ROWS_PER_INSERT = 128

_LISTED = "(SELECT value FROM json_each(?))"
# The order of a CROSS JOIN is kept, so the batch is walked and the table searched.
_NAMED = "json_each(?) AS batch CROSS JOIN files ON start = 0 AND name ="
_FILE_NAME = "name || '-' || start || '-' || nbytes || '-' || checksum"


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

    def _select(self, source: str, *values: object) -> list[CacheEntry]:
        rows = f"SELECT {COLUMNS} FROM {source}"
        text = self._one(f"SELECT json_group_array(json_array({COLUMNS})) FROM ({rows})", *values)
        return list(map(CacheEntry._make, json.loads(text)))

    def _select_rows(self, source: str, *values: object) -> list[CacheEntry]:
        """The same without JSON, which is quicker for a few, and has no limit to its length."""
        rows = self._execute(f"SELECT {COLUMNS} FROM {source}", values).fetchall()
        return list(map(CacheEntry._make, rows))

    def _one(self, query: str, *values: object) -> Any:
        return self._execute(query, values).fetchall()[0][0]

    def total(self, column: str) -> Any:
        return self._one(f"SELECT {column} FROM totals")

    def find(self, names: Sequence[str]) -> list[CacheEntry | None]:
        """For each name, its entry that starts at 0."""
        found = {entry.name: entry for entry in self._named(names)}
        return list(map(found.get, names))

    def file_names(self, names: Sequence[str]) -> list[str | None]:
        """Those of what `find` gives, in half the time."""
        text = self._one(
            f"SELECT group_concat({_FILE_NAME}) FROM {_NAMED} value", json.dumps(names)
        )
        found = {file.partition("-")[0]: file for file in text.split(",")} if text else {}
        return list(map(found.get, names))

    def _named(self, names: Sequence[str]) -> list[CacheEntry]:
        return self._select(f"{_NAMED} batch.value", json.dumps(names)) if names else []

    def overlapping(self, name: str, start: int, end: int) -> list[CacheEntry]:
        source = "files WHERE name = ? AND start > ? AND start < ? AND start + nbytes > ?"
        select = self._select if end - start > RUN_BYTES else self._select_rows
        return select(source, name, start - RUN_BYTES, end, start)

    def beginning(self, prefix: str) -> list[CacheEntry]:
        return self._select_rows("files WHERE name >= ? AND name < ?", prefix, f"{prefix}~")

    def in_order_of_eviction(self) -> Generator[CacheEntry]:
        """Those that are not pinned. It needs no transaction."""
        unpinned = _unpinned([o for o in self._owners() if may_be_locked(self._folder.marker, o)])
        query = f"SELECT {COLUMNS} FROM files WHERE {unpinned} ORDER BY protected, used"
        with closing(self._execute(query)) as rows:
            yield from map(CacheEntry._make, rows)

    def remove(self, entries: Iterable[CacheEntry]) -> None:
        """Remove these files, pinned or not. An entry that has replaced one of them stays."""
        self._folder.unlink_many(entries := list(entries))
        given = {entry[:4] for entry in entries}
        for start, names in _names_by_start(entries):
            rows = self._select(f"files WHERE start = ? AND name IN {_LISTED}", start, names)
            self._delete([row for row in rows if row[:4] in given])

    def _drop(self, rows: Sequence[CacheEntry]) -> None:
        """Like `remove`, for rows that this transaction has read."""
        if rows:
            self._folder.unlink_many(rows)
            self._delete(rows)

    def _delete(self, rows: Sequence[CacheEntry]) -> None:
        if len(rows) == 1:  # For a list SQLite would make a table.
            self._execute("DELETE FROM files WHERE name = ? AND start = ?", rows[0][:2])
        else:
            for values in _names_by_start(rows):
                self._execute(f"DELETE FROM files WHERE start = ? AND name IN {_LISTED}", values)
        self._count(-len(rows), -_cost(rows), -_cost(row for row in rows if row.protected))

    def _insert(self, entries: Sequence[CacheEntry]) -> None:
        """On probation, with the first as the newest."""
        stamps = stamps_for(len(entries))
        for first in range(0, len(entries), _ROWS_PER_INSERT):
            some = entries[first : first + _ROWS_PER_INSERT]
            rows = [(*e[:4], stamps[i], cost_of(e.nbytes)) for i, e in enumerate(some, first)]
            marks = ",".join(["(?,?,?,?,0,?,?)"] * len(rows))
            self._execute(f"INSERT OR FAIL INTO files VALUES {marks}", [*chain(*rows)])
        self._count(len(entries), _cost(entries), 0)

    def _count(self, *changes: int) -> None:
        sums = "entries = entries + ?, cost = cost + ?, protected_cost = protected_cost + ?"
        self._execute(f"UPDATE totals SET {sums}", changes)

    def add_many(self, entries: Sequence[CacheEntry], budget_bytes: int) -> list[bool]:
        """Record entries in place of those that they overlap. For each, whether there was room.

        The first have the first claim on the room. No two of them may overlap.
        """
        self._note_budget(budget_bytes)
        objects = [entry for entry in entries if not entry.name.startswith(ARRAY_PREFIX)]
        self._drop(self._named([e.name for e in entries if e.name.startswith(ARRAY_PREFIX)]))
        room_bytes = self._room(budget_bytes)
        reused = [e for e in objects if self._replace(e, budget_bytes, room_bytes) or e.protected]
        costs = [cost_of(entry.nbytes) for entry in entries]
        fits = self._make_room(costs, room_bytes)
        self._insert(added := [entry for entry, fit in zip(entries, fits, strict=True) if fit])
        if reused:
            self.protect([entry for entry in added if entry in reused], budget_bytes)
        return fits

    def _replace(self, entry: CacheEntry, budget_bytes: int, room_bytes: int) -> bool:
        """Remove what a part of an object overlaps. Whether it has earned protection."""
        if replaced := self.overlapping(entry.name, entry.start, entry.start + entry.nbytes):
            self._drop(replaced)
            return any(old.protected for old in replaced)
        return cost_of(entry.nbytes) <= room_bytes and self._arrive(entry, budget_bytes)

    def _make_room(self, costs: Sequence[int], room_bytes: int) -> list[bool]:
        """Evict for as many as can be kept, and say which those are."""
        free_bytes = room_bytes - self.total("cost")
        possible = [cost for cost in costs if cost <= room_bytes]
        victims = self._victims(0, sum(possible) - free_bytes, len(costs))
        # Only one new entry may displace the protected, or a large batch would be a scan.
        victims += self._victims(1, sum(possible[:1]) - free_bytes - _cost(victims), 1)
        left_bytes, fits = free_bytes + _cost(victims), []
        for cost in costs:
            fits.append(cost <= left_bytes)
            left_bytes -= cost if fits[-1] else 0
        self._drop(_covering(victims, _cost(victims) - left_bytes))
        return fits

    def _victims(self, protected: int, nbytes: int, guess: int) -> list[CacheEntry]:
        """The idlest of a segment that are not pinned and cost so much, or all that there are."""
        if nbytes <= 0:
            return []
        owners = self.pin_owners()
        source = f"files WHERE protected = ? AND {_unpinned(owners)} ORDER BY used LIMIT ?"
        limit = guess + min(guess, 8)  # The directory may have grown, which costs a few more.
        while len(rows := self._select(source, protected, limit)) == limit and _cost(rows) < nbytes:
            limit *= 4
        victims = _covering(sorted(rows, key=attrgetter("used")), nbytes)
        if owners and victims:  # What is pinned is in use, and need not be passed over each time.
            idler = "UPDATE files SET used = ? WHERE protected = ? AND used < ?"
            values = time.time_ns(), protected, victims[-1].used
            self._execute(f"{idler} AND NOT ({_unpinned(owners)})", values)
        return victims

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
        return self._select_rows("files WHERE protected = 1 ORDER BY used LIMIT 1")

    def _room(self, budget_bytes: int) -> int:
        """A directory does not shrink with its files."""
        return room_in(budget_bytes, os.stat(self._folder.files).st_size)

    def _note_budget(self, budget_bytes: int) -> None:
        if self.total("budget") != budget_bytes:
            self._execute("UPDATE totals SET budget = ?", (budget_bytes,))
            self._execute("DELETE FROM history")
            self.evict(budget_bytes)
            # A directory keeps the size that it once had, which may be all of a smaller budget.
            if not self.total("entries") and os.stat(self._folder.files).st_size > _UNIT_BYTES:
                with suppress(OSError):
                    os.rmdir(self._folder.files)
                self._folder.make()

    def evict(self, budget_bytes: int) -> None:
        for protected in (0, 1):
            self._drop(self._victims(protected, self.total("cost") - self._room(budget_bytes), 64))

    def touch(self, uses: Mapping[str, int]) -> None:
        """Record when arrays were last used."""
        row = "name, start, nbytes, checksum, protected, batch.value, cost"
        query = f"REPLACE INTO files SELECT {row} FROM {_NAMED} batch.key WHERE used < batch.value"
        self._execute(query, (json.dumps(uses),))

    def protect(self, entries: Iterable[CacheEntry], budget_bytes: int) -> None:
        self._move(entries, protected=True)
        while self.total("protected_cost") > PROTECTED_SHARE * budget_bytes and (
            oldest := self._idlest_protected()
        ):
            self._move(oldest, protected=False)

    def _move(self, entries: Iterable[CacheEntry], *, protected: bool) -> None:
        where, moved_bytes = "WHERE name = ? AND start = ?", 0
        for entry in entries:
            change = f"SELECT total(cost * (? - protected)) FROM files {where}"
            moved_bytes += int(self._one(change, protected, *entry[:2]))
            values = protected, time.time_ns(), *entry[:2]
            self._execute(f"UPDATE files SET protected = ?, used = ? {where}", values)
        self._count(0, 0, moved_bytes)

    def pin(self, owner: int, names: Sequence[str]) -> None:
        query = "INSERT OR IGNORE INTO pins SELECT ?, value FROM json_each(?)"
        self._execute(query, (owner, json.dumps(names)))

    def unpin(self, owner: int, names: Sequence[str]) -> None:
        query = f"DELETE FROM pins WHERE owner = ? AND name IN {_LISTED}"
        self._execute(query, (owner, json.dumps(names)))

    def has_pins(self, owner: int) -> bool:
        return bool(self._one("SELECT EXISTS (SELECT 1 FROM pins WHERE owner = ?)", owner))

    def pin_owners(self) -> list[int]:
        """Those that live. The pins of the others are removed."""
        owners = self._owners()
        for dead in [owner for owner in owners if not may_be_locked(self._folder.marker, owner)]:
            self._execute("DELETE FROM pins WHERE owner = ?", (dead,))
            owners.remove(dead)
        return owners

    def _owners(self) -> list[int]:
        owners = [0]
        while owner := self._one("SELECT min(owner) FROM pins WHERE owner > ?", owners[-1]):
            owners.append(int(owner))
        return owners[1:]

    def reconcile(self, boot: str) -> None:
        """Make the rows agree with the files, which a loss of power may have parted."""
        strays, lost = set(self._folder.file_names()), []
        for (file_name,) in self._execute(f"SELECT {_FILE_NAME} FROM files"):
            if file_name in strays:
                strays.remove(file_name)
            else:
                lost.append(file_name)
        self.remove(entries_named(lost))
        self._adopt(list(entries_named(sorted(strays))))
        if self.total("boot") != boot:
            self._execute("DELETE FROM pins")
            self._execute("UPDATE totals SET boot = ?", (boot,))

    def _adopt(self, strays: list[CacheEntry]) -> None:
        """Record files that have no row. Of two that overlap both go, as either may be older."""
        names = [name for name, _ in groupby(entry.name for entry in strays)]
        known = self._select(f"files WHERE name IN {_LISTED}", json.dumps(names))
        disputed: set[CacheEntry] = set()
        reaching = None  # Of this name's entries so far, the one that ends last.
        for before, entry in pairwise(sorted([*known, *strays])):
            if not reaching or reaching.name != before.name or _end(before) > _end(reaching):
                reaching = before
            if entry.name == reaching.name and entry.start < _end(reaching):
                disputed |= {entry, reaching}
        self.remove(disputed)
        self._insert([entry for entry in strays if entry not in disputed])


def stamps_for(count: int) -> range:
    """Times of use for a batch, the newest first. They are past by the time it is dealt with."""
    now = time.time_ns()
    return range(now + count, now, -1)


def _end(entry: CacheEntry) -> int:
    return entry.start + entry.nbytes


def _cost(entries: Iterable[CacheEntry]) -> int:
    return sum(map(cost_of, map(attrgetter("nbytes"), entries)))


def _covering(entries: list[CacheEntry], nbytes: int) -> list[CacheEntry]:
    """The fewest from the start that cost so much."""
    for count, entry in enumerate(entries):
        if nbytes <= 0:
            return entries[:count]
        nbytes -= cost_of(entry.nbytes)
    return entries


def _names_by_start(entries: Iterable[CacheEntry]) -> list[tuple[int, str]]:
    groups = groupby(sorted(entries, key=attrgetter("start")), attrgetter("start"))
    return [(start, json.dumps([entry.name for entry in group])) for start, group in groups]


def _unpinned(owners: Sequence[int]) -> str:
    """A condition on a row of `files`."""
    listed = ",".join(map(str, owners))
    return f"NOT EXISTS (SELECT 1 FROM pins WHERE owner IN ({listed}) AND pins.name = files.name)"
