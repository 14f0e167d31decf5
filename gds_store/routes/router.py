"""The router, which chooses a route for each extent of a plan, and hands the plan to the movers."""

from __future__ import annotations

import errno
import os
import warnings
from collections.abc import Iterator
from functools import partial

from gds_store import core
from gds_store.errors import Changed, GdsUnavailable
from gds_store.machine import platform
from gds_store.memory import rings
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion, HostRegion, Memory, Region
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
from gds_store.runtime.workers import for_each, io_depth
from gds_store.services.contract import Reader, Writer
from gds_store.transfer import movers
from gds_store.transfer.movers import local
from gds_store.transfer.plans import Extent, InFile, Plan, Request, ToFile, Tuning

_Routed = list[tuple[Choice, Extent]]


class Router:
    """The router of one store, which runs plans by that store's options.

    Attributes:
        piece_bytes: If it is set, every transfer is cut into pieces of this size and no read is a
            short one. Tests use it to give small files many pieces.
        warned: The causes for which cuFile has refused, and which need no second warning.
    """

    piece_bytes: int | None = None

    def __init__(self, gds: str, tuning: Tuning) -> None:
        self._gds = gds
        self._tuning = tuning
        self.warned: set[str] = set()
        rings.allow(tuning.staging_bytes)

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
                plans = reader.plans(self._request(share, region.gpu, _new_host_view(region, new)))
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
                    assert isinstance(extent.place, InFile)
                    choice = self._ask_cufile(extent.place.file, gpu) or choice
                tally.add(choice, extent)

        movers.each(reader.locate(self._request(Ranges.one(0, reader.size), gpu)), route)
        return tally.total() if tally else self._choose_small(gpu)

    def prefetch(self, reader: Reader, gpu: Gpu | None) -> bool:
        """Have a cache fetch the whole object. False if none would keep it."""
        kept = False

        def run(plan: Plan) -> None:
            nonlocal kept
            kept = True
            self._run(None, Tally(), False, plan)

        movers.each(reader.prefetch(self._request(Ranges.one(0, reader.size), gpu)), run)
        return kept

    def _choose_small(self, gpu: Gpu | None) -> Choice:
        """The route of a transfer that is too small for its storage to have a say."""
        return choose(Facts(0, False, None), self._gds) if gpu else HOST

    def _request(self, ranges: Ranges, gpu: Gpu | None, out: memoryview | None = None) -> Request:
        files = None
        if gpu and self._gds == "require":
            files = "needed"
        elif gpu and self._gds == "auto" and ranges.nbytes >= WORTHWHILE_BYTES:
            files = "wanted"
        return Request(ranges, self._tuning, gpu, files, out)

    def _run(self, region: Region | None, tally: Tally, write: bool, plan: Plan) -> None:
        """Run a plan or its branches. With no region, only what fills a cache's own memory."""
        if plan.branches:

            def run(step: Plan) -> None:
                step = step.within(plan.around) if plan.around else step
                self._run(region, tally, write, step.redirected(plan.into, counted=plan.counted))

            for_each(partial(movers.each, run=run), plan.branches, plan.workers)
        elif target := plan.into or region:
            if self.piece_bytes:
                plan = plan._replace(piece_bytes=self.piece_bytes)
            self._move(target, tally, write, plan)

    def _move(self, region: Region, tally: Tally, write: bool, plan: Plan) -> None:
        routed = [(self._choose(e, region.gpu, region.nbytes), e) for e in plan.extents]
        done: _Routed = []
        if any(choice.route == "cufile" for choice, _ in routed):
            assert isinstance(region, DeviceRegion)
            done, routed = self._run_cufile(routed, plan, region)
            plan = plan._replace(extents=[extent for _, extent in routed])
        refusal, surplus = movers.move(plan, region, self._tuning.staging_bytes, write=write)
        with tally.lock:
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
            obstacle = platform.gds_obstacle(place.fd, write=True)
        facts = Facts(max(transfer_bytes, self._tuning.batch_bytes), extent.is_direct, obstacle)
        choice = choose(facts, self._gds)
        # Loading cuFile is dear, so it is asked last.
        if choice.route == "cufile" and (obstacle := cufile.obstacle(gpu)):
            return choose(facts._replace(obstacle=obstacle), self._gds)
        return choice

    def _run_cufile(
        self, routed: _Routed, plan: Plan, region: DeviceRegion
    ) -> tuple[_Routed, _Routed]:
        """What cuFile has moved, and what is left: the short runs, and whatever it refused."""
        chosen, left = [], []
        for choice, extent in routed:
            if choice.route != "cufile":
                left.append((choice, extent))
                continue
            long, short = (extent, None) if self._gds == "require" else _by_length(extent, region)
            chosen += [(choice, long)] if long else []
            left += [(SHORT_RUNS, short)] if short else []
        if chosen and (instead := self._by_cufile([extent for _, extent in chosen], plan, region)):
            return [], [*left, *((instead, extent) for _, extent in chosen)]
        return chosen, left

    def _by_cufile(self, extents: list[Extent], plan: Plan, region: DeviceRegion) -> Choice | None:
        """Returns the route to take instead, if cuFile refuses."""
        try:
            local.move_by_cufile(extents, plan, region, self._tuning.threads or io_depth())
        except GdsUnavailable as refusal:
            lost = [e.place for e in extents if isinstance(e.place, InFile) and _is_lost(e.place)]
            if self._gds == "auto":
                if not (lost or isinstance(refusal, Changed) or refusal.cause in self.warned):
                    self.warned.add(refusal.cause)
                    warnings.warn(
                        f"taking the bounce route: {refusal}", RuntimeWarning, stacklevel=2
                    )
                return Choice("bounce", f"no GDS: {refusal.cause}")
            if isinstance(extents[0].place, ToFile) and refusal.errno == errno.EIO:
                # cuFile loses the cause of a failed write. A plain one meets it again.
                local.move(
                    extents, plan._replace(around=None), region, self._tuning.staging_bytes, True
                )
            if not lost or not all(place.expendable for place in lost):
                raise
            for place in lost:
                place.file.invalidate()
            if rest := [extent for extent in extents if extent.place not in lost]:
                return self._by_cufile(rest, plan, region)
        return None

    def _ask_cufile(self, file: core.File, gpu: Gpu) -> Choice | None:
        """Returns the route to take instead, if cuFile refuses to register the file."""
        try:
            file.registration.open_to_read(file.fd, gpu.live_context)
        except GdsUnavailable as refusal:
            if self._gds == "require":
                raise
            return Choice("bounce", f"no GDS: {refusal.cause}")
        return None


def _by_length(extent: Extent, region: Region) -> tuple[Extent | None, Extent | None]:
    """The long runs and the short ones. A run lies in one piece both in the file and in memory."""
    if len(extent.ranges.parts) == len(region.views) == 1:
        return (extent, None) if extent.ranges.nbytes >= WORTHWHILE_RUN_BYTES else (None, extent)
    runs = extent.ranges.split(region.ends).parts
    long = runs[:, 2] >= WORTHWHILE_RUN_BYTES
    if not long.any():
        return None, extent
    short = None if long.all() else extent._replace(ranges=Ranges.of(runs[~long]))
    return extent._replace(ranges=Ranges.of(runs[long])), short


def _is_lost(place: InFile) -> bool:
    try:
        place.file.verify()
        return not os.fstat(place.file.fd).st_nlink
    except OSError:
        return True


def _new_host_view(region: Region, new: bool) -> memoryview | None:
    """The region as a `Request.out`, if it is one new array on the host."""
    is_one_view = new and len(region.views) == 1
    return region.views[0] if is_one_view and isinstance(region, HostRegion) else None


def _regions(memory: Memory) -> Iterator[tuple[int, Region]]:
    """Each region, with its position in the memory."""
    position = 0
    for region in memory.regions:
        yield position, region
        position += region.nbytes
