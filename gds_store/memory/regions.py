"""Memory as the routes see it: flat views of bytes, on the host or on one GPU."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate
from typing import Any, Generic, TypeAlias, TypeVar

from gds_store.memory.cuda import Fence, Gpu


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

    __slots__ = ("_ends", "nbytes", "views")

    def __init__(self, views: list[View]) -> None:
        self.views: list[View] = views
        self._ends = [len(views[0])] if len(views) == 1 else list(accumulate(map(len, views)))
        self.nbytes = self._ends[-1] if views else 0

    def window(self, position: int, nbytes: int) -> list[View]:
        """The views, none empty, that hold `nbytes` from `position` on."""
        found: list[View] = []
        index = bisect_right(self._ends, position)
        while nbytes:
            view = self.views[index]
            start = position - (self._ends[index] - len(view))
            if part := view[start : start + nbytes]:
                found.append(part)
            position, nbytes, index = position + len(part), nbytes - len(part), index + 1
        return found


class HostRegion(_Views[memoryview]):
    __slots__ = ()


class DeviceRegion(_Views[DeviceView]):
    __slots__ = ("gpu",)

    def __init__(self, views: list[DeviceView], gpu: Gpu) -> None:
        super().__init__(views)
        self.gpu = gpu


Region: TypeAlias = HostRegion | DeviceRegion


class Memory:
    """All the memory of a transfer, in order, and the work that may still be using it."""

    __slots__ = ("_fences", "nbytes", "regions")

    def __init__(self, regions: list[Region], fences: list[tuple[Gpu, Fence]]) -> None:
        self.regions = regions
        self.nbytes = regions[0].nbytes if len(regions) == 1 else sum(r.nbytes for r in regions)
        self._fences = fences

    def prefix(self, nbytes: int) -> Memory:
        """The first `nbytes` of it."""
        regions: list[Region] = []
        for region in self.regions:
            part = min(nbytes, region.nbytes)
            if isinstance(region, HostRegion):
                regions.append(HostRegion(region.window(0, part)))
            else:
                regions.append(DeviceRegion(region.window(0, part), region.gpu))
            if not (nbytes := nbytes - part):
                break
        return Memory(regions, self._fences)

    def wait(self) -> None:
        for gpu, fence in self._fences:
            with gpu.current():
                fence()


def host_memory(view: memoryview) -> Memory:
    """One view on the host, with nothing to wait for."""
    return Memory([HostRegion([view])], [])
