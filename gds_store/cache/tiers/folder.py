"""The layout of a cache's folder, which docs/cache-format.md describes."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gds_store import system
from gds_store.cache.tiers.migration import migrate
from gds_store.errors import FormatError, PermissionDenied

FORMAT = 2

_MARKER = "gds-store-cache-v"
_FILE_NAME = re.compile(
    r"([0-9a-z]+)-(0|[1-9]\d{0,17})-([1-9]\d{0,17})-([0-9a-f]{16}|[0-9a-f]{24})", re.ASCII
)


@functools.cache
def boot_id() -> str:
    """The name of this boot of the machine. Where it has none, each process has its own."""
    return system.boot_id() or os.urandom(16).hex()


class CacheEntry(NamedTuple):
    """One file, which holds `nbytes` of the thing called `name`, from `start` on.

    Attributes:
        protected: It has been used again since it was written.
        used: When it was last noted as used, in nanoseconds since the epoch.
    """

    name: str
    start: int
    nbytes: int
    checksum: str
    protected: bool = False
    used: int = 0

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.start}-{self.nbytes}-{self.checksum}"


class Folder:
    """A cache's folder, and the paths of its files.

    Attributes:
        is_old: It is of format 1 and could not be migrated, so it is read where it lies.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.index = f"{path}/index.sqlite"
        self.is_old = False
        self._marker, self._files = f"{path}/{_MARKER}{FORMAT}", f"{path}/files"
        self._old_marker, self._old_files = f"{path}/{_MARKER}1", f"{path}/entries"

    @property
    def marker(self) -> str:
        return self._old_marker if self.is_old else self._marker

    @property
    def files(self) -> str:
        return self._old_files if self.is_old else self._files

    def check(self) -> bool:
        """Whether it is a cache already, as opposed to empty or missing.

        Raises:
            FormatError: It holds something else, or a cache of a newer format.
            PermissionDenied: It is another user's cache.
        """
        try:
            names = set(os.listdir(self.path)) - {"lost+found"}
        except FileNotFoundError:
            return False
        formats = {name.removeprefix(_MARKER) for name in names if name.startswith(_MARKER)}
        if other := formats - {"1", str(FORMAT)}:
            cause = f"the cache has format {max(other)}, and this gds_store knows up to {FORMAT}"
            raise FormatError(cause, fix="Upgrade, or use another folder.", path=self.path)
        try:  # Not by the listing, which may have missed a marker that was being made.
            owner = self._owner()
        except FileNotFoundError:
            if not names:
                return False
            cause = "the folder is not empty, and is not a cache"
            raise FormatError(
                cause, fix="A new cache needs a new or empty folder.", path=self.path
            ) from None
        if owner != os.geteuid():
            cause = "the cache belongs to another user"
            raise PermissionDenied(cause, fix="Use a folder of your own.", path=self.path)
        return True

    def _owner(self) -> int:
        try:  # In this order, as another process may be renaming it.
            return os.stat(self._old_marker).st_uid
        except FileNotFoundError:
            return os.stat(self._marker).st_uid

    def make(self) -> None:
        """Create whatever is missing, the marker first. A folder of format 1 is migrated."""
        if not self.check():
            os.makedirs(self.path, 0o700, exist_ok=True)
        self._migrate()
        for path in (self._marker, self.index):
            if not os.path.exists(path):
                os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        os.makedirs(self._files, 0o700, exist_ok=True)

    def make_readable(self) -> None:
        """Like `make`, but one of format 1 that is read-only or full may stay as it is."""
        self._unless_old(self.make)

    def _unless_old(self, step: Callable[[], None]) -> None:
        try:
            step()
        except OSError:
            if not self.is_old:
                raise

    def _migrate(self) -> None:
        try:
            if not os.path.exists(self._marker):
                migrate(self._old_marker, self._marker, self._old_files, self._files)
        except OSError:
            self.is_old = os.path.isdir(self._old_files)
            raise
        self.is_old = False

    def path_of(self, entry: CacheEntry) -> str:
        return f"{self.files}/{entry.file_name}"

    def file_names(self) -> list[str]:
        self._unless_old(self._migrate)  # Or the files might be looked for in the wrong place.
        try:
            return os.listdir(self.files)
        except FileNotFoundError:
            return []

    def entries(self) -> Iterator[CacheEntry]:
        return entries_named(self.file_names())

    def beginning(self, prefixes: Iterable[str]) -> Iterator[CacheEntry]:
        """The entries whose names begin so, at a cost that does not grow with the prefixes."""
        wanted, files = set(prefixes), self.file_names()
        lengths = set(map(len, wanted))
        return entries_named(file for n in lengths for file in files if file[:n] in wanted)

    def unlink(self, entry: CacheEntry) -> None:
        self.unlink_many([entry])

    def unlink_many(self, entries: Iterable[CacheEntry]) -> None:
        for entry in entries:
            with suppress(FileNotFoundError):
                os.unlink(self.path_of(entry))


def entries_named(file_names: Iterable[str]) -> Iterator[CacheEntry]:
    """What the names of the files say. A file that is not ours is passed over."""
    for match in filter(None, map(_FILE_NAME.fullmatch, file_names)):
        yield CacheEntry(match[1], int(match[2]), int(match[3]), match[4])
