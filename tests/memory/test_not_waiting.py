"""With `wait=False` a call returns while its stream is busy, and follows what that held."""

import asyncio
import threading
from concurrent.futures import wait
from contextlib import contextmanager

import numpy as np
import pytest

import gds_store as gs
from tests.support import python

SIZE = 70_000


@contextmanager
def held_up(stream):
    release = threading.Event()
    stream.launch_host_func(lambda _: release.wait(30), None)
    try:
        yield release
    finally:
        release.set()


@pytest.fixture
def stream(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream
    stream.synchronize()


@pytest.fixture
def array(cupy, stream):
    array = cupy.zeros(SIZE, "u1")
    stream.synchronize()
    return array


def fill(array, value, stream):
    array.data.memset_async(value, array.nbytes, stream)


def readers(folder):
    ones, store = np.ones(SIZE, "u1"), gs.Store(folder)
    store.write("blob", ones)
    gs.save(folder / "model.safetensors", {"w": ones})
    (cache := gs.TensorCache(device_bytes=8 << 20)).put("key", ones)
    return {
        "read_into": lambda out: store.read_into("blob", out, wait=False),
        "read_ranges": lambda out: store.read_ranges("blob", [0], SIZE, out=out, wait=False),
        "load": lambda out: gs.load(folder / "model.safetensors", into={"w": out}, wait=False),
        "get_many": lambda out: cache.get_many(["key"], out=[out], wait=False),
    }


@pytest.mark.parametrize("verb", ["read_into", "read_ranges", "load", "get_many"])
def test_a_read_follows_earlier_work_and_not_later_work(tmp_path, stream, array, verb):
    read = readers(tmp_path)[verb]
    with held_up(stream) as first:
        fill(array, 7, stream)
        future = read(array)
        assert not wait([future], 0.1).done
        with held_up(stream):
            first.set()
            future.result(20)
            assert not stream.done
    assert set(array.tobytes()) == {1}


@pytest.mark.parametrize("verb", ["write", "put_many"])
def test_a_write_follows_earlier_work_and_not_later_work(tmp_path, stream, array, verb):
    store, cache = gs.Store(tmp_path, device="cpu"), gs.TensorCache(host_bytes=8 << 20)
    with held_up(stream) as first:
        fill(array, 7, stream)
        if verb == "write":
            future = store.write("key", array, wait=False)
        else:
            future = cache.put_many({"key": array}, wait=False)
        assert not wait([future], 0.1).done
        with held_up(stream):
            first.set()
            future.result(20)
            assert not stream.done
    written = store.read("key") if verb == "write" else cache.get("key", device="cpu")
    assert set(written.tobytes()) == {7}


def test_new_arrays_are_made_on_the_callers_gpu(two_gpus, cupy, tmp_path):
    readers(tmp_path)
    with cupy.cuda.Device(1):
        ranges = gs.Store(tmp_path).read_ranges("blob", [0], 5, wait=False)
        loaded = gs.load(tmp_path / "model.safetensors", wait=False)
    assert (ranges.result().device.id, loaded.result()["w"].device.id) == (1, 1)


def test_calls_that_wait_for_a_stream_hold_up_no_others(tmp_path, stream, array):
    read = readers(tmp_path)["read_into"]
    with held_up(stream):
        futures = [read(array) for _ in range(200)]
        assert read(np.empty(SIZE, "u1")).result(10).nbytes == SIZE
    assert {future.result().nbytes for future in futures} == {SIZE}


def test_a_pending_write_lands_before_exit_and_a_forked_child_has_its_own(tmp_path):
    code = """
        import os, sys, time, gds_store as gs
        from tests.support import watched
        store = gs.Store(sys.argv[1], device="cpu", layers=watched(lambda _: time.sleep(0.2)))
        store.write("first", b"1", wait=False).result()
        if not os.fork():
            os._exit(store.write("child", b"2", wait=False).result(20).nbytes)
        os.wait()
        store.write("last", b"3", wait=False)
    """
    python(code, tmp_path)
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["1", "2", "3"]


def test_they_take_no_threads_without_out_or_under_asyncio(tmp_path, stream, array):
    async def under_asyncio(release):
        tasks = [asyncio.create_task(store.aio.read_into("blob", array)) for _ in range(70)]
        await asyncio.wait_for(asyncio.create_task(store.aio.stat("blob")), 10)
        release.set()
        await asyncio.gather(*tasks)

    read, store = readers(tmp_path)["read_into"], gs.Store(tmp_path)
    with held_up(stream) as release:
        futures = [store.read_ranges("blob", [0], 5, wait=False) for _ in range(70)]
        assert read(np.empty(SIZE, "u1")).result(10).nbytes == SIZE
        assert futures[-1].cancel()
        assert wait(futures[-1:], 0).done
        asyncio.run(under_asyncio(release))
    assert {future.result().nbytes for future in futures[:-1]} == {5}


@pytest.mark.parametrize("later", ["put", "delete", "close"])
def test_a_pending_put_does_not_undo_a_later_call(stream, array, later):
    cache = gs.TensorCache(host_bytes=8 << 20)
    with held_up(stream) as release:
        future = cache.put_many({"key": array}, wait=False)
        threading.Timer(0.1, release.set).start()
        getattr(cache, later)(*{"put": ("key", b"new"), "delete": ("key",), "close": ()}[later])
        future.result()
    found = cache.get("key", device="cpu")
    assert found.tobytes() == b"new" if later == "put" else found is None


def test_the_first_use_may_come_after_the_main_threads_end(tmp_path):
    code = """
        import atexit, sys, gds_store as gs
        store = gs.Store(sys.argv[1], device="cpu")
        atexit.register(lambda: print(store.write("k", b"1", wait=False).result().nbytes, gs.load))
    """
    assert python(code, tmp_path).startswith("1 <function")
