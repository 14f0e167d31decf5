"""The distributed cache: `TensorCache`'s methods, on the memory of a pool's nodes."""

from __future__ import annotations

import functools
import hashlib
import pickle
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gds_store.cache.arrays import descriptions
from gds_store.cache.arrays.descriptions import Description
from gds_store.cache.arrays.targets import Out, Target, check_target, outs_of
from gds_store.cache.tiers import Stats, Tiers, TierStats
from gds_store.cluster.membership import Membership, Node
from gds_store.cluster.placement import SLOTS, Placement
from gds_store.cluster.shard import SlotKey, Value, as_sent
from gds_store.errors import DeviceError
from gds_store.memory import dtypes
from gds_store.memory.allocators import NUMPY, Array, brought
from gds_store.memory.arrays import Layout, plain
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy

_ATTEMPTS = 8
# A node holds a whole message besides its budgets.
_LONGEST_KEY = 64
_MESSAGE_BYTES = 64 << 20


class PoolCache:
    """Arrays by key, sharded over the nodes. It is thread-safe. See `TensorCache` for the methods.

    What a lost node held is a miss. Once a `put` or a `delete` has returned, no client gets the
    old value again; if it raises, each key has its old value, its new one or none.
    """

    def __init__(
        self,
        membership: Membership,
        placements: weakref.WeakSet[Placement],
        name: str | None,
        device_bytes: int,
        host_bytes: int,
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        tiers = Tiers(device_bytes, host_bytes, None, 0)
        budgets = tiers.device.budget_bytes, tiers.host.budget_bytes
        self._settings = f"device_bytes={budgets[0]}, host_bytes={budgets[1]}, {name=}"
        self._placement = Placement(membership, name, budgets)
        weakref.finalize(self, self._placement.leave).atexit = False
        placements.add(self._placement)
        membership.settle()
        membership.some()
        self._placement.for_reading()

    def __repr__(self) -> str:
        return f"PoolCache({self._settings})"

    def __reduce__(self) -> Any:
        raise TypeError("a pool's cache cannot be pickled; open it by its name in each process")

    def put(self, key: str, array: object) -> None:
        self._put([(key, array)])

    def put_many(self, mapping: Mapping[str, object]) -> None:
        if not hasattr(mapping, "items"):
            raise TypeError(f"put_many takes a mapping, not {type(mapping).__name__}")
        self._put(mapping.items())

    def get(self, key: str, *, out: object = None, device: str | None = None) -> Array | None:
        return self.get_many([key], out=None if out is None else [out], device=device)[0]

    def get_many(
        self,
        keys: Iterable[str],
        *,
        out: Sequence[object] | Array | None = None,
        device: str | None = None,
    ) -> list[Array | None]:
        if isinstance(keys, str | bytes):
            raise TypeError("keys must be a collection of keys, not one key")
        check_target(out, device)
        wanted = [*map(_slot_key, keys)]
        outs = outs_of(out, len(wanted))
        return [
            value and self._array(value, given, device)
            for given, value in zip(outs, self._read(wanted), strict=True)
        ]

    def delete(self, key: str) -> None:
        self._write([(_slot_key(key), None)])

    def stats(self) -> Stats:
        """Summed over the nodes that answer, and over all clients of a shared cache."""
        view = self._placement.for_reading()
        each = self._placement.call(view.token, "stats", dict.fromkeys(view.nodes, ())).values()
        device, on_host, disk = (
            TierStats(*(sum(stats[tier][field] for stats in each) for field in range(4)))
            for tier in range(3)
        )
        return Stats(device, on_host, disk, sum(stats.misses for stats in each), 0)

    def close(self) -> None:
        """Free its memory, unless another client has it open. Later use takes it up again."""
        self._placement.dismiss()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, keys: Sequence[SlotKey]) -> list[Value | None]:
        found: list[Value | None] = [None] * len(keys)
        pending: Sequence[int] = range(len(keys))
        for _ in range(_ATTEMPTS):
            view, groups = self._placement.for_reading(), defaultdict[Node, list[int]](list)
            for index in pending if view.owners else ():
                groups[view.owners[keys[index][0]]].append(index)
            asked = {n: ([keys[i] for i in groups[n]],) for n in view.nodes if n in groups}
            answers = self._placement.call(view.token, "read", asked)
            for node, values in answers.items():
                for index, value in zip(groups[node], values, strict=True):
                    found[index] = value
            pending = [i for n in asked.keys() - answers.keys() if not n.is_lost for i in groups[n]]
            if not pending:
                break
        return found

    def _put(self, items: Iterable[tuple[str, object]]) -> None:
        puts = [(_slot_key(key), descriptions.describe(array), array) for key, array in items]
        writes: list[tuple[SlotKey, Value | None]] = []
        nbytes = 0
        for key, description, array in puts:
            data = brought(NUMPY, plain(array)).reshape(-1).view(np.uint8)
            writes.append((key, (_encode(description, self._placement.holder), as_sent(data))))
            if (nbytes := nbytes + data.nbytes) >= _MESSAGE_BYTES:
                self._write(writes)
                writes, nbytes = [], 0
        self._write(writes)

    def _write(self, writes: Sequence[tuple[SlotKey, Value | None]]) -> None:
        for _ in range(_ATTEMPTS):
            if not writes:
                return
            view = self._placement.for_writing({key[0] for key, _ in writes})
            groups: dict[Node, Any] = {}
            for write in writes:
                groups.setdefault(view.owners[write[0][0]], []).append(write)
            done = self._placement.call(view.token, "write", {n: (w,) for n, w in groups.items()})
            writes = [write for node in groups.keys() - done.keys() for write in groups[node]]
        if writes:
            raise DeviceError("the cache cannot be written, as its nodes keep changing")

    def _array(self, value: Value, out: Out | None, device: str | None) -> Array:
        description = _decode(value[0], self._placement.holder)
        if out is None and not description.framework and (device or description.device) == "cpu":
            dtype, shape = description.layout
            array = np.ndarray(shape, dtype, value[1])
            return array if array.flags.aligned else array.copy()
        target = Target(description, out, device)
        copy(borrow(value[1], writable=False), target.memory)
        return target.finish()


def _slot_key(key: str) -> SlotKey:
    """A long key is hashed, as no budget counts its memory."""
    if not isinstance(key, str):
        raise TypeError(f"a key must be a str, not {type(key).__name__}")
    text = key.encode(errors="surrogatepass")
    short = key if len(key) <= _LONGEST_KEY else hashlib.sha256(text).digest()[:20]
    return zlib.crc32(text) % SLOTS, short


@functools.lru_cache(maxsize=1024)
def _encode(description: Description, holder: str) -> bytes:
    (dtype, shape), framework, device = description
    return pickle.dumps((dtypes.to_text(dtype), shape, framework, device, holder))


@functools.lru_cache(maxsize=1024)
def _decode(encoded: bytes, reader: str) -> Description:
    dtype, shape, framework, device, holder = pickle.loads(encoded)
    if device != "cpu" and holder != reader:  # The index of a GPU means nothing to another client.
        device = "auto"
    return Description(Layout(dtypes.from_text(dtype), shape), framework, device)
