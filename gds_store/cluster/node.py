"""The worker's side of a pool: the plugin that holds the GPU, kernels and stores, and the tasks."""

from __future__ import annotations

import asyncio
import functools
import gc
import importlib.metadata
import pickle
import threading
import time
import weakref
from collections import defaultdict
from typing import Any

from distributed import WorkerPlugin, get_worker

from gds_store.cluster import serialization
from gds_store.flow.kernel import Kernel
from gds_store.flow.offload.local import local_processor
from gds_store.layers.cached_service import caches_of
from gds_store.memory import cuda, devices
from gds_store.services.contract import Service
from gds_store.store.aio import offload

# A pool that has not greeted for so long has ended without being closed.
ABANDONED_SECONDS = 300.0
_KERNELS = _SERVICES = 16


class Plugin(WorkerPlugin):  # type: ignore[misc]
    """The Dask plugin that holds a worker's GPU, and a session for each pool that uses it."""

    name, idempotent = "gds-store", True

    def setup(self, worker: Any) -> None:
        self.gpu: cuda.Gpu | None = None
        self.sessions: defaultdict[str, _Session] = defaultdict(_Session)
        self._sweeper = asyncio.create_task(self._sweep())

    def teardown(self, worker: Any) -> None:
        self._sweeper.cancel()

    def __reduce__(self) -> Any:
        def load() -> Any:  # It travels by value, as it must not stop a worker without gds-store.
            try:
                return importlib.import_module("gds_store.cluster.node").Plugin()
            except Exception:  # The greeting will say why this worker is no node.
                return WorkerPlugin()

        return load, ()

    def forget(self, pool: str) -> None:
        if (session := self.sessions.pop(pool, None)) and session.is_used:
            del session
            gc.collect()  # A function and its globals are a cycle, and they may hold device arrays.
            if self.gpu:
                with self.gpu.current():
                    self.gpu.cuda.cupy.get_default_memory_pool().free_all_blocks()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(1)
            # A variable here that named a session would keep its memory after `forget`.
            oldest = time.monotonic() - ABANDONED_SECONDS
            for pool in [p for p, each in tuple(self.sessions.items()) if each.greeted < oldest]:
                await offload(self.forget, pool, remote=False)


class _LoadedKernel:
    """A kernel's processor, which is closed when the session and the last task let go of it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.processor = kernel, local_processor(kernel)
        weakref.finalize(self, self.processor.close).atexit = False


class _Session:
    """The kernels and services that one pool has on this worker."""

    def __init__(self) -> None:
        self.greeted = time.monotonic()
        self.is_used = False
        self.service_of = functools.lru_cache(_SERVICES)(_service)
        self._kernels: dict[bytes, _LoadedKernel] = {}  # by digest, with the latest last
        self._lock = threading.Lock()

    def load(self, digest: bytes, pickled: bytes | None) -> _LoadedKernel:
        with self._lock:
            if not (loaded := self._kernels.pop(digest, None)):
                if pickled is None:
                    raise serialization.StaleRequest
                loaded = _LoadedKernel(pickle.loads(pickled))
            self._kernels[digest], self.is_used = loaded, True
            if len(self._kernels) > _KERNELS:
                del self._kernels[next(iter(self._kernels))]
            return loaded

    def rest(self, digest: bytes) -> None:
        """Free the kernel's buffers."""
        with self._lock:
            if loaded := self._kernels.get(digest):
                self._kernels[digest] = _LoadedKernel(loaded.kernel)


def _service(pickled: bytes) -> Service:
    service: Service = pickle.loads(pickled)
    # These caches do not see the client's writes, so a time to live would serve an old version.
    for cache in caches_of(service):
        cache.shared.versions.ttl_seconds = None
    return service


@functools.cache
def release() -> str | None:
    """The version of gds-store. Both ends need the same, as they exchange our classes' pickles."""
    try:
        return importlib.metadata.version("gds-store")
    except importlib.metadata.PackageNotFoundError:
        return None


async def greet(pool: str, client_release: str | None, dask_worker: Any) -> str:
    """Begin or renew a pool's session, and name the device."""
    if client_release and release() not in (None, client_release):
        raise RuntimeError(f"it has gds-store {release()}, and this client {client_release}")
    while not (plugin := dask_worker.plugins.get(Plugin.name)):
        await asyncio.sleep(0.01)
    plugin.sessions[pool].greeted = time.monotonic()
    plugin.gpu = gpu = await offload(devices.resolve, "auto", remote=False)
    return f"cuda:{gpu.index}" if gpu else "cpu"


async def free(pool: str, digest: bytes | None, dask_worker: Any) -> None:
    """Free one kernel's buffers, or else all that the pool has here."""
    plugin = dask_worker.plugins[Plugin.name]
    if digest is None:
        await offload(plugin.forget, pool, remote=False)
    elif session := plugin.sessions.get(pool):
        await offload(session.rest, digest, remote=False)


def run(request: serialization.Frames) -> serialization.Frames:
    """The task that runs a kernel on a batch."""
    return serialization.answer(_run, request)


def _run(pool: str, digest: bytes, kernel: bytes | None, batch: Any) -> tuple[Any, ...]:
    began, session = time.perf_counter(), get_worker().plugins[Plugin.name].sessions[pool]
    loaded = session.load(digest, kernel)
    outcome = loaded.processor.run(serialization.batch_of(batch, session.service_of))
    return *outcome, time.perf_counter() - began
