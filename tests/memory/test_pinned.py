"""No large copy uses pageable memory, and what is pinned stays within its bounds."""

import gc
import os

import numpy as np
import pytest

import gds_store as gs
from gds_store.memory import pinned, rings
from tests.campaign import holdings
from tests.memory.jobs import JOBS, VALUES, check
from tests.support import MIB, noise, python


@pytest.mark.parametrize("name", JOBS)
def test_nothing_is_copied_from_or_to_pageable_memory(simgpu, cupy, tmp_path, name):
    work = JOBS[name](gs.Store(tmp_path, gds="never"), cupy.asarray(VALUES))
    pageable, moved = simgpu.pageable_bytes(), simgpu.link_bytes()
    arrays = work()
    assert simgpu.pageable_bytes() == pageable
    assert simgpu.link_bytes() >= moved + VALUES.nbytes
    check(arrays)


def test_copies_that_no_file_takes_part_in_stay_within_staging_bytes(simgpu, tmp_path):
    code = """
        import sys, simgpu, gds_store as gs
        from tests.memory.jobs import JOBS, VALUES
        gs.system.cores = lambda: 16
        store = gs.Store(sys.argv[1], gds="never", staging_bytes=12 << 20)
        on_gpu = store.write("raw", VALUES) and store.read("raw").view("f4").reshape(VALUES.shape)
        for name in sys.argv[2:]:
            JOBS[name](store, on_gpu)()
        print(simgpu.live_bytes(pinned=True))
    """
    names = "save_in_the_background", "cast", "parquet", "map_gpu_of_small_items"
    assert 0 < int(python(code, tmp_path, *names)) <= 12 * MIB


@pytest.mark.parametrize("nbytes", [100, 40 * MIB])
def test_a_cache_serves_another_gpu(two_gpus, cupy, nbytes):
    with gs.TensorCache(device_bytes=64 * MIB) as cache:
        cache.put("a", cupy.asarray(np.frombuffer(payload := noise(nbytes), "u1")))
        found = cache.get("a", device="cuda:1")
        assert (found.device.id, found.tobytes()) == (1, payload)


def slab_bytes(simgpu):
    return simgpu.live_bytes(pinned=True) - holdings.ring_bytes()


def test_a_large_host_tier_needs_no_ring_and_few_registrations(simgpu, cupy):
    rows = cupy.asarray(VALUES).reshape(48, -1)
    out, keys = cupy.empty_like(rows), list(map(str, range(48)))
    with rings.using(rings.DEFAULTS), gs.TensorCache(host_bytes=64 * MIB) as cache:
        before, calls = slab_bytes(simgpu), simgpu.count("cuMemHostRegister")
        for _ in range(8):
            cache.put_many(dict(zip(keys, rows, strict=True)))
        cache.get_many(keys, out=out)
        assert (simgpu.count("cuMemHostRegister") - calls, holdings.ring_bytes()) == (1, 0)
        cache.close()
        assert slab_bytes(simgpu) == before
    check([out])


def test_a_tier_that_no_gpu_uses_pins_nothing(simgpu, cupy):
    cache, before = gs.TensorCache(host_bytes=64 * MIB), simgpu.count("cuMemHostRegister")
    cache.put("a", VALUES)
    check([cache.get("a")])
    assert simgpu.count("cuMemHostRegister") == before


def pageable_bytes(tier):
    return sum(len(b.view) for b in (tier._probation | tier._protected).values() if not b.slab)


def test_gaps_in_the_slabs_count_against_the_budget(simgpu, cupy):
    gc.collect()
    rng, source = np.random.default_rng(0), np.frombuffer(noise(50 * MIB), "u1")
    on_gpu, before, spans = cupy.asarray(source), slab_bytes(simgpu), {}
    with gs.TensorCache(host_bytes=96 * MIB) as cache:
        for n in range(200):
            nbytes = int(rng.choice([70_000, MIB + 1, 5 * MIB, 40 * MIB], p=[0.4, 0.3, 0.25, 0.05]))
            spans[str(n)] = span = slice(n, n + nbytes)
            cache.put(str(n), (on_gpu if n < 150 else source)[span])
            check_one = str(rng.integers(max(n - 20, 0), n + 1))
            if (found := cache.get(check_one, device="cpu")) is not None:
                assert np.array_equal(found, source[spans[check_one]])
            held = slab_bytes(simgpu) - before + pageable_bytes(cache._local.tiers.host)
            assert held <= 96 * MIB + 2 * pinned.SLAB_BYTES
            assert cache.get(str(n), device="cpu") is not None
    assert (slab_bytes(simgpu), simgpu.stale_copies()) == (before, 0)


def test_a_tier_that_cannot_pin_goes_on_through_the_ring(simgpu, cupy):
    on_gpu, cache = cupy.asarray(VALUES), gs.TensorCache(host_bytes=64 * MIB)
    simgpu.fail("cuMemHostRegister", 2)
    cache.put("a", on_gpu)
    check([cache.get("a")])


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_misses_what_is_pinned_and_keeps_the_rest(cupy):
    cache = gs.TensorCache(host_bytes=64 * MIB)
    cache.put_many({"pinned": cupy.asarray(VALUES), "plain": VALUES})
    if not (child := os.fork()):
        try:
            assert cache.get("pinned", device="cpu") is None
            cache.put("new", VALUES)
            check(cache.get_many(["plain", "new"]))
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    check([cache.get("pinned")])


@pytest.mark.parametrize("tier", ["host_bytes", "device_bytes"])
def test_a_put_of_another_size_evicts_little_more_than_it_needs(cupy, tier):
    block, keys = cupy.empty(MIB, "u1"), list(map(str, range(256)))
    with gs.TensorCache(**{tier: 256 * MIB}) as cache:
        cache.put_many(dict.fromkeys(keys, block))
        for key in np.random.default_rng(0).permutation(keys).tolist():
            cache.get(key, out=block)
        cache.put("large", cupy.empty(40 * MIB, "u1"))
        assert cache.get("large") is not None
        assert sum(cache.get(key, out=block) is not None for key in keys) >= 256 - 41


def test_a_few_hot_entries_do_not_keep_their_slabs_from_larger_ones(cupy):
    small, large = cupy.asarray(VALUES[:256]), cupy.asarray(VALUES)
    with gs.TensorCache(host_bytes=256 * MIB) as cache:
        cache.put_many({f"s{n}": small for n in range(250)})
        cache.get_many(hot := [f"s{n}" for n in range(0, 250, 8)])
        cache.put_many(larges := {f"l{n}": large for n in range(12)})
        check(cache.get_many(larges))
        assert {found.tobytes() for found in cache.get_many(hot)} == {VALUES[:256].tobytes()}


def test_ctrl_c_loses_no_part_of_a_slab(simgpu, cupy, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    on_gpu, before = cupy.asarray(VALUES), slab_bytes(simgpu)
    with gs.TensorCache(host_bytes=64 * MIB) as cache:
        for _ in range(10):
            cache.put("a", on_gpu)
            cache.put("b", on_gpu)
            cache.delete("a")
            with monkeypatch.context() as patch:
                patch.setattr(pinned.PinnedPool, "_lend", interrupted)
                with pytest.raises(KeyboardInterrupt):
                    cache.put("a", on_gpu)
        check([cache.get("b")])
        assert slab_bytes(simgpu) - before <= 2 * pinned.SLAB_BYTES


def test_a_small_entry_does_not_send_the_pinned_ones_through_the_ring(cupy):
    with rings.using(rings.DEFAULTS), gs.TensorCache(host_bytes=1 << 30) as cache:
        cache.put_many({"large": cupy.asarray(VALUES), "small": cupy.asarray(VALUES[0])})
        check(cache.get_many(["large", "small"])[:1])
        assert holdings.ring_bytes() <= MIB
