"""A cache miss, as plans: whole blocks are fetched and kept, and then the read is served."""

from __future__ import annotations

import math
from contextlib import closing
from functools import partial

from gds_store import core, system
from gds_store.cache.objects import blocks
from gds_store.cache.objects.blocks import Wanted
from gds_store.cache.objects.cached_object import CachedObject
from gds_store.cache.objects.hits import Hits
from gds_store.cache.tiers import MISS
from gds_store.cache.tiers.claims import Claim
from gds_store.cache.tiers.memory import Block
from gds_store.errors import GdsUnavailable
from gds_store.memory import host
from gds_store.memory.blocks import BLOCK_BYTES
from gds_store.memory.regions import HostRegion
from gds_store.ranges import Ranges
from gds_store.runtime.workers import for_each, io_depth
from gds_store.transfer.clusters import request_bytes
from gds_store.transfer.plans import Batch, Extent, InFile, Plan, Plans, Request, amended

_MISSED = "from the origin, as the cache missed"
# Batches that share the staging, so that the origin is kept busy while some are being stored.
_BRANCHES = 4
# Where memory allows, a read is cut into no more batches than this. The remote engine gets them
# all at once, as a far bucket needs hundreds of requests in flight.
_MOST_BATCHES = 16
# How often a file is put on the disk for cuFile, if it is gone again before it has been read.
_ATTEMPTS = 3


class Miss:
    """The blocks of one transfer that no tier holds. Each is fetched once among all processes.

    Attributes:
        to_host: The host tier takes what is fetched.
        keeps: A tier takes it that can serve this transfer.
    """

    def __init__(self, cached: CachedObject, request: Request, hits: Hits, protect: bool) -> None:
        self._cached, self._tiers, self._hits = cached, cached.tiers, hits
        self._request, self._tuning, self._protect = request, request.tuning, protect
        self._needs_files = request.files == "needed"
        # `plans` sets these by what it finds missing.
        self._how, self._branches, self._staged_blocks = "", 1, 1
        self._disk = cached.tiers.disk if cached.fits_on_disk else None
        host_bytes = cached.tiers.host.budget_bytes
        # A read that outgrows the host tier would copy its blocks there only to evict them.
        outgrows = self._disk and request.ranges.nbytes > host_bytes
        self.to_host = min(cached.size, BLOCK_BYTES) <= host_bytes and not outgrows
        self.keeps = bool(self._disk) or (self.to_host and not self._needs_files)

    def locate(self, wanted: Wanted) -> Plans:
        """Where the read would be served from."""
        ranges = blocks.ranges_in(wanted)
        if not self.keeps:
            yield from self._as_missed(self._cached.origin().locate(self._narrowed(ranges)))
        elif self._disk and self._needs_files:
            # Any file of the folder shows what cuFile would make of the new ones.
            with closing(core.File(self._disk.folder.marker)) as sample:
                yield Plan([Extent(InFile(sample), ranges, origin=_MISSED)])
        else:  # From staging. An origin that a time to live has left unopened is not asked how.
            how = self._origin_plan(wanted).extents[0].how if self._cached.opened else ""
            yield Plan([Extent(HostRegion([]), ranges, how, _MISSED)])

    def plans(self, wanted: Wanted) -> Plans:
        """Serve all that is wanted, in large batches. The origin makes one plan for each."""
        if not self.keeps:
            yield from self._pass_through(wanted)
            return
        at_origin = self._origin_plan(wanted)
        self._how = at_origin.extents[0].how
        numbers, step = sorted(wanted), self._size_batches(len(wanted), at_origin)
        batches = [
            self._batch(blocks.take(wanted, numbers[first : first + step]))
            for first in range(0, len(numbers), step)
        ]
        yield Plan([], self._branches, branches=batches)

    def _size_batches(self, count: int, at_origin: Plan) -> int:
        """Settle how so many blocks are fetched. Returns how many make a batch."""
        tuning, run_blocks = self._tuning, self._cached.run_blocks
        staged = tuning.staging_bytes // BLOCK_BYTES
        if self._disk and self._needs_files:  # No file may be evicted before it has been read.
            staged = min(staged, self._disk.budget_bytes // (8 * BLOCK_BYTES))
        # So many blocks may be on their way. In the caller's new array they need no room of ours.
        room = max(staged, count if self._request.out else self._room_in_tier())

        def whole_runs(block_count: int) -> int:
            return max(1, block_count // run_blocks) * run_blocks

        branches = min(_BRANCHES, at_origin.workers)
        self._staged_blocks = whole_runs(staged // branches)
        if isinstance(at_origin.extents[0].place, Batch):
            branches = min(_MOST_BATCHES, tuning.threads or _MOST_BATCHES)
            # Requests as long as one transfer of all that is on its way would make.
            nbytes = tuning.request_bytes or request_bytes(min(count, room) * BLOCK_BYTES)
            self._tuning = tuning._replace(request_bytes=nbytes)
        step = max(self._staged_blocks, whole_runs(min(room // branches, count // _MOST_BATCHES)))
        self._branches = max(1, min(branches, math.ceil(min(count, room) / step)))
        return step

    def _batch(self, left: Wanted) -> Plans:
        """One branch of the plan: claim and serve these blocks, until none is left."""
        lock_file = self._disk.folder.marker if self._disk else None
        while left:
            claim = Claim(self._tiers, self._cached.name, lock_file)
            yield from claim.held_during(self._serve(claim, left))

    def _serve(self, claim: Claim, left: Wanted) -> Plans:
        """Serve those of the blocks that nobody else is fetching."""
        mine = blocks.take(left, claim.take(sorted(left)))
        # Whoever had the claim before may have fetched them.
        self._hits.search_disk(mine)
        if not self._needs_files:
            yield from self._hits.in_memory(mine, self._request.gpu)
        yield from self._hits.on_disk(mine)
        if (out := self._request.out) and (whole := self._take_whole(mine)):
            left |= mine
            yield from self._fill(whole, HostRegion([out]), {}, is_ours=False)
        elif new := self._reserve(mine):
            yield from self._serve_from(HostRegion([b.view for b in new.values()]), mine, new)
        else:
            left |= blocks.take(mine, sorted(mine)[self._staged_blocks :])
            for _ in range(_ATTEMPTS):
                if nbytes := sum(self._cached.span(number).nbytes for number in mine):
                    claim.take_staging(nbytes, self._tuning.staging_bytes)
                    take = self._cached.shared.staging.take
                    yield from self._serve_from(HostRegion([take(nbytes).data]), mine, {})
            if mine:
                yield from self._pass_through(mine)

    def _take_whole(self, wanted: Wanted) -> Wanted:
        """Move out the blocks that a read of one range takes whole, unless staging saves a turn."""
        if len(self._request.ranges.parts) > 1:
            return {}
        whole = [n for n, (part,) in wanted.items() if part.nbytes == self._cached.span(n).nbytes]
        return {} if len(whole) < len(wanted) <= self._staged_blocks else blocks.take(wanted, whole)

    def _room_in_tier(self) -> int:
        """How many blocks the host tier can have filled in place. Half is left to other reads."""
        serves = self.to_host and not self._needs_files
        return self._tiers.host.unprotected_bytes // BLOCK_BYTES // 2 if serves else 0

    def _reserve(self, wanted: Wanted) -> dict[int, Block]:
        """New blocks of the host tier in order, for all of these or for none."""
        if len(wanted) > self._room_in_tier():
            return {}
        new = self._cached.reserve(self._tiers.host, sorted(wanted), None, insist=self._protect)
        return new if len(new) == len(wanted) else {}

    def _serve_from(self, memory: HostRegion, wanted: Wanted, new: dict[int, Block]) -> Plans:
        """Fetch into our own memory and serve from it. The caller could change its own too soon."""
        numbers = sorted(wanted)
        yield from self._fill(blocks.packed(numbers, self._cached.size), memory, new, is_ours=True)
        if self._needs_files:
            yield from self._as_missed(self._hits.on_disk(wanted, counting=False))
        else:
            extent = Extent(memory, blocks.take_packed(wanted, numbers), self._how, _MISSED)
            yield Plan([extent], self._share(self._tuning.threads or system.cores()))

    def _fill(
        self, whole: Wanted, memory: HostRegion, new: dict[int, Block], *, is_ours: bool
    ) -> Plans:
        """Fetch whole blocks into the memory, and keep them. It may be that of `new` blocks."""
        threads, staging_bytes = self._tuning.threads, self._tuning.staging_bytes
        tuning = self._tuning._replace(
            threads=threads and self._share(threads), staging_bytes=self._share(staging_bytes)
        )
        origin, ranges = self._cached.origin(), blocks.ranges_in(whole)
        out = memory.views[0] if len(memory.views) == 1 else None
        amend = partial(Plan.redirected, into=memory, counted=False) if is_ours else _missed
        yield from amended(origin.plans(Request(ranges, tuning, out=out)), amend)
        origin.verify()
        self._tiers.count(MISS, len(whole), ranges.nbytes)
        runs = blocks.runs(whole, self._cached.run_blocks)
        workers = self._share(threads or (io_depth() if self._disk else system.cores()))
        for_each(partial(self._keep, whole, memory, new), runs, min(len(runs), workers))

    def _keep(self, whole: Wanted, memory: HostRegion, new: dict[int, Block], run: range) -> None:
        """Put a run of fetched blocks in the host tier and on the disk."""
        tier = self._tiers.host
        for number in run if self.to_host else ():
            ((position, _, nbytes),) = whole[number]
            block = new.get(number)
            if not block and (block := tier.reserve(nbytes, insist=self._protect)):
                host.copy(block.view, *memory.window(position, nbytes))
            if block:
                tier.insert(self._cached.key(number), block, protect=self._protect)
        if self._disk:
            offset, nbytes = blocks.span_of(run, self._cached.size)
            item = self._cached.name, offset, memory.window(whole[run.start][0].position, nbytes)
            (entry,) = self._disk.store([item], protected=self._protect)
            if entry:
                self._hits.entries.update(dict.fromkeys(run, entry))

    def _pass_through(self, wanted: Wanted) -> Plans:
        """Serve straight from the origin, and only what was asked for, as no tier could keep it."""
        request = self._narrowed(blocks.ranges_in(wanted))
        self._cached.fetched_from = True
        yield from self._as_missed(self._cached.origin().plans(request))
        self._tiers.count(MISS, len(wanted), request.ranges.nbytes)
        wanted.clear()

    def _as_missed(self, plans: Plans) -> Plans:
        return amended(plans, _missed_in_files if self._needs_files else _missed)

    def _origin_plan(self, wanted: Wanted) -> Plan:
        """How the origin would give as many blocks."""
        first = min(wanted)
        ranges = Ranges.one(*blocks.span_of(range(first, first + len(wanted)), self._cached.size))
        with closing(self._cached.origin().locate(Request(ranges, self._tuning))) as plans:
            return next(plans)

    def _narrowed(self, ranges: Ranges) -> Request:
        return self._request._replace(ranges=ranges)

    def _share(self, total: int) -> int:
        """What one branch may use of the transfer's threads or staging."""
        return max(1, total // self._branches)


def _missed(plan: Plan) -> Plan:
    return plan._replace(extents=[extent._replace(origin=_MISSED) for extent in plan.extents])


def _missed_in_files(plan: Plan) -> Plan:
    if not (plan.into or all(isinstance(extent.place, InFile) for extent in plan.extents)):
        raise GdsUnavailable(
            "the bytes do not lie in a local file, and the cache has no room on a disk",
            fix='Give the cache a disk with free room, or use gds="auto".',
        )
    return _missed(plan)
