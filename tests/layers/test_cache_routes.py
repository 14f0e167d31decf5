"""Each tier has its route into device memory, and the transfer names both."""

import os

import numpy as np
import pytest

import gds_store as gs
from tests.layers.caching import empty_pool
from tests.support import MIB, drop_from_cache, noise, packed, python


def read(store, cupy, payload):
    """The transfer, which has to be as `explain` foresaw."""
    foreseen, out = store.explain("f"), cupy.empty(len(payload), "u1")
    transfer = store.read_into("f", out)
    assert out.tobytes() == payload
    assert transfer.route == foreseen.route
    for word in ("device tier", "host tier", "disk tier", "origin"):
        assert (word in transfer.reason) == (word in foreseen.reason)
    return transfer


def test_a_device_hit_is_a_copy_on_the_device(origin, cupy, monkeypatch):
    payload, metrics = origin.put("f", 3 * MIB + 1), gs.layers.Metrics()
    layers = [origin, origin.cache("device"), metrics]
    store = gs.Store(origin.root, layers=layers, device="cuda", gds="never")
    assert read(store, cupy, payload).route == "bounce"
    with monkeypatch.context() as patch:
        patch.delattr("gds_store.core.move")
        assert read(store, cupy, payload).route == "device"
    assert metrics.snapshot()["read"].nbytes == 2 * len(payload)
    assert store.read("f", device="cpu").tobytes() == payload
    assert origin.read_bytes == len(payload)


def test_a_device_hit_reaches_another_gpu(origin, two_gpus):
    payload, cache = origin.put("f", MIB), origin.cache("device")
    origin.store(cache, "cuda:1").read("f")
    array = origin.store(cache, "cuda:0").read("f")
    assert (array.device.id, array.tobytes(), cache.stats().device.hits) == (0, payload, 1)


def test_a_disk_hit_takes_the_route_of_a_local_file(origin, cupy, working_cufile):
    payload, store = origin.put("f", 8 * MIB), origin.store(origin.cache(), "cuda")
    assert read(store, cupy, payload).route == "bounce"
    for file in origin.files():
        drop_from_cache(file)
    transfer = read(store, cupy, payload)
    assert (transfer.route, "disk tier" in transfer.reason) == ("cufile", True)
    for file in origin.files():
        file.read_bytes()
    assert "GDS would bypass the page cache" in read(store, cupy, payload).reason
    assert origin.read_bytes == len(payload)


def test_a_transfer_from_several_tiers_names_each(origin, cupy):
    payload = origin.put("f", 6 * MIB)
    store = origin.store(origin.cache(device_bytes=MIB), "cuda", gds="never")
    store.read("f", size=3 * MIB)
    reason = read(store, cupy, payload).reason
    assert f"{MIB} bytes by device" in reason
    assert f"{2 * MIB} bytes from the cache's disk tier" in reason
    assert f"{3 * MIB} bytes from the origin" in reason


@pytest.mark.parametrize("disk_bytes", [3 * MIB, 64 * MIB])
def test_required_gds_takes_remote_bytes_by_the_disk(
    site, tmp_path, cupy, working_cufile, disk_bytes
):
    (tmp_path / "f").write_bytes(payload := noise(5 * MIB + 3))
    cache = gs.layers.Cache(host_bytes=8 * MIB, disk=tmp_path / "cache", disk_bytes=disk_bytes)
    store = gs.Store(site.url, layers=[cache], device="cuda", gds="require")
    assert read(store, cupy, payload).route == "cufile"
    os.truncate(next((tmp_path / "cache/files").iterdir()), 1)
    offsets, sizes = [4 * MIB, 1, MIB], np.array([MIB + 3, 10, 3 * MIB])
    assert store.read_ranges("f", offsets, sizes).tobytes() == packed(payload, offsets, sizes)
    without_disk = gs.Store(site.url, layers=[gs.layers.Cache(host_bytes=MIB)], gds="require")
    with pytest.raises(gs.GdsUnavailable, match="Give the cache a disk"):
        without_disk.read("f", device="cuda")


def test_a_disk_hit_falls_back_if_cufile_refuses(origin, cupy, working_cufile, simgpu):
    payload, store = origin.put("f", 8 * MIB), origin.store(origin.cache(), "cuda")
    store.read("f")
    for file in origin.files():
        drop_from_cache(file)
    simgpu.fail("cuFileHandleRegister", 5030, times=-1)
    with pytest.warns(RuntimeWarning, match="5030"):
        transfer = read(store, cupy, payload)
    assert (transfer.route, origin.read_bytes) == ("bounce", len(payload))


def test_the_device_tier_gives_way_when_the_gpu_is_full(origin, cupy, simgpu):
    empty_pool(cupy)
    payload, cache = origin.put("f", 4 * MIB), origin.cache("device")
    store = origin.store(cache, "cuda", gds="never")
    out = store.read("f")
    origin.put("g", 4 * MIB)
    cupy.get_default_memory_pool().free_all_blocks()
    simgpu.fail("cuMemAlloc", 2, times=3)  # CuPy itself tries so often.
    assert store.read("f").tobytes() == payload
    assert cache.stats().fetched_bytes == 8 * MIB
    simgpu.fail("cuMemAlloc", 2, times=-1)
    store.read_into("g", out)
    assert out.tobytes() == payload
    assert cache.stats().device.held_bytes < 4 * MIB


@pytest.mark.parametrize("reader", ["load", "open_array", "flow"])
def test_the_device_tier_gives_way_to_any_array_of_the_librarys(tmp_path, cupy, simgpu, reader):
    empty_pool(cupy)
    np.save(path := tmp_path / "a.npy", values := np.arange(MIB, dtype="u1"))
    lazy = gs.open_array(path, device="cuda")
    read = {
        "load": lambda: gs.load(path, device="cuda"),
        "open_array": lambda: lazy[:],
        "flow": lambda: gs.Flow.from_rows(lazy, rows=MIB).collect()[0],
    }[reader]
    with gs.TensorCache(device_bytes=8 * MIB) as cache:
        cache.put_many({str(i): values for i in range(4)})
        cupy.get_default_memory_pool().free_all_blocks()
        simgpu.fail("cuMemAlloc", 2, times=3)
        assert read().tobytes() == values.tobytes()
        assert 0 < cache.stats().device.held_bytes < 4 * MIB


def test_a_forked_child_does_without_the_device_tier(origin, cupy):
    origin.put("f", 100)
    code = """
        import os, sys, gds_store as gs
        store = gs.Store(sys.argv[1], layers=[gs.layers.Cache(device_bytes=1 << 20)])
        expected = store.read("f", device="cuda").tobytes()
        if os.fork() == 0:
            print(store.read("f", device="cpu").tobytes() == expected, flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code, origin.root) == "True"
