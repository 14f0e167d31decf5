"""The movers, which carry out plans."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

from gds_store.memory.regions import Region
from gds_store.runtime.workers import and_finally
from gds_store.transfer.movers import local, requests
from gds_store.transfer.plans import Batch, Plan, Remote, Stream


def move(plan: Plan, region: Region, staging_bytes: int, *, write: bool = False) -> tuple[int, int]:
    """Move each extent by the mover for its place. A `Batch` brings its own.

    Returns the errno with which O_DIRECT was refused, or 0; and the bytes fetched in vain.
    """
    here, surplus = [], 0
    for extent in plan.extents:
        if isinstance(extent.place, Remote):
            fetched = requests.fetch(extent.place, extent.ranges, plan, region, staging_bytes)
            surplus += max(fetched - extent.ranges.nbytes, 0)
        elif isinstance(extent.place, Batch):
            surplus += max(extent.place.move(extent.ranges, plan, region) - extent.ranges.nbytes, 0)
        elif isinstance(extent.place, Stream):
            requests.send(extent.place, plan, region, staging_bytes)
        else:
            here.append(extent)
    return local.move(here, plan, region, staging_bytes, write), surplus


def each(plans: Generator[Plan, None, Any], run: Callable[[Plan], object]) -> None:
    """Run plans in turn. Their leases end with this call, wherever Ctrl-C strikes."""

    def run_all() -> None:
        for plan in plans:
            run(plan)

    and_finally(run_all, plans.close)
