"""Runs a kernel as tasks on chosen nodes: as processors for a flow, or for single requests."""

from __future__ import annotations

import asyncio
import hashlib
import pickle
import threading
import uuid
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from gds_store.cluster import shipping
from gds_store.cluster.roster import Lost, Node, Roster
from gds_store.errors import DeviceError
from gds_store.flow.kernel import Kernel, name_of
from gds_store.flow.offload.batch import Batch, each, members, plain
from gds_store.flow.offload.keyed import keys_of
from gds_store.flow.offload.processor import Outcome, Processor, ProcessorLost, Timings
from gds_store.memory import allocators, host
from gds_store.memory.allocators import NUMPY, Allocator, Array, brought
from gds_store.memory.arrays import device_of, framework_of, layout_of

# One on its way there, one waiting, one computed and one on its way back.
DEPTH = 4
# A batch that has been on so many nodes as they were lost may well be what ends them.
_ATTEMPTS = 3


class Program:
    """A kernel as it is now, with all that it closes over. Nodes know it by its digest."""

    def __init__(self, roster: Roster, kernel: Kernel) -> None:
        self.roster, self._name = roster, name_of(kernel).strip("<>")
        try:
            self._pickled = pickle.dumps(kernel)
        except Exception as error:
            raise TypeError(f"the kernel {name_of(kernel)} cannot be pickled: {error}") from error
        self.digest = hashlib.sha256(self._pickled).digest()
        self.takes_gpu = kernel.gpu is not None
        self.fits = lambda node: kernel.cpu is not None or node.device != "cpu"
        self.nodes = partial(roster.some, self.fits)

    def run(self, node: Node, batch: Sequence[Array] | bytes) -> Outcome:
        if len(self._pickled) >= host.SMALL_BYTES:
            with suppress(shipping.Forgotten):
                return self._run(node, None, batch)
        return self._run(node, self._pickled, batch)

    def _run(self, node: Node, kernel: bytes | None, batch: Sequence[Array] | bytes) -> Outcome:
        roster, client, began = self.roster, self.roster.client, perf_counter()
        request = shipping.pack((roster.identity, self.digest, kernel, batch))

        async def call() -> shipping.Frames:
            argument, here = request, [node.address]
            if sum(map(len, request)) >= host.SMALL_BYTES:  # It then bypasses the scheduler.
                # Cut short, it would leave data on the node that has no future to release it.
                (argument,) = await asyncio.shield(client.scatter([request], here, hash=False))
            key = f"{self._name}-{uuid.uuid4().hex}"
            task = client.submit(by_name, "node", "run", argument, key=key, workers=here)
            try:
                return await roster.result(task)  # type: ignore[no-any-return]
            finally:
                task.release()

        reply = roster.finish(roster.start(call), node)
        results, (reading, copying, computing), there = shipping.result_of(reply, node.name)
        network = max(perf_counter() - began - there, 0.0)
        return Outcome(results, Timings(reading, copying + network, computing))


# A lambda is pickled by value, so the scheduler, which unpickles each task, needs no gds-store.
by_name = lambda module, name, *arguments: getattr(  # noqa: E731
    __import__("importlib").import_module(f"gds_store.cluster.{module}"), name
)(*arguments)


class Crew:
    """The processors of one run of a flow."""

    def __init__(self, roster: Roster, kernel: Kernel) -> None:
        self.program = Program(roster, kernel)
        self.lock = threading.Lock()
        self.at_work: list[RemoteProcessor] = []

    def recruit(self, nodes: Sequence[Node]) -> list[Processor]:
        """A processor for each of these that has none."""
        with self.lock:
            taken = {processor.node.name for processor in self.at_work}
            new = [RemoteProcessor(self, node) for node in nodes if node.name not in taken]
            self.at_work += new
        return [*new]

    def dismiss(self, processor: RemoteProcessor) -> bool:
        """Not the last, which is to wait for another node."""
        with self.lock:
            self.at_work = [p for p in self.at_work if p is not processor] or self.at_work
            return processor not in self.at_work


class RemoteProcessor(Processor):
    depth = DEPTH

    def __init__(self, crew: Crew, node: Node) -> None:
        on_gpu = crew.program.takes_gpu and node.device != "cpu"
        self.name = f"{'gpu' if on_gpu else 'cpu'}@{node.name}"
        self.node, self._crew, self._program = node, crew, crew.program
        self._reads = True

    def run(self, batch: Batch) -> Outcome:
        reason = None
        if self._reads and batch.portable:
            try:
                return self._send(shipping.references_to(batch))
            except shipping.Unreadable as error:
                reason = str(error)
        began = perf_counter()
        # If the fault is the source's, then it is raised here as by any other read.
        arrays, packing = shipping.arrays_of(batch), perf_counter() - began
        if reason and self._reads:
            self._reads = False
            message = f"{self.name} cannot read the source, so it is sent the bytes ({reason})"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        results, (reading, copying, computing) = self._send(arrays)
        if batch.in_storage:
            return Outcome(results, Timings(reading + packing, copying, computing))
        return Outcome(results, Timings(reading, copying + packing, computing))

    def _send(self, batch: Sequence[Array] | bytes) -> Outcome:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return self._program.run(self.node, batch)
            except Lost as error:
                loss = str(error)
            if self._crew.dismiss(self) or attempt == _ATTEMPTS:
                break
            try:
                self.node = self._program.nodes()[0]
            except DeviceError as error:
                raise ProcessorLost(f"{loss}, and {error.cause}", fix=error.fix) from None
        raise ProcessorLost(loss)

    def recruits(self) -> list[Processor]:
        return self._crew.recruit([*filter(self._program.fits, self._program.roster.nodes)])

    def close(self) -> None:
        if not self._program.roster.is_closed:
            self._program.roster.free([self.node], self._program.digest)


class Requests:
    """`submit`: each request in flight has a thread, and goes to the node that has fewest."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.threads = ThreadPoolExecutor(1 << 16, "gds-submit")  # `_room` is the bound.
        self._room = threading.Condition()
        self._in_flight = 0
        self._running: Counter[Node] = Counter()

    def submit(self, kernel: Kernel, batch: Any) -> Future[Any]:
        self._roster.check()
        if not (arrays := members(batch)):
            raise ValueError("a batch that is a tuple needs at least one array")
        if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
            raise TypeError("a masked array would lose its mask; give its data and mask as a tuple")
        if any(layout_of(array).dtype.hasobject for array in arrays):
            raise TypeError("the array holds Python objects, which are not plain bytes")
        home = allocators.allocator(device_of(arrays[0]), framework_of(arrays[0]))
        given = shipping.arrays_of(Batch.of(*map(plain, arrays)))
        program = Program(self._roster, kernel)
        with self._room:
            while self._in_flight >= DEPTH * max(len(self._roster.nodes), 1):
                self._room.wait(0.1)  # A node that joins makes room too.
            self._in_flight += 1
        try:
            copies = [a.copy() if isinstance(a, np.ndarray) else brought(NUMPY, a) for a in given]
            self._roster.check()
            future = self.threads.submit(self._serve, program, copies, home)
        except BaseException:
            self._leave()
            raise
        future.add_done_callback(self._leave)
        return future

    def _leave(self, future: object = None) -> None:
        with self._room:
            self._in_flight -= 1
            self._room.notify()

    def _serve(self, program: Program, arrays: list[Array], home: Allocator) -> Any:
        for _ in range(_ATTEMPTS):
            nodes = program.nodes()
            with self._room:
                node = min(nodes, key=lambda node: (self._running[node], node.device == "cpu"))
                self._running[node] += 1
            try:
                results = each(program.run(node, arrays).results, partial(brought, home))
                return keys.mapping(results) if (keys := keys_of(results)) else results
            except Lost as error:
                loss = str(error)
            finally:
                with self._room:
                    self._running -= Counter([node])
        raise DeviceError(f"{_ATTEMPTS} nodes in turn were lost with this request; at last {loss}")
