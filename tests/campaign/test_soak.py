"""32 threads, asyncio and forks over everything at once: no wrong byte, and nothing grows."""

import json
import os
import subprocess
import sys
from collections import deque
from statistics import median

from gds_store import system
from gds_store.machine import platform
from gds_store.memory import cuda, rings
from gds_store.runtime.workers import MAX_THREADS
from gds_store.transfer.plans import Tuning
from tests import support
from tests.support import MIB

# The most that there may be at rest. What is kept for later use may grow up to its bound.
BOUNDS = {
    "mappings": 0,
    "slots taken": 0,
    "drafts": 0,
    "pool threads": max(MAX_THREADS, system.cores()),
    "background threads": 5 * MAX_THREADS,  # four kinds of futures, and the streams' watchers
    "core threads": max(MAX_THREADS, system.cores()),
    "threads of GPUs": rings.DEFAULTS.workers,
    "threads of Zarr's executor": 32,
    "ring bytes": Tuning().staging_bytes,
}
# How far the medians of the others may rise from the first half of the run to the second.
SLACK = {
    "descriptors": 0,
    "other Python threads": 0,
    "other pinned bytes": 0,
    "device bytes": 0,
    "native threads": 8,
    "sockets": 64,
    "host bytes": 48 * MIB,
    "Python's blocks": 10_000,
}


def test_nothing_grows_under_threads_asyncio_and_forks(tmp_path, site, s3, long, seed, tally):
    support.optional("zarr")
    routes = ["host"]
    if isinstance(cuda.probe(), cuda.Cuda):
        routes.append("bounce")
        with (tmp_path / "probe").open("w") as file:
            routes += [] if platform.gds_obstacle(file.fileno()) else ["cufile"]
    site.requests = deque(maxlen=0)
    plan = {
        "folder": str(tmp_path),
        "site": site.url,
        "s3": {"url": s3.url, "options": s3.options},
        "routes": routes,
        "seed": seed,
        "torch": long and bool(support.optional("torch")),  # It takes seconds to import.
        "rounds": 20 if long else 6,
        "seconds": 30 if long else 0.2,
    }
    command = [sys.executable, "-m", "tests.campaign.soak", json.dumps(plan)]
    # Else glibc keeps ever more freed memory atop its threads' arenas, out of malloc_trim's reach.
    env = os.environ | {"MALLOC_TRIM_THRESHOLD_": str(MIB)}
    answer = json.loads(subprocess.check_output(command, cwd=support.REPOSITORY, env=env))
    for what, count in answer["counts"].items():
        tally(f"soak: {what}", count)
    assert not answer["problems"], "\n".join(answer["problems"])
    assert all(answer["counts"][f"bytes by the {route} route"] for route in routes)
    for kind in answer["samples"][0]:
        series = [sample[kind] for sample in answer["samples"]]
        early, late = series[: len(series) // 2], series[len(series) // 2 :]
        if kind in BOUNDS:
            assert max(series) <= BOUNDS[kind], f"{kind}: {series}"
        else:
            assert median(late) <= median(early) + SLACK[kind], f"{kind}: {series}"
