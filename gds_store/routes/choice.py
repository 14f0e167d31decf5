"""The choice of a route for some bytes, as a pure function of plain facts, and its report."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from gds_store.errors import GdsUnavailable
from gds_store.machine.platform import Obstacle
from gds_store.transfer.plans import Extent

T = TypeVar("T")

# Below these cuFile's fixed costs, per file and per call, outweigh the copy that it saves.
WORTHWHILE_BYTES = 4 << 20
WORTHWHILE_RUN_BYTES = 128 << 10


class Choice(NamedTuple):
    """A route, and why it is taken.

    Attributes:
        route: "host", "bounce", "cufile" or "device". More names may come.
        reason: Prose, for people.
    """

    route: str
    reason: str


class Facts(NamedTuple):
    """The facts that decide the route of an extent that goes to or from a GPU."""

    transfer_bytes: int
    uncached: bool
    obstacle: Obstacle | None


HOST = Choice("host", "the buffer is host memory")
DEVICE = Choice("device", "the bytes are in device memory already")
SHORT_RUNS = Choice("bounce", "the ranges are too small for GDS to pay")
NOT_LOCAL = Obstacle(
    "the bytes do not lie at fixed places in a local file",
    'Use a local path and no append, or gds="auto".',
)


def choose(facts: Facts, gds: str) -> Choice:
    if gds == "never":
        return Choice("bounce", 'gds="never"')
    if gds == "auto" and facts.transfer_bytes < WORTHWHILE_BYTES:
        return Choice("bounce", "the transfer is too small for GDS to pay")
    if obstacle := facts.obstacle:
        if gds == "require":
            raise GdsUnavailable(obstacle.cause, fix=obstacle.fix)
        return Choice("bounce", f"no GDS: {obstacle.cause}")
    if gds == "require":
        return Choice("cufile", 'gds="require"')
    if not facts.uncached:
        return Choice("bounce", "GDS would bypass the page cache")
    return Choice("cufile", "GDS works here, and the transfer is large and uncached")


class Tally:
    """The bytes of one transfer, by their route and by where they came from."""

    __slots__ = ("_notes", "_routes", "lock", "surplus_bytes")

    def __init__(self) -> None:
        self.lock = threading.Lock()  # for the branches of a plan
        self.surplus_bytes = 0
        self._routes: dict[Choice, int] = {}
        self._notes: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._routes)

    def add(self, choice: Choice, extent: Extent, refusal: int = 0) -> None:
        """`refusal` is the errno with which O_DIRECT was refused."""
        _, (_, nbytes), how, origin = extent
        if choice.route == "cufile":
            how = ""
        elif refusal and extent.is_direct:
            how = f"buffered I/O, as O_DIRECT was refused ({os.strerror(refusal)})"
        self._routes[choice] = self._routes.get(choice, 0) + nbytes
        if note := f"{origin} ({how})" if origin and how else origin or how:
            self._notes[note] = self._notes.get(note, 0) + nbytes

    def total(self) -> Choice:
        """The route that moved the most bytes, with a reason that names the others."""
        (main, _), *others = _largest_first(self._routes)
        reasons = [main.reason, *(f"{n} bytes by {c.route}: {c.reason}" for c, n in others)]
        if len(self._notes) > 1:
            notes = _largest_first(self._notes)
            reasons.append(" and ".join(f"{nbytes} bytes {note}" for note, nbytes in notes))
        else:
            reasons += self._notes
        if self.surplus_bytes:
            reasons.append(f"{self.surplus_bytes} of the bytes lay between the ranges")
        return Choice(main.route, "; ".join(reasons))


def _largest_first(amounts: Mapping[T, int]) -> list[tuple[T, int]]:
    return sorted(amounts.items(), key=operator.itemgetter(1), reverse=True)
