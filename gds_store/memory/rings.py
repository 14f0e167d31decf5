"""The pinned ring of each GPU: its settings, and its share of the machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from gds_store import core, system
from gds_store.machine import ranks

STAGING_BYTES = 128 << 20
# The ranks of a machine share this many workers, but each has enough to keep a disk busy.
_MACHINE_WORKERS, _FEWEST_WORKERS = 32, 4


class Settings(NamedTuple):
    """The shape of the bounce route. It is internal, and `make gpu-report` sweeps it.

    The defaults are KvikIO's, but for the streams: other loaders fill the link with one, and more
    than eight in a process share the GPU's queues with the user's own.

    Attributes:
        piece_bytes: The most in one copy; a multiple of a page.
        lanes: How many pieces a worker has in flight.
        streams: How many there are for each direction.
        workers: The most threads for one GPU, with the caller.
        wait: What a thread does once a copy has taken longer than the shortest sleep.
        batch_from: The fewest copies that are queued by the driver's batch call.
        batch_copies: The most in one such call, or 0 for none. Tens of thousands crash a driver.
    """

    piece_bytes: int = 4 << 20
    lanes: int = 2
    streams: int = 2
    workers: int = 16
    wait: Literal["sleep", "spin"] = "sleep"
    batch_from: int = 1
    batch_copies: int = 1024


DEFAULTS = Settings()

made: dict[int, core.Ring] = {}  # by the GPU's index
settings = DEFAULTS
_allowed_bytes = 0


def make(index: int, context: int, node: int | None, gpu_count: int) -> core.Ring:
    """The ring of a GPU that lies on this NUMA node."""
    workers = settings.workers
    if (local := ranks.local_count(gpu_count)) > 1:
        workers = min(workers, max(_MACHINE_WORKERS // local, _FEWEST_WORKERS))
    cpus = [] if node is None else system.cpus_of_node(node)
    # A container may have been given its cores elsewhere. Far ones are better than too few.
    if 2 * len(cpus) < min(workers, system.cores()):
        cpus = []
    own = settings._replace(workers=workers)
    # Of two racing threads one makes a ring in vain, which has pinned nothing yet.
    return made.setdefault(index, core.Ring(context, own, -1 if node is None else node, cpus))


def allow(staging_bytes: int) -> None:
    """Take note of a store's `staging_bytes`."""
    global _allowed_bytes
    _allowed_bytes = max(_allowed_bytes, staging_bytes)


def staging_bytes() -> int:
    """The bound for a copy outside any store: the largest store's, as all share the rings."""
    return _allowed_bytes or STAGING_BYTES


@contextmanager
def using(other: Settings) -> Iterator[None]:
    """A block with new rings of these settings. No transfer may run as it begins or ends."""
    before = settings
    _replace(other)
    try:
        yield
    finally:
        _replace(before)


def _replace(other: Settings) -> None:
    global settings
    settings = other
    while made:
        made.popitem()[1].close()
