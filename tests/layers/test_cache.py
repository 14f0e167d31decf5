"""What the cache fetches, keeps and evicts."""

import multiprocessing
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gds_store as gs
from gds_store.cache.tiers import claims
from tests.layers.caching import used_bytes
from tests.support import MIB, Gate, example, noise, packed, python


@pytest.fixture(params=["device", "host", "disk"])
def tier(request):
    if request.param == "device":
        request.getfixturevalue("cupy")
    return request.param


def store_for(origin, cache, tier, **more):
    return origin.store(cache, device="cuda" if tier == "device" else "cpu", **more)


def test_only_missing_blocks_are_fetched(origin, tier):
    payload, cache = origin.put("f", 12 * MIB + 5), origin.cache(tier)
    store = store_for(origin, cache, tier)
    assert store.read("f", offset=3 * MIB - 1, size=2).tobytes() == payload[3 * MIB - 1 :][:2]
    assert origin.read_bytes == 2 * MIB
    for _ in range(2):
        assert store.read("f").tobytes() == payload
    stats = cache.stats()
    assert (origin.read_bytes, stats.fetched_bytes, stats.misses) == (len(payload),) * 2 + (13,)
    assert getattr(stats, tier).hit_bytes == 2 * MIB + len(payload)
    assert f"from the cache's {tier} tier" in store.explain("f").reason
    assert cache.stats() == stats


@pytest.mark.parametrize("budget", [MIB // 2, 3 * MIB, 64 * MIB])
def test_ranges_are_exact_whatever_is_held(origin, tier, budget):
    payload, cache = origin.put("f", 9 * MIB + 77), origin.cache(tier, budget)
    store, random = store_for(origin, cache, tier), np.random.default_rng(0)
    for count, longest in [(1, 3 * MIB), (3, 4 * MIB), (300, 5000), (2, 10), (4, 3 * MIB)]:
        sizes = random.integers(1, longest, count)
        offsets = random.integers(0, len(payload) - sizes)
        assert store.read_ranges("f", offsets, sizes).tobytes() == packed(payload, offsets, sizes)
        assert getattr(cache.stats(), tier).held_bytes <= budget


@pytest.mark.parametrize("step", [MIB // 4, 24 * MIB])
def test_a_long_scan_does_not_flush_what_is_hot(origin, tier, step):
    origin.put("hot", 5 * MIB), origin.put("long", 24 * MIB)
    store = store_for(origin, origin.cache(tier, 8 * MIB), tier)
    store.read("hot"), store.read("hot")
    for offset in range(0, 24 * MIB, step):
        store.read("long", offset=offset, size=step)
    origin.calls.clear()
    store.read("hot")
    assert origin.read_bytes == 0
    assert tier != "disk" or used_bytes(origin.disk) <= 8 * MIB


def test_what_is_newly_hot_replaces_what_was(origin, tier):
    store = store_for(origin, origin.cache(tier, 8 * MIB + MIB // 2), tier)
    for name in "ab":
        origin.put(name, 6 * MIB)
        for _ in range(6):
            origin.calls.clear()
            store.read(name)
    assert origin.read_bytes == 0


def epoch_hits(origin, store, names):
    origin.calls.clear()
    for name in names:
        store.read(name)
    return len(names) - origin.read_bytes // (MIB // 4)


@pytest.mark.parametrize("shuffled", [False, True])
def test_epochs_over_more_than_fits_hit_in_proportion(origin, tier, shuffled):
    """The tier has room for 15 files, and protects 12."""
    store, random = store_for(origin, origin.cache(tier, 4 * MIB), tier), np.random.default_rng(0)
    sets = [[f"{letter}{i}" for i in range(40)] for letter in "ab"]
    for name in (*sets[0], *sets[1]):
        origin.put(name, MIB // 4)
    for names in sets:  # The second takes over from the first.
        orders = [random.permutation(names).tolist() if shuffled else names for _ in range(7)]
        hits = [epoch_hits(origin, store, order) for order in orders]
        assert sum(hits[-2:]) >= 2 * 9, hits


def test_prefetch_gets_into_a_cache_that_is_full_of_what_was_hot(origin, tier):
    origin.put("old", 8 * MIB), origin.put("new", 6 * MIB)
    store = store_for(origin, cache := origin.cache(tier, 10 * MIB + MIB // 2), tier)
    store.read("old"), store.read("old")
    cache.prefetch(store, "new")
    origin.calls.clear()
    store.read("new")
    assert origin.read_bytes == 0


@pytest.mark.parametrize("reads", [1, 2])
def test_prefetch_does_not_push_out_what_it_has_of_the_file(origin, tier, reads):
    origin.put("other", 7 * MIB), origin.put("f", 6 * MIB)
    store = store_for(origin, cache := origin.cache(tier, 10 * MIB + MIB // 2), tier, threads=1)
    for path, offset in [("f", 5 * MIB), ("other", 0)] * reads:
        store.read(path, offset=offset)
    origin.calls.clear()
    cache.prefetch(store, "f")
    assert origin.read_bytes == 5 * MIB
    store.read("f")
    assert origin.read_bytes == 5 * MIB


def test_concurrent_misses_fetch_once(origin, tier):
    payload, store = origin.put("f", 5 * MIB), store_for(origin, origin.cache(tier), tier)
    origin.before_read = lambda: time.sleep(0.05)
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda at: store.read("f", offset=at).tobytes() == payload[at:], range(8))
        assert all(found)
    assert origin.read_bytes == len(payload)


def test_a_stuck_fetch_holds_up_no_other_for_ever(origin, monkeypatch):
    monkeypatch.setattr(claims, "STUCK_SECONDS", 0.05)
    payload, store = origin.put("f", 100), origin.store(origin.cache())
    gate = Gate()
    origin.before_read = lambda: gate.calls or gate(None)
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(store.read, "f")
        assert gate.reached.wait(30)
        assert store.read("f").tobytes() == payload
        gate.opened.set()
        assert stuck.result().tobytes() == payload


def test_what_is_kept_does_not_come_from_the_callers_memory(origin, tier):
    payload, store = origin.put("f", 2 * MIB), store_for(origin, origin.cache(tier), tier)
    scratch = store.read("f", size=0).__class__((MIB,), "u1")
    store.read_into("f", [scratch, scratch])
    assert store.read("f").tobytes() == payload


def test_a_disk_hit_rises_to_the_host(origin):
    payload = origin.put("f", 3 * MIB)
    origin.store(origin.cache()).read("f")
    store = origin.store(cache := origin.cache(host_bytes=8 * MIB))
    for tier in ("disk", "host"):
        assert f"{tier} tier" in store.read_into("f", out := bytearray(3 * MIB)).reason
        assert (out, getattr(cache.stats(), tier).hit_bytes) == (payload, 3 * MIB)
    cache.close()
    assert (cache.stats().host.held_bytes, origin.read_bytes) == (0, 3 * MIB)


def test_prefetch_warms_files_and_directories(origin, tier):
    payloads = {path: origin.put(path, 2 * MIB + 1) for path in ("a", "d/b", "d/e/c")}
    store = store_for(origin, cache := origin.cache(tier), tier)
    for _ in range(2):
        assert cache.prefetch(store, ["a", "d"]) == origin.read_bytes == 6 * MIB + 3
    assert getattr(cache.stats(), tier).hits == 0
    assert all(store.read(path).tobytes() == payload for path, payload in payloads.items())
    assert getattr(cache.stats(), tier).hit_bytes == origin.read_bytes == 6 * MIB + 3
    with pytest.raises(gs.NotFound, match="prefetch 'missing'"):
        cache.prefetch(store, "missing")
    with pytest.raises(ValueError, match="does not have this cache"):
        origin.cache(tier).prefetch(store, "a")


def test_prefetch_does_not_count_what_no_tier_can_take(origin, tier):
    origin.put("large", 2 * MIB), origin.put("small", 10)
    cache = origin.cache(tier, MIB // 2)
    assert cache.prefetch(store_for(origin, cache, tier), "") == origin.read_bytes == 10


@pytest.mark.parametrize("order", ["default", "inside", "outside"])
def test_misses_are_retried_wherever_the_retry_sits(site, tmp_path, order):
    (tmp_path / "f").write_bytes(payload := noise(2 * MIB))
    cache, retry = gs.layers.Cache(host_bytes=8 * MIB), gs.layers.Retry(attempts=2)
    layers = {"default": [cache], "inside": [retry, cache], "outside": [cache, retry]}[order]
    site.fault = lambda request, answer: None if len(site.requests) == 2 else answer(request)
    assert gs.Store(site.url, layers=layers).read("f").tobytes() == payload
    assert (len(site.requests), cache.stats().fetched_bytes) == (3, len(payload))


def test_a_pickled_store_shares_the_disk_and_its_layers_share_a_cache(origin):
    payload, cache = origin.put("f", MIB), origin.cache(host_bytes=4 * MIB)
    store = gs.Store(origin.root, layers=[cache])
    store.read("f")
    other, copied = pickle.loads(pickle.dumps((store, cache)))
    assert other.read("f").tobytes() == payload
    assert (copied.stats().disk.hits, copied.stats().misses) == (1, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_fetch_reads_and_fills_the_cache(origin):
    payloads = {name: origin.put(name, 2 * MIB, seed) for seed, name in enumerate("abc")}
    store, gate, parent = origin.store(origin.cache(host_bytes=MIB)), Gate(), os.getpid()
    store.read("a")
    origin.before_read = lambda: os.getpid() != parent or gate(None)

    def work():
        assert all(store.read(name).tobytes() == payload for name, payload in payloads.items())

    with ThreadPoolExecutor(1) as pool:
        fetching = pool.submit(store.read, "b")
        assert gate.reached.wait(30)
        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        gate.opened.set()
        child.join(30)
        assert (child.exitcode, fetching.result().tobytes()) == (0, payloads["b"])
    work()
    assert origin.read_bytes == 4 * MIB


def test_sqlite_is_loaded_only_for_a_disk():
    code = """
        import sys, gds_store as gs
        gs.layers.Cache(host_bytes=1), gs.TensorCache(host_bytes=1)
        print("sqlite3" in sys.modules)
    """
    assert python(code) == "False"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"ttl_seconds": -1}, ValueError),
        ({"ttl_seconds": float("nan")}, ValueError),
        ({"ttl_seconds": "60"}, TypeError),
        ({"device_bytes": "1G"}, TypeError),
        ({"disk": "folder"}, ValueError),
    ],
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        gs.layers.Cache(**options)


def test_the_second_epoch_example(s3, tmp_path):
    for i in range(3):
        s3.put(f"shards/{i}", noise(MIB, i))
    options = [f"{name}={value}" for name, value in s3.options.items()]
    first, second = example("second_epoch.py", s3.url, tmp_path, *options).splitlines()
    assert f"fetched {3 * MIB} bytes" in first
    assert "fetched 0 bytes" in second
