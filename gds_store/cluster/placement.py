"""The placement of a cache's keys on nodes, such that no node can serve a value that was replaced.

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
from typing import Any, NamedTuple

from gds_store.cluster import serialization
from gds_store.cluster.membership import Membership, Node, NodeLost
from gds_store.cluster.remote import by_name
from gds_store.cluster.shard import Token
from gds_store.errors import DeviceError
from gds_store.flow.offload.policies import owner_of

SLOTS = 1024
# A worker that the scheduler has dropped cannot be told, and might still answer another client.
# So a shared cache goes by no older list of members than this, and waits as long to write anew.
_LEASE_SECONDS = 1.5
# Dask spills from 60% of a worker's memory limit, pauses it at 80%, and ends it at 95%.
_SHARE_OF_LIMIT = 0.5


class View(NamedTuple):
    """A snapshot of the members, and of the slots that each owns.

    Attributes:
        nodes: Those that answered.
        owners: The member of each slot. It is empty if there are none.
        uninformed: Those that may still hold slots that are no longer theirs.
    """

    members: list[Node]
    nodes: list[Node]
    token: Token
    owners: list[Node]
    uninformed: list[Node]


class Placement:
    """A client's map from slots to nodes, and its calls to their shards.

    The members of a private cache are the nodes that answer, as one that is lost starts empty.

    Those of a shared one are all the scheduler's workers, as all its clients must agree on them.
    """

    def __init__(self, membership: Membership, name: str | None, budgets: tuple[int, int]) -> None:
        self.holder = uuid.uuid4().hex
        self._membership, self._name, self._budgets = membership, name, budgets
        self._actors: dict[Node, Any] = {}
        self._view: View | None = None
        self._informed: tuple[object, set[str]] = (None, set())  # members, and who knows of them
        self._issued = 0
        self._lock = threading.Lock()

    def for_reading(self) -> View:
        membership, shared = self._membership, self._name is not None
        membership.check()
        if shared and time.monotonic() - membership.asked > _LEASE_SECONDS:
            membership.refresh()
        if view := self._current():
            return view
        with self._lock:
            while True:
                if shared:
                    # Also after admitting, in case an old list has undone another client's.
                    membership.refresh()
                if view := self._current():
                    return view
                self._view = self._admit()

    def for_writing(self, slots: Collection[int]) -> View:
        """Raises `DeviceError` unless their owners can be reached within the time limit."""
        membership = self._membership
        deadline = time.monotonic() + membership.timeout_seconds
        while True:
            membership.some()
            view = self.for_reading()
            owners = {view.owners[slot] for slot in slots} if view.owners else membership.members
            absent = [*view.uninformed, *(node for node in owners if node not in view.nodes)]
            early = self._name is not None and time.monotonic() < membership.since + _LEASE_SECONDS
            if view.owners and not (absent or early):
                return view
            if absent and time.monotonic() > deadline:
                fix = "It works again once that node answers, or the scheduler drops it."
                raise DeviceError(f"the cache cannot be written: {absent[0]}", fix=fix)
            time.sleep(0.05)

    def call(self, token: Token, verb: str, arguments: Mapping[Node, Any]) -> dict[Node, Any]:
        """Call nodes at once. One that is lost, or refuses the token, is not in the answer."""
        calls, answers = {}, {}
        try:
            for node, given in arguments.items():
                calls[node] = self._start(node, serialization.pack((verb, token, *given)))
            for node, call in calls.items():
                with suppress(NodeLost, serialization.StaleRequest):
                    answers[node] = serialization.result_of(
                        self._membership.finish(call, node), node.name
                    )
            return answers
        finally:
            # With a new token, no write under this one can land after a later one.
            if len(answers) < len(arguments) and (view := self._view) and view.token == token:
                self._view = None

    def dismiss(self) -> None:
        with suppress(ValueError, DeviceError):  # Dask frees what a closed client has held.
            self._membership.check()
            self._view = None
            self.call((self.holder, self._issued), "dismiss", dict.fromkeys(self._actors, ()))
            self._actors = {}

    def leave(self) -> list[Future[Any]]:
        """As `dismiss`, without waiting."""
        with suppress(ValueError, DeviceError):
            self._membership.check()
            request = serialization.pack(("dismiss", (self.holder, self._issued)))
            calls = [self._start(n, request) for n in tuple(self._actors) if not n.is_lost]
            self._actors = {}
            return calls
        return []

    def _members(self, nodes: list[Node]) -> list[Node]:
        return nodes if self._name is None else self._membership.members

    def _current(self) -> View | None:
        view, nodes = self._view, self._membership.nodes
        return (
            view if view and (view.members, view.nodes) == (self._members(nodes), nodes) else None
        )

    def _admit(self) -> View | None:
        members = self._members(nodes := self._membership.nodes)
        names, listed = [n.name for n in members], [(n.address, n.name) for n in members]
        owners = [members[owner_of(str(slot), names)] for slot in range(SLOTS if members else 0)]
        if self._informed[0] != listed:
            self._informed = listed, set()
        self._actors = {node: self._actors[node] for node in nodes if node in self._actors}
        self._issued += 1
        token, arguments = (self.holder, self._issued), {}
        for node in nodes:
            slots = [slot for slot, owner in enumerate(owners) if owner is node]
            arguments[node] = self._budgets, self._host_bytes(node), listed, slots
        admitted = self.call(token, "admit", arguments)
        self._informed[1].update(node.address for node in admitted)
        uninformed = [node for node in members if node.address not in self._informed[1]]
        return (
            View(members, nodes, token, owners, uninformed) if len(admitted) == len(nodes) else None
        )

    def _host_bytes(self, node: Node) -> int:
        wanted, most = self._budgets[1], int(node.memory_limit * _SHARE_OF_LIMIT)
        if not 0 < most < wanted:
            return wanted
        message = f"the cache gets {most:,} bytes on {node.name}, half of its memory limit"
        warnings.warn(f"{message}, and not host_bytes={wanted:,}", RuntimeWarning, stacklevel=1)
        return most

    def _start(self, node: Node, request: serialization.Frames) -> Future[serialization.Frames]:
        known = self._actors.get(node)

        async def call() -> serialization.Frames:
            actor = known or await self._actor(node)
            return await actor.call(*request)  # type: ignore[no-any-return]

        return self._membership.start(call)

    async def _actor(self, node: Node) -> Any:
        """Clients that name the same key get the same actor, until the last of them lets go."""
        client, name = self._membership.client, self._name
        text = uuid.uuid4().hex if name is None else ascii((name, node.address))
        key = f"cache-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        options = {"key": key, "workers": [node.address], "actor": True, "priority": 1}
        task = client.submit(by_name("shard", "Shard"), **options)
        actor = await self._membership.result(task)
        with client.as_current():  # As it arrives, it is bound to the default client, or to none.
            self._actors[node] = actor = copy.copy(actor)
        return actor
