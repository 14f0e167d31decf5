"""Copies between the host's and the GPUs' memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gds_store import core, system
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion, Memory, Region
from gds_store.ranges import Int64s, Ranges

_PIECE_BYTES = 4 << 20
_LANE_BYTES = 1 << 20


def copy(source: Memory, target: Memory) -> None:
    """Fill `target`, once earlier work on both is over. On return any stream may use it.

    The copies are made in no order, so no part of the target may be a source too.
    """
    if source.nbytes != target.nbytes:
        raise ValueError(f"out has {target.nbytes} bytes, but the data has {source.nbytes}")
    source.wait()
    target.wait()
    queued: dict[Gpu | None, tuple[list[Any], list[Any]]] = {}
    for gpu, origins, goals in _pairs(source, target):
        all_origins, all_goals = queued.setdefault(gpu, ([], []))
        all_origins += origins
        all_goals += goals
    for gpu, (origins, goals) in queued.items():
        parts = Ranges.one(0, sum(map(len, goals))).parts
        if gpu:
            gpu.ring.copy(goals, origins, parts)
        else:
            _move(origins, parts, goals, None, 0)


def spread(source: list[Any], parts: Int64s, region: Region, staging_bytes: int) -> None:
    """Fill parts of a region, which nothing else is using, from the host and through the ring."""
    ring = region.gpu.ring if isinstance(region, DeviceRegion) else None
    _move(source, parts, region.views, ring, staging_bytes)


def _move(
    source: list[Any], parts: Int64s, views: list[Any], ring: core.Ring | None, staging_bytes: int
) -> None:
    extent = source, parts, core.Access.BUFFERED, False
    piece_bytes = _LANE_BYTES if ring else _PIECE_BYTES
    core.move([extent], views, ring, False, system.cores(), piece_bytes, staging_bytes)


def _pairs(source: Memory, target: Memory) -> Iterator[tuple[Gpu | None, list[Any], list[Any]]]:
    """Views of the same bytes on the two sides, and the GPU that either is on."""
    origins = iter(source.regions)
    origin, used = next(origins), 0
    for goal in target.regions:
        filled = 0
        while filled < goal.nbytes:
            while used == origin.nbytes:
                origin, used = next(origins), 0
            nbytes = min(origin.nbytes - used, goal.nbytes - filled)
            yield goal.gpu or origin.gpu, origin.window(used, nbytes), goal.window(filled, nbytes)
            used, filled = used + nbytes, filled + nbytes
