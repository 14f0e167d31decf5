"""A pool's membership: the workers that can serve it, and waits that end when one is lost."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from distributed import Client

from gds_store.cluster import node as remote
from gds_store.errors import DeviceError
from gds_store.runtime.pool import start_thread
from gds_store.runtime.process import Process
from gds_store.runtime.workers import check_cancelled
from gds_store.services.secrets import redact

T = TypeVar("T")

_REFRESH_SECONDS = 0.5
_POLL_SECONDS = 0.05
# How long a node is given to free its memory. One that hangs does so when it wakes.
_CLEANUP_SECONDS = 5.0


class NodeLost(Exception):
    """The error for a node that is gone or silent. Whether it got the request is not known."""


@dataclass(eq=False)
class Node:
    """A worker, until it is lost. If it comes back, it is another node.

    Attributes:
        name: The worker's, which its nanny keeps when it restarts it.
        device: "cuda:N" or "cpu"; empty until it has answered a greeting.
        absence: Why it is lost, or refused its greeting.
    """

    address: str
    name: str
    memory_limit: int
    device: str = ""
    absence: str = ""
    is_lost: bool = False
    heartbeat: float = 0.0
    heard: float = field(default_factory=monotonic)
    greeted: float = float("-inf")

    def lose(self, reason: str) -> None:
        if not self.is_lost:
            self.absence, self.is_lost = reason, True

    def __str__(self) -> str:
        return f"the node {self.name} is lost, as {self.absence or 'it has yet to answer'}"


class Membership:
    """A thread-safe list of a pool's nodes, which follows the scheduler's list of workers.

    Attributes:
        client: Its own, which sends arrays straight to the workers whatever the user's does.
        members: All of the scheduler's workers, by name.
        asked: When the last question that the scheduler answered was put.
        since: When the members were first seen to be these workers.
    """

    def __init__(self, address: str, security: Any, timeout_seconds: float) -> None:
        self.timeout_seconds, self.identity = timeout_seconds, uuid.uuid4().hex
        self.members: list[Node] = []
        self.asked = self.since = 0.0
        self.is_closed, self.process = False, Process()
        self._address, self._failure, self._asking = redact(address), "", 0.0
        self._wanted, self._changed = threading.Event(), threading.Condition()
        options = {"set_as_default": False, "direct_to_workers": True, "name": "gds-store"}
        try:
            self.client = Client(address, security=security, timeout=timeout_seconds, **options)
        except OSError as error:
            raise self._no_scheduler(str(error) or "it has not answered") from error
        self.start(partial(self.client.register_plugin, remote.Plugin()))
        start_thread("gds-pool", self._watch)

    @property
    def nodes(self) -> list[Node]:
        """The members that answer."""
        return [node for node in self.members if node.device and not node.is_lost]

    def check(self) -> None:
        """Raise if the pool is closed, or its scheduler is lost."""
        if not self.process.is_current:
            fix = 'Start the process with "spawn", and make a pool there.'
            raise DeviceError("a pool does not work in a forked child", fix=fix)
        if self.is_closed:
            raise ValueError("the pool is closed")
        if (asking := self._asking) and monotonic() - asking > self.timeout_seconds:
            raise self._no_scheduler(f"it has not answered for {self.timeout_seconds:g} s")
        if failure := self._failure:
            raise self._no_scheduler(failure)

    def refresh(self) -> None:
        """Ask the scheduler now."""
        now = monotonic()
        self._wanted.set()
        self._until(lambda: self.asked >= now, float("inf"))

    def settle(self) -> None:
        """Ask the scheduler, and wait until each new worker has answered or failed to."""
        self.refresh()
        self._until(lambda: all(n.device or n.absence for n in self.members), self.timeout_seconds)

    def some(self, fits: Callable[[Node], bool] = bool) -> list[Node]:
        """The nodes, as soon as there is one. Raises `DeviceError` if none comes in time."""

        def fitting() -> list[Node]:
            return [*filter(fits, self.nodes)]

        self.check()
        if found := fitting():
            return found
        # An adaptive cluster starts its first worker for a task that waits.
        demand = self.client.submit(int, key=f"gds_store-{uuid.uuid4().hex}")
        if found := self._until(fitting, self.timeout_seconds):
            demand.release()
            return found
        if self.nodes:
            fix = "Start a worker where there is a GPU, or give the Kernel a cpu= function."
            raise DeviceError("no node of the pool has a GPU", fix=fix)
        cause = [f"the pool has had no node for {self.timeout_seconds:g} s", *self.members]
        fix = "Start `dask worker` where gds-store is installed."
        raise DeviceError("; ".join(map(str, cause)), fix=fix)

    def start(self, call: Callable[[], Awaitable[T]]) -> Future[T]:
        """Make a call on the client's event loop, where its methods give awaitables."""

        async def run() -> T:
            return await call()

        return asyncio.run_coroutine_threadsafe(run(), self.client.loop.asyncio_loop)

    def finish(self, call: Future[T], node: Node) -> T:
        """Wait for a call to a node. Its own errors come as values, so any other is a loss."""
        try:
            while True:
                try:
                    return call.result(_POLL_SECONDS)
                except Exception as error:
                    if call.done() and (call.cancelled() or call.exception() is error):
                        node.lose(f"a call to it failed ({str(error) or type(error).__name__})")
                check_cancelled()
                self.check()
                if node.is_lost:
                    raise NodeLost(str(node))
        finally:
            call.cancel()

    async def result(self, task: Any) -> Any:
        while True:
            try:
                return await task
            except asyncio.CancelledError:
                # Dask fetches several results in one call, which ends if any waiter gives up.
                # If that call had yet to begin, Dask would go on joining all later waiters to it.
                if (fetch := getattr(self.client, "_gather_future", None)) and fetch.cancelled():
                    self.client._gather_future = None  # noqa: SLF001
                if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                    raise

    def free(self, nodes: Iterable[Node], digest: bytes | None) -> list[Future[Any]]:
        run = partial(self.client.run, remote.free, self.identity, digest)
        return [self.start(partial(run, workers=[n.address])) for n in nodes if not n.is_lost]

    def close(self, cleanups: list[Future[Any]]) -> None:
        self.is_closed = True
        self._wanted.set()
        seconds = min(self.timeout_seconds, _CLEANUP_SECONDS)
        with suppress(OSError, RuntimeError):  # The scheduler or the loop has gone first.
            cleanups += self.free(self.nodes, None)
            concurrent.futures.wait(cleanups, 0 if self._failure else seconds)
            self.client.close(seconds)

    def _no_scheduler(self, reason: str) -> DeviceError:
        return DeviceError(f"the scheduler at {self._address} is lost: {reason}")

    def _until(self, condition: Callable[[], T], seconds: float) -> T:
        deadline = monotonic() + seconds
        self.check()
        with self._changed:
            while not (found := condition()) and monotonic() < deadline:
                self._changed.wait(_POLL_SECONDS)
                check_cancelled()
                self.check()
        return found

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _watch(self) -> None:
        while not self.is_closed:
            self._wanted.clear()
            self._asking = asked = monotonic()
            try:
                self.client.nthreads()  # The next call would hide a failure behind its last list.
                self._follow(self.client.scheduler_info(n_workers=-1)["workers"])
                self._failure, self.asked = "", asked
            except Exception as error:
                self._failure = str(error) or type(error).__name__
            self._asking = 0.0
            self._announce()
            self._wanted.wait(_REFRESH_SECONDS)

    def _follow(self, workers: dict[str, dict[str, Any]]) -> None:
        now, known, members = monotonic(), {node.address: node for node in self.members}, []
        # The more workers there are, the more seldom each sends a heartbeat.
        patience = max(self.timeout_seconds, 2 + len(workers) / 25)
        for address, worker in workers.items():
            node = known.get(address)
            is_running = worker["status"] == "running"
            is_alive = is_running and (not node or node.heartbeat != worker["last_seen"])
            if not node or (is_alive and node.is_lost):
                node = Node(address, str(worker["name"]), worker["memory_limit"] or 0)
            if is_alive:
                node.heard = now
                if now - node.greeted > remote.ABANDONED_SECONDS / 5:
                    self._greet(node)
            elif now - node.heard > patience:
                state = "silent" if is_running else worker["status"]
                node.lose(f"it has been {state} for {patience:.2g} s")
            node.heartbeat = worker["last_seen"]
            members.append(node)
        for address in known.keys() - workers.keys():
            known[address].lose("it has left the cluster")
        if known.keys() != workers.keys():
            self.since = now
        self.members = sorted(members, key=lambda node: node.name)

    def _greet(self, node: Node) -> None:
        async def greet() -> None:
            arguments = remote.greet, self.identity, remote.release()
            try:
                answers = await self.client.run(*arguments, workers=[node.address])
                (node.device,) = answers.values()
            except Exception as error:
                node.absence = node.absence or str(error)
            self._announce()

        node.greeted = monotonic()
        self.start(greet)
