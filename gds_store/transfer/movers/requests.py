"""The mover that calls a service's own `read` and `write`, on threads, where layers see it."""

from __future__ import annotations

from functools import partial

from gds_store import core
from gds_store.memory import host
from gds_store.memory.copies import spread
from gds_store.memory.regions import DeviceRegion, HostRegion, Region
from gds_store.ranges import Int64s, Ranges
from gds_store.runtime.workers import check_cancelled, for_each
from gds_store.transfer.clusters import cluster, share_bytes
from gds_store.transfer.plans import Plan, Remote, Stream


def fetch(place: Remote, ranges: Ranges, plan: Plan, region: Region, staging_bytes: int) -> int:
    """Returns the bytes that came, with the gaps between ranges that went as one request."""
    sizes: list[int] = []
    piece_bytes = min(_piece_bytes(plan, region), share_bytes(ranges.nbytes, plan.workers))

    def read(offset: int, out: memoryview) -> None:
        plan.call(len(out), partial(place.read, offset, out))
        sizes.append(len(out))

    def fetch_cluster(parts: Int64s) -> None:
        position, offset, nbytes = parts[0].tolist()
        if len(parts) > 1:
            nbytes = int((parts[:, 1] + parts[:, 2]).max()) - offset
        elif isinstance(region, DeviceRegion):
            views = region.window(position, nbytes)
            return region.gpu.ring.lend(views, False, staging_bytes, partial(read, offset))
        elif len(targets := region.window(position, nbytes)) == 1:
            return read(offset, targets[0])
        read(offset, fetched := host.empty(nbytes).data)
        return spread([fetched], parts - (0, offset, 0), region, staging_bytes)

    clusters = cluster(ranges, place.gap_bytes, piece_bytes).groups()
    for_each(fetch_cluster, clusters, min(plan.workers, len(clusters)))
    return sum(sizes)


def send(place: Stream, plan: Plan, region: Region, staging_bytes: int) -> None:
    def write(*views: memoryview) -> None:
        def write_each() -> None:
            for view in views:
                place.write(view)

        plan.call(sum(map(len, views)), write_each)

    piece_bytes = _piece_bytes(plan, region)
    for position in range(0, region.nbytes, piece_bytes):
        check_cancelled()
        nbytes = min(piece_bytes, region.nbytes - position)
        if isinstance(region, HostRegion):
            write(*region.window(position, nbytes))
        else:
            region.gpu.ring.lend(region.window(position, nbytes), True, staging_bytes, write)


def _piece_bytes(plan: Plan, region: Region) -> int:
    on_host = isinstance(region, HostRegion)
    return plan.piece_bytes if on_host else min(plan.piece_bytes, core.SLOT_BYTES)
