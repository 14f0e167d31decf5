"""Fixtures for all tests. The same ones run on a real GPU, on the simulated one, or skip."""

import gc
import os
import signal
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import gds_store as gs
from gds_store.machine import platform
from gds_store.memory import cuda
from gds_store.routes import cufile
from gds_store.routes.router import Router
from tests import servers, support

pytest_plugins = ["tests.campaign.plugin", "tests.s3", "tests.shim"]

# A shell has its background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)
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


@pytest.fixture(scope="module", autouse=True)
def _no_earlier_garbage():
    """Freeing it may wait for a GPU, and each `gc.collect()` would go through all of PyTorch."""
    gc.collect()
    gc.freeze()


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
        if obstacle:
            monkeypatch.setattr(platform, "gds_obstacle", lambda *file, write=False: None)
            monkeypatch.setattr(cufile, "_has_dma_path", lambda: True)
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
def set_piece_bytes(monkeypatch):
    """Has every plan cut this finely, so that small files have many pieces."""
    asked, used, move = set(), set(), Router._move

    def watched(router, region, tally, write, plan):
        used.add(plan.piece_bytes)
        move(router, region, tally, write, plan)

    def set_to(piece_bytes):
        asked.add(piece_bytes)
        monkeypatch.setattr(Router, "piece_bytes", piece_bytes)
        monkeypatch.setattr(Router, "_move", watched)

    yield set_to
    assert not asked or asked & used, "no plan was run in such pieces"
