"""The base of the tiers in host and GPU memory: entries by key, a budget, and eviction."""

from __future__ import annotations

import functools
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from gds_store.cache.tiers.pins import count_down
from gds_store.cache.tiers.policy import PROTECTED_SHARE, Arrivals, earns_protection, slots
from gds_store.memory.blocks import BLOCK_BYTES
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import Memory, Region, region_of
from gds_store.runtime.process import after_fork, fork_safe_lock
from gds_store.runtime.workers import and_finally

P = ParamSpec("P")
T = TypeVar("T")

# What Python needs to keep one entry. Beside a whole block it is not worth counting.
_BOOKKEEPING_BYTES = 2048

# Keys with the same first item can be discarded together.
Key: TypeAlias = tuple[object, ...]

# One for all tiers, so that an entry moves between two in one step, and a fork can wait for it.
lock = fork_safe_lock()
all_tiers: weakref.WeakSet[MemoryTier] = weakref.WeakSet()


class Charge:
    """A share of a budget, which is given back when the memory is, and not when it is evicted."""

    __slots__ = ("__weakref__", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Block:
    """The memory of one entry of a tier. Its bytes never change once it is in there."""

    __slots__ = ("charge", "gpu", "slab", "tag", "used", "view")

    def __init__(self, view: Any, gpu: Gpu | None, charge: Charge, slab: Any = None) -> None:
        self.view = view  # a memoryview on the host, a DeviceView on a GPU
        self.gpu = gpu
        self.charge = charge
        self.slab = slab  # of pinned memory, if it lies in one
        self.tag: Any = None
        self.used = 0

    def region(self) -> Region:
        return region_of([self.view], self.gpu)

    def memory(self) -> Memory:
        return Memory([self.region()], [])


def _recounting(
    change: Callable[Concatenate[MemoryTier, P], T],
) -> Callable[Concatenate[MemoryTier, P], T]:
    """Have the tier count its bytes anew if a change fails, as Ctrl-C may stop it anywhere."""

    @functools.wraps(change)
    def run(tier: MemoryTier, /, *arguments: P.args, **options: P.kwargs) -> T:
        try:
            return change(tier, *arguments, **options)
        except BaseException:
            and_finally(tier.recount, tier.recount)
            raise

    return run


class MemoryTier:
    """Blocks of memory, within a budget that counts those being filled or read too.

    Attributes:
        spill: Called, without the lock, with an entry that is about to be evicted.
        protects: Whether what is used again is protected. If not, eviction is a plain LRU.
    """

    _unit_bytes = 1

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.spill: Callable[[Key, Block], None] | None = None
        self.protects = True
        self._pin_counts: Counter[Key] = Counter()
        self._reset()
        with lock:
            all_tiers.add(self)

    def _reset(self) -> None:
        self.held_bytes = self._protected_bytes = self._charged_bytes = 0
        self._charges: dict[weakref.ref[Charge], int] = {}
        # The collector appends to it from anywhere, with no lock and nothing for Ctrl-C to stop.
        self._freed: deque[weakref.ref[Charge]] = deque()
        self._probation: OrderedDict[Key, Block] = OrderedDict()
        self._protected: OrderedDict[Key, Block] = OrderedDict()
        self._pinned_blocks: dict[Key, Block] = {}  # They are in neither segment.
        self._clock = 0  # It counts arrivals.
        self._history: dict[int, tuple[int, int, int]] = {}
        self._groups: dict[object, set[Key]] = {}

    def recount(self) -> None:
        with lock:
            self._charges = {ref: n for ref, n in tuple(self._charges.items()) if ref() is not None}
            self._charged_bytes = sum(self._charges.values())
            self._protected_bytes = sum(b.charge.nbytes for b in self._protected.values())
            self.held_bytes = sum(block.charge.nbytes for block in self._blocks().values())
            self._groups = {}
            for key in self._blocks():
                if len(key) > 1:
                    self._groups.setdefault(key[0], set()).add(key)

    @property
    def unprotected_bytes(self) -> int:
        return self.budget_bytes - self._protected_bytes

    def _blocks(self) -> dict[Key, Block]:
        return {**self._probation, **self._protected, **self._pinned_blocks}

    def keys(self) -> list[Key]:
        with lock:
            return list(self._blocks())

    def peek(self, key: Key) -> Block | None:
        with lock:
            block = self._probation.get(key) or self._protected.get(key)
            return block or self._pinned_blocks.get(key)

    def touch(self, keys: Sequence[Key]) -> list[Block | None]:
        """`use` each in a tier that does not protect. The first becomes the newest."""
        with lock:
            blocks = list(map(self._probation.get, keys))
            renew = self._probation.move_to_end
            for key in compress(reversed(keys), reversed(blocks)):
                renew(key)
            if pinned := self._pinned_blocks:
                return [block or pinned.get(key) for key, block in zip(keys, blocks, strict=True)]
            return blocks

    @_recounting
    def pin(self, keys: Sequence[Key]) -> None:
        """Keep these from being evicted, now or once they are inserted, until `unpin`."""
        with lock:
            self._pin_counts.update(keys)
            for key in keys:
                if block := self._unqueue(key):
                    self._pinned_blocks[key] = block

    @_recounting
    def unpin(self, keys: Iterable[Key]) -> None:
        """Undo one `pin` of each. Those that have none left count as just used."""
        with lock:
            for key in reversed(count_down(self._pin_counts, keys)):
                if block := self._pinned_blocks.pop(key, None):
                    self._probation[key] = block

    def _unqueue(self, key: Key) -> Block | None:
        if block := self._protected.pop(key, None):
            self._protected_bytes -= block.charge.nbytes
        return block or self._probation.pop(key, None)

    @_recounting
    def use(self, key: Key) -> Block | None:
        """Like `peek`, and the entry counts as used."""
        if not self.protects:
            return self.touch([key])[0]
        with lock:
            if block := self._protected.get(key):
                self._protected.move_to_end(key)
            elif block := self._probation.pop(key, None):
                self._protected[key] = block
                self._protected_bytes += block.charge.nbytes
                while self._protected_bytes > PROTECTED_SHARE * self.budget_bytes:
                    oldest, demoted = self._protected.popitem(last=False)
                    self._probation[oldest] = demoted
                    self._protected_bytes -= demoted.charge.nbytes
            if block:
                block.used = self._clock
            return block or self._pinned_blocks.get(key)

    @_recounting
    def insert(self, key: Key, block: Block, *, protect: bool = False) -> None:
        with lock:
            reused = key in self._protected
            if not self.discard(key) and self.protects:
                reused = self._arrive(key, block.charge.nbytes)
            (self._pinned_blocks if key in self._pin_counts else self._probation)[key] = block
            self.held_bytes += block.charge.nbytes
            if len(key) > 1:
                self._groups.setdefault(key[0], set()).add(key)
            if reused or protect:
                self.use(key)

    def _arrive(self, key: Key, nbytes: int) -> bool:
        """Record the arrival. Whether it earns the entry protection."""
        self._clock += 1
        slot = (mark := hash(key)) % slots(self.budget_bytes)
        known, *times = self._history.get(slot, (None, 0, 0))
        arrivals = Arrivals(*times) if known == mark else Arrivals()
        self._history[slot] = mark, self._clock, arrivals.last
        spare_bytes = PROTECTED_SHARE * self.budget_bytes - self._protected_bytes - nbytes
        idlest = next(iter(self._protected.values()), None)
        return earns_protection(arrivals, spare_bytes, idlest.used if idlest else 0)

    @_recounting
    def discard(self, key: Key, only: Block | None = None) -> bool:
        """Whether there was an entry to remove. With `only`, any other block is left alone."""
        with lock:
            block = self.peek(key)
            if block is None or (only and only is not block):
                return False
            if not self._unqueue(key):
                del self._pinned_blocks[key]
            self.held_bytes -= block.charge.nbytes
            if group := self._groups.get(key[0]):
                group.discard(key)
                if not group:
                    del self._groups[key[0]]
            return True

    @_recounting
    def discard_group(self, first: object) -> None:
        with lock:
            for key in self._groups.pop(first, ()):
                self.discard(key)

    def clear(self) -> None:
        with lock:
            for key in self._blocks():
                self.discard(key)
            self._history.clear()

    @_recounting
    def reserve(self, nbytes: int, gpu: Gpu | None = None, *, insist: bool = False) -> Block | None:
        """New memory to fill and `insert`, or None if there is no room.

        `gpu` is the one that it lies on, or in the host's tier the one that it travels to or from.
        Room that other new blocks have taken is made up for from the protected only on `insist`.
        """
        cost = nbytes + -nbytes % self._unit_bytes
        cost += _BOOKKEEPING_BYTES if nbytes < BLOCK_BYTES else 0
        while cost <= self.budget_bytes:
            with lock:
                self._count_freed()
                if self._charged_bytes + cost <= self.budget_bytes:
                    charge = Charge(cost)
                    self._charges[weakref.ref(charge, self._freed.append)] = cost
                    self._charged_bytes += cost
                    break
                loose_bytes = self._charged_bytes - self.held_bytes
                if loose_bytes + cost > self.budget_bytes:
                    return None
                if loose_bytes and not (insist or self._probation):
                    return None
                if not (self._probation or self._protected):  # All the rest is pinned.
                    return None
            self._evict()
        else:
            return None
        try:
            return self._allocate(nbytes, gpu, charge)
        except MemoryError:
            return None

    def _count_freed(self) -> None:
        with lock:
            while self._freed:
                self._charged_bytes -= self._charges.pop(self._freed.popleft(), 0)

    def _evict(self) -> bool:
        """Whether there was an entry that is not pinned."""
        with lock:
            oldest = next(iter((self._probation or self._protected).items()), None)
        if not oldest:
            return False
        if self.spill:
            self.spill(*oldest)
        with lock:
            if oldest[0] not in self._pinned_blocks:  # It may have been pinned meanwhile.
                self.discard(*oldest)
        return True

    def _allocate(self, nbytes: int, gpu: Gpu | None, charge: Charge) -> Block:
        raise NotImplementedError

    def abandon(self) -> None:
        """In a forked child: give up the memory that only the parent can use."""
        raise NotImplementedError


def _abandon_all() -> None:
    for tier in tuple(all_tiers):
        tier.abandon()


after_fork(_abandon_all)
