"""Fills host memory from the tiers, and from the origin what they lack."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from gds_store import system
from gds_store.layers.cache import blocks
from gds_store.layers.cache.blocks import Wanted
from gds_store.layers.cache.claims import Claim
from gds_store.layers.cache.folder import Entry
from gds_store.layers.cache.ledger import RUN_BYTES
from gds_store.layers.cache.lookup import Lookup
from gds_store.layers.cache.memory import Block
from gds_store.layers.cache.objects import CachedObject
from gds_store.layers.cache.pages import BLOCK_BYTES
from gds_store.layers.cache.tiers import MISS
from gds_store.memory import host
from gds_store.memory.copies import copy
from gds_store.memory.regions import HostRegion, Memory
from gds_store.ranges import Batch, Ranges, Span, cut, cut_span
from gds_store.services.access import Source, Tuning
from gds_store.services.fs.page_cache import load_as_huge_pages
from gds_store.services.fs.reader import FileReader
from gds_store.services.fs.syscalls import read_exactly
from gds_store.services.holdings import Part, parts_of, ranges_of
from gds_store.workers import and_finally, for_each, io_depth

_SAMPLED_FILES = 4


class CacheSource(Source):
    """One transfer. Where a method's `out` is None, it only brings blocks into the tiers.

    Attributes:
        keeps: The host tier or the disk can take what is fetched.
        rehearsal: It is no read. What it brings in all the same, as a prefetch, is protected.
    """

    chunk_bytes = RUN_BYTES

    def __init__(self, cached: CachedObject, ranges: Ranges, tuning: Tuning, rehearsal: bool):
        self.cached, self.lookup, self.rehearsal = cached, Lookup(cached), rehearsal
        self._tiers, self._ranges, self._tuning = cached.tiers, ranges, tuning
        self._origin: Source | None = None
        self._lock = threading.Lock()
        on_disk, host_bytes = cached.fits_on_disk, cached.tiers.host.budget_bytes
        # A read that outgrows the host tier would copy its blocks there only to evict them.
        self._to_host = min(cached.size, BLOCK_BYTES) <= host_bytes and not (
            on_disk and ranges.nbytes > host_bytes
        )
        self.keeps = on_disk or self._to_host
        self._look(blocks.touched(ranges))

    def _look(self, touched: list[int]) -> None:
        """Find the blocks, mark them as used, and choose the workers that suit their places."""
        cached, lookup = self.cached, self.lookup
        in_memory = self._tiers.host.held_bytes or self._tiers.device.held_bytes
        below = [b for b in touched if not cached.in_memory(b)] if in_memory else touched
        lookup.search_disk(below)
        if not self.rehearsal:
            # A scan in small steps meets each block many times, which is no sign of a hot one.
            self.protect(touched[cached.shared.goes_on(cached.name, self._ranges) :])
        missing = len(below) > len(lookup.entries)
        if missing and cached.opened:
            self.workers = self._origin_source().workers
        elif self._ranges.nbytes > BLOCK_BYTES or isinstance(self._ranges, Batch) or missing:
            self.busy = not missing and self._is_in_page_cache()
            self.workers = self._tuning.threads or (system.cores() if self.busy else io_depth())
            if self.busy:
                self.chunk_bytes *= 2

    def protect(self, numbers: Sequence[int]) -> None:
        """Mark these blocks as used again, wherever they have been found."""
        for tier in (self._tiers.host, self._tiers.device):
            for number in numbers if tier.held_bytes else ():
                tier.use(self.cached.key(number))
        if self._tiers.disk and (entries := self.lookup.entries):
            self._tiers.disk.note_use(dict.fromkeys(filter(None, map(entries.get, numbers))))

    def _is_in_page_cache(self) -> bool:
        entries = list(dict.fromkeys(self.lookup.entries.values()))
        for entry in entries[:: max(1, len(entries) // _SAMPLED_FILES)]:
            if not (self._tiers.disk and (file := self._tiers.disk.open(entry))):
                return False
            with closing(file):
                source = file.plan(Span(0, entry.nbytes), self._tuning, rehearsal=True)
                source.release()
            self.lookup.notes["disk"] = source.note
            if not source.busy:
                return False
        return True

    @property
    def note(self) -> str:  # type: ignore[override]
        return self.lookup.note()

    def release(self) -> None:
        self.holdings = None  # They refer back to this.
        if self._origin:
            self._origin.release()
        if not self.rehearsal:
            self.lookup.count_hits()

    def read(self, offset: int, views: Sequence[memoryview]) -> None:
        out = HostRegion(list(views))
        done = self._from_page_cache(offset, out) if self.busy and not self._to_host else 0
        if done < out.nbytes:
            self.fill(blocks.by_block([Part(done, offset + done, out.nbytes - done)]), out)

    def _from_page_cache(self, offset: int, out: HostRegion) -> int:
        """`fill` at its shortest, as far as it goes: each large copy slows the Python after it."""
        done = 0
        while done < out.nbytes and (entry := self.lookup.entry((offset + done) // BLOCK_BYTES)):
            start = offset + done - entry.start
            part = Part(done, start, min(out.nbytes - done, entry.nbytes - start))
            if not self.lookup.read_entry(entry, partial(self._read_file, part=part, out=out)):
                break
            done += part.nbytes
        self.lookup.record_span("disk", offset, done)
        return done

    def read_batch(self, batch: Batch, out: memoryview) -> None:
        self.fill(blocks.by_block(parts_of(batch)), HostRegion([out]))

    def fill(self, wanted: Wanted, out: HostRegion | None) -> None:
        if wanted := self._from_tiers(wanted, out):
            if self.keeps:
                self.fetch(wanted, out)
            elif out:
                self._pass_through(wanted, out)

    def _from_tiers(self, wanted: Wanted, out: HostRegion | None) -> Wanted:
        """Serve what they hold, and return the rest."""
        wanted = dict(wanted)
        for name, tier in (("host", self._tiers.host), ("device", self._tiers.device)):
            for number in list(wanted) if tier.held_bytes else ():
                if block := tier.peek(self.cached.key(number)):
                    _hand_out(block, number, wanted[number], out)
                    self.lookup.record(name, {number: wanted.pop(number)})
        for entry, held in self.lookup.by_entry(wanted).items():
            if self.lookup.read_entry(entry, partial(self._from_file, entry, held, out)):
                self.lookup.record("disk", held)
                for number in held:
                    del wanted[number]
        return wanted

    def _from_file(
        self, entry: Entry, wanted: Wanted, out: HostRegion | None, file: FileReader
    ) -> None:
        left = dict(wanted)
        for number in wanted if self._to_host else ():
            offset, nbytes = self.cached.span(number)
            if block := self._tiers.host.reserve(nbytes):
                self._read_file(file, Part(0, offset - entry.start, nbytes), _whole(block.view))
                file.verify()
                self.lookup.lifted.setdefault(number, "disk")
                self._keep(number, block)
                _hand_out(block, number, left.pop(number), out)
        if out:
            for position, offset, nbytes in blocks.parts_in(left):
                self._read_file(file, Part(position, offset - entry.start, nbytes), out)

    def _keep(self, number: int, block: Block) -> None:
        self._tiers.host.insert(key := self.cached.key(number), block)
        if self.rehearsal:
            self._tiers.host.use(key)

    def _read_file(self, file: FileReader, part: Part, out: HostRegion) -> None:
        position, offset, nbytes = part
        if self.busy:
            return read_exactly(file.descriptor(), out.window(position, nbytes), offset, nbytes)
        source = file.plan(Span(offset, nbytes), self._tuning)
        try:
            if nbytes >= host.HUGE_PAGE_BYTES and not (source.uncached or source.busy):
                load_as_huge_pages(file.descriptor(), Span(offset, nbytes))
            _read_part(source, part, out)
        finally:
            source.release()
        self.lookup.notes["disk"] = source.note
        return None

    def fetch(self, wanted: Wanted, out: HostRegion | None, *, to_disk: bool = False) -> None:
        """Get the blocks from the origin, or from whoever is fetching them already."""

        def fetch_run(run: range) -> None:
            left = {number: wanted[number] for number in run}
            while left:
                claim = Claim(self._tiers, self.cached.name, self._lock_file())
                held = and_finally(partial(self._take, claim, left, out, to_disk), claim.release)
                if not to_disk:
                    left |= self._from_tiers(held, out)

        runs = blocks.runs(wanted, self.cached.run_blocks)
        for_each(fetch_run, runs, min(len(runs), self.workers))

    def _lock_file(self) -> str | None:
        disk = self._tiers.disk
        return disk.folder.marker if disk and self.cached.fits_on_disk else None

    def _take(self, claim: Claim, left: Wanted, out: HostRegion | None, to_disk: bool) -> Wanted:
        """Take some blocks out of `left`. Return those that have been fetched by another."""
        mine = {number: left.pop(number) for number in claim.take(sorted(left))}
        self.lookup.search_disk(mine)
        if to_disk:
            missing = [number for number in mine if not self.lookup.entry(number)]
        else:
            missing = [number for number in mine if self.lookup.tier_of(number) == MISS]
        for run in blocks.runs(missing, self.cached.run_blocks):
            span = blocks.span_of(run, self.cached.size)
            wanted = {number: mine.pop(number) for number in run}
            (position, *first), *others = blocks.parts_in(wanted)
            private = self.holdings and self.holdings.private
            if out and private and not others and first == list(span):
                self._download(wanted, span, None, *out.window(position, span.nbytes))
            else:
                download = partial(self._download, wanted, span, out)
                self.cached.shared.staged(span.nbytes, self._tuning.staging_bytes, download)
            if out:
                self.lookup.record(MISS, wanted)
        return mine

    def _download(
        self, wanted: Wanted, span: Span, out: HostRegion | None, stage: memoryview
    ) -> None:
        _read_part(self._origin_source(), Part(0, *span), _whole(stage))
        self.cached.origin().verify()
        self._tiers.count(MISS, len(wanted), span.nbytes)
        self.lookup.lifted.update(dict.fromkeys(wanted, MISS))
        if out:
            for position, offset, nbytes in blocks.parts_in(wanted):
                host.scatter(stage[offset - span.offset :], out.window(position, nbytes))
        for number in wanted if self._to_host else ():
            offset, nbytes = self.cached.span(number)
            if block := self._tiers.host.reserve(nbytes):
                host.scatter(stage[offset - span.offset :], [block.view])
                self._keep(number, block)
        if self._tiers.disk and self.cached.fits_on_disk:
            item = self.cached.name, span.offset, [stage]
            (entry,) = self._tiers.disk.store([item], protected=self.rehearsal)
            if entry:
                self.lookup.entries.update(dict.fromkeys(wanted, entry))

    def _pass_through(self, wanted: Wanted, out: HostRegion) -> None:
        """Read no more than was asked for, as nothing here could keep whole blocks."""
        source, parts = self._origin_source(), blocks.parts_in(wanted)
        self.cached.fetched_from = True
        views = [view for part in parts for view in out.window(part.position, part.nbytes)]
        packed = HostRegion(views)
        for position, piece in cut(ranges_of(parts), source.chunk_bytes, 1)[0]:
            targets = packed.window(position, piece.nbytes)
            if isinstance(piece, Span):
                source.read(piece.offset, targets)
            else:
                source.read_batch(piece, stage := host.empty(piece.nbytes).data)
                host.scatter(stage, targets)
        self._tiers.count(MISS, len(wanted), packed.nbytes)
        self.lookup.record(MISS, wanted)

    def _origin_source(self) -> Source:
        with self._lock:
            if self._origin is None:
                ranges = self._ranges
                if self.keeps and (touched := blocks.touched(ranges)):
                    first = touched[0]
                    ranges = blocks.span_of(range(first, first + len(touched)), self.cached.size)
                origin = self.cached.origin()
                self._origin = origin.plan(ranges, self._tuning, rehearsal=self.rehearsal)
                self.lookup.notes[MISS] = self._origin.note
            return self._origin


def _whole(view: memoryview) -> HostRegion:
    return HostRegion([view])


def _read_part(source: Source, part: Part, out: HostRegion) -> None:
    for position, piece in cut_span(part.position, Span(*part[1:]), source.chunk_bytes):
        assert isinstance(piece, Span)
        source.read(piece.offset, out.window(position, piece.nbytes))


def _hand_out(block: Block, number: int, parts: list[Part], out: HostRegion | None) -> None:
    if out is None:
        return
    start = number * BLOCK_BYTES
    if block.gpu:
        held = [block.region(offset - start, nbytes) for _, offset, nbytes in parts]
        views = [view for position, _, nbytes in parts for view in out.window(position, nbytes)]
        copy(Memory(held, []), Memory([HostRegion(views)], []))
    else:
        for position, offset, nbytes in parts:
            host.scatter(block.view[offset - start :], out.window(position, nbytes))
