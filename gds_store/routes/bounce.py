"""The bounce route: through the GPU's pinned ring, storage I/O overlapping the copies.

The calling thread makes every CUDA call and hands the slots on, while a crew does nothing but the
storage I/O. A span lies in its slot at its own offset within a page, which suits O_DIRECT.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from gds_store import system
from gds_store.memory.regions import DeviceRegion, DeviceView
from gds_store.memory.ring import SLOT_BYTES, Ring, Slot, ring_of
from gds_store.ranges import Piece, Ranges, Span, cut
from gds_store.services.access import Access, Sink, Source
from gds_store.system import PAGE_BYTES
from gds_store.workers import SMALL_CREW, Crew, and_finally

SLOTS_PER_WORKER = 1.5
# More threads than this copy from memory faster than PCIe takes it.
MAX_BUSY_WORKERS = 16


def read(source: Source, ranges: Ranges, region: DeviceRegion, staging_bytes: int) -> None:
    ring = ring_of(region.gpu)
    stream = ring.uploads
    if isinstance(ranges, Span) and 0 < 2 * ranges.nbytes <= SLOT_BYTES - PAGE_BYTES:
        single = _Lease(ring, stream, staging_bytes, 1)

        def read_at_once() -> None:
            slot = single.take()
            start, fill = _filling(source, ranges, slot)
            fill()
            slot.upload(start, region.views, stream)

        return single.run(read_at_once)

    pieces, workers = _cut(ranges, source, staging_bytes)
    crew: Crew[tuple[Slot, int, list[DeviceView]]] = Crew(workers)
    lease = _Lease(ring, stream, staging_bytes, workers)
    copying: deque[Slot] = deque()

    def advance() -> None:
        """Move one slot on, to the copy engine if any is filled, and else off it."""
        if crew.has_result() or not copying or (crew.pending and crew.small):
            slot, start, targets = crew.result()
            slot.upload(start, targets, stream)
            slot.mark(stream)
            copying.append(slot)
        else:
            copying[0].wait()
            lease.give(copying.popleft())

    def lead() -> None:
        for position, part in pieces:
            while copying and copying[0].done():
                lease.give(copying.popleft())
            while crew.has_result() or not lease.can_take():
                advance()
            slot = lease.take()
            start, fill = _filling(source, part, slot)
            crew.submit(fill, (slot, start, region.window(position, part.nbytes)))
        while crew.pending:
            slot, start, targets = crew.result()
            slot.upload(start, targets, stream)

    return lease.run(lambda: crew.lead(lead))


def _filling(source: Source, part: Ranges, slot: Slot) -> tuple[int, Callable[[], None]]:
    """Where in the slot the bytes will start, and the call that reads them."""
    if isinstance(part, Span):
        start = part.offset % PAGE_BYTES
        return start, partial(source.read, part.offset, [slot.view[start : start + part.nbytes]])
    return 0, partial(source.read_batch, part, slot.view[: part.nbytes])


def write(sink: Sink, span: Span, region: DeviceRegion, staging_bytes: int) -> None:
    ring = ring_of(region.gpu)
    stream = ring.downloads
    pieces, workers = _cut(span, sink, staging_bytes)
    crew: Crew[Slot] = Crew(workers)
    lease = _Lease(ring, stream, staging_bytes, workers)
    copying: deque[tuple[Slot, Callable[[], None]]] = deque()

    def advance() -> None:
        """Move one slot on, to the crew if that has room or no slot to give back."""
        if copying and (crew.pending < workers or copying[0][0].done()):
            slot, drain = copying.popleft()
            slot.wait()
            crew.submit(drain, slot)
        else:
            lease.give(crew.result())

    def lead() -> None:
        for position, part in pieces:
            while not lease.can_take():
                advance()
            slot, offset = lease.take(), span.offset + position
            start = offset % PAGE_BYTES
            slot.download(start, region.window(position, part.nbytes), stream)
            slot.mark(stream)
            view = slot.view[start : start + part.nbytes]
            copying.append((slot, partial(sink.write, offset, [view])))
        while copying or crew.pending:
            advance()

    lease.run(lambda: crew.lead(lead))


def _cut(ranges: Ranges, access: Access, staging_bytes: int) -> tuple[Iterator[Piece], int]:
    workers = min(access.workers, max(1, staging_bytes // SLOT_BYTES))
    if access.busy:  # If the calling thread has to wait for a core, all wait for it.
        cores = system.cores()
        workers = min(workers, cores - cores // 4, MAX_BUSY_WORKERS)
    # Half slots stay in the CPU's caches, and share a short transfer out more evenly.
    few = workers <= SMALL_CREW or ranges.nbytes < 2 * workers * SLOT_BYTES
    return cut(
        ranges, max(SLOT_BYTES // 2, PAGE_BYTES) if access.busy and few else SLOT_BYTES, workers
    )


class _Lease:
    """The slots that one transfer holds.

    It waits for the ring only while it holds no slot, so transfers cannot block each other, and
    a slot that it gives back goes first to any transfer that waits.
    """

    __slots__ = ("_drained", "_free", "_held", "_most", "_ring", "_ring_slots", "_stream")

    def __init__(self, ring: Ring, stream: int, staging_bytes: int, workers: int) -> None:
        self._ring = ring
        self._stream = stream
        self._ring_slots = max(2, staging_bytes // SLOT_BYTES)
        self._most = min(math.ceil(SLOTS_PER_WORKER * workers), self._ring_slots)
        self._held = 0
        self._drained = False
        self._free: list[Slot] = []

    def run(self, transfer: Callable[[], None]) -> None:
        """Run a transfer with the GPU current, wait for its copies, and give every slot back."""

        def finish() -> None:
            transfer()
            self._ring.gpu.runtime.streamSynchronize(self._stream)
            self._drained = True

        with self._ring.gpu.current():
            and_finally(finish, self._end)

    def _end(self) -> None:
        if not self._drained:
            self._ring.settle(self._stream)
        self._ring.slots.release(self)

    def can_take(self) -> bool:
        room = not self._free and 0 < self._held < self._most
        if room and (slot := self._ring.slots.try_take(self, self._ring_slots)):
            self._free.append(slot)
        return bool(self._free) or not self._held

    def take(self) -> Slot:
        self._held += 1
        return self._free.pop() if self._free else self._ring.slots.take(self, self._ring_slots)

    def give(self, slot: Slot) -> None:
        self._held -= 1
        if self._ring.slots.in_demand:
            self._ring.slots.release(self, slot)
        else:
            self._free.append(slot)
