"""Plans for the blocks that the tiers hold."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from gds_store import core, system
from gds_store.cache.objects import blocks
from gds_store.cache.objects.blocks import Wanted
from gds_store.cache.objects.cached_object import CachedObject
from gds_store.cache.tiers.folder import Entry
from gds_store.cache.tiers.memory import Block, MemoryTier
from gds_store.memory.blocks import BLOCK_BYTES
from gds_store.memory.cuda import Gpu
from gds_store.memory.host import HUGE_PAGE_BYTES
from gds_store.memory.regions import DeviceRegion, HostRegion, Region
from gds_store.ranges import Ranges, Span
from gds_store.runtime.workers import for_each, io_depth
from gds_store.services.fs import page_cache, reader
from gds_store.transfer.plans import Extent, InFile, Plan, Plans, Tuning

# How many files of the disk tier are open at a time, and of how many one is asked if it is cached.
_WINDOW_FILES = 32
_FILES_PER_SAMPLE = 8


def tier_words(tier: str) -> str:
    return f"from the cache's {tier} tier"


class Hits:
    """For one transfer, on any of its threads. What a method has served leaves its `wanted`.

    Attributes:
        entries: By block, the files of the disk tier that it has come across.
    """

    def __init__(self, cached: CachedObject, tuning: Tuning, *, counting: bool) -> None:
        self.entries: dict[int, Entry] = {}
        self._cached, self._tiers, self._tuning = cached, cached.tiers, tuning
        self.counting = counting
        self._failed: set[Entry] = set()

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

    def anywhere(self, wanted: Wanted) -> Plans:
        yield from self.in_memory(self._tiers.host, wanted)
        yield from self.in_memory(self._tiers.device, wanted)
        yield from self.on_disk(wanted)

    def in_memory(self, tier: MemoryTier, wanted: Wanted) -> Plans:
        key = self._cached.key
        if tier.held_bytes and (held := {n: block for n in wanted if (block := tier.peek(key(n)))}):
            name = "host" if tier is self._tiers.host else "device"
            yield (plan := self.in_blocks(held, wanted, tier_words(name)))
            self._count(name, len(held), sum(extent.ranges.nbytes for extent in plan.extents))

    def in_blocks(self, held: dict[int, Block], wanted: Wanted, origin: str) -> Plan:
        """A block is leased for as long as the plan is kept."""
        extents = []
        for gpu in {block.gpu for block in held.values()}:
            numbers = sorted(number for number, block in held.items() if block.gpu is gpu)
            shifted = [
                (position, offset + (index - number) * BLOCK_BYTES, nbytes)
                for index, number in enumerate(numbers)
                for position, offset, nbytes in wanted.pop(number)
            ]
            place = region_of([held[number] for number in numbers], gpu)
            extents.append(Extent(place, Ranges.of(shifted), origin=origin))
        return Plan(extents, self._tuning.threads or system.cores())

    def on_disk(self, wanted: Wanted, *, reading: bool = True, counting: bool = True) -> Plans:
        """A file that is gone or damaged, before or meanwhile, leaves its blocks wanted."""
        groups: dict[Entry, Wanted] = {}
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
                    yield self._in_files(shares, reading)
                for entry, file in files.items():
                    if self._is_sound(entry, file):
                        served = blocks.take(wanted, groups[entry]).values()
                        if counting:
                            self._count("disk", len(served), sum(p.nbytes for p in chain(*served)))
            finally:
                for file in filter(None, files.values()):
                    file.close()

    def _in_files(self, shares: list[tuple[core.File, Ranges]], reading: bool) -> Plan:
        tuning, samples = self._tuning, shares[::_FILES_PER_SAMPLE]
        looks = [reader.locate(*share, tuning) for share in samples]
        if len(shares) > 1 and all(_file_of(look.extents[0]).cached for look in looks):
            how, workers = looks[0].extents[0].how, looks[0].workers
            extents = [Extent(InFile(file, cached=True), ranges, how) for file, ranges in shares]
        else:
            plans = [(reader.plan if reading else reader.locate)(*s, tuning) for s in shares]
            extents = [plan.extents[0] for plan in plans]
            workers = plans[0].workers if len(plans) == 1 else tuning.threads or io_depth()
            if reading:
                cold = list(filter(_fills_page_cache, extents))
                for_each(_load_as_huge_pages, cold, min(len(cold), workers))
        origin = tier_words("disk")
        return Plan(
            [
                Extent(_file_of(e)._replace(expendable=True), e.ranges, e.how, origin)
                for e in extents
            ],
            workers,
        )

    def _is_sound(self, entry: Entry, file: core.File | None) -> bool:
        """After it has been read. If not, this transfer does without it."""
        assert self._tiers.disk
        try:
            if file:
                file.verify()
                return True
        except OSError:
            self._tiers.disk.drop(entry)
        self._forget(entry)
        return False

    def _forget(self, entry: Entry) -> None:
        self._failed.add(entry)
        for number in blocks.covering(entry.start, entry.nbytes):
            self.entries.pop(number, None)

    def _count(self, tier: str, items: int, nbytes: int) -> None:
        if self.counting:
            self._tiers.count(tier, items, nbytes)


def region_of(held: list[Block], gpu: Gpu | None) -> Region:
    """Blocks in the order of their numbers. Only an object's last is short, so all are in step."""
    views = [block.view for block in held]
    return DeviceRegion(views, gpu) if gpu else HostRegion(views)


def _file_of(extent: Extent) -> InFile:
    assert isinstance(extent.place, InFile)
    return extent.place


def _fills_page_cache(extent: Extent) -> bool:
    long = len(extent.ranges.parts) == 1 and extent.ranges.nbytes >= HUGE_PAGE_BYTES
    return long and not (extent.is_direct or _file_of(extent).cached)


def _load_as_huge_pages(extent: Extent) -> None:
    span = Span(*extent.ranges.parts[0, 1:].tolist())
    page_cache.load_as_huge_pages(_file_of(extent).file.fd, span)
