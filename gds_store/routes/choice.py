"""Which route a transfer takes: a pure function of plain facts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gds_store.errors import GdsUnavailable
from gds_store.routes.platform import Obstacle

# Below these cuFile's fixed costs, per file and per call, outweigh the copy that it saves.
_WORTHWHILE_BYTES = 4 << 20
_WORTHWHILE_RUN_BYTES = 1 << 20


class Choice(NamedTuple):
    """A route, and why it is taken.

    Attributes:
        route: "host", "bounce", "cufile" or "device". More names may come.
        reason: Prose, for people.
    """

    route: str
    reason: str


class DeviceTransfer(NamedTuple):
    nbytes: int
    runs: int  # how many separate stretches of the file or of memory hold those bytes
    uncached: bool
    obstacle: Obstacle | None


HOST = Choice("host", "the buffer is host memory")
DEVICE = Choice("device", "the bytes are in device memory already")
NOT_LOCAL = Obstacle(
    "the bytes do not lie at fixed places in a local file",
    'Use a local path and no append, or gds="auto".',
)


def choose(transfer: DeviceTransfer, gds: str) -> Choice:
    if gds == "never":
        return Choice("bounce", 'gds="never"')
    if obstacle := transfer.obstacle:
        if gds == "require":
            raise GdsUnavailable(obstacle.cause, fix=obstacle.fix)
        return Choice("bounce", f"no GDS: {obstacle.cause}")
    if gds == "require":
        return Choice("cufile", 'gds="require"')
    if transfer.nbytes < _WORTHWHILE_BYTES:
        return Choice("bounce", "the transfer is too small for GDS to pay")
    if transfer.nbytes < transfer.runs * _WORTHWHILE_RUN_BYTES:
        return Choice("bounce", "the ranges are too small for GDS to pay")
    if not transfer.uncached:
        return Choice("bounce", "GDS would pass by the page cache")
    return Choice("cufile", "GDS works here, and the transfer is large and uncached")


def combined(moved: Mapping[Choice, int]) -> Choice:
    """The route that moved the most bytes, with a reason that names the others."""
    main = max(moved, key=moved.__getitem__)
    others = (f"; {n} bytes by {c.route}: {c.reason}" for c, n in moved.items() if c != main)
    return Choice(main.route, main.reason + "".join(others))
