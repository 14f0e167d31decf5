"""A key-value cache of arrays, on the tiers of `layers.Cache`.

An array lies in one of the two memory tiers at most, and sinks from the GPU to the host. With a
disk, every array is written there at once, and its copy in memory holds only while its file does.
One that does not fit the disk gets a small file to stand in for it.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeVar, overload

from gds_store.cache.arrays import descriptions
from gds_store.cache.arrays.copies import Copies, is_one
from gds_store.cache.arrays.descriptions import Description
from gds_store.cache.arrays.targets import Out, Target, check_target, outs_of
from gds_store.cache.tiers import MISS, Stats, Tiers
from gds_store.cache.tiers.folder import CacheEntry
from gds_store.cache.tiers.memory import Block, Key, MemoryTier, lock
from gds_store.errors import Operation
from gds_store.memory import devices, host
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import contiguous
from gds_store.memory.borrow import borrow
from gds_store.memory.caller import Caller
from gds_store.memory.copies import copy
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import HostRegion, Memory, host_memory
from gds_store.paths import StrPath
from gds_store.ranges import Ranges
from gds_store.routes.router import Router
from gds_store.runtime import order
from gds_store.runtime.futures import submit
from gds_store.services.fs.reader import FileReader
from gds_store.transfer.plans import Tuning

if TYPE_CHECKING:
    from gds_store.cache.tiers.disk import DiskTier

T = TypeVar("T")

# What one transaction of the disk's index takes in. Each array holds a descriptor meanwhile.
_BATCH_ARRAYS = 64
_BATCH_BYTES = 64 << 20


class _Put(NamedTuple):
    key: Key
    description: Description
    source: Memory


def _describe(array: object) -> Description:
    if isinstance(array, list | tuple):
        return descriptions.describe_pieces(array)
    return descriptions.describe(array)


def _put_of(key: str | bytes, array: object) -> _Put:
    memory_key, description = descriptions.memory_key(key), _describe(array)
    if isinstance(array, list | tuple):
        return _Put(memory_key, description, borrow([*map(contiguous, array)], writable=False))
    return _Put(memory_key, description, borrow(contiguous(array), writable=False))


class TensorCache:
    """Arrays by key, within a budget of bytes for each tier. It is thread-safe.

    Any array may be evicted at any time, and one that fits no tier is not kept. A pickled copy
    shares the disk, and starts with empty memory.

    Args:
        device_bytes: The budget in GPU memory.
        host_bytes: The budget in host memory.
        disk: A folder that is new, empty or a cache. The user's processes may share it.
        disk_bytes: The budget of that folder.

    Raises:
        FormatError: The folder holds something else, or a cache of a newer format.
    """

    def __init__(
        self,
        *,
        device_bytes: int = 0,
        host_bytes: int = 0,
        disk: StrPath | None = None,
        disk_bytes: int = 0,
        verify: bool = True,
    ) -> None:
        self.__setstate__((Tiers(device_bytes, host_bytes, disk, disk_bytes), verify))

    def __getstate__(self) -> tuple[Tiers, bool]:
        return self._tiers, self._verify

    def __setstate__(self, state: tuple[Tiers, bool]) -> None:
        self._tiers, self._verify = tiers, _ = state
        self._router = Router("auto", Tuning())
        # Blocks that wait for their copies cannot be evicted, so they must be few.
        budgets = filter(None, (tiers.device.budget_bytes, tiers.host.budget_bytes))
        self._pending_bytes = min([_BATCH_BYTES, *(budget // 8 for budget in budgets)])
        # Not a method, as a cycle would keep the GPU's memory until the next collection.
        tiers.device.spill = partial(_sink, weakref.ref(tiers))

    def __repr__(self) -> str:
        return f"TensorCache({self._tiers})"

    def put(self, key: str | bytes, array: object) -> None:
        """Keep a copy of an array of any library, in place of whatever had this key."""
        put = _put_of(key, array)
        if order.pending:
            order.wait([(self, put.key)])
        self._put([put])

    @overload
    def put_many(self, mapping: Mapping[Any, object], *, wait: Literal[True] = True) -> None: ...
    @overload
    def put_many(self, mapping: Mapping[Any, object], *, wait: Literal[False]) -> Future[None]: ...
    def put_many(self, mapping: Mapping[Any, object], *, wait: bool = True) -> Future[None] | None:
        """`put` each. If a key or an array is of the wrong type, nothing is put.

        With `wait=False` it returns a future at once. The copies then follow the work that the
        arrays' streams hold now; leave the arrays alone until it is done.
        """
        if not hasattr(mapping, "items"):
            raise TypeError(f"put_many takes a mapping, not {type(mapping).__name__}")
        places = [(self, descriptions.memory_key(key)) for key in mapping]
        for array in mapping.values():
            _describe(array)
        puts = (_put_of(key, array) for key, array in mapping.items())
        if wait:
            order.wait(places)
            self._put_all(puts)
            return None
        marked = [put._replace(source=put.source.marked()) for put in puts]
        work = _as_here(partial(self._put_all, marked))
        return submit(work, fences=[f for put in marked for f in put.source.fences], places=places)

    def get(
        self, key: str | bytes, *, out: object = None, device: str | None = None
    ) -> Array | None:
        """A copy of the array that the caller owns, or `out` filled with it; None on a miss.

        The copy has the dtype, the shape and the framework of what was put, and without `device`
        its device too. `out` may be strided, or a list of arrays that are its pieces along the
        first axis, as the blocks of a paged attention cache are.

        Raises:
            ValueError: `out` has neither that dtype and shape, nor is it that many plain bytes.
        """
        check_target(out, device)
        wanted, given = descriptions.memory_key(key), None if out is None else Out(out)
        target = self._get(wanted, given, device, copies := Copies())
        copies.finish()
        return target and target.finish()

    @overload
    def get_many(
        self,
        keys: Iterable[str | bytes],
        *,
        out: Sequence[object] | Array | None = None,
        device: str | None = None,
        wait: Literal[True] = True,
    ) -> list[Array | None]: ...
    @overload
    def get_many(
        self,
        keys: Iterable[str | bytes],
        *,
        out: Sequence[object] | Array | None = None,
        device: str | None = None,
        wait: Literal[False],
    ) -> Future[list[Array | None]]: ...
    def get_many(
        self,
        keys: Iterable[str | bytes],
        *,
        out: Sequence[object] | Array | None = None,
        device: str | None = None,
        wait: bool = True,
    ) -> list[Array | None] | Future[list[Array | None]]:
        """`get` each, in order. `out` has an item for each key, or is an array with a row for each.

        With `wait=False` it returns a future at once. The copies then follow the work that the
        streams of `out` hold now, and own it until the future is done.
        """
        if isinstance(keys, str | bytes):
            raise TypeError("keys must be a collection of keys, not one key")
        check_target(out, device)
        wanted = list(map(descriptions.memory_key, keys))
        outs = outs_of(out, len(wanted))
        if wait:
            return self._get_all(wanted, outs, device)
        for given in filter(None, outs):
            given.memory = given.memory.marked()
        fences = [fence for given in outs if given for fence in given.memory.fences]
        return submit(_as_here(partial(self._get_all, wanted, outs, device)), fences=fences)

    def delete(self, key: str | bytes) -> None:
        """Remove it from every tier. What is missing counts as deleted."""
        wanted = descriptions.memory_key(key)
        order.wait([(self, wanted)])
        self._place(wanted, None)
        if disk := self._tiers.disk:
            with Operation("delete", disk.folder.path):
                disk.remove([descriptions.disk_name(wanted)])

    def __contains__(self, key: str | bytes) -> bool:
        return self.contains_many([key])[0]

    def contains_many(self, keys: Iterable[str | bytes]) -> list[bool]:
        """Whether each is there. Nothing is read, and it counts as no use."""
        tiers, wanted = self._tiers, list(map(descriptions.memory_key, keys))
        if disk := tiers.disk:
            return [any(map(disk.has, disk.find(descriptions.disk_name(key)))) for key in wanted]
        return [bool(tiers.host.peek(key) or tiers.device.peek(key)) for key in wanted]

    def pinned(self, keys: Iterable[str | bytes]) -> nullcontext[list[bool]]:
        """A block that tells which keys are there."""
        return nullcontext(self.contains_many(keys))

    def clear(self) -> None:
        """Remove all arrays. Objects that a `layers.Cache` keeps in the same folder stay."""
        order.wait([(self,)])
        self._tiers.device.clear()
        self._tiers.host.clear()
        if disk := self._tiers.disk:
            with Operation("clear", disk.folder.path):
                disk.remove(["t"])

    def stats(self) -> Stats:
        """Hits and bytes for `device`, `host` and `disk`, and the `misses`."""
        return self._tiers.stats()

    def close(self) -> None:
        """Free the memory tiers, and let go of the disk's index. Later use takes them up again."""
        order.wait([(self,)])
        self._tiers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _put_all(self, puts: Iterable[_Put]) -> None:
        batch, nbytes = [], 0
        for put in puts:
            batch.append(put)
            nbytes += put.source.nbytes
            if nbytes >= _BATCH_BYTES or len(batch) == _BATCH_ARRAYS:
                self._put(batch)
                batch, nbytes = [], 0
        if batch:
            self._put(batch)

    def _get_all(
        self, keys: list[Key], outs: list[Out | None], device: str | None
    ) -> list[Array | None]:
        copies, targets = Copies(), []
        for key, out in zip(keys, outs, strict=True):
            targets.append(self._get(key, out, device, copies))
            if copies.nbytes >= self._pending_bytes:
                copies.finish()
        copies.finish()
        return [target and target.finish() for target in targets]

    def _put(self, puts: Sequence[_Put]) -> None:
        disk = self._tiers.disk
        entries = _write(disk, puts) if disk else [None] * len(puts)
        copies = Copies()
        for (key, description, source), entry in zip(puts, entries, strict=True):
            if copies.nbytes + source.nbytes > self._pending_bytes:
                copies.finish()
            # Without a file, no other process could tell this one of a deletion.
            block = self._reserve(source.nbytes, source.gpu) if entry or not disk else None
            if block:
                copies.add(source, block.memory())
                block.tag = description, entry
            copies.then(partial(self._place, key, block))
        copies.finish()

    def _reserve(self, nbytes: int, gpu: Gpu | None) -> Block | None:
        """Room in the tier that is nearer to this GPU or to the host, or else in the other."""
        device, on_host = self._tiers.device, self._tiers.host
        if gpu:
            block = device.reserve(nbytes, gpu, insist=True)
            return block or on_host.reserve(nbytes, gpu, insist=True)
        block = on_host.reserve(nbytes, insist=True)
        if not block and device.budget_bytes and (gpu := devices.resolve("auto")):
            return device.reserve(nbytes, gpu, insist=True)
        return block

    def _place(self, key: Key, block: Block | None) -> None:
        with lock:
            for tier in (self._tiers.device, self._tiers.host):
                if block and tier is _tier_of(self._tiers, block):
                    tier.insert(key, block)
                else:
                    tier.discard(key)

    def _get(self, key: Key, out: Out | None, device: str | None, copies: Copies) -> Target | None:
        tiers = self._tiers
        with lock:
            block = tiers.host.use(key) or tiers.device.use(key)
        if block and tiers.disk and not _is_current(tiers.disk, block):
            _tier_of(tiers, block).discard(key, block)
            block = None
        if not block:
            found = (
                self._get_from_disk(tiers.disk, key, out, device, copies) if tiers.disk else None
            )
            if found is None:
                tiers.count(MISS, 1, 0)
            return found
        target = Target(block.tag[0], out, device)
        tiers.count("device" if block.gpu else "host", 1, len(block.view))
        if not block.gpu and tiers.device.budget_bytes and (gpu := target.memory.gpu):
            _move(tiers, key, block, gpu, copies)
        copies.add(block.memory(), target.memory)
        return target

    def _get_from_disk(
        self, disk: DiskTier, key: Key, out: Out | None, device: str | None, copies: Copies
    ) -> Target | None:
        entries = disk.find(descriptions.disk_name(key))
        if not (entries and (file := disk.open(entry := entries[0], thorough=self._verify))):
            return None
        with closing(file):
            if not (description := descriptions.read_description(file)):
                if not descriptions.is_stand_in(file):
                    disk.drop(entry)
                return None
            target = Target(description, out, device)
            span = Ranges.one(0, target.memory.nbytes)
            block = self._reserve(span.nbytes, target.memory.gpu)
            try:
                self._router.read(
                    FileReader(file), span, block.memory() if block else target.memory
                )
            except OSError:
                disk.drop(entry)
                return None
        disk.note_use([entry])
        self._tiers.count("disk", 1, span.nbytes)
        if block:
            block.tag = description, _just_used(entry)
            self._place(key, block)
            copies.add(block.memory(), target.memory)
        return target


def _as_here(work: Callable[[], T]) -> Callable[[], T]:
    """New arrays are made on the calling thread's GPU and stream."""
    return Caller(hand_over=False).adopted()(work)


def _tier_of(tiers: Tiers, block: Block) -> MemoryTier:
    return tiers.device if block.gpu else tiers.host


def _move(tiers: Tiers, key: Key, block: Block, gpu: Gpu | None, copies: Copies) -> None:
    """Move an entry to a GPU or to the host, unless there is no room or it has been replaced."""
    tier = tiers.device if gpu else tiers.host
    if not (moved := tier.reserve(len(block.view), gpu or block.gpu)):
        return

    def replace() -> None:
        with lock:
            if _tier_of(tiers, block).discard(key, block):
                _tier_of(tiers, moved).insert(key, moved)

    moved.tag = block.tag
    copies.add(block.memory(), moved.memory())
    copies.then(replace)


def _sink(tiers: weakref.ref[Tiers], key: Key, block: Block) -> None:
    if alive := tiers():
        _move(alive, key, block, None, copies := Copies())
        copies.finish()


def _write(disk: DiskTier, puts: Sequence[_Put]) -> list[CacheEntry | None]:
    items = []
    for key, description, source in puts:
        if isinstance(region := source.regions[0], HostRegion) and is_one(source):
            view = region.views[0]
        else:
            copy(source, host_memory(view := host.empty(source.nbytes).data))
        items.append((descriptions.disk_name(key), 0, [view, description.trailer()]))
    entries = disk.store(items)
    if unfit := [index for index, entry in enumerate(entries) if not entry]:
        stand_ins = disk.store([(items[index][0], 0, [descriptions.stand_in()]) for index in unfit])
        for index, entry in zip(unfit, stand_ins, strict=True):
            entries[index] = entry
    if outdated := [item[0] for item, entry in zip(items, entries, strict=True) if not entry]:
        with Operation("put", disk.folder.path):
            disk.remove(outdated)
    return entries


def _is_current(disk: DiskTier, block: Block) -> bool:
    """Whether the disk still agrees with a copy in memory. If so, it learns of the use."""
    description, entry = block.tag
    if not disk.has(entry):
        return False
    if disk.note_use([entry]):
        block.tag = description, _just_used(entry)
    return True


def _just_used(entry: CacheEntry) -> CacheEntry:
    return entry._replace(protected=True, used=time.time_ns())
