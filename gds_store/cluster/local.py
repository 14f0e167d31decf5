"""A cluster on this machine, of which every port is on loopback."""

from __future__ import annotations

import logging
import os
import signal
from contextlib import ExitStack
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, SpecCluster, WorkerPlugin

from gds_store import system
from gds_store.errors import DeviceError
from gds_store.flow.offload.local import GpuProcessor
from gds_store.memory.driver import Driver

# Given no host, Dask listens on every interface, and opens a socket to a public address to learn
# its own. It also serves HTTP when it has no dashboard.
_LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
}


class _IgnoreInterrupts(WorkerPlugin):  # type: ignore[misc]
    """A plugin that has workers ignore Ctrl-C.

    Ctrl-C reaches the whole process group, and Dask does not restart a worker that it ends.
    """

    def setup(self, worker: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def start(count: int | None, cleanup: ExitStack) -> Any:
    """A client of `count` workers, which take the GPUs in turn. `cleanup` stops them."""
    gpus = _visible_gpus()
    count = count or len(gpus) or 1
    workers = {}
    for index in range(count):
        options = {
            "env": {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {},
            "name": f"node-{index}",
            "nthreads": max(system.cores() // count + 1, GpuProcessor.depth),
            "memory_limit": 0,  # Dask would restart a worker for holding a cache.
            "silence_logs": logging.ERROR,
        }
        # The cluster would close the nanny of a worker that is away, if it found it by its name.
        workers[index] = {"cls": Nanny, "options": _LOOPBACK | options}
    scheduler = {"cls": Scheduler, "options": _LOOPBACK | {"port": 0}}
    # A nanny would set these in this process too, and one has malloc unmap every large buffer.
    with dask.config.set({"distributed.nanny.pre-spawn-environ": {}}):
        cluster = cleanup.enter_context(SpecCluster(workers, scheduler, silence_logs=logging.ERROR))
    client = Client(cluster, set_as_default=False)
    cleanup.callback(client.close)
    client.register_plugin(_IgnoreInterrupts())
    return client


def _visible_gpus() -> list[str]:
    try:
        count = Driver().gpu_count
    except DeviceError:
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [*map(str, range(count))]
