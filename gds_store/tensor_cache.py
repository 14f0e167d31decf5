"""A key-value cache of arrays, on the tiers of `layers.Cache`.

An array lies in one of the two memory tiers at most, and sinks from the GPU to the host. With a
disk, every array is written there at once, and its copy in memory holds only while its file does.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple, Self

from gds_store.errors import Operation
from gds_store.layers.cache import tensors
from gds_store.layers.cache.copies import Copies
from gds_store.layers.cache.folder import Entry
from gds_store.layers.cache.memory import Block, Key, MemoryTier, lock
from gds_store.layers.cache.targets import Target, check_target
from gds_store.layers.cache.tensors import Description
from gds_store.layers.cache.tiers import MISS, Stats, Tiers
from gds_store.memory import devices, host
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import contiguous
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion, HostRegion, Memory, host_memory
from gds_store.paths import StrPath
from gds_store.ranges import Span
from gds_store.routes.router import Router
from gds_store.services.access import Tuning

if TYPE_CHECKING:
    from gds_store.layers.cache.disk import DiskTier

# What one transaction of the disk's index takes in. Each array holds a descriptor meanwhile.
_BATCH_ARRAYS = 64
_BATCH_BYTES = 64 << 20


class _Put(NamedTuple):
    key: Key
    description: Description
    array: object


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
    ) -> None:
        self.__setstate__(Tiers(device_bytes, host_bytes, disk, disk_bytes))

    def __getstate__(self) -> Tiers:
        return self._tiers

    def __setstate__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._router = Router("auto", Tuning())
        # Blocks that wait for their copies cannot be evicted, so they must be few.
        budgets = filter(None, (tiers.device.budget_bytes, tiers.host.budget_bytes))
        self._pending_bytes = min([_BATCH_BYTES, *(budget // 8 for budget in budgets)])
        # Not a method, as a cycle would keep the GPU's memory until the next collection.
        tiers.device.spill = partial(_sink, weakref.ref(tiers))

    def __repr__(self) -> str:
        return f"TensorCache({self._tiers})"

    def put(self, key: str, array: object) -> None:
        """Keep a copy of an array of any library, in place of whatever had this key."""
        self._put([_Put(tensors.memory_key(key), tensors.describe(array), array)])

    def put_many(self, mapping: Mapping[str, object]) -> None:
        """`put` each. If a key or an array is of the wrong type, nothing is put."""
        if not hasattr(mapping, "items"):
            raise TypeError(f"put_many takes a mapping, not {type(mapping).__name__}")
        puts = [_Put(tensors.memory_key(k), tensors.describe(a), a) for k, a in mapping.items()]
        first = nbytes = 0
        for end, put in enumerate(puts, 1):
            nbytes += put.description.layout.nbytes
            if end == len(puts) or end - first == _BATCH_ARRAYS or nbytes >= _BATCH_BYTES:
                self._put(puts[first:end])
                first, nbytes = end, 0

    def get(self, key: str, *, out: object = None, device: str | None = None) -> Array | None:
        """A copy of the array that the caller owns, or `out` filled with it; None on a miss.

        The copy has the dtype, the shape and the framework of what was put, and without `device`
        its device too.

        Raises:
            ValueError: `out` has neither that dtype and shape, nor is it that many plain bytes.
        """
        check_target(out, device)
        target = self._get(tensors.memory_key(key), out, device, copies := Copies())
        copies.finish()
        return target and target.finish()

    def get_many(
        self,
        keys: Iterable[str],
        *,
        out: Sequence[object] | Array | None = None,
        device: str | None = None,
    ) -> list[Array | None]:
        """`get` each, in order. `out` has an array for each key, or is one with a row for each."""
        if isinstance(keys, str | bytes):
            raise TypeError("keys must be a collection of keys, not one key")
        check_target(out, device)
        wanted = list(map(tensors.memory_key, keys))
        rows: Iterable[object] = repeat(None, len(wanted))
        if out is not None:
            if len(out) != len(wanted):
                raise ValueError(f"out has {len(out)} arrays, for {len(wanted)} keys")
            # With the dots a row of one dimension less is an array even if it is a single number.
            rows = out if isinstance(out, Sequence) else (out[i, ...] for i in range(len(out)))
        copies, targets = Copies(), []
        for key, row in zip(wanted, rows, strict=True):
            targets.append(self._get(key, row, device, copies))
            if copies.nbytes >= self._pending_bytes:
                copies.finish()
        copies.finish()
        return [target and target.finish() for target in targets]

    def delete(self, key: str) -> None:
        """Remove it from every tier. What is missing counts as deleted."""
        wanted = tensors.memory_key(key)
        self._place(wanted, None)
        if disk := self._tiers.disk:
            with Operation("delete", disk.folder.path):
                disk.remove([tensors.disk_name(wanted)])

    def stats(self) -> Stats:
        """Hits and bytes for `device`, `host` and `disk`, and the `misses`."""
        return self._tiers.stats()

    def close(self) -> None:
        """Free the memory tiers, and let go of the disk's index. Later use takes them up again."""
        self._tiers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _put(self, puts: Sequence[_Put]) -> None:
        sources = [borrow(contiguous(put.array), writable=False) for put in puts]
        disk = self._tiers.disk
        entries = _write(disk, puts, sources) if disk else [None] * len(puts)
        copies = Copies()
        for put, source, entry in zip(puts, sources, entries, strict=True):
            if copies.nbytes + source.nbytes > self._pending_bytes:
                copies.finish()
            if block := self._reserve(source.nbytes, _gpu_of(source)):
                copies.add(source, block.memory())
                block.tag = put.description, entry
            copies.then(partial(self._place, put.key, block))
        copies.finish()

    def _reserve(self, nbytes: int, gpu: Gpu | None) -> Block | None:
        """Room in the tier that is nearer to this GPU or to the host, or else in the other."""
        device, on_host = self._tiers.device, self._tiers.host
        if gpu:
            return device.reserve(nbytes, gpu, insist=True) or on_host.reserve(nbytes, insist=True)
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

    def _get(self, key: Key, out: object, device: str | None, copies: Copies) -> Target | None:
        tiers = self._tiers
        with lock:
            block = tiers.host.use(key) or tiers.device.use(key)
        if block and tiers.disk and not _is_current(tiers.disk, key, block):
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
        if not block.gpu and tiers.device.budget_bytes and (gpu := _gpu_of(target.memory)):
            block = _move(tiers, key, block, gpu, copies)
        copies.add(block.memory(), target.memory)
        return target

    def _get_from_disk(
        self, disk: DiskTier, key: Key, out: object, device: str | None, copies: Copies
    ) -> Target | None:
        entries = disk.find(tensors.disk_name(key))
        if not (entries and (file := disk.open(entry := entries[0]))):
            return None
        with closing(file):
            if not (description := tensors.read_description(file)):
                disk.drop(entry)
                return None
            target = Target(description, out, device)
            span = Span(0, target.memory.nbytes)
            block = self._reserve(span.nbytes, _gpu_of(target.memory))
            try:
                self._router.read(file, span, block.memory() if block else target.memory)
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


def _gpu_of(memory: Memory) -> Gpu | None:
    region = memory.regions[0]
    return region.gpu if isinstance(region, DeviceRegion) else None


def _tier_of(tiers: Tiers, block: Block) -> MemoryTier:
    return tiers.device if block.gpu else tiers.host


def _move(tiers: Tiers, key: Key, block: Block, gpu: Gpu | None, copies: Copies) -> Block:
    """Move an entry to a GPU or to the host, unless there is no room or it has been replaced."""
    if not (moved := (tiers.device if gpu else tiers.host).reserve(len(block.view), gpu)):
        return block

    def replace() -> None:
        with lock:
            if _tier_of(tiers, block).discard(key, block):
                _tier_of(tiers, moved).insert(key, moved)

    moved.tag = block.tag
    copies.add(block.memory(), moved.memory())
    copies.then(replace)
    return moved


def _sink(tiers: weakref.ref[Tiers], key: Key, block: Block) -> None:
    if alive := tiers():
        _move(alive, key, block, None, copies := Copies())
        copies.finish()


def _write(disk: DiskTier, puts: Sequence[_Put], sources: Sequence[Memory]) -> list[Entry | None]:
    items = []
    for put, source in zip(puts, sources, strict=True):
        if isinstance(region := source.regions[0], HostRegion):
            view = region.views[0]
        else:
            copy(source, host_memory(view := host.empty(source.nbytes).data))
        items.append((tensors.disk_name(put.key), 0, [view, put.description.trailer()]))
    entries = disk.store(items)
    if outdated := [item[0] for item, entry in zip(items, entries, strict=True) if not entry]:
        with Operation("put", disk.folder.path):
            disk.remove(outdated)
    return entries


def _is_current(disk: DiskTier, key: Key, block: Block) -> bool:
    """Whether the disk still agrees with a copy in memory. If so, it learns of the use."""
    description, entry = block.tag
    if entry is None:
        return not disk.find(tensors.disk_name(key))
    if not disk.has(entry):
        return False
    if disk.note_use([entry]):
        block.tag = description, _just_used(entry)
    return True


def _just_used(entry: Entry) -> Entry:
    return entry._replace(protected=True, used=time.time_ns())
