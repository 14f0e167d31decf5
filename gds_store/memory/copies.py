"""Copies between the host's and the GPUs' memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gds_store.memory import host
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion, DeviceView, Memory
from gds_store.memory.ring import ring_of
from gds_store.workers import and_finally


def copy(source: Memory, target: Memory) -> None:
    """Fill `target`, once earlier work on both is over. On return any stream may use it."""
    if source.nbytes != target.nbytes:
        raise ValueError(f"out has {target.nbytes} bytes, but the data has {source.nbytes}")
    source.wait()
    target.wait()
    queued: dict[Gpu, list[tuple[int, int, int]]] = {}
    for gpu, origin, goal in _pairs(source, target):
        if gpu is None:
            host.copy(goal, origin)
        else:
            queued.setdefault(gpu, []).append((_address(goal), _address(origin), len(goal)))
    for gpu, copies in queued.items():
        _copy_on(gpu, copies)


def _copy_on(gpu: Gpu, copies: list[tuple[int, int, int]]) -> None:
    ring, runtime = ring_of(gpu), gpu.runtime

    def run() -> None:
        for goal, origin, nbytes in copies:
            runtime.memcpyAsync(goal, origin, nbytes, runtime.memcpyDefault, ring.uploads)
        runtime.streamSynchronize(ring.uploads)

    with gpu.current():
        and_finally(run, lambda: ring.settle(ring.uploads))


def _pairs(source: Memory, target: Memory) -> Iterator[tuple[Gpu | None, Any, Any]]:
    """Views of equal length on the two sides, and the GPU that either is on."""
    origins = _views(source)
    origin_gpu: Gpu | None = None
    origin: Any = b""
    for gpu, goal in _views(target):
        while len(goal):
            while not len(origin):
                origin_gpu, origin = next(origins)
            nbytes = min(len(origin), len(goal))
            yield gpu or origin_gpu, origin[:nbytes], goal[:nbytes]
            origin, goal = origin[nbytes:], goal[nbytes:]


def _views(memory: Memory) -> Iterator[tuple[Gpu | None, Any]]:
    for region in memory.regions:
        for view in region.views:
            yield region.gpu if isinstance(region, DeviceRegion) else None, view


def _address(view: memoryview | DeviceView) -> int:
    return view.address if isinstance(view, DeviceView) else host.address_of(view)
