"""The mover between pages and a TensorCache, on the host and by both routes to a GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from gds_store.adapters.vllm import _mover
from gds_store.adapters.vllm._mover import Blocks, Mover

import gds_store as gs
from gds_store.raw import Rows
from tests.support import Gate

BLOCKS = 24


class Pages:
    """Layers whose pages are padded, and a model of them on the host."""

    def __init__(self, library, sizes=(4096, 12288, 1000), padding=512, seed=0):
        rng, self.sizes = np.random.default_rng(seed), np.array(sizes)
        self.model = [rng.integers(1, 256, (BLOCKS, n + padding), np.uint8) for n in sizes]
        self.layers = [library.array(layer) for layer in self.model]

    def blocks(self, ids, skip=0, layers=slice(None)):
        arrays = self.layers[layers]
        starts = [a.ctypes.data if isinstance(a, np.ndarray) else a.data.ptr for a in arrays]
        addresses = np.outer(ids, [array.strides[0] for array in arrays]) + starts
        return Blocks(addresses.astype(np.uint64), self.sizes[layers].astype(np.uint64), skip)

    def expect(self, ids, source, source_ids, layers=slice(None)):
        for n in range(len(self.sizes))[layers]:
            values = source.model[n][source_ids, : self.sizes[n]] if source else 0
            self.model[n][ids, : self.sizes[n]] = values

    def check(self):
        for layer, model in zip(self.layers, self.model, strict=True):
            np.testing.assert_array_equal(getattr(layer, "get", layer.copy)(), model)

    def bytes_of(self, ids):
        pages = [layer[ids, :n] for layer, n in zip(self.model, self.sizes, strict=True)]
        return np.concatenate(pages, axis=1).reshape(-1)


@pytest.fixture(params=["host", "bounce", "cufile"])
def route(request):
    if request.param == "cufile":
        request.getfixturevalue("working_cufile")
    return request.param


@pytest.fixture
def library(request, route):
    return np if route == "host" else request.getfixturevalue("cupy")


@pytest.fixture
def cache(tmp_path, route):
    gds = "require" if route == "cufile" else "never"
    with gs.TensorCache(disk=tmp_path / "cache", disk_bytes=64 << 20, gds=gds) as cache:
        yield cache


def keys(count, name=b"chunk"):
    return [b"%s %d" % (name, n) for n in range(count)]


def run(mover, verb, *arguments):
    getattr(mover, verb)(7, *arguments)
    mover.wait([7])
    (outcome,) = mover.finished()
    assert outcome.job == 7
    assert mover.finished() == []
    return outcome


def test_blocks_come_back_into_other_pages_and_it_says_how(cache, library, route, monkeypatch):
    monkeypatch.setattr(_mover, "_BATCH_BYTES", 40_000)
    source, target = Pages(library), Pages(library, seed=1)
    stored = run(Mover(cache, source.layers), "store", keys(5), [source.blocks([9, 2, 3, 23, 0])])
    assert (stored.succeeded, stored.nbytes) == (True, 5 * source.sizes.sum())
    np.testing.assert_array_equal(cache.get(b"chunk 3", device="cpu"), source.bytes_of([23]))

    mover = Mover(cache, target.layers)
    loaded = run(mover, "load", keys(5), [target.blocks([1, 20, 7, 8, 4])])
    assert (loaded.succeeded, loaded.nbytes) == (True, stored.nbytes)
    assert mover.load_routes() == {route}
    target.expect([1, 20, 7, 8, 4], source, [9, 2, 3, 23, 0])
    target.check()
    source.check()


@pytest.mark.parametrize("seed", range(6))
def test_any_run_of_blocks_of_any_group_loads_and_touches_nothing_else(cache, library, seed):
    rng, per_chunk = np.random.default_rng(seed), seed % 3 + 2
    source, target = Pages(library), Pages(library, seed=1)
    stores, loads, stored_keys, loaded_keys = [], [], [], []
    for name, layers in ((b"full", slice(2)), (b"window", slice(2, 3))):
        ids, names = rng.permutation(BLOCKS)[: 4 * per_chunk], keys(4, name)
        first, end = sorted(rng.choice(len(ids) + 1, 2, replace=False))
        into = rng.permutation(BLOCKS)[: end - first]
        stores.append(source.blocks(ids, 0, layers))
        loads.append(target.blocks(into, first % per_chunk, layers))
        stored_keys += names
        loaded_keys += names[first // per_chunk : -(-end // per_chunk)]
        target.expect(into, source, ids[first:end], layers)
    assert run(Mover(cache, source.layers, per_chunk), "store", stored_keys, stores).succeeded
    assert run(Mover(cache, target.layers, per_chunk), "load", loaded_keys, loads).succeeded
    target.check()


def test_a_chunk_is_stored_with_zeros_for_the_blocks_that_it_lacks(cache, library):
    pages = Pages(library)
    assert run(Mover(cache, pages.layers, 4), "store", keys(1), [pages.blocks([5], 2)]).succeeded
    chunk = cache.get(b"chunk 0", device="cpu").reshape(4, -1)
    np.testing.assert_array_equal(chunk[2], pages.bytes_of([5]))
    assert not chunk[[0, 1, 3]].any()


@pytest.mark.parametrize("fault", ["damaged", "lost"])
def test_a_bad_chunk_fails_its_load_and_leaves_zeros(cache, library, tmp_path, fault):
    source, target = Pages(library), Pages(library, seed=1)
    run(Mover(cache, source.layers), "store", keys(3), [source.blocks([0, 1, 2])])
    mark = source.bytes_of([1])[5000:5064].tobytes()
    (path,) = (p for p in tmp_path.rglob("*") if p.is_file() and mark in p.read_bytes())
    if fault == "lost":
        path.unlink()
    else:
        with path.open("r+b") as file:
            file.seek(path.read_bytes().index(mark))
            file.write(b"\xff" * 64)
    mover = Mover(cache, target.layers)
    assert not run(mover, "load", keys(3), [target.blocks([3, 4, 5])]).succeeded
    target.expect([3, 4, 5], None, None)
    target.check()
    assert cache.contains_many(keys(3)) == [True, False, True]


def test_a_chunk_of_another_size_is_not_loaded(cache, library):
    cache.put(b"chunk 0", np.ones(100, np.uint8))
    pages = Pages(library)
    assert not run(Mover(cache, pages.layers), "load", keys(1), [pages.blocks([3])]).succeeded


def test_keys_that_do_not_match_the_chunks_are_refused():
    pages = Pages(np)
    with pytest.raises(ValueError, match="3 keys for 2 chunks"):
        Mover(gs.TensorCache(), pages.layers, 2).store(0, keys(3), [pages.blocks([0, 1, 2])])


def test_a_required_route_is_tried_at_the_start(cupy, working_cufile, simgpu, tmp_path):
    layer = Pages(cupy).layers[0]
    with gs.TensorCache(disk=tmp_path / "cache", disk_bytes=1 << 20, gds="require") as cache:
        _mover.check_route(cache, layer)
        simgpu.fail("cuFileHandleRegister", 5030, times=-1)
        with pytest.raises(gs.GdsUnavailable):
            _mover.check_route(cache, layer)
        assert cache.keys() == []


def test_rows_refuse_an_array_of_another_size():
    pages = Pages(np)
    rows = Rows(pages.layers[0], *pages.blocks([1])[:2])
    for copy in (rows.copy_to, rows.copy_from):
        with pytest.raises(ValueError, match="the array has 5 bytes"):
            copy(np.zeros(5, np.uint8))


class SlowCache(gs.TensorCache):
    def put_many(self, mapping):
        self.gate(mapping)
        super().put_many(mapping)


@pytest.mark.parametrize(("room", "kept"), [(100, 6), (3, 3)])
def test_the_model_gets_its_pages_back_without_waiting_for_storage(cupy, monkeypatch, room, kept):
    pages, cache = Pages(cupy), SlowCache(host_bytes=8 << 20)
    cache.gate = Gate()
    monkeypatch.setattr(_mover, "_BATCH_BYTES", 1)
    monkeypatch.setattr(_mover, "_HELD_BYTES", room * pages.sizes.sum())
    with closing(Mover(cache, pages.layers)) as mover:
        mover.store(0, keys(6)[:4], [pages.blocks([0, 1, 2, 3])])
        mover.store(1, keys(6)[4:], [pages.blocks([4, 5])])
        assert cache.gate.reached.wait(30)
        mover.release([0, 1, 99])
        for layer in pages.layers:
            layer.data.memset(0, layer.nbytes)
        assert mover.finished() == []
        cache.gate.opened.set()
        mover.wait([0, 1])
        assert [outcome.succeeded for outcome in mover.finished()] == [kept == 6] * 2
        assert cache.contains_many(keys(6)) == [n < kept for n in range(6)]
        for n, key in enumerate(keys(kept)):
            np.testing.assert_array_equal(cache.get(key, device="cpu"), pages.bytes_of([n]))


def test_a_load_passes_stores_that_wait_for_storage():
    pages, cache = Pages(np), SlowCache(host_bytes=8 << 20)
    cache.gate = Gate()
    cache.put(b"chunk 0", pages.bytes_of([0]))
    with closing(Mover(cache, pages.layers)) as mover:
        for job in range(100, 200):
            mover.store(job, [b"%d" % job], [pages.blocks([1])])
        assert run(mover, "load", keys(1), [pages.blocks([2])]).succeeded
        cache.gate.opened.set()


@pytest.mark.parametrize("verb", ["store", "load"])
def test_a_job_follows_the_models_stream_and_does_not_hold_up_its_thread(cupy, verb):
    pages, other, may_run = Pages(cupy), Pages(cupy, seed=1), threading.Event()
    cache = gs.TensorCache(host_bytes=8 << 20)
    cache.put(b"chunk 0", loaded := pages.bytes_of([5]))
    with (
        closing(Mover(cache, pages.layers)) as mover,
        cupy.cuda.Stream(non_blocking=True) as stream,
    ):
        stream.launch_host_func(may_run.wait, 30)
        for layer, new in zip(pages.layers, other.layers, strict=True):
            layer.data.copy_from_device_async(new.data, new.nbytes, stream)
        getattr(mover, verb)(0, keys(1), [pages.blocks([3])])
        threading.Timer(0.05, may_run.set).start()
        assert may_run.is_set() or mover.finished() == []
        mover.wait([0])
        assert may_run.is_set()
        stream.synchronize()
        pages.model = [layer.get() for layer in pages.layers]
        np.testing.assert_array_equal(
            pages.bytes_of([3]), other.bytes_of([3]) if verb == "store" else loaded
        )
        np.testing.assert_array_equal(cache.get(b"chunk 0", device="cpu"), pages.bytes_of([3]))


@pytest.mark.parametrize("verb", ["store", "load"])
def test_a_fault_of_the_gpu_fails_the_job_and_not_the_next(cupy, simgpu, verb):
    pages, cache = Pages(cupy), gs.TensorCache(host_bytes=8 << 20)
    cache.put(b"chunk 0", pages.bytes_of([5]))
    with closing(Mover(cache, pages.layers)) as mover:
        simgpu.fail("cuMemcpyAsync", 999, times=-1)
        simgpu.fail("cuMemcpyBatchAsync_v2", 999, times=-1)
        assert not run(mover, verb, keys(1), [pages.blocks([3])]).succeeded
        simgpu.reset()
        assert run(mover, verb, keys(1), [pages.blocks([3])]).succeeded


@pytest.mark.parametrize("route", ["bounce", "cufile"], indirect=True)
def test_jobs_leave_the_capture_of_a_graph_whole(cupy, cache):
    pages, other, stream = Pages(cupy), Pages(cupy, seed=1), cupy.cuda.Stream(non_blocking=True)
    mover, (source, target) = Mover(cache, pages.layers), other.layers[1::-1]
    with ThreadPoolExecutor(1) as capturing:
        mode = cupy.cuda.runtime.streamCaptureModeGlobal
        capturing.submit(stream.begin_capture, mode).result()
        try:
            capturing.submit(target.data.copy_from_device_async, source.data, 64, stream).result()
            assert run(mover, "store", keys(2), [pages.blocks([0, 1])]).succeeded
            assert run(mover, "load", keys(2), [pages.blocks([7, 5])]).succeeded
        finally:
            graph = capturing.submit(stream.end_capture).result()
    graph.launch(stream)
    stream.synchronize()
    other.model[0][0, :64] = other.model[1][0, :64]
    other.check()
    pages.expect([7, 5], pages, [0, 1])
    pages.check()
