"""One version of one object: what the tiers hold of it, and the origin that has the rest."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable

from gds_store.cache.objects import blocks
from gds_store.cache.objects.versions import Versions, block_name, group_name
from gds_store.cache.tiers import Tiers
from gds_store.cache.tiers.folder import CacheEntry
from gds_store.cache.tiers.ledger import RUN_BYTES, cost_of, room_in
from gds_store.cache.tiers.memory import Block, Key, MemoryTier, lock
from gds_store.memory.blocks import BLOCK_BYTES, BlockPool
from gds_store.memory.cuda import Gpu
from gds_store.memory.rings import STAGING_BYTES
from gds_store.ranges import Ranges, Span
from gds_store.services.contract import Reader
from gds_store.services.hooks import Outdated
from gds_store.services.metadata import Version

_FOLLOWED_OBJECTS = 1024
# Blocks that lie closer together than this on average are looked up in one query.
_DENSE_BLOCKS = 16


class Shared:
    """The state that the stores of one cache share. A pickled copy starts afresh."""

    def __init__(self, tiers: Tiers, ttl_seconds: float | None) -> None:
        self.tiers = tiers
        self.versions = Versions(tiers, ttl_seconds)
        self._ends: OrderedDict[str, int] = OrderedDict()
        self.staging = BlockPool(STAGING_BYTES)

    def __reduce__(self) -> tuple[object, ...]:
        return Shared, (self.tiers, self.versions.ttl_seconds)

    def continues_scan(self, name: str, ranges: Ranges) -> bool:
        """Whether a read begins in the block where the last one ended, and further on in it."""
        if len(ranges.parts) != 1:
            return False
        _, offset, nbytes = ranges.parts[0].tolist()
        with lock:
            end = self._ends.pop(name, 0)
            self._ends[name] = offset + nbytes
            if len(self._ends) > _FOLLOWED_OBJECTS:
                self._ends.popitem(last=False)
        return bool(0 < end <= offset and (end - 1) // BLOCK_BYTES == offset // BLOCK_BYTES)

    def close(self) -> None:
        self.staging.clear()
        self.tiers.close()


class CachedObject:
    """One version of an object in a cache.

    `origin` is the reader that gave the version, or else opens one when it is first needed.

    Attributes:
        fetched_from: The origin has supplied bytes, so it has to be verified.
    """

    def __init__(
        self, shared: Shared, identity: str, version: Version, origin: Reader | Callable[[], Reader]
    ) -> None:
        self.shared, self.tiers, self.size = shared, shared.tiers, version.size
        self.name = block_name(identity, version)
        self.opened = origin if isinstance(origin, Reader) else None
        self.fetched_from = False
        self._group, self._short_name = group_name(identity), bytes.fromhex(self.name[-32:])
        self._identity, self.version, self._origin = identity, version, origin
        self._lock = threading.Lock()

    def key(self, block: int) -> Key:
        return self._group, self._short_name, block

    def span(self, block: int) -> Span:
        return blocks.span_of(range(block, block + 1), self.size)

    @property
    def fits_on_disk(self) -> bool:
        disk = self.tiers.disk
        return bool(disk and cost_of(min(self.size, BLOCK_BYTES)) <= room_in(disk.budget_bytes))

    @property
    def run_blocks(self) -> int:
        """How many blocks are fetched as one. A file must be small beside the disk's budget."""
        most = RUN_BYTES // BLOCK_BYTES
        if self.tiers.disk and self.fits_on_disk:
            return max(1, min(most, self.tiers.disk.budget_bytes // (8 * BLOCK_BYTES)))
        return most

    def reserve(
        self, tier: MemoryTier, numbers: Iterable[int], gpu: Gpu | None, *, insist: bool
    ) -> dict[int, Block]:
        """New memory for the first of these blocks, as far as the tier has room."""
        new = {}
        for number in numbers:
            if not (block := tier.reserve(self.span(number).nbytes, gpu, insist=insist)):
                break
            new[number] = block
        return new

    def in_memory(self, block: int) -> bool:
        key = self.key(block)
        return bool(self.tiers.host.peek(key) or self.tiers.device.peek(key))

    def on_disk(self, numbers: Iterable[int]) -> dict[int, CacheEntry]:
        """The entries that hold these blocks, by block."""
        disk, wanted = self.tiers.disk, set(numbers)
        if not (disk and wanted):
            return {}
        stretches = [range(min(wanted), max(wanted) + 1)]
        if len(stretches[0]) > _DENSE_BLOCKS * len(wanted):
            stretches = blocks.runs(wanted, len(wanted))
        return {
            block: entry
            for run in stretches
            for entry in disk.find(self.name, run.start * BLOCK_BYTES, run.stop * BLOCK_BYTES)
            for block in blocks.covering(entry.start, entry.nbytes)
            if block in wanted
        }

    def is_whole(self) -> bool:
        absent = [block for block in blocks.covering(0, self.size) if not self.in_memory(block)]
        return len(self.on_disk(absent)) == len(absent)

    def origin(self) -> Reader:
        """Raises `Outdated` if the version was only remembered, and is no longer the origin's."""
        with self._lock:
            if self.opened is None:
                self.opened = self._reopen()
            return self.opened

    def _reopen(self) -> Reader:
        assert not isinstance(self._origin, Reader)
        try:
            reader = self._origin()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            pass
        else:
            if reader.version(keep=True) == self.version:
                return reader
            reader.close()
        self.shared.versions.invalidate(self._identity)
        if not self.version.strong:
            raise Outdated("a part has left the cache, and nothing tells if the object is the same")
        raise Outdated("the object changed within the cache's ttl_seconds, and is not all cached")

    def verify(self) -> None:
        if self.opened and self.fetched_from:
            self.opened.verify()

    def close(self) -> None:
        if self.opened:
            self.opened.close()
