"""Pins, which keep entries from being evicted."""

from __future__ import annotations

import fcntl
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from gds_store.cache.tiers.claims import lock_bytes
from gds_store.services.fs.syscalls import Descriptor

if TYPE_CHECKING:
    from gds_store.cache.tiers.folder import Folder
    from gds_store.cache.tiers.ledger import Ledger

K = TypeVar("K")

# The bytes of the marker below this one are for claims.
_FIRST_OWNER = 1 << 62


def count_down(counts: Counter[K], keys: Iterable[K]) -> list[K]:
    """Take one pin from each key that has any. Returns those that have none left."""
    freed = []
    for key in keys:
        if counts[key] > 1:
            counts[key] -= 1
        elif counts.pop(key, 0):
            freed.append(key)
    return freed


class DiskPins:
    """The pins of one cache object on the names in a folder. The caller holds a lock.

    Their rows in the index count for as long as their owner, a number, has that byte of the marker
    locked. So `kill -9` ends them.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._counts: Counter[str] = Counter()
        self._unwritten: set[str] = set()
        self._owner = 0
        self._file: Descriptor | None = None

    def add(self, names: Iterable[str]) -> None:
        self._counts.update(names)
        self._unwritten.update(names)

    def remove(self, names: Iterable[str]) -> bool:
        """Whether the index has anything to learn."""
        self._unwritten.update(count_down(self._counts, names))
        return bool(self._unwritten)

    def write(self, ledger: Ledger) -> None:
        """Bring the rows up to date. They are all written anew if the index has lost them."""
        if self._counts and not (self._file and ledger.has_pins(self._owner)):
            self._become_owner()
            ledger.pin_owners()  # It clears away the rows of the dead.
            ledger.pin(self._owner, list(self._counts))
        elif self._unwritten:
            ledger.pin(self._owner, list(self._unwritten & self._counts.keys()))
            ledger.unpin(self._owner, [n for n in self._unwritten if n not in self._counts])

    def settle(self, *, written: bool) -> None:
        """After a transaction. With the last pin the lock goes, which needs no index."""
        if written or not self._counts:
            self._unwritten.clear()
        if not self._counts:
            self._release()

    def abandon(self) -> None:
        """In a forked child, whose descriptor would keep the pins of a killed parent."""
        self._counts.clear()
        self.settle(written=False)

    def _become_owner(self) -> None:
        self._release()
        self._owner = _FIRST_OWNER + int.from_bytes(os.urandom(7))
        self._file = Descriptor(self._folder.marker, os.O_RDWR)
        with suppress(AttributeError, OSError):
            lock_bytes(self._file, fcntl.F_WRLCK, self._owner, 1)

    def _release(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()
