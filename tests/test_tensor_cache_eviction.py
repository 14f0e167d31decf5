"""What a TensorCache keeps: the live conversations, and whatever is pinned."""

import os
import random
import sqlite3
from collections import OrderedDict
from contextlib import closing

import numpy as np
import pytest

import gds_store as gs
from gds_store.cache.tiers import index
from gds_store.cli.cache import app
from tests.layers.caching import Origin, used_bytes
from tests.support import MIB, python

BLOCK = np.zeros(12 << 10, "u1")


def named(prefix, count):
    return [f"{prefix}/{number}" for number in range(count)]


def fill(cache, keys):
    cache.put_many(dict.fromkeys(keys, BLOCK))


def on_disk(folder, **more):
    return gs.TensorCache(disk=folder / "cache", disk_bytes=MIB, **more)


@pytest.fixture(params=["device", "host", "disk"])
def cache(request, tmp_path):
    """It has room for about 60 blocks."""
    if request.param == "device":
        request.getfixturevalue("cupy")
    budget = {f"{request.param}_bytes": MIB * 7 // 8}
    with on_disk(tmp_path) if request.param == "disk" else gs.TensorCache(**budget) as made:
        yield made


def capacity_of(cache):
    for first in range(0, 96, 8):
        fill(cache, named(first, 8))
    capacity = len(cache.keys())
    cache.clear()
    return capacity


def waves(dice):
    for wave in range(4):
        lengths = [dice.randrange(4, 9) for _ in range(4)]
        for turn in range(3):
            for chat, length in enumerate(lengths):
                yield named(f"{wave}/{chat}", length + 2 * turn)


def chats(dice, choose, prompt=lambda chat: []):
    lengths = {}
    for step in range(48):
        chat = choose(step)
        lengths[chat] = min(lengths.get(chat, 3) + dice.randrange(1, 3), 14)
        yield prompt(chat) + named(chat, lengths[chat])


def system_prompts(dice):
    return chats(dice, lambda n: n // 4 + dice.randrange(6), lambda c: named(f"system {c % 2}", 6))


def idle_returns(dice):
    return chats(dice, lambda n: n // 4 - dice.choice([0, 0, 1, dice.randrange(10)]))


def zipf(dice):
    return chats(dice, lambda n: dice.choices(range(30), [1 / r for r in range(1, 31)])[0])


def reused_by_lru(trace, capacity):
    held, reused = OrderedDict(), 0
    for keys in trace:
        reused += [*(key in held for key in keys), False].index(False)
        for key in sorted(keys, key=lambda key: key not in held):
            held[key] = held.pop(key, None)
        while len(held) > capacity:
            held.popitem(last=False)
    return reused


def reused_by(cache, trace):
    reused = 0
    for keys in trace:
        hits = [found is not None for found in cache.get_many(keys, device="cpu")]
        fill(cache, [key for key, hit in zip(keys, hits, strict=True) if not hit])
        reused += [*hits, False].index(False)
    return reused


@pytest.mark.parametrize("shape", [waves, system_prompts, idle_returns, zipf])
def test_chats_reuse_at_least_what_lru_would(cache, shape):
    capacity, trace = capacity_of(cache), list(shape(random.Random(shape.__name__)))
    assert len({key for keys in trace for key in keys}) > 1.5 * capacity
    assert reused_by(cache, trace) >= reused_by_lru(trace, capacity) > 0


@pytest.mark.parametrize("read", [False, True])
def test_a_prefix_loses_its_tail_first(cache, read):
    capacity, prefix = capacity_of(cache), named("prefix", 20)
    fill(cache, prefix[::-1] if read else prefix)
    if read:
        cache.get_many(prefix, device="cpu")
    fill(cache, named("other", capacity - 5))
    assert cache.contains_many(prefix) == [True] * 5 + [False] * 15


def test_of_a_prefix_that_is_too_long_the_head_is_kept(cache):
    capacity, prefix = capacity_of(cache), named("prefix", 600)
    fill(cache, prefix)
    assert cache.contains_many(prefix).index(False) >= capacity - 2


def test_hits_in_memory_keep_the_files_and_write_once(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_GATHER_SECONDS", 1000)
    cache, hot = on_disk(tmp_path, host_bytes=8 * MIB), named("hot", 10)
    fill(cache, hot), cache.get_many(hot)
    for number in range(8):
        fill(cache, named(number, 20))
        written = (tmp_path / "cache/index.sqlite").read_bytes()
        assert all(cache.get(key) is not None for key in hot)
        assert (tmp_path / "cache/index.sqlite").read_bytes() == written
    assert cache.stats().host.hits == 90


def test_another_process_learns_of_hits(tmp_path):
    writer, hot = on_disk(tmp_path), named("hot", 10)
    fill(writer, hot)
    for number in range(4):
        fill(writer, named(number, 30))
        with on_disk(tmp_path) as reader:
            assert all(reader.get(key) is not None for key in hot)


def test_arrays_do_not_flush_the_objects_that_are_used(tmp_path):
    origin = Origin(tmp_path / "origin")
    origin.put("hot", MIB // 2)
    store = origin.store(origin.cache(budget=MIB))
    store.read("hot"), store.read("hot")
    arrays = gs.TensorCache(disk=origin.disk, disk_bytes=MIB)
    for count in (10, 10, 10, 100, 10):
        fill(arrays, keys := named(random.random(), count))
        assert all(found is not None for found in arrays.get_many(keys[:10]))
    store.read("hot")
    assert origin.read_bytes == MIB // 2


def flood(cache):
    for number in range(3):
        fill(cache, named(f"flood {number}", 40))


def test_pins_nest_and_cover_what_is_put_later(cache):
    fill(cache, ["a"])
    with cache.pinned(["a", "b"]) as there:
        assert there == [True, False]
        with cache.pinned(["a"]):
            fill(cache, ["b"])
        flood(cache)
        assert cache.contains_many(["a", "b"]) == [True, True]
    flood(cache)
    assert cache.contains_many(["a", "b"]) == [False, False]


def test_a_budget_that_is_all_pinned_refuses_more_but_yields_to_changes(cache, tmp_path):
    keys = named("pinned", capacity_of(cache))
    with cache.pinned(keys):
        fill(cache, keys)
        flood(cache)
        assert sorted(key for key in keys if cache.get(key, device="cpu") is not None) == sorted(
            keys
        )
        assert cache.get("flood 2/0") is None
        assert all(tier.held_bytes <= tier.budget_bytes for tier in cache.stats()[:3])
        assert used_bytes(tmp_path) <= MIB + 4096
        cache.put(keys[0], BLOCK + 1)
        assert cache.get(keys[0], device="cpu")[0] == 1
        cache.delete(keys[1])
        assert keys[1] not in cache
        cache.clear()
        assert cache.keys() == []


def test_prune_spares_pins_which_hold_no_descriptor_each(tmp_path):
    cache, keys = on_disk(tmp_path), named("pinned", 30)
    fill(cache, [*keys, "other"]), cache.contains_many(keys)
    before = len(os.listdir("/proc/self/fd"))
    with cache.pinned(keys):
        assert len(os.listdir("/proc/self/fd")) <= before + 1
        app(["prune", str(tmp_path / "cache"), "--size", "1"], standalone_mode=False)
        assert sorted(cache.keys()) == sorted(keys)


def test_pins_come_back_to_an_index_that_is_made_anew(tmp_path):
    cache = on_disk(tmp_path)
    with cache.pinned(["a"]):
        (tmp_path / "cache/index.sqlite").unlink()
        fill(cache, ["a"])
        flood(on_disk(tmp_path))
        assert "a" in cache


def test_a_writer_that_has_the_index_holds_up_no_hit(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "BUSY_SECONDS", 1000)
    fill(cache := on_disk(tmp_path), ["a"])
    with closing(sqlite3.connect(tmp_path / "cache/index.sqlite")) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert "a" in cache
        assert cache.get("a") is not None


def test_the_pins_of_another_process_hold_until_it_is_killed(tmp_path):
    code = """
        import os, signal, sys, gds_store as gs
        cache = gs.TensorCache(disk=sys.argv[1], disk_bytes=1 << 20)
        cache.put("a", b"a")
        (ready, say), (end, alive) = os.pipe(), os.pipe()
        if (pid := os.fork()) == 0:
            os.close(alive)
            with cache.pinned(["a"]):
                if os.fork() == 0:  # A child of its own, which outlives it.
                    os.write(say, b".")
                os.read(end, 1)
                os._exit(0)

        def survives():
            for number in range(4):
                cache.put(str(number), bytes(400_000))
            return "a" in cache

        os.read(ready, 1)
        print(survives())
        os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)
        print(survives())
    """
    assert python(code, tmp_path).split() == ["True", "False"]
