"""Fixtures for all tests. The same ones run on a real GPU, on the simulated one, or skip."""

import os
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import gds_store as gs
from gds_store import ranges
from gds_store.layers.cache.source import CacheSource
from gds_store.memory import cuda
from gds_store.routes import bounce, cufile, platform
from gds_store.services.access import Access, Requests
from gds_store.services.fs import sources
from tests import servers, support

pytest_plugins = ["tests.campaign.plugin", "tests.s3"]

os.environ["no_proxy"] = "127.0.0.1"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)

settings.register_profile(
    "suite",
    deadline=None,
    derandomize=True,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("suite")


@pytest.fixture
def cupy():
    if isinstance(found := cuda.probe(), gs.DeviceError):
        pytest.skip(f"needs a GPU, real or simulated: {found.cause}")
    return found.cupy


@pytest.fixture
def two_gpus(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def simgpu():
    module = pytest.importorskip("simgpu", reason="needs the controls of tests/simgpu/run")
    yield module
    module.reset()


@pytest.fixture
def working_cufile(cupy, tmp_path, monkeypatch):
    """cuFile for files in `tmp_path`. Without GDS its own POSIX fallback tests our use of it."""
    trial = tmp_path / "trial"
    trial.write_bytes(b"x")
    with trial.open() as file:
        obstacle = platform.gds_obstacle(file.fileno())
    try:
        with cuda.load().gpu().current():
            kvikio = cufile.load()
        monkeypatch.setattr(platform, "gds_obstacle", lambda fd: None)
        mode = kvikio.CompatMode.OFF if obstacle else kvikio.defaults.get("compat_mode")
        with kvikio.defaults.set("compat_mode", mode):
            gs.Store(tmp_path, gds="require").read("trial")
            trial.unlink()
            yield
    except gs.GdsUnavailable as error:
        if not obstacle:
            raise
        pytest.skip(f"needs cuFile: {obstacle.cause}, and {error.cause}")


@pytest.fixture
def site(tmp_path):
    """An HTTP server of `tmp_path`."""
    with servers.Server(servers.files(tmp_path)) as server:
        yield server


@pytest.fixture
def make_setup(request, tmp_path, tmp_path_factory):
    """Joins a service and a route, both by name, and may put a cache between them."""

    def make(service, route, cached=None):
        if route == "cufile":
            request.getfixturevalue("working_cufile")
        on_host = route == "host"
        memory = (
            support.HostMemory()
            if on_host
            else support.DeviceMemory(request.getfixturevalue("cupy"))
        )
        if service == "s3":
            backend = request.getfixturevalue("s3")
        elif service == "http":
            backend = support.Site(tmp_path, request.getfixturevalue("site"))
        else:
            backend = support.Tree() if service == "memory" else support.Folder(tmp_path)
        options = {
            "device": memory.device,
            "gds": "require" if route == "cufile" else "never",
            "page_cache": "bypass" if service == "direct" else "auto",
            "options": getattr(backend, "options", None),
        }

        caches = []
        if cached:  # The host tier is small, so that most reads meet both tiers.
            disk = tmp_path_factory.mktemp("cache")
            caches = [gs.layers.Cache(host_bytes=2 << 20, disk=disk, disk_bytes=1 << 30)]
            caches[0].stats()  # It opens the index, which tests would take for a leak.

        def open_store(layers=(), **more):
            return gs.Store(backend.url, layers=[*caches, *layers], **options | more)

        def seed(path, size, seed=0):
            backend.put(path, payload := support.noise(size, seed))
            return payload

        return SimpleNamespace(
            service=service,
            route=route,
            memory=memory,
            backend=backend,
            open_store=open_store,
            seed=seed,
        )

    return make


@pytest.fixture
def set_chunk_bytes(monkeypatch):
    """Makes every route cut its transfers this finely, so that small files have many pieces."""

    def set_to(chunk_bytes):
        for kind in (Access, Requests, CacheSource, sources.Buffered, sources.Direct):
            monkeypatch.setattr(kind, "chunk_bytes", chunk_bytes)
        monkeypatch.setattr(cufile, "CHUNK_BYTES", chunk_bytes)
        monkeypatch.setattr(bounce, "SLOT_BYTES", chunk_bytes)
        monkeypatch.setattr(ranges, "MIN_PIECE_RANGES", 20)
        monkeypatch.setattr(sources, "_STAGED_WHOLE_BYTES", 4096)

    return set_to
