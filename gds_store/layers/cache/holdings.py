"""Shows the routes what the cache holds in device memory and in files."""

from __future__ import annotations

from contextlib import closing
from functools import partial

from gds_store.layers.cache import blocks
from gds_store.layers.cache.blocks import Wanted
from gds_store.layers.cache.claims import Claim
from gds_store.layers.cache.folder import Entry
from gds_store.layers.cache.memory import Block
from gds_store.layers.cache.pages import BLOCK_BYTES
from gds_store.layers.cache.source import CacheSource
from gds_store.layers.cache.tiers import MISS
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion
from gds_store.services.fs.reader import FileReader
from gds_store.services.holdings import Deliver, Holdings, Load, Offer, Part, joined, total_bytes
from gds_store.workers import and_finally, for_each, io_depth

# How often a file is put on the disk for cuFile, if it is gone again before it has been read.
_ATTEMPTS = 3


class CacheHoldings(Holdings):
    def __init__(self, source: CacheSource, threads: int | None) -> None:
        self._source, self._cached, self._lookup = source, source.cached, source.lookup
        self._tiers = source.cached.tiers
        self._workers = threads or io_depth()
        self.uses_device = bool(self._tiers.device.budget_bytes)

    def from_device(self, parts: list[Part], deliver: Deliver) -> list[Part]:
        wanted = blocks.by_block(parts)
        self._serve_from_device(wanted, deliver)
        return blocks.parts_in(wanted)

    def _serve_from_device(self, wanted: Wanted, deliver: Deliver) -> None:
        peek, key = self._tiers.device.peek, self._cached.key
        held = {number: block for number in wanted if (block := peek(key(number)))}
        self._lookup.record("device", _deliver(held, wanted, deliver))

    def keep_on_device(
        self, parts: list[Part], gpu: Gpu, load: Load, deliver: Deliver
    ) -> list[Part]:
        wanted, room = blocks.by_block(parts), True

        def admit(claim: Claim) -> bool:
            """Load the blocks that no other thread is loading. False once the tier is full."""
            claimed = claim.take(sorted(wanted))
            self._serve_from_device(wanted, deliver)
            absent = [number for number in claimed if number in wanted]
            new = self._reserve(absent, gpu)
            if new:
                self._load(new, gpu, load)
                _deliver(new, wanted, deliver)
                if self._source.rehearsal:
                    self._source.protect(list(new))
            return len(new) == len(absent)

        while wanted and room:
            claim = Claim(self._tiers.device, self._cached.name, None)
            room = and_finally(partial(admit, claim), claim.release)
        return blocks.parts_in(wanted)

    def _reserve(self, numbers: list[int], gpu: Gpu) -> dict[int, Block]:
        new: dict[int, Block] = {}
        for number in numbers:
            nbytes = self._cached.span(number).nbytes
            if not (
                block := self._tiers.device.reserve(nbytes, gpu, insist=self._source.rehearsal)
            ):
                break
            new[number] = block
        return new

    def _load(self, new: dict[int, Block], gpu: Gpu, load: Load) -> None:
        # Only an object's last block is short, and it comes last here too.
        parts = (Part(i * BLOCK_BYTES, *self._cached.span(number)) for i, number in enumerate(new))
        load(joined(parts), DeviceRegion([block.view for block in new.values()], gpu))
        self._cached.verify()
        for number, block in new.items():
            self._tiers.device.insert(self._cached.key(number), block)

    def from_files(self, parts: list[Part], offer: Offer, *, insist: bool) -> list[Part]:
        wanted = blocks.by_block(parts)
        if not insist:
            on_host = self._tiers.host.peek
            below = {n: wanted[n] for n in wanted if not on_host(self._cached.key(n))}
            self._offer_entries(below, wanted, offer)
            if not self._source.keeps:
                self._offer_origin(wanted, offer)
        elif self._cached.fits_on_disk:
            self._lookup.search_disk([n for n in wanted if not self._lookup.entry(n)])
            self._offer_entries(dict(wanted), wanted, offer)
            self._offer_fetched(wanted, offer)
        if insist:
            self._offer_origin(wanted, offer)
        return blocks.parts_in(wanted)

    def _offer_entries(self, candidates: Wanted, wanted: Wanted, offer: Offer) -> None:
        """What is taken leaves `wanted`."""

        def offer_entry(item: tuple[Entry, Wanted]) -> None:
            entry, held = item
            parts = [p._replace(offset=p.offset - entry.start) for p in blocks.parts_in(held)]
            taken: list[bool] = []
            sound = self._lookup.read_entry(entry, lambda file: taken.append(offer(file, parts)))
            if sound and taken[0]:
                self._lookup.notes.pop("disk", None)
                self._lookup.record("disk", held)
                for number in held:
                    del wanted[number]

        entries = self._lookup.by_entry(candidates).items()
        for_each(offer_entry, entries, min(len(entries), self._workers))

    def _offer_fetched(self, wanted: Wanted, offer: Offer) -> None:
        """Run by run, so that an object may be larger than the disk's budget."""
        disk = self._tiers.disk
        assert disk

        def fetch_and_offer(run: range) -> None:
            for _ in range(_ATTEMPTS):
                if left := {number: wanted[number] for number in run if number in wanted}:
                    self._source.fetch(left, None, to_disk=True)
                    self._offer_entries(left, wanted, offer)

        if not self._source.rehearsal:
            runs = blocks.runs(wanted, self._cached.run_blocks)
            room = disk.budget_bytes // (8 * self._cached.run_blocks * BLOCK_BYTES)
            for_each(fetch_and_offer, runs, min(len(runs), self._source.workers, max(1, room)))
        elif wanted:  # Any file of the folder shows what cuFile would make of the new ones.
            with closing(FileReader(disk.folder.marker)) as sample:
                if offer(sample, blocks.parts_in(wanted)):
                    self._lookup.record(MISS, wanted)
                    wanted.clear()

    def _offer_origin(self, wanted: Wanted, offer: Offer) -> None:
        if wanted and (origin := self._cached.origin()).descriptor() is not None:
            self._cached.fetched_from = True
            if offer(origin, parts := blocks.parts_in(wanted)):
                if not self._source.rehearsal:
                    self._tiers.count(MISS, len(wanted), total_bytes(parts))
                self._lookup.notes.pop(MISS, None)
                self._lookup.record(MISS, wanted)
                wanted.clear()

    def foresee(self, parts: list[Part]) -> None:
        for number, held in blocks.by_block(parts).items():
            self._lookup.record(self._lookup.tier_of(number), {number: held})

    def prefetch(self, parts: list[Part]) -> bool:
        if not self._source.keeps:
            return False
        wanted = blocks.by_block(parts)
        runs = blocks.runs(wanted, self._cached.run_blocks)

        def bring(run: range) -> None:
            self._source.fill({number: wanted[number] for number in run}, None)
            self._source.protect(run)

        for_each(bring, runs, min(len(runs), self._source.workers))
        return True


def _deliver(held: dict[int, Block], wanted: Wanted, deliver: Deliver) -> Wanted:
    """Hand over the parts that lie in these blocks, which leave `wanted` and are returned."""
    served = {number: wanted.pop(number) for number in held}
    regions = []
    for number, parts in served.items():
        block, start = held[number], number * BLOCK_BYTES
        assert block.gpu
        views = [block.view[offset - start :][:nbytes] for _, offset, nbytes in parts]
        regions.append(DeviceRegion(views, block.gpu))
    if served:
        deliver([part for parts in served.values() for part in parts], regions)
    return served
