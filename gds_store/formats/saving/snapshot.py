"""One host copy of a file's contents, after which the caller may change its arrays."""

from __future__ import annotations

from collections.abc import Sequence

from gds_store import system
from gds_store.formats.saving.parts import Part, part_of, runs, size_of
from gds_store.memory import host
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy
from gds_store.memory.regions import HostRegion, Memory, host_memory
from gds_store.ranges import Piece, Span, cut
from gds_store.workers import for_each

_PIECE_BYTES = 16 << 20


def snapshot(parts: Sequence[Part]) -> list[Part]:
    """The file as one array. It begins on a page, so O_DIRECT writes it with no further copy."""
    image = host.empty(size_of(parts))
    rest = image.data
    for run in runs(parts):
        memory = borrow(run, writable=False)
        memory.wait()
        for region in memory.regions:
            target, rest = rest[: region.nbytes], rest[region.nbytes :]
            if isinstance(region, HostRegion):
                _gather(region, target)
            else:
                copy(Memory([region], []), host_memory(target))
    return [part_of(image)]


def _gather(region: HostRegion, target: memoryview) -> None:
    """On all cores, since much of the time goes into the first touch of new pages."""

    def copy_piece(piece: Piece) -> None:
        position, span = piece
        host.gather(target[position:], region.window(position, span.nbytes))

    for_each(copy_piece, *cut(Span(0, region.nbytes), _PIECE_BYTES, system.cores()))
