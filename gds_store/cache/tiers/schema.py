"""The tables of the index, and their migration from format 1."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gds_store.cache.tiers.folder import FORMAT
from gds_store.cache.tiers.policy import ARRAY_PREFIX

if TYPE_CHECKING:
    from sqlite3 import Connection

COLUMNS = "name, start, nbytes, checksum, protected, used"

_PINS = "CREATE TABLE pins (owner, name, PRIMARY KEY (owner, name)) WITHOUT ROWID"
_CREATE = (
    f"CREATE TABLE files ({COLUMNS}, cost, PRIMARY KEY (name, start)) WITHOUT ROWID",
    "CREATE INDEX by_use ON files (protected, used)",
    "CREATE TABLE history (slot INTEGER PRIMARY KEY, hash, last, earlier)",
    "CREATE TABLE totals (entries, cost, protected_cost, budget, boot)",
    "INSERT INTO totals VALUES (0, 0, 0, 0, '')",
    _PINS,
)
# The table's new name keeps a running process of format 1 from changing it.
_MIGRATE = (
    "DROP TRIGGER added",
    "DROP TRIGGER removed",
    "DROP TRIGGER moved",
    "ALTER TABLE entries RENAME TO files",
    f"UPDATE files SET protected = 0 WHERE protected = 1 AND name GLOB '{ARRAY_PREFIX}*'",
    "UPDATE totals SET protected_cost = (SELECT ifnull(sum(cost), 0) FROM files WHERE protected)",
    _PINS,
)


def is_current(connection: Connection) -> bool:
    return connection.execute("PRAGMA user_version").fetchall() == [(FORMAT,)]


def is_empty(connection: Connection) -> bool:
    return not connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()


def view_as_current(connection: Connection) -> None:
    """Let this connection read an index of format 1, and leave the file as it is."""
    connection.execute("CREATE TEMP VIEW files AS SELECT * FROM entries")
    connection.execute("CREATE TEMP TABLE pins (owner, name)")


def install(connection: Connection) -> None:
    """Create or migrate the tables, within a transaction."""
    if not is_current(connection):
        for statement in _CREATE if is_empty(connection) else _MIGRATE:
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {FORMAT}")
