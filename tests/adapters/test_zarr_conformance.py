"""Zarr's own tests of a store, with host buffers and with GPU buffers."""

import asyncio
import functools
import inspect

import pytest

import gds_store as gs
from tests.support import optional

optional("zarr")

from gds_store.adapters.zarr import GdsStore  # noqa: E402
from zarr.buffer import cpu, gpu  # noqa: E402
from zarr.testing import store as suite  # noqa: E402


def blocking(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


class Conformance(suite.StoreTests):
    store_cls = GdsStore
    buffer_cls = cpu.Buffer

    @pytest.fixture
    def store_kwargs(self, tmp_path):
        self.root = tmp_path / "root"
        return {"url": self.root}

    @pytest.fixture
    def store(self, open_kwargs):
        return asyncio.run(GdsStore.open(**open_kwargs))

    @pytest.fixture
    def store_not_open(self, store_kwargs):
        return GdsStore(**store_kwargs)

    async def set(self, store, key, value):
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        (self.root / key).write_bytes(value.to_bytes())

    async def get(self, store, key):
        return self.buffer_cls.from_bytes((self.root / key).read_bytes())

    def test_store_repr(self, store):
        assert repr(store) == f"GdsStore('{self.root}')"

    def test_store_supports_writes(self, store):
        assert store.supports_writes

    def test_store_supports_listing(self, store):
        assert store.supports_listing


for name, method in inspect.getmembers(Conformance, inspect.iscoroutinefunction):
    if name.startswith("test_"):
        setattr(Conformance, name, blocking(method))


class TestHostBuffers(Conformance):
    pass


class TestBelowAPath(Conformance):
    @pytest.fixture
    def store_kwargs(self, tmp_path):
        self.root = tmp_path / "a/b"
        (tmp_path / "outside").write_bytes(b"kept")
        yield {"url": (gs.Store(tmp_path), "a/b")}
        assert (tmp_path / "outside").read_bytes() == b"kept"

    def test_store_repr(self, store):
        assert repr(store) == f"GdsStore('{self.root.parents[1]}', 'a/b')"


class TestGpuBuffers(Conformance):
    buffer_cls = gpu.Buffer

    @pytest.fixture(autouse=True)
    def on_the_gpu(self, cupy):
        with optional("zarr").config.enable_gpu():
            yield
