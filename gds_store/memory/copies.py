"""The one way to copy between the host's and the GPUs' memory: by the core, and never pageable."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

from gds_store import core, system
from gds_store.memory import rings
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import Memory, Region
from gds_store.ranges import Int64s, Ranges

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
        copy_parts(origins, origin, parts, goals, goal, rings.staging_bytes())


def spread(source: list[Any], parts: Int64s, region: Region, staging_bytes: int) -> None:
    """Fill parts of a region, which nothing else is using, from the host."""
    copy_parts(source, None, parts, region.views, region.gpu, staging_bytes)


def copy_parts(
    source: list[Any],
    source_gpu: Gpu | None,
    parts: Int64s,
    target: list[Any],
    gpu: Gpu | None,
    staging_bytes: int,
) -> None:
    """Copy between views. A part has a position in the target, and an offset in the source."""
    if source_gpu and gpu:
        gpu.ring.copy(target, source, parts, source_gpu.live_context)
        return
    if download := source_gpu is not None:  # The core takes the host's side as the extent.
        source, target, gpu, parts = target, source, source_gpu, parts[:, [1, 0, 2]].copy()
    extent, ring = (source, parts, core.Access.BUFFERED, False), gpu.ring if gpu else None
    piece_bytes = rings.settings.piece_bytes
    core.move([extent], target, ring, download, system.cores(), piece_bytes, staging_bytes)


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
