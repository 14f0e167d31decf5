"""Runs a kernel on nodes: as processors for a flow, or for single requests."""

from __future__ import annotations

import hashlib
import pickle
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from gds_store.cluster import shipping
from gds_store.cluster.cargo import Cargo
from gds_store.cluster.link import Link, Lost
from gds_store.cluster.loop import closed
from gds_store.cluster.roster import Roster
from gds_store.cluster.shard import Forgotten
from gds_store.errors import DeviceError
from gds_store.flow.kernel import Kernel, name_of
from gds_store.flow.offload.batch import Batch, brought, each, members, plain
from gds_store.flow.offload.processor import Outcome, Processor, ProcessorLost, Timings
from gds_store.memory import allocators
from gds_store.memory.allocators import Allocator, Array
from gds_store.memory.arrays import device_of, framework_of, layout_of

# One on its way there, one waiting, one computed and one on its way back.
DEPTH = 4
# A batch that has been on so many nodes as they were lost may well be what ends them.
_ATTEMPTS = 3


class Program:
    """A kernel as it is now, with all that it closes over. Nodes know it by its digest."""

    def __init__(self, kernel: Kernel) -> None:
        try:
            self.pickled = pickle.dumps(kernel)
        except Exception as error:
            raise TypeError(f"the kernel {name_of(kernel)} cannot be pickled: {error}") from error
        self.digest = hashlib.sha256(self.pickled).digest()
        self.needs_gpu = kernel.cpu is None
        self.takes_gpu = kernel.gpu is not None

    async def run(self, link: Link, cargo: Cargo, *, for_gpu: bool) -> Outcome:
        link.running += 1
        try:
            for _ in range(_ATTEMPTS):
                await self._load(link)
                began = perf_counter()
                try:
                    answer = await link.call("run", (self.digest, for_gpu), cargo, direct=for_gpu)
                except Forgotten:  # Other kernels have taken its place.
                    link.kernels.discard(self.digest)
                    continue
                is_tuple, (reading, copying, computing), there = answer.value
                network = max(perf_counter() - began - there, 0.0)
                results = tuple(answer.arrays) if is_tuple else answer.arrays[0]
                return Outcome(results, Timings(reading, copying + network, computing))
            raise Lost("it keeps forgetting the kernel")
        finally:
            link.running -= 1

    async def _load(self, link: Link) -> None:
        if self.digest in link.kernels:
            return
        async with link.loading:
            if self.digest not in link.kernels:
                try:
                    await link.call("load", self.digest, Cargo(self.pickled))
                except Forgotten:
                    link.line.lose("it has forgotten this pool")
                    raise Lost(link.line.loss) from None
                link.kernels.add(self.digest)


def processors(roster: Roster, kernel: Kernel) -> list[Processor]:
    program = Program(kernel)
    roster.loop.wait(roster.settle)
    crew: list[RemoteProcessor] = []
    for link in roster.loop.wait(partial(roster.some, with_gpu=program.needs_gpu)):
        crew.append(RemoteProcessor(roster, program, link, crew))
    return [*crew]


class RemoteProcessor(Processor):
    """One node. The last of a run's `crew` to be lost waits for another to take its place."""

    depth = DEPTH

    def __init__(
        self, roster: Roster, program: Program, link: Link, crew: list[RemoteProcessor]
    ) -> None:
        on_gpu = program.takes_gpu and link.device != "cpu"
        self.name = f"{'gpu' if on_gpu else 'cpu'}@{link.name}"
        self._roster, self._program, self._link, self._crew = roster, program, link, crew
        self._reads = True

    def run(self, batch: Batch) -> Outcome:
        if self._reads and batch.portable:
            try:
                return self._send(batch, by_reference=True)
            except shipping.Unreadable as error:
                reason = str(error)
            # If the fault is the source's, then it is raised here as by any other read.
            outcome = self._send(batch, by_reference=False)
            if self._reads:
                self._reads = False
                message = f"{self.name} cannot read the source, so it is sent the bytes ({reason})"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            return outcome
        return self._send(batch, by_reference=False)

    def _send(self, batch: Batch, *, by_reference: bool) -> Outcome:
        began = perf_counter()
        cargo = shipping.pack(batch, by_reference=by_reference)
        packing = perf_counter() - began
        results, (reading, copying, computing) = self._roster.loop.wait(
            partial(self._attempt, cargo, batch.home != "cpu")
        )
        if batch.in_storage:
            return Outcome(results, Timings(reading + packing, copying, computing))
        return Outcome(results, Timings(reading, copying + packing, computing))

    async def _attempt(self, cargo: Cargo, for_gpu: bool) -> Outcome:
        for attempt in range(1, _ATTEMPTS + 1):
            link = self._link
            try:
                return await self._program.run(link, cargo, for_gpu=for_gpu)
            except Lost as error:
                loss = f"the node {link.name} is lost, as {error}"
            if self in self._crew and len(self._crew) > 1:
                self._crew.remove(self)
            if self not in self._crew or attempt == _ATTEMPTS:
                break
            try:
                self._link = (await self._roster.some(with_gpu=self._program.needs_gpu))[0]
            except DeviceError as error:
                raise ProcessorLost(f"{loss}, and {error.cause}", fix=error.fix) from None
        raise ProcessorLost(loss)

    def close(self) -> None:
        self._roster.loop.start(
            partial(self._roster.tell, [self._link], "rest", self._program.digest)
        )


class Requests:
    """`submit`: each request in flight has a thread, and goes to the node that has fewest."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._threads = ThreadPoolExecutor(1 << 16, "gds-submit")  # `_room` is the bound.
        self._room = threading.Condition()
        self._in_flight = 0

    def submit(self, kernel: Kernel, batch: Any) -> Future[Any]:
        self._roster.check()
        if not (arrays := members(batch)):
            raise ValueError("a batch that is a tuple needs at least one array")
        if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
            raise TypeError("a masked array would lose its mask; give its data and mask as a tuple")
        if any(layout_of(array).dtype.hasobject for array in arrays):
            raise TypeError("the array holds Python objects, which are not plain bytes")
        home = allocators.allocator(device_of(arrays[0]), framework_of(arrays[0]))
        given, program = Batch.of(*map(plain, arrays)), Program(kernel)
        with self._room:
            # A node that joins makes room too.
            while self._in_flight >= DEPTH * max(len(self._roster.links), 1):
                self._room.wait(0.1)
            self._in_flight += 1
        try:
            cargo = shipping.pack(given, by_reference=False)
            cargo.arrays = [*map(_snapshot, cargo.arrays)]
            future = self._start(partial(self._serve, program, cargo, home))
        except BaseException:
            self._leave()
            raise
        future.add_done_callback(self._leave)
        return future

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _start(self, work: Callable[[], Any]) -> Future[Any]:
        try:
            return self._threads.submit(work)
        except RuntimeError:
            self._roster.check()
            raise closed() from None

    def _leave(self, future: object = None) -> None:
        with self._room:
            self._in_flight -= 1
            self._room.notify()

    def _serve(self, program: Program, cargo: Cargo, home: Allocator) -> Any:
        outcome = self._roster.loop.wait(partial(self._attempt, program, cargo, bool(home.gpu)))
        return each(outcome.results, partial(brought, home))

    async def _attempt(self, program: Program, cargo: Cargo, for_gpu: bool) -> Outcome:
        for _ in range(_ATTEMPTS):
            links = await self._roster.some(with_gpu=program.needs_gpu)
            link = min(links, key=lambda link: (link.running, link.device == "cpu"))
            try:
                return await program.run(link, cargo, for_gpu=for_gpu)
            except Lost as error:
                loss = f"the last, {link.name}, as {error}"
        raise DeviceError(f"{_ATTEMPTS} nodes in turn were lost with this request: {loss}")


def _snapshot(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return array.copy()
    return brought(allocators.allocator(device_of(array), None), array)
