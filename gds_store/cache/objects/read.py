"""One read of a cached object, as plans: what the tiers hold, and then what they lack."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial

from gds_store.cache.objects import blocks
from gds_store.cache.objects.blocks import Wanted
from gds_store.cache.objects.cached_object import CachedObject
from gds_store.cache.objects.hits import Hits
from gds_store.cache.objects.miss import Miss
from gds_store.cache.tiers.claims import Claim
from gds_store.cache.tiers.memory import Block, MemoryTier
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import region_of
from gds_store.transfer.plans import Plan, Plans, Request, amended

# So many blocks are promoted from the disk to the host tier at a time.
_PROMOTED_BLOCKS = 64


class CachedRead:
    """The plans for one request. Each method removes the blocks that it serves from `wanted`.

    Args:
        purpose: "read", "locate" or "prefetch". Only a read counts hits, and a prefetch protects
            what it brings in.
    """

    def __init__(self, cached: CachedObject, request: Request, purpose: str) -> None:
        self._cached, self._tiers, self._request = cached, cached.tiers, request
        self._prefetching = purpose == "prefetch"
        self._needs_files = request.files == "needed"
        self._wanted = blocks.by_block(request.ranges)
        self._hits = Hits(cached, request.tuning, counting=purpose == "read")
        self._miss = Miss(cached, request, self._hits, protect=self._prefetching)

    def locate(self) -> Plans:
        wanted = self._look_up_wanted()
        if not self._needs_files:
            yield from self._hits.in_memory(wanted, self._request.gpu)
        yield from self._hits.locate_on_disk(wanted)
        if wanted:
            yield from self._miss.locate(wanted)

    def plans(self) -> Plans:
        """Serve the read from the nearest tier, and fill the tiers on the way from the origin."""
        wanted, gpu = self._look_up_wanted(), self._request.gpu
        # A scan in small steps meets each block many times, which is no sign of a hot one.
        continues = self._cached.shared.continues_scan(self._cached.name, self._request.ranges)
        self._protect(sorted(wanted)[1 if continues else 0 :])
        if self._needs_files:
            yield from self._from_disk_or_origin(wanted)
            return
        if gpu and self._tiers.device.budget_bytes:
            yield from self._by_device_tier(wanted, gpu)
        yield from self._below_device(wanted)

    def prefetch(self) -> Plans:
        wanted, gpu = self._look_up_wanted(), self._request.gpu
        # What is held already must be sound, and must not give way to the rest.
        self._hits.forget_damaged()
        self._protect(wanted, afresh=True)
        if self._miss.keeps:
            yield Plan([])  # A sign that the object is kept, even if nothing is missing.
            left = {n: parts for n, parts in wanted.items() if not self._cached.in_memory(n)}
            if self._miss.to_host:
                yield from self._by_host_tier(left)
            if missing := {n: parts for n, parts in left.items() if n not in self._hits.entries}:
                yield from self._miss.plans(missing)
            self._protect(wanted)
        if gpu and self._tiers.device.budget_bytes and not self._needs_files:
            yield from self._by_device_tier(wanted, gpu)

    def _look_up_wanted(self) -> Wanted:
        """Look on the disk for the blocks that memory cannot serve. Returns all that is wanted."""
        below: Iterable[int] = self._wanted
        if (self._tiers.host.held_bytes or self._tiers.device.held_bytes) and not self._needs_files:
            below = [number for number in below if not self._cached.in_memory(number)]
        self._hits.search_disk(below)
        return self._wanted

    def _protect(self, numbers: Iterable[int], *, afresh: bool = False) -> None:
        """Mark these blocks as used again, wherever they have been found."""
        for tier in (self._tiers.host, self._tiers.device):
            for number in numbers if tier.held_bytes else ():
                tier.use(self._cached.key(number))
        if self._tiers.disk and (entries := self._hits.entries):
            found = dict.fromkeys(filter(None, map(entries.get, numbers)))
            self._tiers.disk.note_use(found, afresh=afresh)

    def _below_device(self, wanted: Wanted) -> Plans:
        """Serve from memory, the disk or the origin, and add nothing to the device tier."""
        yield from self._hits.in_memory(wanted, self._request.gpu)
        if not wanted:
            return
        if self._miss.to_host and not self._suits_cufile(wanted):
            yield from self._by_host_tier(wanted)
        yield from self._from_disk_or_origin(wanted)

    def _from_disk_or_origin(self, wanted: Wanted) -> Plans:
        yield from self._hits.on_disk(wanted)
        if wanted:
            yield from self._miss.plans(wanted)

    def _suits_cufile(self, wanted: Wanted) -> bool:
        """Whether the disk's files are cold, so that going by the host tier would cost GDS."""
        if not self._request.files:
            return False
        with closing(self._hits.locate_on_disk(dict(wanted))) as plans:
            return any(extent.is_direct for extent in next(plans, Plan([])).extents)

    def _by_host_tier(self, wanted: Wanted) -> Plans:
        """Serve what the disk holds by way of the host tier, as far as that has room."""
        on_disk = sorted(number for number in wanted if number in self._hits.entries)
        for first in range(0, len(on_disk), _PROMOTED_BLOCKS):
            some = on_disk[first : first + _PROMOTED_BLOCKS]
            if new := (yield from self._promote(self._tiers.host, some, None, self._hits.on_disk)):
                yield self._hits.in_blocks(new, wanted, "disk")

    def _by_device_tier(self, wanted: Wanted, gpu: Gpu) -> Plans:
        """Serve from the device tier. Until it is full, load what no other thread is loading."""
        tier, has_room = self._tiers.device, True

        def load(claim: Claim) -> Plans:
            nonlocal has_room
            claimed = claim.take(sorted(wanted))
            yield from self._hits.in_tier(tier, wanted)
            absent = [number for number in claimed if number in wanted]
            new = yield from self._promote(tier, absent, gpu, self._below_device)
            has_room = len(new) == len(absent)
            if new:
                yield self._hits.in_blocks(new, wanted, "device")._replace(counted=False)

        yield from self._hits.in_tier(tier, wanted)
        while wanted and has_room:
            claim = Claim(tier, self._cached.name, None)
            yield from claim.held_during(load(claim))

    def _promote(
        self,
        tier: MemoryTier,
        numbers: list[int],
        gpu: Gpu | None,
        source: Callable[[Wanted], Plans],
    ) -> Generator[Plan, None, dict[int, Block]]:
        """Fill new blocks of a tier from below, as far as there is room. Returns those filled."""
        new = self._cached.reserve(tier, numbers, gpu, insist=self._prefetching and bool(gpu))
        unfilled = blocks.packed(new, self._cached.size)
        into = region_of([block.view for block in new.values()], gpu)
        # The route of a read is the one by which its bytes reach the GPU.
        yield from amended(source(unfilled), partial(Plan.redirected, into=into, counted=bool(gpu)))
        self._cached.verify()
        filled = {number: block for number, block in new.items() if number not in unfilled}
        for number, block in filled.items():
            tier.insert(self._cached.key(number), block, protect=self._prefetching)
        return filled
