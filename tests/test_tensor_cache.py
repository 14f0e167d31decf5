"""TensorCache gives back exactly what was last put, or nothing."""

import errno
import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gds_store as gs
from gds_store.cache.arrays import copies
from tests.layers.caching import empty_pool
from tests.shim import WRITES, intercepted
from tests.support import MIB, example, optional, python


def filled(value, nbytes=MIB):
    return np.full(nbytes, value, "u1")


def on_disk(folder, **more):
    return gs.TensorCache(**{"disk": folder / "cache", "disk_bytes": 32 * MIB} | more)


@pytest.fixture(params=["device", "host", "disk"])
def tier(request):
    return request.param


@pytest.fixture
def cache(request, tier, tmp_path):
    if tier == "device":
        request.getfixturevalue("cupy")
    made = on_disk(tmp_path) if tier == "disk" else gs.TensorCache(**{f"{tier}_bytes": 32 * MIB})
    with made:
        yield made


def test_dtype_shape_and_values_are_kept(cache, tier):
    arrays = [
        np.arange(24, dtype="f4").reshape(2, 3, 4),
        np.arange(24, dtype=">i4").reshape(4, 6).T,
        np.array([1, -2], ml_dtypes.bfloat16),
        np.array([(1, 2.5)], [("a", "i1"), ("b", "f8")]),
        np.array(["2026-01-01"], "M8[D]"),
        np.array(7.5),
        np.empty((0, 3), "i2"),
        np.arange(3 * MIB + 1, dtype="u1"),
    ]
    cache.put_many({str(i): array for i, array in enumerate(arrays)})
    *found, missing = cache.get_many(map(str, range(len(arrays) + 1)))
    for got, array in zip(found, arrays, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())
    stats = cache.stats()
    assert (missing, stats.misses) == (None, 1)
    assert getattr(stats, tier)[:2] == (len(arrays), sum(array.nbytes for array in arrays))


def test_put_copies_and_get_gives_memory_of_the_callers(cache):
    cache.put("k", array := filled(1))
    array[:] = 2
    cache.get("k")[:] = 3
    assert (cache.get("k") == 1).all()


def test_any_text_is_a_key(cache):
    long = "x" * 2 * MIB
    keys = ["", "\0", "a\0", "a", "\ud800", "\ud83d\ude00", "😀", "../x", "'", long, long + "y"]
    cache.put_many({key: np.array(i) for i, key in enumerate(keys)})
    assert list(map(int, cache.get_many(keys))) == list(range(len(keys)))


def test_out_is_filled_or_refused(cache):
    cache.put_many({"a": np.ones((2, 3), "f4"), "b": np.full((2, 3), 2, "f4")})
    rows = np.zeros((3, 2, 3), "f4")
    assert [row is None for row in cache.get_many(["b", "c", "a"], out=rows)] == [0, 1, 0]
    assert rows[:, 1, 2].tolist() == [2, 0, 1]
    assert cache.get("a", out=(raw := bytearray(24))) is raw
    assert raw == np.ones(6, "f4").tobytes()
    for wrong in (np.zeros((3, 2), "f4"), np.zeros((2, 3), "i4"), bytearray(23)):
        with pytest.raises(ValueError, match=r"but the array is float32\[2, 3\]"):
            cache.get("a", out=wrong)


def test_pytorch_and_jax_arrays_come_back_as_such(cache):
    torch, jnp = optional("torch"), optional("jax.numpy")
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T.requires_grad_()
    cache.put_many({"torch": tensor, "jax": (array := jnp.arange(4, dtype="bfloat16"))})
    assert cache.get("torch").dtype == torch.bfloat16
    assert torch.equal(cache.get("torch"), tensor)
    assert torch.equal(cache.get("torch", out=torch.empty(3, 2, dtype=torch.bfloat16)), tensor)
    got = cache.get("jax")
    assert (type(got), got.dtype, got.tolist()) == (type(array), array.dtype, [0, 1, 2, 3])


def test_device_arrays_return_to_their_gpu(cache, cupy, two_gpus):
    values = np.arange(1000, dtype="f4")
    with cupy.cuda.Device(1):
        cache.put("k", cupy.asarray(values))
    assert cache.get("k").device.id == 1
    assert cache.get("k", device="cuda:0").device.id == 0
    assert (cache.get("k", out=cupy.empty(1000, "f4")).get() == values).all()
    assert (cache.get("k", device="cpu") == values).all()


def test_an_old_value_never_returns(cache):
    cache.put_many({"replaced": filled(1), "deleted": filled(1), "outgrown": filled(1)})
    cache.put("replaced", filled(2, 10))
    cache.put("outgrown", filled(2, 33 * MIB))
    cache.delete("deleted")
    cache.delete("never there")
    assert cache.get("replaced").tolist() == [2] * 10
    assert cache.get_many(["deleted", "outgrown"]) == [None, None]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda c: c.put(1, filled(1)), TypeError, "must be a str"),
        (lambda c: c.put_many({"k": filled(1), "l": [1]}), TypeError, "not an array"),
        (lambda c: c.put("k", np.array([None])), TypeError, "plain bytes"),
        (lambda c: c.put("k", np.ma.array([1], mask=[1])), TypeError, "lose its mask"),
        (lambda c: c.put_many([("k", filled(1))]), TypeError, "mapping"),
        (lambda c: c.get_many("k"), TypeError, "not one key"),
        (lambda c: c.get_many(["k"], out=[]), ValueError, "0 arrays, for 1 keys"),
        (lambda c: c.get_many(["k"], out={"k": filled(1)}), TypeError, "each, not dict"),
        (lambda c: c.get_many(["k"], out=map(filled, [1])), TypeError, "each, not map"),
        (lambda c: c.get("k", device="gpu"), ValueError, "device must be"),
        (lambda c: c.get("k", out=filled(1), device="cpu"), ValueError, "either"),
        (lambda c: gs.TensorCache(host_bytes=-1), ValueError, "host_bytes"),
        (lambda c: gs.TensorCache(host_bytes=1e9), TypeError, "host_bytes"),
        (lambda c: gs.TensorCache(disk_bytes=1), ValueError, "both disk"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, words):
    cache = gs.TensorCache(host_bytes=4 * MIB)
    with pytest.raises(error, match=words):
        call(cache)
    assert cache.stats().host.held_bytes == 0


def test_arrays_sink_to_the_host_and_rise_again(cupy):
    cache = gs.TensorCache(device_bytes=2 * MIB, host_bytes=4 * MIB)
    cache.put_many({str(i): cupy.asarray(filled(i)) for i in reversed(range(5))})
    assert [tier.held_bytes for tier in cache.stats()[:2]] == [2 * MIB, 3 * MIB]
    for _ in range(2):
        assert (cache.get("0").get() == 0).all()
    assert [tier.hits for tier in cache.stats()[:2]] == [1, 1]
    assert [int(x.get()[-1]) for x in cache.get_many(list("01234"))] == [*range(5)]


def test_the_device_tier_keeps_its_budget_and_gives_way(cupy, simgpu):
    empty_pool(cupy)
    cache = gs.TensorCache(device_bytes=8 * MIB, host_bytes=64 * MIB)
    array = cupy.asarray(filled(5, 3 * MIB))
    before = simgpu.live_bytes()
    for i in range(30):
        cache.put(str(i), array[: (i * 400_009) % len(array)])
        assert simgpu.live_bytes() - before <= 8 * MIB
    held = cache.stats().device.held_bytes
    cupy.get_default_memory_pool().free_all_blocks()
    simgpu.fail("cuMemAlloc", 2, times=-1)
    cache.put("late", array)
    # In the default pool, an earlier test's array may leave the rest of a large block free.
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc), pytest.raises(MemoryError):
        cache.get("late")
    assert (held > 0, cache.stats().device.held_bytes) == (True, 0)
    simgpu.reset()
    assert simgpu.live_bytes() <= before
    assert (cache.get("late", device="cpu") == 5).all()
    assert len(cache.get("29")) == (29 * 400_009) % len(array)


def test_a_full_device_tier_neither_runs_nor_needs_the_collector(cupy, simgpu, monkeypatch):
    """A pass takes a quarter of a second once PyTorch and JAX are imported."""
    empty_pool(cupy)
    cache, array = gs.TensorCache(device_bytes=8 * MIB), cupy.asarray(filled(5, 3 * MIB))
    before, passes = simgpu.live_bytes(), []
    monkeypatch.setattr(gc, "collect", lambda: passes.append(1))
    for i in range(1, 30):
        cache.put(str(i), array[: (nbytes := (i * 400_009) % len(array))])
        assert cache.get(str(i), device="cpu").tobytes() == b"\5" * nbytes
        assert 0 < simgpu.live_bytes() - before <= 8 * MIB
    simgpu.fail("cuMemAlloc", 2, times=-1)
    cache.put("on a full GPU", array)
    assert not passes
    del cache
    assert simgpu.live_bytes() <= before


def test_mixed_sizes_fill_the_device_tier_and_a_cycle_gives_it_all_back(cupy, simgpu):
    empty_pool(cupy)
    cycle, array = [gs.TensorCache(device_bytes=16 * MIB)], cupy.asarray(filled(5))
    cycle.append(cycle)
    before, held = simgpu.live_bytes(), []
    for i, nbytes in enumerate(np.random.default_rng(0).integers(1, 3 * MIB // 4, 500)):
        cycle[0].put(str(i), array[:nbytes])
        held.append(cycle[0].stats().device.held_bytes)
    assert np.mean(held[100:]) > 13 * MIB
    del cycle
    gc.collect()
    assert simgpu.live_bytes() <= before


def test_a_block_that_outlives_its_cache_is_given_back_whole(cupy, simgpu):
    empty_pool(cupy)
    cache, array = gs.TensorCache(device_bytes=16 * MIB), cupy.asarray(filled(5, 8 * MIB))
    before = simgpu.live_bytes()
    for key, nbytes in [("large", 8 * MIB), ("large", 600_000), ("cut from it", MIB)]:
        cache.put(key, array[:nbytes])
    with pytest.raises(ValueError, match="out is") as caught:  # Its traceback holds the block.
        cache.get("cut from it", out=np.empty(3, "u1"))
    cache.close()
    del cache, caught
    gc.collect()
    assert simgpu.live_bytes() <= before


def test_the_device_budget_holds_whatever_limit_cupy_is_given(cupy):
    code = """
        import cupy, numpy, gds_store as gs
        cache, array = gs.TensorCache(device_bytes=8 << 20), cupy.asarray(numpy.ones(1 << 20, "u1"))
        cache.put_many(dict.fromkeys("abcdefghij", array))
        print(cache.stats().device.held_bytes)
    """
    assert python(code, CUPY_GPU_MEMORY_LIMIT=str(2 * MIB)) == str(8 * MIB)


def test_two_gpus_share_the_device_budget(cupy, two_gpus, simgpu):
    empty_pool(cupy)
    cache, first = gs.TensorCache(device_bytes=8 * MIB), cupy.asarray(filled(1))
    with cupy.cuda.Device(1):
        second = cupy.asarray(filled(2))
    before = simgpu.live_bytes()
    for i, array in enumerate([first] * 8 + [second] * 20):
        cache.put(str(i), array)
        assert simgpu.live_bytes() - before <= 8 * MIB
    assert cache.stats().device.held_bytes == 8 * MIB
    assert (cache.get("27", device="cpu") == 2).all()


@pytest.mark.parametrize("home", ["device", "host"])
def test_many_arrays_are_copied_before_one_wait(cupy, monkeypatch, home):
    cache, keys = gs.TensorCache(device_bytes=8 * MIB, host_bytes=8 * MIB), list("abcdefgh")
    values, batches = np.arange(8000, dtype="f4").reshape(8, -1), []
    arrays = cupy.asarray(values) if home == "device" else values
    for name, copy in (("copy", copies.copy), ("copy_parts", copies.copy_parts)):
        monkeypatch.setattr(copies, name, lambda *given, copy=copy: batches.append(copy(*given)))
    cache.put_many(dict(zip(keys, arrays, strict=True)))
    cache.get_many(keys, out=(out := cupy.empty(values.shape, "f4")))
    assert (out.get() == values).all()
    assert len(batches) == 2
    assert cache.stats().host.held_bytes == 0


def test_the_host_tier_keeps_its_budget_as_sizes_change():
    code = """
        import os, numpy as np, gds_store as gs

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        cache, values = gs.TensorCache(host_bytes=64 << 20), np.ones(3 << 20, "u1")
        before = resident()
        for nbytes in (1 << 20, 3 << 20):
            for i in range(80):
                cache.put(f"{nbytes} {i}", values[:nbytes])
        print((resident() - before) >> 20)
    """
    assert 60 <= int(python(code)) <= 68


def test_tiny_entries_keep_the_budgets(tmp_path):
    cache = gs.TensorCache(host_bytes=MIB)
    tracemalloc.start()
    for i in range(3000):
        cache.put(f"{i:60}", np.zeros(1, "u1"))
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert MIB // 4 < taken <= MIB
    on_disk(tmp_path, disk_bytes=MIB).put_many({str(i): b"x" for i in range(1000)})
    assert MIB // 2 < sum(path.stat().st_blocks * 512 for path in tmp_path.rglob("*")) <= MIB


def test_another_process_replaces_and_deletes_what_memory_holds(tmp_path):
    cache = on_disk(tmp_path, host_bytes=8 * MIB)
    cache.put_many({"kept": filled(1), "replaced": filled(1), "deleted": filled(1)})
    code = """
        import pickle, sys
        cache = pickle.loads(bytes.fromhex(sys.argv[1]))
        cache.put("replaced", cache.get("kept") + 1)
        cache.delete("deleted")
    """
    python(code, pickle.dumps(cache).hex())
    kept, replaced, deleted = cache.get_many(["kept", "replaced", "deleted"])
    assert (set(kept), set(replaced), deleted) == ({1}, {2}, None)
    assert (cache.stats().host.hits, cache.stats().disk.hits) == (1, 1)


@pytest.mark.parametrize("change", ["delete", "put"])
def test_an_array_too_large_for_the_disk_is_still_changed_by_others(tmp_path, change):
    ours, theirs = (on_disk(tmp_path, host_bytes=16 * MIB, disk_bytes=MIB) for _ in range(2))
    ours.put("k", filled(1, 2 * MIB))
    assert theirs.get("k") is None
    assert (ours.get("k") == 1).all()
    theirs.delete("k") if change == "delete" else theirs.put("k", filled(2, 2 * MIB))
    assert ours.get("k") is None


def test_few_descriptors_lose_no_array(tmp_path):
    code = """
        import resource, sys, numpy as np, gds_store as gs
        cache = gs.TensorCache(disk=sys.argv[1], disk_bytes=1 << 26)
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
        cache.put_many(arrays := {str(i): np.array(i) for i in range(100)})
        print(sum(cache.get_many(arrays)))
    """
    assert python(code, tmp_path) == str(sum(range(100)))


def put_on_a_full_disk(folder):
    cache = on_disk(Path(folder), host_bytes=8 * MIB)
    cache.put("k", filled(1))
    with intercepted(WRITES, lambda fd: errno.ENOSPC):
        cache.put("k", filled(2))
    assert cache.get("k") is None


def test_a_full_disk_leaves_no_old_value(tmp_path, shimmed):
    shimmed(put_on_a_full_disk, tmp_path)
    assert on_disk(tmp_path).get("k") is None


@pytest.mark.parametrize("disk", [False, True])
def test_threads_see_their_own_last_put(tmp_path, cupy, disk):
    budgets = {"device_bytes": 20_000, "host_bytes": 40_000}
    cache = on_disk(tmp_path, **budgets) if disk else gs.TensorCache(**budgets)

    def work(thread):
        hits = 0
        for step in range(40):
            cache.put(f"{thread}-{step % 3}", cupy.asarray(filled(step, 4096)))
            for earlier in range(max(step - 2, 0), step + 1):
                if (got := cache.get(f"{thread}-{earlier % 3}")) is not None:
                    assert (got.get() == earlier).all()
                    hits += 1
        return hits

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_the_attention_example(tmp_path):
    assert example("attention_offload.py", tmp_path) == "8 layers from memory, 8 from disk, 0 lost"


def test_a_smaller_budget_is_met_and_still_usable(tmp_path):
    on_disk(tmp_path).put_many({str(n): filled(1, 8) for n in range(3000)})
    small = on_disk(tmp_path, disk_bytes=200_000)
    small.put("new", filled(2, 8))
    assert small.stats().disk.held_bytes < 200_000
    assert small.get("new").tolist() == [2] * 8
