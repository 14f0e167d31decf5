"""What a pool keeps in a Dask worker: one handler, and each client's kernels, stores and caches.

The state belongs to the worker's event loop, and whatever takes long runs on threads.
"""

from __future__ import annotations

import asyncio
import functools
import gc
import importlib.metadata
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

from distributed.protocol import to_serialize

from gds_store.cluster import shipping
from gds_store.cluster.cargo import Cargo, pack_error
from gds_store.cluster.shard import Forgotten, Shard, packed
from gds_store.cluster.travel import let_cupy_leave
from gds_store.flow.offload.batch import members
from gds_store.flow.offload.local import local_processor
from gds_store.flow.offload.processor import Processor
from gds_store.memory import devices

T = TypeVar("T")

OPERATION = "gds_store"
# A client that has been silent for so long has ended without closing its pool.
ABANDONED_SECONDS = 300.0
_KERNELS = 16
_SERVICES = 16

_threads = ThreadPoolExecutor(64, "gds-node")


@functools.cache
def release() -> str | None:
    """Both ends must have the same, as they exchange pickles of the package's private classes."""
    try:
        return importlib.metadata.version("gds-store")
    except importlib.metadata.PackageNotFoundError:
        return None


def install(dask_worker: Any) -> str | None:
    """Returns the node's release. Clients of any other call it too."""
    if OPERATION not in dask_worker.handlers:
        dask_worker.handlers[OPERATION] = Node().handle
    return release()


async def _aside(function: Callable[..., T], *arguments: object) -> T:
    def guarded() -> T:
        try:
            return function(*arguments)
        except BaseException as error:
            # These would end the worker or its connection, or never leave a future.
            unfit = isinstance(error, StopIteration | CancelledError)
            if unfit or not isinstance(error, Exception):
                raise RuntimeError(f"{error!r} was raised on the node") from error
            raise

    return await asyncio.get_running_loop().run_in_executor(_threads, guarded)


class _Loaded:
    """A kernel's processor. Its buffers are freed when that is asked for and it is idle."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._running = 0
        self._unwanted = False
        self._closing = asyncio.Lock()

    async def run(self, work: Callable[[], Cargo]) -> Cargo:
        async with self._closing:
            self._running += 1
        try:
            return await _aside(work)
        finally:
            self._running -= 1
            if self._unwanted:
                await self.rest()

    async def rest(self) -> None:
        async with self._closing:
            self._unwanted = bool(self._running)
            if not self._running:
                await _aside(self.processor.close)


class _Session:
    """What one pool has here. A later turn replaces it, and its stray requests are refused."""

    def __init__(self, turn: int) -> None:
        self.turn = turn
        self.heard = time.monotonic()
        self.kernels: OrderedDict[bytes, _Loaded] = OrderedDict()
        self.service_of = functools.lru_cache(_SERVICES)(shipping.load_service)
        self.holders: set[str] = set()


class Node:
    def __init__(self) -> None:
        self._device = "cpu"
        self._sessions: dict[str, _Session] = {}
        self._shards: dict[str, Shard] = {}
        self._holders: dict[str, str] = {}  # and the cache that each holds
        self._sweeper = asyncio.create_task(self._sweep())

    async def handle(
        self, pool: str, turn: int, verb: str, subject: Any, cargo: Cargo, direct: bool
    ) -> dict[str, Any]:
        try:
            session = self._sessions.get(pool)
            if verb == "open" and (session is None or session.turn < turn):
                answer = await self._open(pool, turn)
            elif session is None or session.turn != turn:
                raise Forgotten
            elif verb == "close":
                answer = await self._end(self._sessions.pop(pool))
            else:
                session.heard = time.monotonic()
                answer = await getattr(self, f"_on_{verb}")(session, subject, cargo)
            status, answer = "done", answer or Cargo.of()
        except Forgotten:
            return {"status": "forgotten"}
        except Exception as error:
            status, answer = "failed", pack_error(error)
        answer.direct = direct
        return {"status": status, "cargo": to_serialize(answer)}

    async def _open(self, pool: str, turn: int) -> Cargo:
        earlier, self._sessions[pool] = self._sessions.get(pool), _Session(turn)
        if earlier:
            await self._end(earlier)
        if gpu := await _aside(devices.resolve, "auto"):
            self._device = f"cuda:{gpu.index}"
            await _aside(let_cupy_leave)  # It may be handed a chunk before it reads one.
        return Cargo.of(self._device)

    async def _end(self, session: _Session) -> Cargo:
        dismissals = [self._dismissal(session, holder) for holder in tuple(session.holders)]
        for dismiss in dismissals:
            await _aside(dismiss)
        used = bool(session.kernels or session.service_of.cache_info().currsize)
        while session.kernels:
            await session.kernels.popitem()[1].rest()
        session.service_of.cache_clear()
        if used:
            await _aside(self._trim)
        return Cargo.of()

    def _trim(self) -> None:
        gc.collect()  # A function and its globals are a cycle, and they may hold device arrays.
        if gpu := devices.resolve(self._device):
            with gpu.current():
                gpu.cuda.cupy.get_default_memory_pool().free_all_blocks()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(1)
            for pool, session in tuple(self._sessions.items()):
                silent = time.monotonic() - session.heard > ABANDONED_SECONDS
                if silent and self._sessions.get(pool) is session:
                    await self._end(self._sessions.pop(pool))

    async def _on_ping(self, session: _Session, subject: None, cargo: Cargo) -> None:
        pass

    async def _on_load(self, session: _Session, digest: bytes, cargo: Cargo) -> None:
        processor = await _aside(lambda: local_processor(cargo.value))
        session.kernels.setdefault(digest, _Loaded(processor))
        while len(session.kernels) > _KERNELS:
            await session.kernels.popitem(last=False)[1].rest()

    async def _on_rest(self, session: _Session, digest: bytes, cargo: Cargo) -> None:
        if loaded := session.kernels.get(digest):
            await loaded.rest()

    async def _on_run(self, session: _Session, subject: tuple[bytes, bool], cargo: Cargo) -> Cargo:
        digest, for_gpu = subject
        if not (loaded := session.kernels.get(digest)):
            raise Forgotten
        session.kernels.move_to_end(digest)
        began = time.perf_counter()

        def run() -> Cargo:
            home = loaded.processor.memory if for_gpu else "cpu"
            outcome = loaded.processor.run(shipping.unpack(cargo, home, session.service_of))
            facts = isinstance(outcome.results, tuple), outcome.timings, time.perf_counter() - began
            return Cargo.of(facts, members(outcome.results))

        return await loaded.run(run)

    async def _on_admit(self, session: _Session, name: str, cargo: Cargo) -> None:
        ticket, budgets, *view = cargo.value
        if not (shard := self._shards.get(name)):
            shard = self._shards[name] = Shard(*budgets)
        if shard.budgets != budgets:
            device_bytes, host_bytes = shard.budgets
            raise ValueError(f"a cache of this name is open with {device_bytes=} and {host_bytes=}")
        session.holders.add(ticket.holder)
        self._holders[ticket.holder] = name
        await _aside(shard.admit, ticket, *view)

    async def _on_dismiss(self, session: _Session, holder: str, cargo: Cargo) -> None:
        if holder in session.holders:
            await _aside(self._dismissal(session, holder))

    def _dismissal(self, session: _Session, holder: str) -> Callable[[], None]:
        session.holders.remove(holder)
        name = self._holders.pop(holder)
        last = name not in self._holders.values()
        shard = self._shards.pop(name) if last else self._shards[name]
        return functools.partial(shard.dismiss, holder, last=last)

    async def _on_write(self, session: _Session, ticket: Any, cargo: Cargo) -> None:
        await _aside(self._shard(ticket).write, ticket, cargo.value, cargo.arrays)

    async def _on_read(self, session: _Session, ticket: Any, cargo: Cargo) -> Cargo:
        blocks = self._shard(ticket).find(ticket, cargo.value)
        if any(block and block.gpu for block in blocks):
            return await _aside(packed, blocks)
        return packed(blocks)

    async def _on_stats(self, session: _Session, ticket: Any, cargo: Cargo) -> Cargo:
        return Cargo.of(self._shard(ticket).stats())

    def _shard(self, ticket: tuple[str, int]) -> Shard:
        if ticket[0] not in self._holders:
            raise Forgotten
        return self._shards[self._holders[ticket[0]]]
