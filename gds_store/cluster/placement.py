"""Which node holds each key of a cache, such that no node can serve a value that was replaced.

Keys fall into slots, and slots to nodes by rendezvous hashing. Before a client writes under some
set of members, it has told them all: each has emptied the slots that it lost, and refuses clients
that still go by another set. So a slot's old owner has nothing to bring back, should it regain it.
"""

from __future__ import annotations

import asyncio
import time
import uuid
import zlib
from typing import NamedTuple

from gds_store.cache.tensors import memory_key
from gds_store.cluster.cargo import Cargo
from gds_store.cluster.link import Link, Lost
from gds_store.cluster.roster import Roster
from gds_store.cluster.shard import Forgotten, SlotKey, Ticket
from gds_store.errors import DeviceError
from gds_store.flow.offload.placing import owner_of

_SLOTS = 1024
# A worker that the scheduler has dropped cannot be told, and might still answer another client.
# So a shared cache goes by no older list of members than this, and waits as long to write anew.
_LEASE_SECONDS = 1.5


def slot_key(key: str) -> SlotKey:
    (short,) = memory_key(key)
    return zlib.crc32(key.encode(errors="surrogatepass")) % _SLOTS, short


class View(NamedTuple):
    """The members at one moment.

    Attributes:
        owners: The address of each slot's member. It is empty if there are none.
        links: Those that honour the ticket, by address.
        untold: Those that may still hold slots that are no longer theirs.
    """

    version: int
    ticket: tuple[str, int]
    owners: list[str]
    links: dict[str, Link]
    untold: frozenset[str]


class Placement:
    """The members of a private cache are the nodes that answer, as one that is lost starts empty.

    Those of a shared one are all the scheduler's workers, as all its clients must agree on them.
    """

    def __init__(self, roster: Roster, name: str | None, budgets: tuple[int, int]) -> None:
        self.holder = uuid.uuid4().hex
        self._roster, self._budgets = roster, budgets
        self._shared = name is not None
        self._name = self.holder if name is None else f"named {name!a}"
        self._view: View | None = None
        self._members: list[tuple[str, str]] = []
        self._owners: list[str] = []
        self._untold: set[str] = set()
        self._issued = 0
        self._admitting = asyncio.Lock()

    def for_reading(self) -> View:
        self._roster.check()
        return self._current() or self._roster.loop.wait(self._renew)

    def for_writing(self, slots: set[int]) -> View:
        """Raises `DeviceError` unless their owners can be reached within the time limit."""
        self._roster.check()
        if (view := self._current()) and not (self._obstacle(view, slots) or self._embargo() > 0):
            return view
        return self._roster.loop.wait(lambda: self._await_writable(slots))

    def revoke(self, view: View) -> None:
        """The next view gets a new ticket, so that no write under this one can land after it."""
        if self._view is view:
            self._view = None

    async def dismiss(self) -> None:
        async with self._admitting:
            self._view = None
            await self._roster.tell([*self._roster.links.values()], "dismiss", self.holder)

    def _current(self) -> View | None:
        view, roster = self._view, self._roster
        if self._shared and time.monotonic() - roster.asked > _LEASE_SECONDS:
            return None
        return view if view and view.version == roster.version else None

    def _embargo(self) -> float:
        return self._roster.since + _LEASE_SECONDS - time.monotonic() if self._shared else 0.0

    def _obstacle(self, view: View, slots: set[int]) -> str | None:
        if not view.owners:
            return "the pool has no node"
        absent = view.untold or {view.owners[slot] for slot in slots} - view.links.keys()
        return self._roster.absence(min(absent)) if absent else None

    async def _await_writable(self, slots: set[int]) -> View:
        roster = self._roster
        deadline = time.monotonic() + roster.timeout_seconds
        while True:
            await roster.some()
            view = await self._renew()
            if obstacle := self._obstacle(view, slots):
                if time.monotonic() > deadline:
                    fix = "It works again once that node answers, or the scheduler drops it."
                    raise DeviceError(f"the cache cannot be written: {obstacle}", fix=fix)
                await asyncio.sleep(0.05)
            elif (seconds := self._embargo()) > 0:
                await asyncio.sleep(seconds)
            else:
                return view

    async def _renew(self) -> View:
        roster = self._roster
        async with self._admitting:
            while True:
                if self._shared:
                    # Also after admitting, lest an outdated list has undone another client's.
                    await roster.refresh()
                if (view := self._view) and view.version == roster.version:
                    return view
                self._view = await self._admit()

    async def _admit(self) -> View:
        roster = self._roster
        version, links = roster.version, roster.links
        members = sorted(m for m in roster.members.items() if self._shared or m[0] in links)
        if members != self._members:
            names = [name for _, name in members]
            slots = range(_SLOTS if members else 0)
            self._owners = [members[owner_of(str(slot), names)][0] for slot in slots]
            self._members, self._untold = members, {address for address, _ in members}
        self._issued += 1
        ticket = Ticket(self.holder, self._issued)

        async def admit(address: str, link: Link) -> None:
            slots = [slot for slot, owner in enumerate(self._owners) if owner == address]
            cargo = Cargo.of((ticket, self._budgets, members, slots))
            try:
                await link.call("admit", self._name, cargo)
            except (Lost, Forgotten) as error:
                link.line.lose(str(error) or "it has forgotten this pool")
            else:
                self._untold.discard(address)

        calls = (admit(address, link) for address, link in links.items())
        for failure in await asyncio.gather(*calls, return_exceptions=True):
            if failure:
                raise failure
        return View(version, (*ticket,), self._owners, links, frozenset(self._untold))
