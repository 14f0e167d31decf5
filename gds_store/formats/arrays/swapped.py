"""An array in the other byte order, whose bytes go to a GPU as they are and are swapped there."""

from __future__ import annotations

from typing import Self

from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.index import Picks
from gds_store.formats.arrays.pieces import Pieces, Refile, undecoded
from gds_store.formats.arrays.read import Read, carry_out, halves, selection_and_dest
from gds_store.formats.arrays.selection import Selection, strides_of
from gds_store.formats.headers import Stored
from gds_store.memory.allocators import allocator
from gds_store.memory.borrow import borrow
from gds_store.memory.strided import Items, copy_items

BLOCK_BYTES = 256 << 20  # The most of the GPU's memory that a read takes beside its result.


class Swapped(Pieces):
    """Integers or floats of a file that has them in the other byte order."""

    def __init__(self, entry: ArrayEntry) -> None:
        self._entry, self.file = entry, entry.file
        self.stored = Stored(0, entry.stored.dtype.newbyteorder("="), entry.stored.shape)

    def refiled(self, change: Refile) -> Self:
        return type(self)(self._entry.refiled(change))

    def undecoded(self) -> tuple[float, str]:
        as_native = self._entry.stored._replace(dtype=self.stored.dtype)
        share, why = undecoded(self._entry._replace(stored=as_native))
        return share, "the GPU swaps its bytes" if share else why

    def reads(self, picks: Picks, dest: Destination) -> list[Read]:
        read = Read(self._entry, picks.selection(self._entry.stored), dest)
        if not borrow(dest.flat, writable=True).gpu or dest.dtype != self.stored.dtype:
            return [read]
        self._swap(*selection_and_dest(read))
        return []

    def _swap(self, selection: Selection, dest: Destination) -> None:
        if selection.nbytes > BLOCK_BYTES:
            for half in halves(selection, dest):
                self._swap(*half)
            return
        target, item_bytes = borrow(dest.flat, writable=True), dest.dtype.itemsize
        assert target.gpu
        assert dest.strides is not None
        flat, block = allocator(f"cuda:{target.gpu.index}", None).empty(selection.nbytes)
        carry_out([Read(self._entry, selection, Destination(flat, selection.dtype))])
        lengths = [axis.length for axis in selection.axes]
        backward = Items(block, item_bytes - 1, (*strides_of(lengths, item_bytes), -1))
        forward = Items(target, dest.start, (*dest.strides, 1))
        copy_items(backward, forward, (*lengths, item_bytes), 1)
