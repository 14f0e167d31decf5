"""Follows the scheduler's list of workers, and keeps a link to each that answers."""

from __future__ import annotations

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gds_store.cluster.cargo import Cargo
from gds_store.cluster.link import Line, Link, Lost
from gds_store.cluster.loop import Loop, closed
from gds_store.errors import DeviceError
from gds_store.services.secrets import redact

_BEAT_SECONDS = 0.5
# How long a node is given to free its memory. One that hangs does so when it wakes.
_FAREWELL_SECONDS = 5.0


class Roster:
    """Its coroutines run on `loop`. Any thread may read the attributes, as each is replaced whole.

    Attributes:
        members: The name of each of the scheduler's workers, by its address.
        links: Those that answer, by address.
        version: It changes whenever either of those does.
        asked: When the last question that the scheduler answered was put.
        since: When the members were first seen to be these.
    """

    def __init__(self, address: str, credentials: dict[str, Any], timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.members: dict[str, str] = {}
        self.links: dict[str, Link] = {}
        self.version = 0
        self.asked = self.since = 0.0
        self.loop = Loop()
        self._credentials = credentials
        self._scheduler = self._line(address)
        self._identity, self._turns = uuid.uuid4().hex, itertools.count()
        self._attendants: dict[str, asyncio.Task[None]] = {}
        self._absences: dict[str, str] = {}
        self._silence: str | None = None
        self._closed = False
        self._asking, self._changed = asyncio.Lock(), asyncio.Event()
        self.loop.start(self._watch)

    def check(self) -> None:
        """Raise if the pool is closed, or its scheduler is lost."""
        self.loop.check()
        if self._closed:
            raise closed()
        if self._silence is not None:
            address = redact(self._scheduler.address)
            raise DeviceError(f"the scheduler at {address} is lost: {self._silence}")

    async def refresh(self) -> None:
        """Ask the scheduler now."""
        try:
            async with asyncio.timeout(self.timeout_seconds), self._asking:
                await self._ask()
        except TimeoutError:
            self._silence = self._no_answer
        except Lost as error:
            self._silence = str(error)
        else:
            self._silence = None
        self.check()

    async def _ask(self) -> None:
        asked = time.monotonic()
        if self._scheduler.loss is not None:
            self._scheduler = self._line(self._scheduler.address)
        if (await self._scheduler.send({"op": "ncores"})).keys() != self.members.keys():
            workers = (await self._scheduler.send({"op": "identity", "n_workers": -1}))["workers"]
            self._enrol({address: str(worker["name"]) for address, worker in workers.items()})
        self.asked = asked

    async def settle(self) -> None:
        """Ask the scheduler, and wait until each new worker has answered or failed to."""
        await self.refresh()
        await self.until(lambda: self.members.keys() <= {*self.links, *self._absences})

    async def until(self, condition: Callable[[], object]) -> bool:
        """Whether it came to hold within the time limit."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.timeout_seconds):
                while not condition():
                    self.check()
                    await self._changed.wait()
        return bool(condition())

    async def some(self, *, with_gpu: bool = False) -> list[Link]:
        """The links, by name, as soon as there is one.

        Raises:
            DeviceError: None came within the time limit.
        """

        def fitting() -> list[Link]:
            return [link for link in self.links.values() if link.device != "cpu" or not with_gpu]

        self.check()
        if not (fitting() or await self.until(fitting)):
            self.check()
            if self.links:
                fix = "Start a worker where there is a GPU, or give the Kernel a cpu= function."
                raise DeviceError("no node of the pool has a GPU", fix=fix)
            reasons = "".join(f"; {self.absence(address)}" for address in self.members)
            fix = "Start `dask worker` where gds-store is installed."
            cause = f"the pool has had no node for {self.timeout_seconds:g} s{reasons}"
            raise DeviceError(cause, fix=fix)
        return sorted(fitting(), key=lambda link: link.name)

    def absence(self, address: str) -> str:
        reason = self._absences.get(address, "it has yet to answer")
        return f"the node {self.members.get(address, address)} is lost, as {reason}"

    async def tell(self, links: list[Link], verb: str, subject: object = None) -> None:
        """Have nodes free something. One that fails to will do so when its session ends."""
        calls = (link.call(verb, subject, Cargo.of()) for link in links)
        with suppress(TimeoutError):
            async with asyncio.timeout(min(self.timeout_seconds, _FAREWELL_SECONDS)):
                await asyncio.gather(*calls, return_exceptions=True)

    async def close(self) -> None:
        self._closed = True
        await self.tell([*self.links.values()], "close")
        self._enrol({})
        self._scheduler.lose("the pool is closed")

    @property
    def _no_answer(self) -> str:
        return f"it has not answered for {self.timeout_seconds:g} s"

    def _line(self, address: str) -> Line:
        return Line(address, self._credentials, self.timeout_seconds)

    def _announce(self) -> None:
        self.version += 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def _watch(self) -> None:
        while not self._closed:
            await asyncio.sleep(_BEAT_SECONDS)
            try:
                await self.refresh()
            except (DeviceError, ValueError):
                self._announce()

    def _enrol(self, members: dict[str, str]) -> None:
        for address in self.members.keys() - members.keys():
            self._attendants.pop(address).cancel()
            if link := self.links.get(address):
                link.line.lose("it has left the cluster")
            self._absences.pop(address, None)
        for address in members.keys() - self.members.keys():
            self._attendants[address] = asyncio.create_task(self._attend(address, members[address]))
        self.members, self.since = members, time.monotonic()
        self._announce()

    async def _attend(self, address: str, name: str) -> None:
        """For as long as it is a member, link to a worker, and again whenever it is lost."""
        pause = _BEAT_SECONDS / 4
        while not self._closed:
            link = Link(self._line(address), name, self._identity, next(self._turns))
            link.line.on_loss = lambda line=link.line: self._drop(line)  # type: ignore[misc]
            try:
                await asyncio.wait_for(link.open(), self.timeout_seconds)
                self.links, pause = self.links | {address: link}, _BEAT_SECONDS / 4
                self._announce()
                while True:
                    await asyncio.sleep(_BEAT_SECONDS)
                    await asyncio.wait_for(link.call("ping"), self.timeout_seconds)
            except TimeoutError:
                link.line.lose(self._no_answer)
            except Exception as error:
                link.line.lose(str(error) or "it has forgotten this pool")
            finally:
                link.line.lose("it has left the cluster")
            await asyncio.sleep(pause := min(2 * pause, self.timeout_seconds))

    def _drop(self, line: Line) -> None:
        self.links = {a: link for a, link in self.links.items() if link.line is not line}
        if line.address in self._attendants:
            self._absences[line.address] = str(line.loss)
        self._announce()
