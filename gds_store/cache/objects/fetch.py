"""Fetches whole blocks from the origin, once among all threads and processes, and keeps them."""

from __future__ import annotations

from functools import partial

from gds_store.cache.objects import blocks
from gds_store.cache.objects.blocks import Wanted
from gds_store.cache.objects.cached_object import CachedObject
from gds_store.cache.objects.hits import Hits
from gds_store.cache.tiers import MISS
from gds_store.cache.tiers.claims import Claim
from gds_store.cache.tiers.memory import Block
from gds_store.memory import host
from gds_store.memory.blocks import BLOCK_BYTES
from gds_store.memory.copies import spread
from gds_store.memory.regions import HostRegion
from gds_store.ranges import Ranges, Span
from gds_store.runtime.workers import and_finally
from gds_store.transfer import movers
from gds_store.transfer.plans import Plans, Request


class Fetcher:
    """For one transfer, on any of its threads.

    Attributes:
        to_host: The host tier takes what passes.
        keeps: The host tier or the disk does.
    """

    def __init__(self, cached: CachedObject, request: Request, hits: Hits, protects: bool) -> None:
        self._cached, self._tiers, self._hits = cached, cached.tiers, hits
        self._request, self._protects = request, protects
        on_disk, host_bytes = cached.fits_on_disk, cached.tiers.host.budget_bytes
        # A read that outgrows the host tier would copy its blocks there only to evict them.
        self.to_host = min(cached.size, BLOCK_BYTES) <= host_bytes and not (
            on_disk and request.ranges.nbytes > host_bytes
        )
        self.keeps = on_disk or self.to_host

    def read(self, offset: int, out: memoryview) -> None:
        """Fill `out` from the origin, or from whoever is fetching its blocks already."""
        wanted = blocks.by_block(Ranges.one(offset, len(out)))
        for run in blocks.runs(wanted, self._cached.run_blocks):
            self.fetch(blocks.take(wanted, run), HostRegion([out]))

    def fetch(self, left: Wanted, out: HostRegion | None, *, to_disk: bool = False) -> None:
        """Bring a run of blocks into a tier, or with `to_disk` into that one. It empties `left`."""
        disk = self._tiers.disk
        lock_file = disk.folder.marker if disk and self._cached.fits_on_disk else None
        while left:
            claim = Claim(self._tiers, self._cached.name, lock_file)
            held = and_finally(partial(self._take, claim, left, out, to_disk), claim.release)
            if out:
                self.fill(self._hits.anywhere(held), out)
                left |= held

    def fill(self, plans: Plans, out: HostRegion) -> None:
        staging_bytes = self._request.tuning.staging_bytes
        movers.each(plans, lambda plan: movers.move(plan, plan.into or out, staging_bytes))

    def keep_on_host(self, number: int, block: Block) -> None:
        self._tiers.host.insert(key := self._cached.key(number), block)
        if self._protects:
            self._tiers.host.use(key)

    def _take(self, claim: Claim, left: Wanted, out: HostRegion | None, to_disk: bool) -> Wanted:
        """Take some blocks out of `left`. Return those that have been fetched by another."""
        mine = blocks.take(left, claim.take(sorted(left)))
        self._hits.search_disk(mine)
        missing = [
            number
            for number in mine
            if number not in self._hits.entries and (to_disk or not self._cached.in_memory(number))
        ]
        for run in blocks.runs(missing, self._cached.run_blocks):
            span = blocks.span_of(run, self._cached.size)
            ranges = blocks.ranges_in(blocks.take(mine, run), span.offset)
            if out and self._request.private and ranges.nbytes == span.nbytes:
                self._download(span, ranges, None, *out.window(ranges.parts.item(0), span.nbytes))
            else:
                download = partial(self._download, span, ranges, out)
                self._cached.shared.staged(
                    span.nbytes, self._request.tuning.staging_bytes, download
                )
        return mine

    def _download(
        self, span: Span, ranges: Ranges, out: HostRegion | None, stage: memoryview
    ) -> None:
        # The transfer's other runs are being fetched beside this one.
        request = Request(Ranges.one(*span), self._request.tuning._replace(threads=1))
        origin, numbers = self._cached.origin(), blocks.covering(*span)
        self.fill(origin.plans(request), HostRegion([stage]))
        origin.verify()
        self._tiers.count(MISS, len(numbers), span.nbytes)
        if out:
            spread([stage], ranges.parts, out, 0)
        for number in numbers if self.to_host else ():
            offset, nbytes = self._cached.span(number)
            if block := self._tiers.host.reserve(nbytes):
                host.copy(block.view, stage[offset - span.offset :][:nbytes])
                self.keep_on_host(number, block)
        if self._tiers.disk and self._cached.fits_on_disk:
            item = self._cached.name, span.offset, [stage]
            (entry,) = self._tiers.disk.store([item], protected=self._protects)
            if entry:
                self._hits.entries.update(dict.fromkeys(numbers, entry))
