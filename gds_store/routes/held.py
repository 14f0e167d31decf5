"""A read into device memory of bytes that lie in several places, each with its route."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from gds_store.errors import GdsUnavailable
from gds_store.memory.copies import copy
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion, Memory
from gds_store.ranges import Ranges, count
from gds_store.routes import bounce, platform
from gds_store.routes.choice import DEVICE, NOT_LOCAL, Choice, DeviceTransfer, choose, combined
from gds_store.services.access import Source, Tuning
from gds_store.services.contract import Reader
from gds_store.services.holdings import Part, parts_of, ranges_of, total_bytes

# Reads ranges of a file by cuFile, or only opens it if there is no region. It may fall back.
ByCufile: TypeAlias = Callable[[Reader, Ranges, DeviceRegion | None, Choice], Choice]

_NO_FILE = platform.Obstacle(
    "the bytes do not lie in a local file, and the cache has no room for them on a disk",
    'Give the cache a disk with free room, or use gds="auto".',
)


class HeldRead:
    """One transfer. Under `gds="require"` it passes over whatever memory holds."""

    def __init__(
        self, source: Source, gpu: Gpu, gds: str, tuning: Tuning, by_cufile: ByCufile
    ) -> None:
        assert source.holdings
        self._source, self._holdings = source, source.holdings
        self._holdings.private = True  # It only ever fills the ring's slots.
        self._gpu, self._gds, self._tuning = gpu, gds, tuning
        self._by_cufile = by_cufile
        self._moved: list[tuple[Choice, int]] = []

    def read(self, ranges: Ranges, region: DeviceRegion | None) -> Choice:
        """Fill the region. Without one, only say how that would go."""
        runs = max(count(ranges), len(region.views) if region else 1)
        at_best = choose(DeviceTransfer(ranges.nbytes, runs, True, None), self._gds)
        on_device = self._holdings.uses_device and self._gds != "require"
        if not ranges.nbytes:
            return at_best
        if region and not on_device and at_best.route != "cufile":
            bounce.read(self._source, ranges, region, self._tuning.staging_bytes)
            return at_best
        parts = parts_of(ranges)
        if on_device:
            parts = self._holdings.from_device(parts, partial(self._deliver_hits, region))
            if parts and region:
                deliver = partial(_deliver, region)
                parts = self._holdings.keep_on_device(parts, self._gpu, self._load, deliver)
        if parts:
            self._from_below(parts, region, max(len(parts), runs))
        moved: Counter[Choice] = Counter()
        for choice, nbytes in self._moved:
            moved[choice] += nbytes
        if (copied := ranges.nbytes - moved.total()) > 0:
            moved[DEVICE] = copied
        return combined(moved)

    def prefetch(self, ranges: Ranges) -> bool:
        """Whether device memory has taken any of it."""
        if not self._holdings.uses_device or self._gds == "require":
            return False
        deliver = partial(_deliver, None)
        left = self._holdings.keep_on_device(parts_of(ranges), self._gpu, self._load, deliver)
        return total_bytes(left) < ranges.nbytes

    def _deliver_hits(
        self, region: DeviceRegion | None, parts: list[Part], holders: list[DeviceRegion]
    ) -> None:
        if region:
            self._source.bypass(total_bytes(parts), partial(_deliver, region, parts, holders))

    def _load(self, parts: list[Part], region: DeviceRegion) -> None:
        self._from_below(parts, region, len(parts))

    def _from_below(self, parts: list[Part], region: DeviceRegion | None, runs: int) -> None:
        whole = DeviceTransfer(total_bytes(parts), runs, True, None)
        reasons = [choose(whole, self._gds)]
        if reasons[0].route == "cufile":
            offer = partial(self._offer, whole, region, reasons)
            parts = self._holdings.from_files(parts, offer, insist=self._gds == "require")
            if not parts:
                return
            if self._gds == "require":
                raise GdsUnavailable(_NO_FILE.cause, fix=_NO_FILE.fix)
            if len(reasons) == 1:
                reasons.append(choose(whole._replace(obstacle=NOT_LOCAL), self._gds))
        if region:
            target = _narrowed(region, parts)
            bounce.read(self._source, ranges_of(parts), target, self._tuning.staging_bytes)
        else:
            self._holdings.foresee(parts)
        self._moved.append((reasons[-1], total_bytes(parts)))

    def _offer(
        self,
        whole: DeviceTransfer,
        region: DeviceRegion | None,
        reasons: list[Choice],
        file: Reader,
        parts: list[Part],
    ) -> bool:
        """Take a file by cuFile, if that is the route for it. If not, add why to `reasons`."""
        fd, ranges = file.descriptor(), ranges_of(parts)
        assert fd is not None
        transfer = whole._replace(obstacle=platform.gds_obstacle(fd))
        if not transfer.obstacle and self._gds == "auto":
            access = file.plan(ranges, self._tuning, rehearsal=region is None)
            transfer = transfer._replace(uncached=access.uncached)
            access.release()
        choice = choose(transfer, self._gds)

        def move() -> None:
            nonlocal choice
            choice = self._by_cufile(file, ranges, region and _narrowed(region, parts), choice)

        if choice.route == "cufile":
            self._source.bypass(ranges.nbytes, move) if region else move()
        if choice.route != "cufile":
            reasons.append(choice)
            return False
        self._moved.append((choice, ranges.nbytes))
        return True


def _deliver(region: DeviceRegion | None, parts: list[Part], holders: list[DeviceRegion]) -> None:
    if region:
        copy(Memory([*holders], []), Memory([_narrowed(region, parts)], []))


def _narrowed(region: DeviceRegion, parts: list[Part]) -> DeviceRegion:
    views = [view for part in parts for view in region.window(part.position, part.nbytes)]
    return DeviceRegion(views, region.gpu)
