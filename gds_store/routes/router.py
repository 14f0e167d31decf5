"""The one loop: it chooses a route for each extent of a plan, and hands the plan to the movers."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from gds_store import movers
from gds_store.errors import Changed, GdsUnavailable
from gds_store.machine import platform
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion, HostRegion, Memory, Region
from gds_store.plans import Extent, InFile, Plan, Plans, Request, ToFile, Tuning
from gds_store.ranges import Ranges
from gds_store.routes import cufile
from gds_store.routes.choice import (
    DEVICE,
    HOST,
    NOT_LOCAL,
    SHORT_RUNS,
    WORTHWHILE_BYTES,
    WORTHWHILE_RUN_BYTES,
    Choice,
    Facts,
    Tally,
    choose,
)
from gds_store.services.contract import Reader, Writer
from gds_store.workers import for_each, io_depth


class Router:
    """The routes, as one store's options shape them."""

    def __init__(self, gds: str, tuning: Tuning) -> None:
        self._gds = gds
        self._tuning = tuning
        self._warned: set[str] = set()

    def read(
        self, reader: Reader, ranges: Ranges, memory: Memory, *, new: bool = False
    ) -> tuple[int, Choice]:
        """Fill the memory from ranges of the same total size. Nobody else has `new` memory yet.

        Returns the bytes that were moved for that, and how.
        """
        memory.wait()
        tally = Tally()
        try:
            for position, region in _regions(memory):
                whole = region.nbytes == ranges.nbytes
                share = ranges if whole else ranges.window(position, region.nbytes)
                plans = reader.plans(self._request(share, region.gpu, new))
                movers.each(plans, partial(self._run, region, tally, False))
        except GdsUnavailable:
            reader.verify()  # cuFile cannot tell a file that shrank from a fault of its own.
            raise
        reader.verify()
        choice = tally.total() if tally else self._choose_small(memory.gpu)
        return ranges.nbytes + tally.surplus_bytes, choice

    def write(self, writer: Writer, offset: int, memory: Memory) -> Choice:
        memory.wait()
        tally = Tally()
        for position, region in _regions(memory):
            plan = writer.plan(offset + position, region.nbytes, self._tuning)
            self._run(region, tally, True, plan)
        return tally.total()

    def explain(self, reader: Reader, gpu: Gpu | None) -> Choice:
        """What a read of the whole object would do."""
        tally = Tally()

        def route(plan: Plan) -> None:
            for extent in plan.extents:
                choice = self._choose(extent, gpu, reader.size)
                if gpu and choice.route == "cufile":
                    choice = self._by_cufile(extent, gpu, None, plan) or choice
                tally.add(choice, extent)

        movers.each(reader.locate(self._request(Ranges.one(0, reader.size), gpu, False)), route)
        return tally.total() if tally else self._choose_small(gpu)

    def prefetch(self, reader: Reader, gpu: Gpu | None) -> bool:
        """Have a cache fetch the whole object. False if none would keep it."""
        kept = False

        def plans() -> Plans:
            nonlocal kept
            kept = yield from reader.prefetch(self._request(Ranges.one(0, reader.size), gpu, False))

        movers.each(plans(), partial(self._run, HostRegion([]), Tally(), False))
        return kept

    def _choose_small(self, gpu: Gpu | None) -> Choice:
        """The route of a transfer that is too small for its storage to have a say."""
        return choose(Facts(0, False, None), self._gds) if gpu else HOST

    def _request(self, ranges: Ranges, gpu: Gpu | None, new: bool) -> Request:
        files = None
        if gpu and self._gds == "require":
            files = "needed"
        elif gpu and self._gds == "auto" and ranges.nbytes >= WORTHWHILE_BYTES:
            files = "wanted"
        # On their way to a GPU, remote bytes land in the ring's slots.
        return Request(ranges, self._tuning, gpu, files, private=new or bool(gpu))

    def _run(self, region: Region, tally: Tally, write: bool, plan: Plan) -> None:
        region = plan.into or region
        routed = [(self._choose(e, region.gpu, region.nbytes), e) for e in plan.extents]
        done: list[tuple[Choice, Extent]] = []
        if any(choice.route == "cufile" for choice, _ in routed):
            assert isinstance(region, DeviceRegion)
            done, routed = self._run_cufile(routed, plan, region)
            plan = plan._replace(extents=[extent for _, extent in routed])
        refusal, surplus = movers.move(plan, region, self._tuning.staging_bytes, write=write)
        tally.surplus_bytes += surplus
        for choice, extent in (*done, *routed) if plan.counted else ():
            tally.add(choice, extent, refusal)

    def _choose(self, extent: Extent, gpu: Gpu | None, transfer_bytes: int) -> Choice:
        place = extent.place
        if gpu is None:
            return HOST
        if isinstance(place, DeviceRegion):
            return DEVICE
        obstacle = NOT_LOCAL if not isinstance(place, InFile | ToFile) else None
        if isinstance(place, InFile) and self._gds != "never":
            obstacle = platform.gds_obstacle(place.file.fd, place.file.device)
        elif isinstance(place, ToFile) and self._gds != "never":
            obstacle = platform.gds_obstacle(place.fd)
        return choose(Facts(transfer_bytes, extent.is_direct, obstacle), self._gds)

    def _run_cufile(
        self, routed: list[tuple[Choice, Extent]], plan: Plan, region: DeviceRegion
    ) -> tuple[list[tuple[Choice, Extent]], list[tuple[Choice, Extent]]]:
        """What cuFile has moved, and what is left: the short runs, and whatever it refused."""
        done, left = [], [pair for pair in routed if pair[0].route != "cufile"]

        def run(pair: tuple[Choice, Extent]) -> None:
            choice, extent = pair
            if extent.ranges.nbytes:
                # A run lies in one piece both in the file and in memory.
                runs = extent.ranges.split(region.ends).parts
                long = runs[:, 2] >= (0 if self._gds == "require" else WORTHWHILE_RUN_BYTES)
                if not long.all():
                    short = Ranges.of(runs[~long]) if long.any() else extent.ranges
                    left.append((SHORT_RUNS, extent._replace(ranges=short)))
                if not long.any():
                    return
                extent = extent._replace(ranges=Ranges.of(runs[long]))
            if instead := self._by_cufile(extent, region.gpu, region, plan):
                left.append((instead, extent))
            else:
                done.append((choice, extent))

        chosen = [pair for pair in routed if pair[0].route == "cufile"]
        for_each(run, chosen, min(len(chosen), self._tuning.threads or io_depth()))
        return done, left

    def _by_cufile(
        self, extent: Extent, gpu: Gpu, region: DeviceRegion | None, plan: Plan
    ) -> Choice | None:
        """Move the runs, or with no region only open the file. Returns any fallback."""
        place, ranges = extent.place, extent.ranges
        assert isinstance(place, InFile | ToFile)
        try:
            with closing(cufile.File(place, gpu)) as file:
                if region:
                    workers = self._tuning.threads or io_depth()
                    plan.call(ranges.nbytes, partial(file.move, ranges, region, workers, plan))
        except GdsUnavailable as refusal:
            gone = isinstance(refusal, Changed) or (isinstance(place, InFile) and _changed(place))
            if self._gds == "require":
                if not (gone and isinstance(place, InFile) and place.expendable):
                    raise
                place.file.spoil()
                return None
            if region and not gone and refusal.cause not in self._warned:
                self._warned.add(refusal.cause)
                warnings.warn(f"taking the bounce route: {refusal}", RuntimeWarning, stacklevel=2)
            return Choice("bounce", f"no GDS: {refusal.cause}")
        return None


def _changed(place: InFile) -> bool:
    try:
        place.file.verify()
    except OSError:
        return True
    return False


def _regions(memory: Memory) -> Iterator[tuple[int, Region]]:
    position = 0
    for region in memory.regions:
        yield position, region
        position += region.nbytes
