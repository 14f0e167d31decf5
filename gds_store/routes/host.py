"""The host route: straight between the service and the caller's memory."""

from __future__ import annotations

from gds_store.memory import host
from gds_store.memory.regions import HostRegion
from gds_store.ranges import MIN_PIECE_BYTES, Piece, Ranges, Span, cut
from gds_store.services.access import Sink, Source
from gds_store.workers import for_each


def read(source: Source, ranges: Ranges, region: HostRegion) -> None:
    if isinstance(ranges, Span) and 0 < ranges.nbytes <= min(MIN_PIECE_BYTES, source.chunk_bytes):
        return source.read(ranges.offset, region.views)

    def read_piece(piece: Piece) -> None:
        position, part = piece
        views = region.window(position, part.nbytes)
        if isinstance(part, Span):
            source.read(part.offset, views)
        elif len(views) == 1:
            source.read_batch(part, views[0])
        else:
            packed = host.empty(part.nbytes).data
            source.read_batch(part, packed)
            host.scatter(packed, views)

    return for_each(read_piece, *cut(ranges, source.chunk_bytes, source.workers))


def write(sink: Sink, span: Span, region: HostRegion) -> None:
    def write_piece(piece: Piece) -> None:
        position, part = piece
        sink.write(span.offset + position, region.window(position, part.nbytes))

    for_each(write_piece, *cut(span, sink.chunk_bytes, sink.workers))
