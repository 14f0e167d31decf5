"""Kernels that run as Dask tasks on chosen nodes, for a flow or for single requests."""

from __future__ import annotations

import asyncio
import hashlib
import importlib
import pickle
import threading
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from gds_store.cluster import serialization
from gds_store.cluster.membership import Membership, Node, NodeLost
from gds_store.errors import DeviceError
from gds_store.flow.kernel import Kernel, name_of
from gds_store.flow.offload.batch import Batch, each, members, plain_layout
from gds_store.flow.offload.mappings import keys_of
from gds_store.flow.offload.processor import Outcome, Processor, ProcessorLost, Timings
from gds_store.memory import allocators, host
from gds_store.memory.allocators import NUMPY, Allocator, Array, brought
from gds_store.memory.arrays import device_of, framework_of, plain
from gds_store.runtime.futures import submit
from gds_store.runtime.pool import ThreadPool

# One on its way there, one waiting, one computed and one on its way back.
DEPTH = 4
# A batch that has been on so many nodes as they were lost may well be what ends them.
_ATTEMPTS = 3


class RemoteKernel:
    """A kernel as it is now, with all that it closes over. Nodes know it by its digest."""

    def __init__(self, membership: Membership, kernel: Kernel) -> None:
        self.membership, self._name = membership, name_of(kernel).strip("<>")
        try:
            self._pickled = pickle.dumps(kernel)
        except Exception as error:
            raise TypeError(f"the kernel {name_of(kernel)} cannot be pickled: {error}") from error
        self.digest = hashlib.sha256(self._pickled).digest()
        self.takes_gpu = kernel.gpu is not None
        self.fits = lambda node: kernel.cpu is not None or node.device != "cpu"
        self.nodes = partial(membership.some, self.fits)

    def run(self, node: Node, batch: Sequence[Array] | bytes) -> Outcome:
        if len(self._pickled) >= host.SMALL_BYTES:
            with suppress(serialization.StaleRequest):
                return self._run(node, None, batch)
        return self._run(node, self._pickled, batch)

    def _run(self, node: Node, kernel: bytes | None, batch: Sequence[Array] | bytes) -> Outcome:
        membership, client, began = self.membership, self.membership.client, perf_counter()
        request = serialization.pack((membership.identity, self.digest, kernel, batch))

        async def call() -> serialization.Frames:
            argument, here = request, [node.address]
            if sum(map(len, request)) >= host.SMALL_BYTES:  # It then bypasses the scheduler.
                # Cut short, it would leave data on the node that has no future to release it.
                (argument,) = await asyncio.shield(client.scatter([request], here, hash=False))
            key = f"{self._name}-{uuid.uuid4().hex}"
            task = client.submit(by_name("node", "run"), argument, key=key, workers=here)
            try:
                return await membership.result(task)  # type: ignore[no-any-return]
            finally:
                task.release()

        reply = membership.finish(membership.start(call), node)
        results, (reading, copying, computing), there = serialization.result_of(reply, node.name)
        network = max(perf_counter() - began - there, 0.0)
        return Outcome(results, Timings(reading, copying + network, computing))


def by_name(module: str, name: str) -> Callable[..., Any]:
    """A function that imports and calls this one of ours, as a task.

    It is pickled by value, so the scheduler, which unpickles each task, needs no gds-store.
    """

    def call(*arguments: object) -> object:
        return getattr(importlib.import_module(f"gds_store.cluster.{module}"), name)(*arguments)

    return call


class RemoteProcessors:
    """The remote processors of one run of a flow, one for each node."""

    def __init__(self, membership: Membership, kernel: Kernel) -> None:
        self.program = RemoteKernel(membership, kernel)
        self.lock = threading.Lock()
        self.active: list[RemoteProcessor] = []

    def add_nodes(self, nodes: Sequence[Node]) -> list[Processor]:
        """Make a processor for each of these nodes that has none."""
        with self.lock:
            taken = {processor.node.name for processor in self.active}
            new = [RemoteProcessor(self, node) for node in nodes if node.name not in taken]
            self.active += new
        return [*new]

    def dismiss(self, processor: RemoteProcessor) -> bool:
        """Remove a processor, and say so. The last one stays, to wait for another node."""
        with self.lock:
            self.active = [p for p in self.active if p is not processor] or self.active
            return processor not in self.active


class RemoteProcessor(Processor):
    """A node as a processor. It reads stored arrays for itself if it can, and else is sent them."""

    depth = DEPTH

    def __init__(self, group: RemoteProcessors, node: Node) -> None:
        on_gpu = group.program.takes_gpu and node.device != "cpu"
        self.name = f"{'gpu' if on_gpu else 'cpu'}@{node.name}"
        self.node, self._group, self._program = node, group, group.program
        self._reads = True

    def run(self, batch: Batch) -> Outcome:
        reason = None
        if self._reads and batch.portable:
            try:
                return self._send(serialization.references_to(batch))
            except serialization.Unreadable as error:
                reason = str(error)
        began = perf_counter()
        # If the fault is the source's, then it is raised here as by any other read.
        arrays, packing = serialization.arrays_of(batch), perf_counter() - began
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
            except NodeLost as error:
                loss = str(error)
            if self._group.dismiss(self) or attempt == _ATTEMPTS:
                break
            try:
                self.node = self._program.nodes()[0]
            except DeviceError as error:
                raise ProcessorLost(f"{loss}, and {error.cause}", fix=error.fix) from None
        raise ProcessorLost(loss)

    def new_peers(self) -> list[Processor]:
        return self._group.add_nodes([*filter(self._program.fits, self._program.membership.nodes)])

    def close(self) -> None:
        if not self._program.membership.is_closed:
            self._program.membership.free([self.node], self._program.digest)


class Requests:
    """The calls of `submit` in flight. Each has a thread, and goes to the node that has fewest."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self.threads = ThreadPool("gds-submit", 1 << 16)  # `_room` is the bound.
        self._room = threading.Condition()
        self._in_flight = 0
        self._running: Counter[Node] = Counter()

    def submit(self, kernel: Kernel, batch: Any) -> Future[Any]:
        self._membership.check()
        if not (arrays := members(batch)):
            raise ValueError("a batch that is a tuple needs at least one array")
        for array in arrays:
            plain_layout(array)
        home = allocators.allocator(device_of(arrays[0]), framework_of(arrays[0]))
        given = serialization.arrays_of(Batch.of(*map(plain, arrays)))
        program = RemoteKernel(self._membership, kernel)
        with self._room:
            while self._in_flight >= DEPTH * max(len(self._membership.nodes), 1):
                self._room.wait(0.1)  # A node that joins makes room too.
            self._in_flight += 1
        try:
            copies = [a.copy() if isinstance(a, np.ndarray) else brought(NUMPY, a) for a in given]
            self._membership.check()
            future = submit(
                partial(self._serve, program, copies, home), label=None, pool=self.threads
            )
        except BaseException:
            self._leave()
            raise
        future.add_done_callback(self._leave)
        return future

    def _leave(self, future: object = None) -> None:
        with self._room:
            self._in_flight -= 1
            self._room.notify()

    def _serve(self, program: RemoteKernel, arrays: list[Array], home: Allocator) -> Any:
        for _ in range(_ATTEMPTS):
            nodes = program.nodes()
            with self._room:
                node = min(nodes, key=lambda node: (self._running[node], node.device == "cpu"))
                self._running[node] += 1
            try:
                results = each(program.run(node, arrays).results, partial(brought, home))
                return keys.mapping(results) if (keys := keys_of(results)) else results
            except NodeLost as error:
                loss = str(error)
            finally:
                with self._room:
                    self._running -= Counter([node])
        raise DeviceError(f"{_ATTEMPTS} nodes in turn were lost with this request; at last {loss}")
