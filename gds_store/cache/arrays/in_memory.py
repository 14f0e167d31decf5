"""Arrays on the memory tiers. Each lies in one at most, and sinks from the GPU to the host."""

from __future__ import annotations

import sys
import weakref
from functools import partial

from gds_store.cache.arrays.copies import Copies
from gds_store.cache.tiers import Tiers
from gds_store.cache.tiers.memory import Block, Key, MemoryTier, lock
from gds_store.memory import devices
from gds_store.memory.cuda import Gpu

_MOST_PENDING_BYTES = 64 << 20
_SHORT_KEY_BYTES = 256


class InMemory:
    """The memory tiers of a cache, as one.

    Attributes:
        both: The tiers that have a budget.
        pending_bytes: How much may wait for its copies, and so cannot be evicted.
    """

    def __init__(self, tiers: Tiers) -> None:
        self.tiers = tiers
        self.both = [tier for tier in (tiers.host, tiers.device) if tier.budget_bytes]
        self.pending_bytes = min([_MOST_PENDING_BYTES, *(t.budget_bytes // 8 for t in self.both)])
        # Not a method, as a cycle would keep the GPU's memory until the next collection.
        tiers.device.spill = partial(_sink, weakref.ref(tiers))

    def reserve(self, key: Key, nbytes: int, gpu: Gpu | None) -> Block | None:
        """Room in the tier that is nearer to this GPU or to the host, or else in the other."""
        device, host, wanted = self.tiers.device, self.tiers.host, nbytes + _key_bytes(key)
        block = device.reserve(wanted, gpu, insist=True) if gpu else None
        block = block or host.reserve(wanted, gpu, insist=True)
        if not (block or gpu) and device.budget_bytes and (gpu := devices.resolve("auto")):
            block = device.reserve(wanted, gpu, insist=True)
        return _cut(block, nbytes)

    def place(self, key: Key, block: Block | None) -> None:
        with lock:
            for tier in self.both:
                if block and tier is _tier_of(self.tiers, block):
                    tier.insert(key, block)
                else:
                    tier.discard(key)

    def discard(self, key: Key, block: Block) -> None:
        _tier_of(self.tiers, block).discard(key, block)

    def raise_to(self, gpu: Gpu, key: Key, block: Block, copies: Copies) -> None:
        _move(self.tiers, key, block, gpu, copies)


def _key_bytes(key: Key) -> int:
    """The memory of a key that is too long to count as part of an entry's bookkeeping."""
    nbytes = sys.getsizeof(key[-1])
    return nbytes if nbytes > _SHORT_KEY_BYTES else 0


def _cut(block: Block | None, nbytes: int) -> Block | None:
    if block and len(block.view) > nbytes:
        block.view = block.view[:nbytes]
    return block


def _tier_of(tiers: Tiers, block: Block) -> MemoryTier:
    return tiers.device if block.gpu else tiers.host


def _move(tiers: Tiers, key: Key, block: Block, gpu: Gpu | None, copies: Copies) -> None:
    """Move an entry to a GPU or to the host, unless there is no room or it has been replaced."""
    tier, nbytes = tiers.device if gpu else tiers.host, len(block.view)
    if not (moved := _cut(tier.reserve(nbytes + _key_bytes(key), gpu or block.gpu), nbytes)):
        return

    def replace() -> None:
        with lock:
            if _tier_of(tiers, block).discard(key, block):
                _tier_of(tiers, moved).insert(key, moved)

    moved.tag = block.tag
    copies.add(block, moved.memory())
    copies.then(replace)


def _sink(tiers: weakref.ref[Tiers], key: Key, block: Block) -> None:
    if alive := tiers():
        _move(alive, key, block, None, copies := Copies())
        copies.finish()
