"""Cache hits, as plans for the blocks that the tiers hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import TypeAlias

from gds_store import core, system
from gds_store.cache.objects import blocks
from gds_store.cache.objects.blocks import Wanted
from gds_store.cache.objects.cached_object import CachedObject
from gds_store.cache.tiers.folder import CacheEntry
from gds_store.cache.tiers.memory import Block, MemoryTier
from gds_store.memory.cuda import Gpu
from gds_store.memory.host import HUGE_PAGE_BYTES
from gds_store.memory.regions import region_of
from gds_store.ranges import Ranges, Span
from gds_store.runtime.workers import for_each, io_depth
from gds_store.services.fs import page_cache, reader
from gds_store.transfer.plans import Extent, InFile, Plan, Plans, Tuning

# How many files of the disk tier are open at a time, and of how many one is asked if it is cached.
_WINDOW_FILES = 32
_FILES_PER_SAMPLE = 8


_Shares: TypeAlias = list[tuple[core.File, Ranges]]


class Hits:
    """The hits of one transfer. Each method removes the blocks that it serves from `wanted`.

    Attributes:
        entries: By block, the files of the disk tier that it has come across.
    """

    def __init__(self, cached: CachedObject, tuning: Tuning, *, counting: bool) -> None:
        self.entries: dict[int, CacheEntry] = {}
        self._cached, self._tiers, self._tuning = cached, cached.tiers, tuning
        self._counting = counting
        self._failed: set[CacheEntry] = set()

    def search_disk(self, numbers: Iterable[int]) -> None:
        found = self._cached.on_disk(numbers)
        self.entries.update((n, entry) for n, entry in found.items() if entry not in self._failed)

    def forget_damaged(self) -> None:
        """The index lists a file until someone opens it, even if its writer was killed."""
        for entry in set(self.entries.values()):
            assert self._tiers.disk
            if file := self._tiers.disk.open(entry):
                file.close()
            else:
                self._forget(entry)

    def in_memory(self, wanted: Wanted, gpu: Gpu | None) -> Plans:
        """Serve from both memory tiers. The one nearer to the caller's memory comes first."""
        device, host = self._tiers.device, self._tiers.host
        for tier in (device, host) if gpu else (host, device):
            if wanted and tier.held_bytes:
                yield from self.in_tier(tier, wanted)

    def in_tier(self, tier: MemoryTier, wanted: Wanted) -> Plans:
        key = self._cached.key
        if tier.held_bytes and (held := {n: block for n in wanted if (block := tier.peek(key(n)))}):
            name = "host" if tier is self._tiers.host else "device"
            yield (plan := self.in_blocks(held, wanted, name))
            self._count(name, len(held), sum(extent.ranges.nbytes for extent in plan.extents))

    def in_blocks(self, held: dict[int, Block], wanted: Wanted, tier: str) -> Plan:
        """A plan that serves from these blocks, which are leased for as long as it is kept."""
        extents = []
        for gpu in {block.gpu for block in held.values()}:
            numbers = sorted(number for number, block in held.items() if block.gpu is gpu)
            place = region_of([held[number].view for number in numbers], gpu)
            extents.append(Extent(place, blocks.take_packed(wanted, numbers), "", _from_tier(tier)))
        return Plan(extents, self._tuning.threads or system.cores())

    def on_disk(self, wanted: Wanted, *, counting: bool = True) -> Plans:
        """Serve from the disk. A file that is or gets lost or damaged leaves its blocks wanted."""
        return self._by_files(wanted, self._prepare_read, counting)

    def locate_on_disk(self, wanted: Wanted) -> Plans:
        """How the files would be read now. It leaves the page cache as it is."""
        return self._by_files(wanted, partial(self._in_files, reader.locate), counting=False)

    def _by_files(self, wanted: Wanted, plan: Callable[[_Shares], Plan], counting: bool) -> Plans:
        groups: dict[CacheEntry, Wanted] = {}
        for number, parts in wanted.items():
            if entry := self.entries.get(number):
                groups.setdefault(entry, {})[number] = parts
        entries, disk = list(groups), self._tiers.disk
        for first in range(0, len(entries), _WINDOW_FILES):
            assert disk
            window = entries[first : first + _WINDOW_FILES]
            files = dict(zip(window, disk.open_many(window), strict=True))
            try:
                shares = [(f, blocks.ranges_in(groups[e], e.start)) for e, f in files.items() if f]
                if shares:
                    yield plan(shares)
                for entry, file in files.items():
                    if self._is_sound(entry, file):
                        served = blocks.take(wanted, groups[entry]).values()
                        if counting:
                            self._count("disk", len(served), sum(p.nbytes for p in chain(*served)))
            finally:
                for file in filter(None, files.values()):
                    file.close()

    def _prepare_read(self, shares: _Shares) -> Plan:
        plan = self._in_files(reader.plan, shares)
        cold = list(filter(_fills_page_cache, plan.extents))
        for_each(_load_as_huge_pages, cold, min(len(cold), plan.workers))
        return plan

    def _in_files(self, plan_file: Callable[..., Plan], shares: _Shares) -> Plan:
        tuning, samples = self._tuning, shares[::_FILES_PER_SAMPLE]
        looks = [reader.locate(*share, tuning) for share in samples]
        if len(shares) > 1 and all(_file_of(look.extents[0]).cached for look in looks):
            how, workers = looks[0].extents[0].how, looks[0].workers
            extents = [Extent(InFile(file, cached=True), ranges, how) for file, ranges in shares]
        else:
            plans = [plan_file(*share, tuning) for share in shares]
            extents = [plan.extents[0] for plan in plans]
            workers = plans[0].workers if len(plans) == 1 else tuning.threads or io_depth()
        origin = _from_tier("disk")
        extents = [
            Extent(_file_of(e)._replace(expendable=True), e.ranges, e.how, origin) for e in extents
        ]
        return Plan(extents, workers)

    def _is_sound(self, entry: CacheEntry, file: core.File | None) -> bool:
        """Whether a file stayed whole while it was read. If not, this transfer does without it."""
        assert self._tiers.disk
        try:
            if file:
                file.verify()
                return True
        except OSError:
            self._tiers.disk.drop(entry)
        self._forget(entry)
        return False

    def _forget(self, entry: CacheEntry) -> None:
        self._failed.add(entry)
        for number in blocks.covering(entry.start, entry.nbytes):
            self.entries.pop(number, None)

    def _count(self, tier: str, items: int, nbytes: int) -> None:
        if self._counting:
            self._tiers.count(tier, items, nbytes)


def _from_tier(name: str) -> str:
    return f"from the cache's {name} tier"


def _file_of(extent: Extent) -> InFile:
    assert isinstance(extent.place, InFile)
    return extent.place


def _fills_page_cache(extent: Extent) -> bool:
    long = len(extent.ranges.parts) == 1 and extent.ranges.nbytes >= HUGE_PAGE_BYTES
    return long and not (extent.is_direct or _file_of(extent).cached)


def _load_as_huge_pages(extent: Extent) -> None:
    span = Span(*extent.ranges.parts[0, 1:].tolist())
    page_cache.load_as_huge_pages(_file_of(extent).file.fd, span)
