"""The tiers in host and in GPU memory."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from gds_store import core
from gds_store.cache.tiers import pinned
from gds_store.cache.tiers.pages import BLOCK_BYTES, Pages
from gds_store.cache.tiers.pinned import SLAB_BYTES
from gds_store.cache.tiers.policy import PROTECTED_SHARE, Arrivals, earns_protection, slots
from gds_store.errors import DeviceError, DeviceFull
from gds_store.memory import host
from gds_store.memory.allocators import reclaimers
from gds_store.memory.copies import PINNED_FROM_BYTES
from gds_store.memory.cuda import Gpu
from gds_store.memory.pools import Pool
from gds_store.memory.regions import DeviceRegion, DeviceView, HostRegion, Memory, Region
from gds_store.runtime.workers import and_finally

P = ParamSpec("P")
T = TypeVar("T")

# What Python needs to keep one entry. Beside a whole block it is not worth counting.
_BOOKKEEPING_BYTES = 2048

# Keys with the same first item can be discarded together.
Key: TypeAlias = tuple[object, ...]

# One for all tiers, so that an entry moves between two in one step, and a fork can wait for it.
lock = threading.RLock()


class _Charge:
    """A share of a budget, which is given back when the memory is, and not when it is evicted."""

    __slots__ = ("__weakref__", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Block:
    """Memory of a tier. Its bytes never change once it is in there."""

    __slots__ = ("charge", "gpu", "slab", "tag", "used", "view")

    def __init__(self, view: Any, gpu: Gpu | None, charge: _Charge, slab: object = None) -> None:
        self.view = view  # a memoryview on the host, a DeviceView on a GPU
        self.gpu = gpu
        self.charge = charge
        self.slab = slab  # of pinned memory, if it lies in one
        self.tag: Any = None
        self.used = 0

    def region(self, start: int = 0, nbytes: int | None = None) -> Region:
        views = [self.view if nbytes is None else self.view[start : start + nbytes]]
        return DeviceRegion(views, self.gpu) if self.gpu else HostRegion(views)

    def memory(self) -> Memory:
        return Memory([self.region()], [])


def _recounting(
    change: Callable[Concatenate[MemoryTier, P], T],
) -> Callable[Concatenate[MemoryTier, P], T]:
    """Ctrl-C may stop a change between any two steps. The sums are then made anew."""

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
    """

    _unit_bytes = 1

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.spill: Callable[[Key, Block], None] | None = None
        self._reset()

    def _reset(self) -> None:
        self.held_bytes = self._protected_bytes = self._charged_bytes = 0
        self._charges: dict[weakref.ref[_Charge], int] = {}
        # The collector appends to it from anywhere, with no lock and nothing for Ctrl-C to stop.
        self._freed: deque[weakref.ref[_Charge]] = deque()
        self._probation: OrderedDict[Key, Block] = OrderedDict()
        self._protected: OrderedDict[Key, Block] = OrderedDict()
        self._clock = 0  # It counts arrivals.
        self._history: dict[int, tuple[int, int, int]] = {}
        self._groups: dict[object, set[Key]] = {}

    def recount(self) -> None:
        with lock:
            self._charges = {ref: n for ref, n in tuple(self._charges.items()) if ref() is not None}
            self._charged_bytes = sum(self._charges.values())
            self._protected_bytes, on_probation = (
                sum(block.charge.nbytes for block in blocks.values())
                for blocks in (self._protected, self._probation)
            )
            self.held_bytes = self._protected_bytes + on_probation
            self._groups = {}
            for key in (*self._probation, *self._protected):
                if len(key) > 1:
                    self._groups.setdefault(key[0], set()).add(key)

    def peek(self, key: Key) -> Block | None:
        with lock:
            return self._protected.get(key) or self._probation.get(key)

    @_recounting
    def use(self, key: Key) -> Block | None:
        """Like `peek`, and the entry is protected."""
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
            return block

    @_recounting
    def insert(self, key: Key, block: Block) -> None:
        with lock:
            reused = key in self._protected
            if not self.discard(key):
                reused = self._arrive(key, block.charge.nbytes)
            self._probation[key] = block
            self.held_bytes += block.charge.nbytes
            if len(key) > 1:
                self._groups.setdefault(key[0], set()).add(key)
            if reused:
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
            block = self._protected.get(key) or self._probation.get(key)
            if block is None or (only and only is not block):
                return False
            if self._probation.pop(key, None) is None:
                self._protected_bytes -= self._protected.pop(key).charge.nbytes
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
            for key in (*self._probation, *self._protected):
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
                    charge = _Charge(cost)
                    self._charges[weakref.ref(charge, self._freed.append)] = cost
                    self._charged_bytes += cost
                    break
                loose_bytes = self._charged_bytes - self.held_bytes
                if loose_bytes + cost > self.budget_bytes:
                    return None
                if loose_bytes and not (insist or self._probation):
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

    def _evict(self) -> None:
        with lock:
            oldest = next(iter((self._probation or self._protected).items()), None)
        if oldest:
            if self.spill:
                self.spill(*oldest)
            self.discard(*oldest)

    def _allocate(self, nbytes: int, gpu: Gpu | None, charge: _Charge) -> Block:
        raise NotImplementedError


class HostTier(MemoryTier):
    """Blocks on the host. In a large tier those for a GPU are pinned, and so need no staging."""

    def _reset(self) -> None:
        super()._reset()
        self._pages, self._slabs = Pages(self.budget_bytes), pinned.Slabs()
        self._pins = self.budget_bytes >= 2 * SLAB_BYTES
        self._has_pinned = False

    def recount(self) -> None:
        with lock:
            super().recount()
            self._slabs.recount()

    def clear(self) -> None:
        slabs = self._slabs  # They are freed once the lock is.
        with lock:
            super().clear()
            self._pages, self._slabs = Pages(self.budget_bytes), pinned.Slabs()
        del slabs

    def _allocate(self, nbytes: int, gpu: Gpu | None, charge: _Charge) -> Block:
        pins = gpu and self._pins and nbytes >= PINNED_FROM_BYTES
        while self._has_pinned:
            with lock:
                if pins and (taken := self._slabs.take(nbytes)):
                    return Block(taken[0], None, charge, taken[1])
                self._count_freed()
                # The gaps in the slabs count against the budget, but for one slab's worth.
                if self._charged_bytes + self._slabs.idle_bytes <= self.budget_bytes + SLAB_BYTES:
                    break
                if not ((freed := self._slabs.trim()) or self._empty_a_slab()):
                    break
            del freed
        if gpu and pins and (taken := self._in_new_slab(nbytes, gpu)):
            return Block(taken[0], None, charge, taken[1])
        return Block(self._pages.take(nbytes), None, charge)

    def _empty_a_slab(self) -> bool:
        """Move the entries of the slab with the most gaps to pageable memory, if it has any."""
        blocks, gaps = (*self._probation.values(), *self._protected.values()), self._slabs.gaps()
        sparse = [block.slab for block in blocks if gaps[block.slab]]
        emptiest = max(sparse, key=gaps.__getitem__, default=None)
        for block in blocks if sparse else ():
            if block.slab is emptiest:
                host.copy(view := self._pages.take(len(block.view)), block.view)
                block.view = view
                block.slab = None
        return bool(sparse)

    def _in_new_slab(self, nbytes: int, gpu: Gpu) -> tuple[memoryview, core.Pinned] | None:
        try:
            slab = pinned.new_slab(gpu.live_context, gpu.numa_node, nbytes)
        except DeviceError:  # The driver pins no more. The ring serves the other blocks.
            self._pins = False
            return None
        with lock:
            self._has_pinned = True
            _tiers_with_cuda.add(self)
            return self._slabs.take_from(slab, nbytes)

    def abandon(self) -> None:
        """In a forked child, which does not have its parent's pinned memory."""
        for key, block in (*self._probation.items(), *self._protected.items()):
            if block.slab:
                self.discard(key)
        self._slabs, self._pins = pinned.Slabs(), False


class DeviceTier(MemoryTier):
    """Blocks on whichever GPUs asked for them, from a pool that can hand all back to the driver."""

    _unit_bytes = 512  # of CuPy's pool

    def _reset(self) -> None:
        super()._reset()
        self._pool: Pool | None = None
        with lock:
            _tiers_with_cuda.add(self)

    def clear(self) -> None:
        super().clear()
        self._trim()

    def shrink(self, nbytes: int) -> None:
        """Hand at least so much back to the driver, as far as there is any."""
        goal = max(self.held_bytes - nbytes, 0)
        while self.held_bytes > goal:
            self._evict()
        self._trim()

    def give_way(self, gpu: Gpu, nbytes: int) -> bool:
        """`shrink`, if it uses that GPU. Whether there was anything to give up."""
        if not (self._pool and gpu in (blocks := self._pool.blocks).gpus):
            return False
        before = blocks.total_bytes() + self.held_bytes
        self.shrink(nbytes)
        return blocks.total_bytes() + self.held_bytes < before

    def _trim(self) -> None:
        if self._pool:
            self._pool.blocks.trim()

    def _allocate(self, nbytes: int, gpu: Gpu | None, charge: _Charge) -> Block:
        assert gpu
        # The pool may hold free blocks of other sizes, or parts of blocks. If not, the GPU is full.
        for share in (0, 0.125, 0.5):
            with suppress(DeviceFull):
                return self._take(nbytes, gpu, charge)
            self.shrink(int(share * self.held_bytes))
        return self._take(nbytes, gpu, charge)

    def _take(self, nbytes: int, gpu: Gpu, charge: _Charge) -> Block:
        with lock:
            pool = self._pool = self._pool or Pool(gpu.cuda, self.budget_bytes)
        # A pool keeps the blocks of each stream apart, and no work is ever left queued on ours.
        with gpu.current(), gpu.cuda.cupy.cuda.Stream.null:
            pointer = pool.malloc(gpu, nbytes)
        return Block(DeviceView(pointer.ptr, nbytes, (pointer, charge)), gpu, charge)

    def abandon(self) -> None:
        """In a forked child, which can neither use nor free its parent's device memory."""
        if self._pool:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(self))))
            self.budget_bytes = 0
            self._reset()


_tiers_with_cuda: weakref.WeakSet[DeviceTier | HostTier] = weakref.WeakSet()


def _give_way(gpu: Gpu, nbytes: int) -> bool:
    with lock:
        tiers = [tier for tier in _tiers_with_cuda if isinstance(tier, DeviceTier)]
    return sum(tier.give_way(gpu, nbytes) for tier in tiers) > 0


def _enter_child() -> None:
    lock.release()
    for tier in tuple(_tiers_with_cuda):
        tier.abandon()


reclaimers.append(_give_way)
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_enter_child)
