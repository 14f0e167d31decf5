"""The names under which objects are cached, and the versions that are still fresh."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections import OrderedDict
from contextlib import closing, suppress
from typing import NamedTuple

from gds_store.cache.tiers import Tiers
from gds_store.cache.tiers.memory import lock
from gds_store.errors import FormatError
from gds_store.services.metadata import Version

_NAMED_FOLDERS = 12
# Without a disk, this many versions are remembered, or one for so many bytes of the budgets.
_FEWEST_REMEMBERED = 4096
_BYTES_PER_REMEMBERED = 16 << 10


class _Record(NamedTuple):
    """A version as the disk keeps it. `checked` is when the origin was asked, by `time.time`."""

    tag: str | None
    size: int
    strong: bool
    checked: float


def group_name(identity: str) -> str:
    """How the names of all versions of an object begin."""
    return "b" + _digest(identity, 16)


def block_name(identity: str, version: Version) -> str:
    return group_name(identity) + _digest(f"{identity}\0{version.tag}\0{version.size}", 32)


def _record_name(identity: str, asker: str = "") -> str:
    """Without an asker, it is also how the names of all the object's records begin."""
    return _folder_name(identity) + _digest(identity, 32) + (asker and _digest(asker, 32))


def _folder_name(identity: str) -> str:
    """How the names of the records of a path, and of all below it, begin."""
    return "v" + "".join(_digest(name, 4) for name in identity.split("/")[:_NAMED_FOLDERS])


def _digest(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:digits]


class Versions:
    """Versions within their time to live. Those on the disk spare other processes a request too."""

    def __init__(self, tiers: Tiers, ttl_seconds: float | None) -> None:
        self.ttl_seconds = ttl_seconds
        self.changes = 0
        self._tiers = tiers
        memory_bytes = tiers.host.budget_bytes + tiers.device.budget_bytes
        self._most = max(_FEWEST_REMEMBERED, memory_bytes // _BYTES_PER_REMEMBERED)
        # By identity and asker: what the disk did not take, and the `changes` before it.
        self._remembered: OrderedDict[str, dict[str, tuple[_Record, int]]] = OrderedDict()
        # The `changes` after each folder's last one, which spares that change a scan.
        self._changed_folders: dict[str, int] = {}
        self._void_before = 0.0

    def recall(self, identity: str, asker: str) -> Version | None:
        """The version last seen with the asker's credentials, while it has time to live."""
        if self.ttl_seconds and (
            record := self._read(_record_name(identity, asker)) or self._in_memory(identity, asker)
        ):
            age = time.time() - record.checked
            if 0 <= age < self.ttl_seconds and record.checked > self._void_before:
                return Version(record.size, record.tag, record.strong)
        return None

    def remember(
        self, identity: str, asker: str, version: Version, checked: float, changes: int
    ) -> None:
        """`checked` and `changes` are as they were before the origin was asked."""
        if not self.ttl_seconds or changes != self.changes:
            return
        record = _Record(version.tag, version.size, version.strong, checked)
        item = _record_name(identity, asker), 0, [memoryview(json.dumps(record).encode())]
        stored = self._tiers.disk and self._tiers.disk.store([item])[0]
        with lock:
            if stored:
                self._remembered.get(identity, {}).pop(asker, None)
            elif changes == self.changes:
                self._remembered.setdefault(identity, {})[asker] = record, changes
                self._remembered.move_to_end(identity)
                if len(self._remembered) > self._most:
                    self._remembered.popitem(last=False)
        if changes != self.changes:  # A write came between, which may have been to this object.
            self.revalidate(identity)

    def revalidate(self, identity: str) -> None:
        """End the time to live of an object's version. Its blocks stay, in case it still holds."""
        if self.ttl_seconds:
            self._forget(identity, [_record_name(identity)])

    def invalidate(self, identity: str, *, below: bool = False) -> None:
        """Drop an object's blocks and its version; with `below`, the versions below it too."""
        group = group_name(identity)
        with lock:
            self.changes += 1
            if below and self._remembered:
                self._changed_folders[identity] = self.changes
            if len(self._changed_folders) > self._most:
                self._remembered.clear()
                self._changed_folders.clear()
            self._tiers.device.discard_group(group)
            self._tiers.host.discard_group(group)
        self._forget(identity, [group, (_folder_name if below else _record_name)(identity)])

    def _forget(self, identity: str, prefixes: list[str]) -> None:
        with lock:
            self._remembered.pop(identity, None)
        if disk := self._tiers.disk:
            try:
                disk.remove(prefixes)
            except (OSError, FormatError):
                self._void_before = time.time()

    def _in_memory(self, identity: str, asker: str) -> _Record | None:
        with lock:
            record, changes = self._remembered.get(identity, {}).get(asker, (None, 0))
            while record and "/" in identity:
                identity = identity.rpartition("/")[0]
                if self._changed_folders.get(identity, 0) > changes:
                    return None
            return record

    def _read(self, name: str) -> _Record | None:
        if disk := self._tiers.disk:
            for entry in disk.find(name):
                if file := disk.open(entry):
                    disk.note_use([entry])
                    with closing(file), suppress(OSError, TypeError, ValueError):
                        return _Record(*json.loads(os.pread(file.fd, file.size, 0)))
        return None
