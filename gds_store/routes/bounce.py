"""The bounce route: through the GPU's pinned ring, storage I/O overlapping the copies.

A span lies in its slot at its own offset within a page, so O_DIRECT can use the slot as it is.
"""

from __future__ import annotations

from collections.abc import Callable

from gds_store.memory.regions import DeviceRegion
from gds_store.memory.ring import LANE_BYTES, SLOT_BYTES, Lane, Ring, Slot, ring_of
from gds_store.ranges import Piece, Ranges, Span, cut, cut_span
from gds_store.services.contract import Sink, Source
from gds_store.system import PAGE_BYTES
from gds_store.workers import for_each


def read(source: Source, ranges: Ranges, region: DeviceRegion, staging_bytes: int) -> None:
    def read_piece(lane: Lane, position: int, part: Ranges) -> None:
        slot, start = lane.next_slot(), 0
        if isinstance(part, Span):
            start = part.offset % PAGE_BYTES
            source.read(part.offset, [slot.view[start : start + part.nbytes]])
        else:
            source.read_batch(part, slot.view[: part.nbytes])
        slot.upload(start, region.window(position, part.nbytes))

    ring = ring_of(region.gpu)
    _run(ring, ring.uploads, read_piece, ranges, SLOT_BYTES, source.workers, staging_bytes)


def write(sink: Sink, span: Span, region: DeviceRegion, staging_bytes: int) -> None:
    def download(slot: Slot, position: int, nbytes: int) -> tuple[Slot, int, memoryview]:
        start = (span.offset + position) % PAGE_BYTES
        slot.download(start, region.window(position, nbytes))
        return slot, span.offset + position, slot.view[start : start + nbytes]

    def write_piece(lane: Lane, position: int, part: Ranges) -> None:
        halves = cut_span(position, Span(span.offset + position, part.nbytes), SLOT_BYTES)
        queued = [download(lane.next_slot(), at, half.nbytes) for at, half in halves]
        for slot, offset, view in queued:
            slot.wait()
            sink.write(offset, [view])

    ring = ring_of(region.gpu)
    _run(ring, ring.downloads, write_piece, span, LANE_BYTES, sink.workers, staging_bytes)


def _run(
    ring: Ring,
    stream: int,
    move: Callable[[Lane, int, Ranges], None],
    ranges: Ranges,
    chunk_bytes: int,
    workers: int,
    staging_bytes: int,
) -> None:
    """Move each piece through a lane, and return once no copy is in flight."""
    lanes = max(1, staging_bytes // LANE_BYTES)

    def move_piece(piece: Piece) -> None:
        with ring.gpu.current():
            lane = ring.lanes.take(lanes)
            try:
                move(lane, *piece)
            finally:
                ring.lanes.give(lane)

    with ring.gpu.current():
        try:
            for_each(move_piece, *cut(ranges, chunk_bytes, min(workers, lanes)))
            ring.gpu.runtime.streamSynchronize(stream)
        except BaseException:
            ring.settle(stream)
            raise
