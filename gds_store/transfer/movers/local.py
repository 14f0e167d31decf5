"""The mover for extents in local files and in memory, which hands them to the core."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from gds_store import core
from gds_store.memory import rings
from gds_store.memory.copies import copy_parts
from gds_store.memory.regions import DeviceRegion, HostRegion, Region
from gds_store.ranges import Ranges
from gds_store.runtime.workers import check_cancelled
from gds_store.transfer.plans import PIECE_BYTES, Extent, InFile, Plan, ToFile

_WINDOW_PIECES_PER_WORKER = 4


def move(extents: list[Extent], plan: Plan, region: Region, staging_bytes: int, write: bool) -> int:
    """Returns the errno with which O_DIRECT was refused, or 0."""
    refusals = [0]

    def move_window(window: list[Extent]) -> None:
        refusals.append(_move(window, plan, region, staging_bytes, write))

    _in_windows(move_window, extents, plan)
    return max(refusals)


def move_by_cufile(extents: list[Extent], plan: Plan, region: DeviceRegion, workers: int) -> None:
    """Files that cuFile does not know yet are registered first."""

    def move_window(window: list[Extent]) -> None:
        rows, write = [], isinstance(window[0].place, ToFile)
        with ExitStack() as named:
            for place, (parts, _), _, _ in window:
                if isinstance(place, ToFile):
                    # The descriptor of a file that was made without a name never learns it.
                    fd = named.enter_context(open(place.name(), "rb", buffering=0)).fileno()
                    rows.append((place.registration, fd, parts))
                else:
                    assert isinstance(place, InFile)
                    rows.append((place.file.registration, place.file.fd, parts))
            context = region.gpu.live_context
            core.move_by_cufile(rows, region.views, context, write, workers, plan.piece_bytes)

    _in_windows(move_window, extents, plan._replace(workers=workers))


def _in_windows(
    move_window: Callable[[list[Extent]], None], extents: list[Extent], plan: Plan
) -> None:
    if plan.around is None:
        return move_window(extents)
    window_bytes = _WINDOW_PIECES_PER_WORKER * max(plan.workers, 4) * plan.piece_bytes
    for nbytes, window in _windows(extents, window_bytes):
        check_cancelled()
        plan.around(nbytes, partial(move_window, window))
    return None


def _move(
    extents: list[Extent], plan: Plan, region: Region, staging_bytes: int, write: bool
) -> int:
    rows: list[tuple[Any, ...]] = []
    for place, (parts, _), _, _ in extents:
        if isinstance(place, InFile):
            rows.append((place.file, parts, place.access, place.expendable))
        elif isinstance(place, ToFile):
            rows.append((place.fd, parts, place.access, False))
        elif isinstance(place, HostRegion):
            rows.append((place.views, parts, core.Access.BUFFERED, False))
        else:
            assert isinstance(place, DeviceRegion)
            copy_parts(place.views, place.gpu, parts, region.views, region.gpu, staging_bytes)
    if not rows:
        return 0
    ring, piece_bytes = None, plan.piece_bytes
    if isinstance(region, DeviceRegion):
        ring = region.gpu.ring
        if piece_bytes >= PIECE_BYTES:  # The storage has no wish for small ones.
            piece_bytes = rings.settings.piece_bytes
    return core.move(rows, region.views, ring, write, plan.workers, piece_bytes, staging_bytes)


def _windows(extents: list[Extent], most_bytes: int) -> Iterator[tuple[int, list[Extent]]]:
    """Groups of extents, with their bytes. A range longer than a window is cut."""
    window: list[Extent] = []
    nbytes = 0
    for extent in extents:
        for ranges in _shares(extent.ranges, most_bytes):
            if window and nbytes + ranges.nbytes > most_bytes:
                yield nbytes, window
                window, nbytes = [], 0
            window.append(extent._replace(ranges=ranges))
            nbytes += ranges.nbytes
    if nbytes:
        yield nbytes, window


def _shares(ranges: Ranges, most_bytes: int) -> list[Ranges]:
    if ranges.nbytes <= most_bytes:
        return [ranges]
    parts = ranges.cut(most_bytes).parts
    numbers = (parts[:, 2].cumsum() - 1) // most_bytes
    return [Ranges.of(share) for share in np.split(parts, np.flatnonzero(np.diff(numbers)) + 1)]
