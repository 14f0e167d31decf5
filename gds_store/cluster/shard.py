"""A node's share of a pool's cache. It is a Dask actor, so one thread makes all its calls."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from gds_store.cache.arrays.in_memory import InMemory
from gds_store.cache.tiers import MISS, Stats, Tiers
from gds_store.cache.tiers.memory import lock
from gds_store.cluster import serialization
from gds_store.memory import devices, host
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy
from gds_store.memory.regions import HostRegion, Memory

# A slot, which is the unit in which keys move between nodes, and the key within it.
SlotKey: TypeAlias = tuple[int, object]
# A description, which only clients read, and the bytes.
Value: TypeAlias = tuple[bytes, Any]
# A fencing token: a client's name, and a number that grows. It expires with a later one, or when
# the members change.
Token: TypeAlias = tuple[str, int]


class Shard:
    """The keys of one node's slots. A slot that it gives up is emptied at once."""

    def __init__(self) -> None:
        self._values = _Values()
        self._budgets: tuple[int, int] | None = None
        self._members: object = None
        self._slots: frozenset[int] = frozenset()
        self._tokens: dict[str, int] = {}  # of all who have it open; 0 once it has ended

    def __del__(self) -> None:
        self._values.close()

    def call(self, *request: host.Bytes) -> serialization.Frames:
        return serialization.answer(self._call, request)

    def _call(self, verb: str, token: Token, *arguments: Any) -> object:
        if verb in ("admit", "dismiss"):
            return getattr(self, f"_{verb}")(*token, *arguments)
        if self._tokens.get(token[0]) != token[1]:
            raise serialization.StaleRequest
        return getattr(self._values, verb)(*arguments)

    def _admit(
        self,
        holder: str,
        number: int,
        budgets: tuple[int, int],
        most_host_bytes: int,
        members: object,
        slots: Collection[int],
    ) -> None:
        if number < self._tokens.get(holder, 0):
            raise serialization.StaleRequest
        device_bytes, host_bytes = self._budgets or budgets
        if self._budgets is None:
            self._values = _Values(device_bytes=device_bytes, host_bytes=most_host_bytes)
        elif self._budgets != budgets:
            raise ValueError(f"a cache of this name is open with {device_bytes=} and {host_bytes=}")
        if members != self._members:
            self._tokens = dict.fromkeys(self._tokens, 0)
            self._values.discard(self._slots.difference(slots))
        self._budgets, self._members, self._slots = budgets, members, frozenset(slots)
        self._tokens[holder] = number

    def _dismiss(self, holder: str, number: int) -> None:
        if self._tokens.get(holder, 0) <= number:
            self._tokens.pop(holder, None)
        if not self._tokens:
            self._values.close()
            self._budgets = None


class _Values:
    """A shard's values, in memory tiers like those of a `TensorCache`."""

    def __init__(self, device_bytes: int = 0, host_bytes: int = 0) -> None:
        self._tiers = Tiers(device_bytes, host_bytes, None, 0)
        self._memory = InMemory(self._tiers)

    def stats(self) -> Stats:
        return self._tiers.stats()

    def close(self) -> None:
        self._tiers.close()

    def write(self, items: Sequence[tuple[SlotKey, Value | None]]) -> None:
        """None deletes. The GPU is filled first, and what it evicts sinks to the host."""
        gpu = devices.resolve("auto") if self._tiers.device.budget_bytes else None
        for key, value in items:
            filled = None
            try:
                if value and (block := self._memory.reserve(key, len(value[1]), gpu)):
                    copy(borrow(value[1], writable=False), block.memory())
                    block.tag, filled = value[0], block
            finally:
                self._memory.place(key, filled)

    def read(self, keys: Sequence[SlotKey]) -> list[Value | None]:
        """A block never changes, so a large one on the host is sent as it lies."""
        tiers = self._tiers
        with lock:
            blocks = [tiers.host.use(key) or tiers.device.use(key) for key in keys]
        on_host = [len(block.view) for block in blocks if block and not block.gpu]
        on_gpu = {block: host.empty(len(block.view)) for block in blocks if block and block.gpu}
        if regions := [block.region() for block, out in on_gpu.items() if len(out)]:
            outs = [out.data for out in on_gpu.values() if len(out)]
            copy(Memory(regions, []), Memory([HostRegion(outs)], []))
        sizes = [len(block.view) for block in blocks if block and block.gpu]
        tiers.count("host", len(on_host), sum(on_host))
        tiers.count("device", len(sizes), sum(sizes))
        tiers.count(MISS, len(keys) - len(on_host) - len(sizes), 0)
        return [(b.tag, as_sent(on_gpu.get(b, b.view))) if b else None for b in blocks]

    def discard(self, slots: Collection[int]) -> None:
        with lock:
            for slot in slots:
                self._tiers.device.discard_group(slot)
                self._tiers.host.discard_group(slot)


def as_sent(data: Any) -> Any:
    """Bytes on the host. For small ones, pickling an array would cost more than this copy."""
    return bytearray(data) if len(data) < host.SMALL_BYTES else np.frombuffer(data, np.uint8)
