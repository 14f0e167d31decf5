"""The three tiers with their budgets and statistics, which both kinds of cache are built on."""

from __future__ import annotations

import errno
import os
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from gds_store import checks
from gds_store.cache.tiers.device import DeviceTier
from gds_store.cache.tiers.folder import Folder
from gds_store.cache.tiers.host import HostTier
from gds_store.cache.tiers.memory import lock
from gds_store.errors import InvalidPath, Operation
from gds_store.paths import StrPath
from gds_store.services import urls

if TYPE_CHECKING:
    from gds_store.cache.tiers.disk import DiskTier

MISS = "origin"


class TierStats(NamedTuple):
    """The statistics of one tier.

    Attributes:
        hits: How many blocks or arrays it has served.
        hit_bytes: How many bytes it has served.
        held_bytes: How much of its budget is taken now; on the disk, by all processes.
        budget_bytes: 0 if the cache has no such tier.
    """

    hits: int
    hit_bytes: int
    held_bytes: int
    budget_bytes: int


class Stats(NamedTuple):
    """The statistics of one cache object.

    Attributes:
        misses: How many blocks or arrays no tier held.
        fetched_bytes: How much was read from the origin for them.
    """

    device: TierStats
    host: TierStats
    disk: TierStats
    misses: int
    fetched_bytes: int


class Tiers:
    """A cache's tiers. A pickled copy has the same budgets and disk, and empty memory."""

    def __init__(
        self, device_bytes: int, host_bytes: int, disk: StrPath | None, disk_bytes: int
    ) -> None:
        device_bytes = _budget("device_bytes", device_bytes)
        host_bytes = _budget("host_bytes", host_bytes)
        disk_bytes = _budget("disk_bytes", disk_bytes)
        if (disk is None) != (disk_bytes == 0):
            raise ValueError("a disk tier needs both disk, its folder, and disk_bytes, its budget")
        path = None if disk is None else absolute(disk)
        self._arguments = device_bytes, host_bytes, path, disk_bytes
        self.device = DeviceTier(device_bytes)
        self.host = HostTier(host_bytes)
        self.disk = None if path is None else _open_disk(path, disk_bytes)
        self._counts: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    def __reduce__(self) -> tuple[object, ...]:
        return Tiers, self._arguments

    def __str__(self) -> str:
        names = ("device_bytes", "host_bytes", "disk", "disk_bytes")
        return ", ".join(f"{n}={v!r}" for n, v in zip(names, self._arguments, strict=True))

    def count(self, tier: str, items: int, nbytes: int) -> None:
        with lock:
            self._counts[tier] += items
            self._bytes[tier] += nbytes

    def stats(self) -> Stats:
        tiers = {"device": self.device, "host": self.host, "disk": self.disk}
        sizes = {name: (t.held_bytes, t.budget_bytes) if t else (0, 0) for name, t in tiers.items()}
        with lock:
            device, host, disk = (
                TierStats(self._counts[name], self._bytes[name], *sizes[name]) for name in tiers
            )
            return Stats(device, host, disk, self._counts[MISS], self._bytes[MISS])

    def close(self) -> None:
        self.device.clear()
        self.host.clear()
        if self.disk:
            self.disk.index.close()


def absolute(disk: StrPath) -> str:
    scheme, path = urls.parse(os.path.expanduser(os.fsdecode(disk)))
    if scheme or not path or "\0" in path:
        raise InvalidPath("a cache's folder must be a local path")
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _budget(name: str, nbytes: int) -> int:
    nbytes = checks.integer(name, nbytes)
    if not 0 <= nbytes < 1 << 63:
        raise ValueError(f"{name} must be at least 0 and below 2**63, not {nbytes}")
    return nbytes


def _open_disk(path: str, budget_bytes: int) -> DiskTier:
    from gds_store.cache.tiers.disk import DiskTier  # It loads SQLite.

    folder = Folder(path)
    with Operation("open", path):
        try:
            folder.make_readable()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # There may be room later.
                raise
    return DiskTier(folder, budget_bytes)
