"""The one way to copy between the host's and the GPUs' memory: by the core, and never pageable."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

from gds_store import core, system
from gds_store.memory import rings
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion, Memory, Region
from gds_store.ranges import Int64s, Ranges

_HOST_PIECE_BYTES = 4 << 20
# A ring cuts pieces of its own size.
RING_PIECE_BYTES = 1 << 30
# Less than this gains nothing by being pinned.
PINNED_FROM_BYTES = 64 << 10

_Way: TypeAlias = tuple[Gpu | None, Gpu | None]  # from, and to


def copy(source: Memory, target: Memory) -> None:
    """Fill `target`, once earlier work on both is over. On return any stream may use it.

    The copies are made in no order, so no part of the target may be a source too.
    """
    if source.nbytes != target.nbytes:
        raise ValueError(f"out has {target.nbytes} bytes, but the data has {source.nbytes}")
    source.wait()
    target.wait()
    queued: dict[tuple[_Way, bool], tuple[list[Any], list[Any]]] = {}
    for way, origins, goals in _pairs(source, target):
        # Small blocks are seldom pinned, and one that is not takes all of a call through the ring.
        is_small = sum(map(len, goals)) < PINNED_FROM_BYTES
        all_origins, all_goals = queued.setdefault((way, is_small), ([], []))
        all_origins += origins
        all_goals += goals
    for ((origin, goal), _), (origins, goals) in queued.items():
        parts = Ranges.one(0, sum(map(len, goals))).parts
        if origin and goal:
            goal.ring.copy(goals, origins, parts, origin.live_context)
        elif origin:
            _move(goals, parts, origins, origin, rings.staging_bytes(), download=True)
        else:
            _move(origins, parts, goals, goal, rings.staging_bytes())


def spread(source: list[Any], parts: Int64s, region: Region, staging_bytes: int) -> None:
    """Fill parts of a region, which nothing else is using, from the host."""
    _move(source, parts, region.views, region.gpu, staging_bytes)


def collect(source: DeviceRegion, parts: Int64s, region: Region, staging_bytes: int) -> None:
    """As `spread`, from a GPU."""
    if region.gpu:
        region.gpu.ring.copy(region.views, source.views, parts, source.gpu.live_context)
    else:
        swapped = parts[:, [1, 0, 2]].copy()
        _move(region.views, swapped, source.views, source.gpu, staging_bytes, download=True)


def _move(
    on_host: list[Any],
    parts: Int64s,
    views: list[Any],
    gpu: Gpu | None,
    staging_bytes: int,
    download: bool = False,
) -> None:
    extent = on_host, parts, core.Access.BUFFERED, False
    ring, piece_bytes = (gpu.ring, RING_PIECE_BYTES) if gpu else (None, _HOST_PIECE_BYTES)
    core.move([extent], views, ring, download, system.cores(), piece_bytes, staging_bytes)


def _pairs(source: Memory, target: Memory) -> Iterator[tuple[_Way, list[Any], list[Any]]]:
    """Views of the same bytes on the two sides, and where the sides are."""
    origins = iter(source.regions)
    origin, used = next(origins), 0
    for goal in target.regions:
        filled = 0
        while filled < goal.nbytes:
            while used == origin.nbytes:
                origin, used = next(origins), 0
            nbytes = min(origin.nbytes - used, goal.nbytes - filled)
            way = origin.gpu, goal.gpu
            yield way, origin.window(used, nbytes), goal.window(filled, nbytes)
            used, filled = used + nbytes, filled + nbytes
