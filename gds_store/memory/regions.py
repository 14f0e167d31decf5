"""Memory as the routes see it: flat views of bytes, on the host or on one GPU."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate, groupby
from typing import Any, Generic, TypeAlias, TypeVar

from gds_store import core
from gds_store.memory.cuda import Fence, Gpu
from gds_store.memory.host import Bytes


class DeviceView:
    """Bytes of device memory. Like a memoryview, it slices and keeps its owner alive."""

    __slots__ = ("address", "nbytes", "owner")

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.address = address
        self.nbytes = nbytes
        self.owner = owner

    def __len__(self) -> int:
        return self.nbytes

    def __getitem__(self, part: slice) -> DeviceView:
        start, stop, _ = part.indices(self.nbytes)
        return DeviceView(self.address + start, stop - start, self.owner)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": data, "version": 3}


View = TypeVar("View", memoryview, DeviceView)


class _Views(Generic[View]):
    """Views that count as one run of bytes."""

    __slots__ = ("ends", "nbytes", "views")

    def __init__(self, views: list[View]) -> None:
        self.views: list[View] = views
        self.ends = [len(views[0])] if len(views) == 1 else list(accumulate(map(len, views)))
        self.nbytes = self.ends[-1] if views else 0

    def window(self, position: int, nbytes: int) -> list[View]:
        """The views, none empty, that hold `nbytes` from `position` on."""
        if nbytes and nbytes == self.nbytes and len(self.views) == 1:
            return self.views[:]
        found: list[View] = []
        index = bisect_right(self.ends, position)
        while nbytes:
            view = self.views[index]
            start = position - (self.ends[index] - len(view))
            if part := view[start : start + nbytes]:
                found.append(part)
            position, nbytes, index = position + len(part), nbytes - len(part), index + 1
        return found


class HostRegion(_Views[memoryview]):
    """Views of host memory."""

    __slots__ = ()
    gpu = None


class DeviceRegion(_Views[DeviceView]):
    """Views of one GPU's memory."""

    __slots__ = ("gpu",)

    def __init__(self, views: list[DeviceView], gpu: Gpu) -> None:
        super().__init__(views)
        self.gpu = gpu


Region: TypeAlias = HostRegion | DeviceRegion


def region_of(views: list[Any], gpu: Gpu | None) -> Region:
    return DeviceRegion(views, gpu) if gpu else HostRegion(views)


class Memory:
    """All the memory of a transfer, in order, and the work that may still be using it."""

    __slots__ = ("fences", "nbytes", "regions")

    def __init__(self, regions: list[Region], fences: list[Fence]) -> None:
        self.regions = regions
        self.nbytes = regions[0].nbytes if len(regions) == 1 else sum(r.nbytes for r in regions)
        self.fences = fences

    @property
    def gpu(self) -> Gpu | None:
        """Where it begins."""
        return self.regions[0].gpu

    def window(self, position: int, nbytes: int) -> Memory:
        """So many bytes from a position on."""
        regions: list[Region] = []
        for region in self.regions:
            if position < region.nbytes or not nbytes:
                part = min(nbytes, region.nbytes - position)
                regions.append(region_of(region.window(position, part), region.gpu))
                if not (nbytes := nbytes - part):
                    break
            position = max(position - region.nbytes, 0)
        return Memory(regions, self.fences)

    def stretches(self, positions: list[int], nbytes: int) -> Memory:
        """Of memory that is one view, so many bytes at each position."""
        whole = self.regions[0].views[0]
        views = [whole[at : at + nbytes] for at in positions]
        return Memory([region_of(views, self.gpu)], self.fences)

    def marked(self) -> Memory:
        """For a transfer that starts later: it waits only for the work that is queued now."""
        return Memory(self.regions, [fence.marked() for fence in self.fences])

    def take(self, data: Bytes, staging_bytes: int) -> None:
        """Wait, and copy a few bytes from the host into its one region."""
        if len(data) != self.nbytes:
            raise ValueError(f"out has {self.nbytes} bytes, but the ranges have {len(data)}")
        self.wait()
        (region,) = self.regions
        core.fill(region.views, data, region.gpu.ring if region.gpu else None, staging_bytes)

    def wait(self) -> None:
        for fence in self.fences:
            fence.wait()


def joined(memories: list[Memory]) -> Memory:
    """One after the other."""
    regions: list[Region] = []
    for gpu, run in groupby((r for memory in memories for r in memory.regions), lambda r: r.gpu):
        regions.append(region_of([view for region in run for view in region.views], gpu))
    fences = {fence[:2]: fence for memory in memories for fence in memory.fences}
    return Memory(regions, list(fences.values()))


def host_memory(view: memoryview) -> Memory:
    """One view on the host, with nothing to wait for."""
    return Memory([HostRegion([view])], [])
