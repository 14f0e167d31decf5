"""`TensorCache`'s methods, on the memory of a pool's nodes."""

from __future__ import annotations

import asyncio
import functools
import pickle
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np

from gds_store.cache import tensors
from gds_store.cache.targets import Out, Target, check_target
from gds_store.cache.tensors import Description
from gds_store.cache.tiers import Stats, Tiers, TierStats
from gds_store.cluster.cargo import Cargo, as_bytes, on_host
from gds_store.cluster.link import Lost
from gds_store.cluster.placement import Placement, View, slot_key
from gds_store.cluster.roster import Roster
from gds_store.cluster.shard import Forgotten, SlotKey, Value
from gds_store.errors import DeviceError
from gds_store.flow.offload.batch import plain
from gds_store.memory import cuda, dtypes, host
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import Layout
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy

_ATTEMPTS = 8
# A node holds a whole message besides its budgets.
_MESSAGE_BYTES = 64 << 20


class _Write(NamedTuple):
    key: SlotKey
    description: bytes = b""
    data: Array | None = None  # None deletes


class PoolCache:
    """Arrays by key, sharded over the nodes. It is thread-safe. See `TensorCache` for the methods.

    What a lost node held is a miss. Once a `put` or a `delete` has returned, no client gets the
    old value again; if it raises, each key has its old value, its new one or none.
    """

    def __init__(
        self, roster: Roster, name: str | None, device_bytes: int, host_bytes: int
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        tiers = Tiers(device_bytes, host_bytes, None, 0)
        budgets = tiers.device.budget_bytes, tiers.host.budget_bytes
        self._settings = f"device_bytes={budgets[0]}, host_bytes={budgets[1]}, {name=}"
        self._roster = roster
        self._placement = Placement(roster, name, budgets)
        weakref.finalize(self, roster.loop.start, self._placement.dismiss).atexit = False
        roster.loop.wait(roster.settle)
        roster.loop.wait(roster.some)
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
        wanted = [*map(slot_key, keys)]
        if out is not None and len(out) != len(wanted):
            raise ValueError(f"out has {len(out)} arrays, for {len(wanted)} keys")
        results: list[Array | None] = [None] * len(wanted)
        for indices, answer in self._read(wanted):
            for index, value in zip(indices, answer.value, strict=True):
                if value is not None:
                    row = None if out is None else _row(out, index)
                    results[index] = self._array(value, answer.arrays, row, device)
        return results

    def delete(self, key: str) -> None:
        self._write([_Write(slot_key(key))])

    def stats(self) -> Stats:
        """Summed over the nodes that answer, and over all clients of a shared cache."""
        view = self._placement.for_reading()
        answers = self._call(view, "stats", dict.fromkeys(view.links, Cargo.of()))
        each = [answer.value for answer in answers if isinstance(answer, Cargo)]
        device, on_host, disk = (
            TierStats(*(sum(stats[tier][field] for stats in each) for field in range(4)))
            for tier in range(3)
        )
        return Stats(device, on_host, disk, sum(stats.misses for stats in each), 0)

    def close(self) -> None:
        """Free its memory, unless another client has it open. Later use takes it up again."""
        with suppress(ValueError):  # The pool is closed, which has freed it.
            self._roster.loop.wait(self._placement.dismiss)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, keys: Sequence[SlotKey]) -> list[tuple[list[int], Cargo]]:
        """Each answer, and the positions of the keys that it is for."""
        found = []
        pending: Iterable[int] = range(len(keys))
        for _ in range(_ATTEMPTS):
            view = self._placement.for_reading()
            groups: dict[str, list[int]] = {}
            for index in pending if view.owners else ():
                groups.setdefault(view.owners[keys[index][0]], []).append(index)
            cargoes = {
                address: Cargo.of([keys[index] for index in indices])
                for address, indices in groups.items()
                if address in view.links
            }
            pending = []
            for address, answer in zip(cargoes, self._call(view, "read", cargoes), strict=True):
                if isinstance(answer, Cargo):
                    found.append((groups[address], answer))
                elif isinstance(answer, Forgotten):
                    pending += groups[address]
            if not pending:
                break
        return found

    def _put(self, items: Iterable[tuple[str, object]]) -> None:
        puts = [(slot_key(key), tensors.describe(array), array) for key, array in items]
        writes: list[_Write] = []
        nbytes = 0
        for key, description, array in puts:
            data = as_bytes(plain(array))
            writes.append(_Write(key, _encode(description, self._placement.holder), data))
            if (nbytes := nbytes + data.nbytes) >= _MESSAGE_BYTES:
                self._write(writes)
                writes, nbytes = [], 0
        self._write(writes)

    def _write(self, writes: Sequence[_Write]) -> None:
        for _ in range(_ATTEMPTS):
            if not writes:
                return
            view = self._placement.for_writing({write.key[0] for write in writes})
            groups: dict[str, list[_Write]] = {}
            for write in writes:
                groups.setdefault(view.owners[write.key[0]], []).append(write)
            answers = self._call(view, "write", {a: _packed(group) for a, group in groups.items()})
            pairs = zip(groups.values(), answers, strict=True)
            writes = [w for group, answer in pairs if not isinstance(answer, Cargo) for w in group]
        if writes:
            raise DeviceError("the cache cannot be written, as its nodes keep changing")

    def _call(self, view: View, verb: str, cargoes: Mapping[str, Cargo]) -> list[Cargo | Exception]:
        """Call the nodes at once. Each gives its answer, `Lost` or `Forgotten`."""
        direct = bool(sys.modules.get("cupy")) and isinstance(cuda.probe(), cuda.Cuda)

        async def call(address: str) -> Cargo | Exception:
            try:
                link = view.links[address]
                return await link.call(verb, view.ticket, cargoes[address], direct=direct)
            except (Lost, Forgotten) as error:
                self._placement.revoke(view)
                return error

        async def call_all() -> list[Cargo | Exception]:
            if len(cargoes) == 1:
                return [await call(*cargoes)]
            return await asyncio.gather(*map(call, cargoes))

        try:
            return self._roster.loop.wait(call_all)
        except BaseException:
            self._placement.revoke(view)
            raise

    def _array(
        self, value: Value, arrays: Sequence[Array], out: object, device: str | None
    ) -> Array:
        description = _decode(value[0], self._placement.holder)
        data = arrays[value[1]] if isinstance(value[1], int) else value[1]
        is_numpy = not description.framework and (device or description.device) == "cpu"
        if is_numpy and out is None and isinstance(data, bytearray | np.ndarray):
            dtype, shape = description.layout
            array = np.ndarray(shape, dtype, data)
            return array if array.flags.aligned else array.copy()
        target = Target(description, None if out is None else Out(out), device)
        copy(borrow(data, writable=False), target.memory)
        return target.finish()


def _row(out: Any, index: int) -> object:
    return out[index] if isinstance(out, Sequence) else out[index, ...]


def _packed(writes: Sequence[_Write]) -> Cargo:
    items: list[tuple[SlotKey, Value | None]] = []
    arrays: list[Array] = []
    for key, description, data in writes:
        if data is None:
            items.append((key, None))
        elif data.nbytes < host.SMALL_BYTES:
            items.append((key, (description, bytearray(on_host(data)))))
        else:
            items.append((key, (description, len(arrays))))
            arrays.append(data)
    return Cargo.of(items, arrays)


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
