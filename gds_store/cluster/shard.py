"""A node's share of a pool's cache."""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gds_store.cache.memory import Block, lock
from gds_store.cache.tiers import MISS
from gds_store.cluster.cargo import Cargo
from gds_store.memory import devices, host
from gds_store.memory.allocators import Array
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy
from gds_store.memory.regions import Memory, host_memory
from gds_store.tensor_cache import TensorCache

# A slot, which is the unit in which keys move between nodes, and the key within it.
SlotKey: TypeAlias = tuple[int, object]
# A description, which only clients read, and the bytes: a small value's own, or else their place
# among the cargo's arrays. A frame for each small value would cost more than the copy.
Value: TypeAlias = tuple[bytes, bytearray | int]


class Forgotten(Exception):
    """The node does not know the session, kernel or ticket that a request names."""


class Ticket(NamedTuple):
    """A client's leave to use a shard. It ends with a later one, or when the members change."""

    holder: str
    number: int


class Shard(TensorCache):
    """Holds keys of its own slots only. A slot that it gives up is emptied there and then."""

    def __init__(self, device_bytes: int, host_bytes: int) -> None:
        super().__init__(device_bytes=device_bytes, host_bytes=host_bytes)
        self.budgets = device_bytes, host_bytes
        self._gpu = devices.resolve("auto") if device_bytes else None
        self._writing = threading.Lock()
        self._members: object = None
        self._slots: frozenset[int] = frozenset()
        self._tickets: dict[str, int] = {}

    def admit(self, ticket: Ticket, members: object, slots: Collection[int]) -> None:
        with self._writing:
            if ticket.number < self._tickets.get(ticket.holder, 0):
                raise Forgotten
            if members != self._members:
                self._tickets = {}
                with lock:
                    for slot in self._slots.difference(slots):
                        self._tiers.device.discard_group(slot)
                        self._tiers.host.discard_group(slot)
                self._members, self._slots = members, frozenset(slots)
            self._tickets[ticket.holder] = ticket.number

    def dismiss(self, holder: str, *, last: bool) -> None:
        with self._writing:
            self._tickets.pop(holder, None)
            if last:
                self.close()

    def write(
        self, ticket: Ticket, items: Sequence[tuple[SlotKey, Value | None]], arrays: Sequence[Array]
    ) -> None:
        """None deletes. The GPU is filled first, and what it evicts sinks to the host."""
        with self._writing:
            self._check(ticket)
            for key, value in items:
                block = None
                try:
                    block = value and self._block(value, arrays)
                finally:
                    self._place(key, block)

    def find(self, ticket: Ticket, keys: Sequence[SlotKey]) -> list[Block | None]:
        """It waits for no write."""
        self._check(ticket)
        tiers = self._tiers
        with lock:
            blocks = [tiers.host.use(key) or tiers.device.use(key) for key in keys]
        on_host = [len(block.view) for block in blocks if block and not block.gpu]
        on_gpu = [len(block.view) for block in blocks if block and block.gpu]
        tiers.count("host", len(on_host), sum(on_host))
        tiers.count("device", len(on_gpu), sum(on_gpu))
        tiers.count(MISS, len(keys) - len(on_host) - len(on_gpu), 0)
        return blocks

    def _check(self, ticket: Ticket) -> None:
        if self._tickets.get(ticket[0]) != ticket[1]:
            raise Forgotten

    def _block(self, value: Value, arrays: Sequence[Array]) -> Block | None:
        description, data = value
        source = borrow(arrays[data] if isinstance(data, int) else data, writable=False)
        if block := self._reserve(source.nbytes, self._gpu):
            copy(source, block.memory())
            block.tag = description
        return block


def packed(blocks: Sequence[Block | None]) -> Cargo:
    """A `Value` or None for each. A block never changes, so a large one is sent as it lies."""
    values: list[Value | None] = []
    arrays: list[Array] = []
    downloads: list[tuple[Block, bytearray]] = []
    for block in blocks:
        if block is None:
            values.append(None)
        elif len(block.view) >= host.SMALL_BYTES:
            values.append((block.tag, len(arrays)))
            arrays.append(_array(block))
        elif block.gpu and len(block.view):
            values.append((block.tag, data := bytearray(len(block.view))))
            downloads.append((block, data))
        else:
            values.append((block.tag, bytearray(b"" if block.gpu else block.view)))
    if downloads:
        targets = [host_memory(memoryview(data)).regions[0] for _, data in downloads]
        copy(Memory([block.region() for block, _ in downloads], []), Memory(targets, []))
    return Cargo.of(values, arrays)


def _array(block: Block) -> Any:
    if not block.gpu:
        return np.frombuffer(block.view, np.uint8)
    cupy, view = block.gpu.cuda.cupy, block.view
    memory = cupy.cuda.UnownedMemory(view.address, view.nbytes, block, block.gpu.index)
    return cupy.ndarray(view.nbytes, np.uint8, cupy.cuda.MemoryPointer(memory, 0))
