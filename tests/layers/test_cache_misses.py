"""How a miss is fetched: in large batches, side by side, and within its staging."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gds_store as gs
from gds_store.cache.tiers import claims
from tests.support import MIB, noise, packed

# Four batches of 8 MiB at a time.
BATCHED = {"staging_bytes": 32 * MIB, "threads": 4}


def reads(origin):
    return [call.nbytes for call in origin.calls if call.operation == "read"]


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_the_origin_gets_all_missing_blocks_in_one_plan(origin, tier):
    payload, metrics = origin.put("f", 24 * MIB), gs.layers.Metrics()
    store = gs.Store(origin.root, layers=[origin, origin.cache(tier), metrics], device="cpu")
    offsets = np.arange(0, 24 * MIB, 2 * MIB)
    assert store.read_ranges("f", offsets, 10).tobytes() == packed(payload, offsets, [10] * 12)
    assert store.read("f").tobytes() == payload
    assert reads(origin) == [12 * MIB, 12 * MIB]
    assert metrics.snapshot()["read"].nbytes == 120 + len(payload)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("tiers", [["host"], ["disk"], ["disk", "host"], ["disk", "device"]])
def test_batches_give_exact_bytes_through_one_cache_or_two(origin, request, tiers, device):
    if device == "cuda":
        request.getfixturevalue("cupy")
    payload, metrics = origin.put("f", 27 * MIB + 5), gs.layers.Metrics()
    layers = [origin, *map(origin.cache, tiers), metrics]
    store = gs.Store(origin.root, layers=layers, device=device, **BATCHED)
    store.read("f", offset=9 * MIB, size=MIB)
    assert store.read("f", offset=7).tobytes() == payload[7:]
    assert store.read("f").tobytes() == payload
    assert origin.read_bytes == len(payload)
    # The device tier is filled with whole blocks, and those are what is counted.
    rounding = 7 if (tiers[-1], device) == ("device", "cuda") else 0
    assert metrics.snapshot()["read"].nbytes == MIB + 2 * len(payload) - 7 + rounding


def test_batches_are_fetched_side_by_side(origin):
    payload, all_there = origin.put("f", 32 * MIB), threading.Barrier(4, timeout=30)
    origin.before_read = all_there.wait
    assert origin.store(origin.cache("host"), **BATCHED).read("f").tobytes() == payload
    assert reads(origin) == [8 * MIB] * 4


@pytest.mark.parametrize(("tier", "into"), [("disk", False), ("host", True)])
def test_staging_does_not_limit_what_a_server_is_asked_for_at_once(
    origin, site, tmp_path, tier, into
):
    (tmp_path / "f").write_bytes(payload := noise(48 * MIB))
    origin.before_read = threading.Barrier(6, timeout=30).wait
    layers, out = [origin, origin.cache(tier, 128 * MIB)], bytearray(len(payload))
    store = gs.Store(site.url, layers=layers, device="cpu", staging_bytes=8 * MIB)
    if into:
        store.read_into("f", out)
    assert (out if into else store.read("f").tobytes()) == payload
    assert reads(origin) == [8 * MIB] * 6


def test_blocks_that_were_fetched_in_place_are_kept_by_both_tiers(origin, monkeypatch):
    monkeypatch.delattr("gds_store.memory.host.copy")
    payload, cache = origin.put("f", 11 * MIB + 5), origin.cache(host_bytes=64 * MIB)
    store, out = origin.store(cache), bytearray(len(payload) - 3)
    store.read_into("f", out, offset=3)
    assert (out, store.read("f").tobytes()) == (payload[3:], payload)
    assert origin.store(origin.cache()).read("f").tobytes() == payload
    assert origin.read_bytes == cache.stats().host.hit_bytes == len(payload)


def test_concurrent_misses_share_the_staging(origin, monkeypatch):
    payloads = {str(n): origin.put(str(n), 4 * MIB, n) for n in range(6)}
    store, held = origin.store(origin.cache("disk"), staging_bytes=8 * MIB), []
    waiting, wait_until = threading.Event(), claims.wait_until
    monkeypatch.setattr(
        claims, "wait_until", lambda done, limit: wait_until(lambda: done() or waiting.set(), limit)
    )

    def before_read():
        assert waiting.wait(30)
        held.append(sum(nbytes for _, nbytes in list(claims._staging().values())))

    def read(name):
        store.read_into(name, out := bytearray(4 * MIB))
        return out

    origin.before_read = before_read
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(read, payloads)) == list(payloads.values())
    assert max(held) == 8 * MIB


def test_a_failed_batch_leaves_nothing_claimed(origin):
    payload, store = origin.put("f", 32 * MIB), origin.store(origin.cache(), **BATCHED)
    origin.before_read = lambda: len(reads(origin)) < 3 or 1 / 0
    with pytest.raises(ZeroDivisionError):
        store.read_into("f", bytearray(len(payload)))
    assert (claims._holders(), claims._staging()) == ({}, {})
    origin.before_read = lambda: None
    assert store.read("f").tobytes() == payload


def test_a_retry_outside_the_cache_covers_a_prefetch(origin, monkeypatch):
    monkeypatch.setattr("gds_store.services.retry._sleep", lambda seconds: None)
    (origin.root / "f").write_bytes(noise(100))
    cache, faults = origin.cache("host"), [ConnectionError()]

    def before_read():
        if faults:
            raise faults.pop()

    origin.before_read = before_read
    store = gs.Store(origin.root, layers=[origin, cache, gs.layers.Retry()])
    assert (cache.prefetch(store, "f"), reads(origin)) == (100, [100, 100])
