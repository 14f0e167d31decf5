"""One read of a cached object, as plans: what the tiers hold, and then what they lack."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial

from gds_store import core
from gds_store.cache.objects import blocks
from gds_store.cache.objects.blocks import Part, Wanted
from gds_store.cache.objects.cached_object import CachedObject
from gds_store.cache.objects.fetch import Fetcher
from gds_store.cache.objects.hits import Hits, region_of, tier_words
from gds_store.cache.tiers import MISS
from gds_store.cache.tiers.claims import Claim
from gds_store.cache.tiers.ledger import RUN_BYTES
from gds_store.cache.tiers.memory import Block, MemoryTier
from gds_store.errors import GdsUnavailable
from gds_store.memory.blocks import BLOCK_BYTES
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion, HostRegion
from gds_store.ranges import Ranges
from gds_store.runtime.workers import for_each, io_depth
from gds_store.transfer.plans import Extent, InFile, Plan, Plans, Remote, Request

_MISSED = "from the origin, as the cache missed"
# How often a file is put on the disk for cuFile, if it is gone again before it has been read.
_ATTEMPTS = 3
# So many blocks rise from the disk to the host tier at a time.
_LIFTED_BLOCKS = 64


class CachedRead:
    """What a method has planned leaves its `wanted`. What a prefetch brings in is protected."""

    def __init__(self, cached: CachedObject, request: Request, prefetching: bool = False) -> None:
        self._cached, self._tiers, self._request = cached, cached.tiers, request
        self._prefetching = prefetching
        self._needs_files = request.files == "needed"
        self._wanted = blocks.by_block(request.ranges)

    def _start(self, *, counting: bool) -> None:
        self._hits = Hits(self._cached, self._request.tuning, counting=counting)
        self._fetcher = Fetcher(self._cached, self._request, self._hits, self._prefetching)
        below: Iterable[int] = self._wanted
        if (self._tiers.host.held_bytes or self._tiers.device.held_bytes) and not self._needs_files:
            below = [number for number in below if not self._cached.in_memory(number)]
        self._hits.search_disk(below)

    def locate(self) -> Plans:
        self._start(counting=False)
        wanted, disk = self._wanted, self._tiers.disk
        if not self._needs_files:
            yield from self._in_memory(wanted)
        yield from self._hits.on_disk(wanted, reading=False)
        if wanted and self._needs_files and disk and self._cached.fits_on_disk:
            # Any file of the folder shows what cuFile would make of the new ones.
            with closing(core.File(disk.folder.marker)) as sample:
                yield Plan([Extent(InFile(sample), blocks.ranges_in(wanted), origin=_MISSED)])
        elif wanted and self._fetcher.keeps and not self._needs_files:
            yield self._fetching(wanted)
        elif wanted:
            yield from self._from_origin(wanted, reading=False)

    def plans(self) -> Plans:
        self._start(counting=True)
        wanted, gpu = self._wanted, self._request.gpu
        # A scan in small steps meets each block many times, which is no sign of a hot one.
        goes_on = self._cached.shared.goes_on(self._cached.name, self._request.ranges)
        self._protect(sorted(wanted)[goes_on:])
        if self._needs_files:
            yield from self._by_files(wanted)
            return
        if gpu and self._tiers.device.budget_bytes:
            yield from self._by_device_tier(wanted, gpu)
        yield from self._below_device(wanted)

    def prefetch(self) -> Generator[Plan, None, bool]:
        self._start(counting=False)
        wanted, gpu, count = self._wanted, self._request.gpu, len(self._wanted)
        # What is held already must be sound, and must not give way to the rest.
        self._hits.forget_damaged()
        self._protect(wanted, afresh=True)
        if self._fetcher.keeps:
            runs = blocks.runs(wanted, self._cached.run_blocks)
            missing = [n for n in wanted if n not in self._hits.entries]
            fetches = not all(map(self._cached.in_memory, missing))
            workers = self._origin_plan(wanted).workers if fetches else io_depth()
            for_each(self._bring, runs, min(len(runs), workers))
        if gpu and self._tiers.device.budget_bytes and not self._needs_files:
            with closing(self._by_device_tier(wanted, gpu)) as plans:
                yield from (plan for plan in plans if plan.into)
        return self._fetcher.keeps or len(wanted) < count

    def _bring(self, run: range) -> None:
        left = {n: self._wanted[n] for n in run if not self._cached.in_memory(n)}
        if self._fetcher.to_host:
            blocks.take(left, self._lift([n for n in left if n in self._hits.entries]))
        self._fetcher.fetch(left, None)
        self._protect(run)

    def _protect(self, numbers: Iterable[int], *, afresh: bool = False) -> None:
        """Mark these blocks as used again, wherever they have been found."""
        for tier in (self._tiers.host, self._tiers.device):
            for number in numbers if tier.held_bytes else ():
                tier.use(self._cached.key(number))
        if self._tiers.disk and (entries := self._hits.entries):
            found = dict.fromkeys(filter(None, map(entries.get, numbers)))
            self._tiers.disk.note_use(found, afresh=afresh)

    def _in_memory(self, wanted: Wanted) -> Plans:
        tiers = [self._tiers.host, self._tiers.device]
        for tier in reversed(tiers) if self._request.gpu else tiers:
            yield from self._hits.in_memory(tier, wanted)

    def _below_device(self, wanted: Wanted) -> Plans:
        yield from self._in_memory(wanted)
        if self._fetcher.to_host and not self._suits_cufile(wanted):
            on_disk = [number for number in wanted if number in self._hits.entries]
            for first in range(0, len(on_disk), _LIFTED_BLOCKS):
                if lifted := self._lift(on_disk[first : first + _LIFTED_BLOCKS]):
                    yield self._hits.in_blocks(lifted, wanted, tier_words("disk"))
        yield from self._hits.on_disk(wanted)
        if wanted and self._fetcher.keeps:
            yield self._fetching(wanted)
        elif wanted:
            yield from self._from_origin(wanted)

    def _suits_cufile(self, wanted: Wanted) -> bool:
        """Whether the disk's files are cold, so that a detour by the host tier would cost GDS."""
        if not self._request.files:
            return False
        with closing(self._hits.on_disk(wanted, reading=False)) as plans:
            return any(extent.is_direct for extent in next(plans, Plan([])).extents)

    def _lift(self, numbers: list[int]) -> dict[int, Block]:
        """Copy blocks from the disk to the host tier, as far as there is room."""
        new, left = self._reserve(self._tiers.host, sorted(numbers), None)
        if new:
            self._fetcher.fill(self._hits.on_disk(left), HostRegion([b.view for b in new.values()]))
        lifted = {number: block for number, block in new.items() if number not in left}
        for number, block in lifted.items():
            self._fetcher.keep_on_host(number, block)
        return lifted

    def _reserve(
        self, tier: MemoryTier, numbers: list[int], gpu: Gpu | None
    ) -> tuple[dict[int, Block], Wanted]:
        """New blocks, as far as there is room, and the parts that fill them in turn."""
        new: dict[int, Block] = {}
        filling: Wanted = {}
        for number in numbers:
            span = self._cached.span(number)
            if not (
                block := tier.reserve(span.nbytes, gpu, insist=self._prefetching and bool(gpu))
            ):
                break
            filling[number] = [Part(len(new) * BLOCK_BYTES, *span)]
            new[number] = block
        return new, filling

    def _by_device_tier(self, wanted: Wanted, gpu: Gpu) -> Plans:
        """Serve what it holds. Until it is full, load what no other thread is loading."""
        tier, room = self._tiers.device, True
        yield from self._hits.in_memory(tier, wanted)
        while wanted and room:
            claim = Claim(tier, self._cached.name, None)
            try:
                claimed = claim.take(sorted(wanted))
                yield from self._hits.in_memory(tier, wanted)
                absent = [number for number in claimed if number in wanted]
                new, filling = self._reserve(tier, absent, gpu)
                room = len(new) == len(absent)
                if new:
                    yield from self._load(new, filling, gpu)
                    yield self._hits.in_blocks(new, wanted, "")._replace(counted=False)
                claim.release()
            except BaseException:  # Not `finally`, as Ctrl-C may strike on entry to the release.
                claim.release()
                raise

    def _load(self, new: dict[int, Block], filling: Wanted, gpu: Gpu) -> Plans:
        into = region_of(list(new.values()), gpu)
        assert isinstance(into, DeviceRegion)
        with closing(self._below_device(filling)) as plans:
            for plan in plans:
                yield plan if plan.into else plan._replace(into=into)
        self._cached.verify()
        for number, block in new.items():
            self._tiers.device.insert(self._cached.key(number), block)
        if self._prefetching:
            self._protect(new)

    def _by_files(self, wanted: Wanted) -> Plans:
        """For cuFile. A few runs at a time, so that an object may exceed the disk's budget."""
        yield from self._hits.on_disk(wanted)
        if wanted and self._tiers.disk and self._cached.fits_on_disk:
            run_blocks = self._cached.run_blocks
            room = self._tiers.disk.budget_bytes // (8 * run_blocks * BLOCK_BYTES)
            at_once = max(1, min(room, self._origin_plan(wanted).workers))
            runs, fetch = blocks.runs(wanted, run_blocks), partial(self._fetcher.fetch, out=None)
            for first in range(0, len(runs), at_once):
                some = runs[first : first + at_once]
                left = blocks.take(wanted, (number for run in some for number in run))
                for _ in range(_ATTEMPTS):
                    shares = [{n: left[n] for n in run if n in left} for run in some]
                    for_each(partial(fetch, to_disk=True), shares, sum(map(bool, shares)))
                    with closing(self._hits.on_disk(left, counting=False)) as plans:
                        yield from map(_missed, plans)
                wanted |= left
        if wanted:
            yield from self._from_origin(wanted)

    def _fetching(self, wanted: Wanted) -> Plan:
        place, ranges = Remote(self._fetcher.read, BLOCK_BYTES), blocks.ranges_in(wanted)
        how, workers = "", self._request.tuning.threads or io_depth()
        if self._cached.opened or self._hits.counting:
            at_origin = self._origin_plan(wanted)
            how, workers = at_origin.extents[0].how, at_origin.workers
        return Plan([Extent(place, ranges, how, _MISSED)], workers, RUN_BYTES)

    def _origin_plan(self, wanted: Wanted) -> Plan:
        """How the origin would give as many blocks."""
        first = min(wanted)
        ranges = Ranges.one(*blocks.span_of(range(first, first + len(wanted)), self._cached.size))
        with closing(self._cached.origin().locate(Request(ranges, self._request.tuning))) as plans:
            return next(plans)

    def _from_origin(self, wanted: Wanted, *, reading: bool = True) -> Plans:
        """No more than was asked for, as nothing here could keep whole blocks."""
        request = self._request._replace(ranges=blocks.ranges_in(wanted))
        origin = self._cached.origin()
        self._cached.fetched_from |= reading
        with closing(origin.plans(request) if reading else origin.locate(request)) as plans:
            for plan in plans:
                if self._needs_files and not all(isinstance(e.place, InFile) for e in plan.extents):
                    raise GdsUnavailable(
                        "the bytes do not lie in a local file, and the cache has no room on a disk",
                        fix='Give the cache a disk with free room, or use gds="auto".',
                    )
                yield _missed(plan)
        if reading:
            self._tiers.count(MISS, len(wanted), request.ranges.nbytes)


def _missed(plan: Plan) -> Plan:
    return plan._replace(extents=[extent._replace(origin=_MISSED) for extent in plan.extents])
