"""Which node holds each key of a cache, such that no node can serve a value that was replaced.

Keys fall into slots, and slots to nodes by rendezvous hashing. Before a client writes under some
set of members, it has told them all: each has emptied the slots that it lost, and refuses clients
that still go by another set. So a slot's old owner has nothing to bring back, should it regain it.
"""

from __future__ import annotations

import copy
import hashlib
import threading
import time
import uuid
import warnings
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from gds_store.cluster import shipping
from gds_store.cluster.remote import by_name
from gds_store.cluster.roster import Lost, Node, Roster
from gds_store.cluster.shard import Ticket
from gds_store.errors import DeviceError
from gds_store.flow.offload.placing import owner_of

SLOTS = 1024
# A worker that the scheduler has dropped cannot be told, and might still answer another client.
# So a shared cache goes by no older list of members than this, and waits as long to write anew.
_LEASE_SECONDS = 1.5
# Dask spills from 60% of a worker's memory limit, pauses it at 80%, and ends it at 95%.
_SHARE_OF_LIMIT = 0.5


class View(NamedTuple):
    """The members at one moment.

    Attributes:
        nodes: Those that answered.
        owners: The member of each slot. It is empty if there are none.
        untold: Those that may still hold slots that are no longer theirs.
    """

    members: list[Node]
    nodes: list[Node]
    ticket: Ticket
    owners: list[Node]
    untold: list[Node]


class Placement:
    """The members of a private cache are the nodes that answer, as one that is lost starts empty.

    Those of a shared one are all the scheduler's workers, as all its clients must agree on them.
    """

    def __init__(self, roster: Roster, name: str | None, budgets: tuple[int, int]) -> None:
        self.holder = uuid.uuid4().hex
        self._roster, self._name, self._budgets = roster, name, budgets
        self._actors: dict[Node, Any] = {}
        self._view: View | None = None
        self._told: tuple[object, set[str]] = (None, set())  # a list of members, and who has it
        self._issued = 0
        self._lock = threading.Lock()

    def for_reading(self) -> View:
        roster, shared = self._roster, self._name is not None
        roster.check()
        if shared and time.monotonic() - roster.asked > _LEASE_SECONDS:
            roster.refresh()
        if view := self._current():
            return view
        with self._lock:
            while True:
                if shared:
                    roster.refresh()  # Also after admitting, lest an old list has undone another's.
                if view := self._current():
                    return view
                self._view = self._admit()

    def for_writing(self, slots: Collection[int]) -> View:
        """Raises `DeviceError` unless their owners can be reached within the time limit."""
        roster = self._roster
        deadline = time.monotonic() + roster.timeout_seconds
        while True:
            roster.some()
            view = self.for_reading()
            owners = {view.owners[slot] for slot in slots} if view.owners else roster.members
            absent = [*view.untold, *(node for node in owners if node not in view.nodes)]
            early = self._name is not None and time.monotonic() < roster.since + _LEASE_SECONDS
            if view.owners and not (absent or early):
                return view
            if absent and time.monotonic() > deadline:
                fix = "It works again once that node answers, or the scheduler drops it."
                raise DeviceError(f"the cache cannot be written: {absent[0]}", fix=fix)
            time.sleep(0.05)

    def call(self, ticket: Ticket, verb: str, arguments: Mapping[Node, Any]) -> dict[Node, Any]:
        """Call nodes at once. One that is lost, or refuses the ticket, is not in the answer."""
        calls, answers = {}, {}
        try:
            for node, given in arguments.items():
                calls[node] = self._start(node, shipping.pack((verb, ticket, *given)))
            for node, call in calls.items():
                with suppress(Lost, shipping.Forgotten):
                    answers[node] = shipping.result_of(self._roster.finish(call, node), node.name)
            return answers
        finally:
            # With a new ticket, no write under this one can land after a later one.
            if len(answers) < len(arguments) and (view := self._view) and view.ticket == ticket:
                self._view = None

    def dismiss(self) -> None:
        with suppress(ValueError, DeviceError):  # Dask frees what a closed client has held.
            self._roster.check()
            self._view = None
            self.call((self.holder, self._issued), "dismiss", dict.fromkeys(self._actors, ()))
            self._actors = {}

    def leave(self) -> list[Future[Any]]:
        """As `dismiss`, without waiting."""
        with suppress(ValueError, DeviceError):
            self._roster.check()
            request = shipping.pack(("dismiss", (self.holder, self._issued)))
            calls = [self._start(n, request) for n in tuple(self._actors) if not n.is_lost]
            self._actors = {}
            return calls
        return []

    def _members(self, nodes: list[Node]) -> list[Node]:
        return nodes if self._name is None else self._roster.members

    def _current(self) -> View | None:
        view, nodes = self._view, self._roster.nodes
        return (
            view if view and (view.members, view.nodes) == (self._members(nodes), nodes) else None
        )

    def _admit(self) -> View | None:
        members = self._members(nodes := self._roster.nodes)
        names, listed = [n.name for n in members], [(n.address, n.name) for n in members]
        owners = [members[owner_of(str(slot), names)] for slot in range(SLOTS if members else 0)]
        if self._told[0] != listed:
            self._told = listed, set()
        self._actors = {node: self._actors[node] for node in nodes if node in self._actors}
        self._issued += 1
        ticket, arguments = (self.holder, self._issued), {}
        for node in nodes:
            slots = [slot for slot, owner in enumerate(owners) if owner is node]
            arguments[node] = self._budgets, self._host_bytes(node), listed, slots
        admitted = self.call(ticket, "admit", arguments)
        self._told[1].update(node.address for node in admitted)
        untold = [node for node in members if node.address not in self._told[1]]
        return View(members, nodes, ticket, owners, untold) if len(admitted) == len(nodes) else None

    def _host_bytes(self, node: Node) -> int:
        wanted, most = self._budgets[1], int(node.memory_limit * _SHARE_OF_LIMIT)
        if not 0 < most < wanted:
            return wanted
        message = f"the cache gets {most:,} bytes on {node.name}, half of its memory limit"
        warnings.warn(f"{message}, and not host_bytes={wanted:,}", RuntimeWarning, stacklevel=1)
        return most

    def _start(self, node: Node, request: shipping.Frames) -> Future[shipping.Frames]:
        known = self._actors.get(node)

        async def call() -> shipping.Frames:
            actor = known or await self._actor(node)
            return await actor.call(*request)  # type: ignore[no-any-return]

        return self._roster.start(call)

    async def _actor(self, node: Node) -> Any:
        """Clients that name the same key get the same actor, until the last of them lets go."""
        client, name = self._roster.client, self._name
        text = uuid.uuid4().hex if name is None else ascii((name, node.address))
        key = f"cache-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        options = {"key": key, "workers": [node.address], "actor": True, "priority": 1}
        task = client.submit(partial(by_name, "shard", "Shard"), **options)
        actor = await self._roster.result(task)
        with client.as_current():  # As it arrives, it is bound to the default client, or to none.
            self._actors[node] = actor = copy.copy(actor)
        return actor
