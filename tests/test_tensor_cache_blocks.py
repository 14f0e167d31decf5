"""`TensorCache` as a store of attention blocks: look-ups, pages, checksums and routes."""

import errno
import json
import mmap
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xxhash

import gds_store as gs
from gds_store import core
from gds_store.cache.arrays import trailers
from gds_store.cache.tiers import tags
from gds_store.cli import make_app
from gds_store.machine import platform
from gds_store.raw import Rows
from tests.layers.caching import rot
from tests.support import MIB, drop_from_cache

BLOCKS = np.random.default_rng(0).integers(0, 255, (4, 2 * MIB), "u1")


def on_disk(folder, **more):
    return gs.TensorCache(**{"disk": folder, "disk_bytes": 32 * MIB} | more)


def files(folder):
    return sorted(folder.glob("files/t*"))


@pytest.fixture(params=["device", "host", "disk", "host and disk"])
def cache(request, tmp_path):
    if request.param == "device":
        request.getfixturevalue("cupy")
    budgets = {f"{tier}_bytes": 32 * MIB for tier in request.param.split(" and ")}
    with gs.TensorCache(disk=tmp_path if "disk_bytes" in budgets else None, **budgets) as cache:
        yield cache


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    return np if request.param == "numpy" else request.getfixturevalue("cupy")


def test_keys_are_looked_up_listed_and_cleared(cache):
    keys = ["a", b"a", b"", "", b"\xff", "\xff", "\ud800", b"\0" * 70_000]
    cache.put_many({key: np.array(n) for n, key in enumerate(keys)})
    assert sorted(cache.keys(), key=keys.index) == keys
    assert cache.contains_many([b"b", *keys]) == [False] + [True] * len(keys)
    assert not any(tier.hits for tier in cache.stats()[:3])
    assert list(map(int, cache.get_many(keys))) == list(range(len(keys)))
    cache.delete(b"a")
    assert ("a" in cache, b"a" in cache) == (True, False)
    cache.clear()
    assert (cache.keys(), cache.get("a"), cache.get_many([])) == ([], None, [])


def test_clear_reaches_other_processes_and_leaves_objects(tmp_path):
    layer = gs.layers.Cache(disk=tmp_path, disk_bytes=32 * MIB, ttl_seconds=60)
    (store := gs.Store("memory://", layers=[layer])).write("f", b"object")
    store.read("f")
    objects, other = sorted(tmp_path.glob("files/*")), on_disk(tmp_path, host_bytes=MIB)
    other.put("k", np.ones(3))
    on_disk(tmp_path).clear()
    assert ("k" in other, other.keys(), other.get("k")) == (False, [], None)
    assert sorted(tmp_path.glob("files/*")) == objects != []


def test_a_long_key_counts_against_the_memory_budget():
    cache = gs.TensorCache(host_bytes=MIB)
    cache.put_many({bytes([n]) * 300_000: np.ones(1) for n in range(9)})
    assert [key[0] for key in sorted(cache.keys())] == [0, 1, 2]


def test_pieces_are_gathered(cache, xp):
    pool = np.arange(2 * 9 * 4 * 6, dtype="f4").reshape(2, 9, 4, 6)
    placed = xp.asarray(pool)
    cache.put("k", [placed[:, 3], pool[:1, 7], placed[::-1, 1]])
    expected = np.concatenate([pool[:, 3], pool[:1, 7], pool[::-1, 1]])
    np.testing.assert_array_equal(cache.get("k", device="cpu"), expected, strict=True)
    out = cache.get("k", out=[np.zeros((2, 4, 6), "f4"), xp.zeros((3, 4, 6), "f4")])
    assert out[0].tobytes() + out[1].tobytes() == expected.tobytes()
    for pieces in ([], [pool[0], pool[0].view("i4")], [pool[0], pool[0, :, :2]]):
        with pytest.raises(ValueError, match=r"empty list|do not join"):
            cache.put_many({"other": pool, "k": pieces})
    assert cache.keys() == ["k"]


@pytest.mark.parametrize("wait", [True, False])
def test_rows_name_pages_by_their_addresses(cache, xp, wait):
    expected = [BLOCKS[n, : 8 * size].reshape(8, size).copy() for n, size in enumerate([48, 4096])]
    layers, sizes = [xp.array(layer) for layer in expected], np.array([48, 4096])
    starts = np.array([layer.ctypes.data if xp is np else layer.data.ptr for layer in layers])
    sources, outs = (Rows(layers[0], starts + np.c_[p] * sizes, sizes) for p in ([5, 1], [0, 2, 7]))
    put = cache.put_many(dict(zip("ab", sources, strict=True)), wait=wait)
    assert wait or put.result() is None
    found = cache.get_many(["b", "gone", "a"], out=outs, wait=wait)
    assert [row is None for row in (found if wait else found.result())] == [False, True, False]
    assert cache.get("a").tobytes() == b"".join(layer[5].tobytes() for layer in expected)
    for layer, wanted in zip(layers, expected, strict=True):
        wanted[[0, 7]] = wanted[[1, 5]]
        assert layer.tobytes() == wanted.tobytes()
    cache.put("short", b"x")
    with pytest.raises(ValueError, match="out is 4144 bytes"):
        cache.get("short", out=outs[0])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Rows(BLOCKS, [[1, 2]], [1]), ValueError, "do not suit"),
        (lambda: Rows(BLOCKS, [[0]], [1]), ValueError, "positive"),
        (lambda: Rows(BLOCKS, [[1.5]], [1]), TypeError, "integers"),
        (lambda: Rows(BLOCKS, [[2**63 - 1]], [32]), ValueError, "too large"),
        (lambda: Rows(BLOCKS, [[8] * 4], [2**62] * 4), ValueError, "too large"),
        (lambda: Rows(BLOCKS, [[8], [9]], [1])[:1], TypeError, "slice"),
        (lambda: gs.TensorCache(gds="off"), ValueError, "gds must be"),
        (lambda: gs.TensorCache(verify="no"), TypeError, "verify must be"),
        (lambda: gs.TensorCache().contains_many(b"key"), TypeError, "not one key"),
        (lambda: gs.TensorCache().pinned([1]), TypeError, "str or bytes"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("cold", [False, True])
def test_memory_that_cannot_be_written_is_an_error_and_no_damage(tmp_path, cold):
    (cache := on_disk(tmp_path)).put("a", BLOCKS[0])
    if cold:
        drop_from_cache(*files(tmp_path))
    out = np.frombuffer(mmap.mmap(-1, 2 * MIB, prot=mmap.PROT_READ), "u1")
    with pytest.raises(OSError, match="Bad address"):
        cache.get_many(["a"], out=Rows(out, [[out.ctypes.data]], [out.nbytes]))
    assert np.array_equal(cache.get("a"), BLOCKS[0])


@pytest.mark.parametrize("host_bytes", [0, 8 * MIB])
def test_a_key_that_is_replaced_during_a_get_is_a_hit(tmp_path, monkeypatch, host_bytes):
    (writer := on_disk(tmp_path)).put_many({"a": b"old", "b": b"kept"})
    move = core.move_blocks

    def replace_first(*args, **options):
        monkeypatch.setattr(core, "move_blocks", move)
        writer.put("a", b"newer")
        return move(*args, **options)

    monkeypatch.setattr(core, "move_blocks", replace_first)
    reader = on_disk(tmp_path, host_bytes=host_bytes)
    assert list(map(bytes, reader.get_many(["a", "b"]))) == [b"newer", b"kept"]
    assert (reader.stats().disk.hits, reader.stats().misses) == (2, 0)


def test_a_batch_is_one_call_of_the_core(tmp_path, monkeypatch, xp):
    calls, move = [], core.move_blocks
    monkeypatch.setattr(core, "move_blocks", lambda *a, **k: calls.append(1) or move(*a, **k))
    cache, keys = on_disk(tmp_path), [str(n) for n in range(256)]
    values = xp.asarray(BLOCKS[0].reshape(256, -1))
    cache.put_many(dict(zip(keys, values, strict=True)))
    cache.get_many(keys, out=(out := xp.zeros_like(values)))
    assert (out.tobytes() == values.tobytes(), len(calls)) == (True, 2)
    assert cache.routes() == {"host" if xp is np else "bounce": 2 * values.nbytes}


def test_bytes_that_the_disk_changed_are_a_miss_for_everyone(tmp_path, xp):
    (cache := on_disk(tmp_path)).put("bad", BLOCKS[0])
    rot(*files(tmp_path))
    cache.put("good", BLOCKS[1])
    assert on_disk(tmp_path, verify=False).get("bad")[0] == BLOCKS[0, 0] ^ 1
    with cache.pinned(["bad"]):
        bad, good = cache.get_many(["bad", "good"], out=xp.zeros((2, 2 * MIB), "u1"))
    assert (bad, good.tobytes() == BLOCKS[1].tobytes()) == (None, True)
    assert on_disk(tmp_path).keys() == ["good"]


def test_without_verify_a_file_is_still_checked_after_a_reboot(tmp_path, monkeypatch):
    (cache := on_disk(tmp_path, verify=False)).put("k", BLOCKS[0])
    rot(*files(tmp_path))
    monkeypatch.setattr(tags, "boot_id", lambda: "another")
    assert cache.get("k") is None


def test_the_command_verifies_arrays(tmp_path, capfd):
    on_disk(tmp_path).put_many({"a": BLOCKS[0], "b": BLOCKS[1]})
    rot(files(tmp_path)[0])
    arguments = ["cache", "verify", str(tmp_path)]
    assert make_app(["cache"])(arguments, standalone_mode=False) == 1
    assert "checked: 2; damaged, and dropped: 1" in capfd.readouterr().out


@pytest.mark.parametrize("is_known", [True, False])
def test_a_reader_waits_for_the_writer(tmp_path, monkeypatch, is_known):
    move, wait = core.move_blocks, tags.wait_until
    announced, waiting = threading.Event(), threading.Event()

    def slowly(*arguments, **options):
        if options["write"]:
            announced.set()
            assert waiting.wait(30)
        return move(*arguments, **options)

    monkeypatch.setattr(core, "move_blocks", slowly)
    monkeypatch.setattr(
        tags, "wait_until", lambda done, seconds: wait(lambda: done() or waiting.set(), seconds)
    )
    with ThreadPoolExecutor(1) as pool:
        put = pool.submit(on_disk(tmp_path).put, "k", np.arange(3))
        assert announced.wait(30)
        if not is_known:
            monkeypatch.setattr(trailers, "_known", {})
        assert "k" not in (reader := on_disk(tmp_path))
        assert reader.get("k").tolist() == [0, 1, 2]
        put.result()


def test_the_file_is_as_the_manual_describes_it(tmp_path):
    on_disk(tmp_path).put(b"key", np.array([[1, 2]], "<i2"))
    (path,), text = files(tmp_path), json.dumps(["'<i2'", [1, 2], None, "cpu", ""]).encode()
    body = b"\1\0\2\0\xffkey" + text + struct.pack("<I", len(text))
    crc = core.extend_crc32c(0, body + path.name.encode())
    assert path.read_bytes() == body + struct.pack("<I", crc)
    assert path.name[-24:-14] == xxhash.xxh3_64_hexdigest(text)[:10]


@pytest.mark.parametrize(
    ("gds", "verify", "written", "read"),
    [
        ("auto", True, "bounce", "bounce"),
        ("auto", False, "bounce", "cufile"),
        ("never", False, "bounce", "bounce"),
        ("require", True, "cufile", "cufile"),
    ],
)
def test_the_routes(tmp_path, cupy, working_cufile, gds, verify, written, read):
    writer, reader = (on_disk(tmp_path / "cache", gds=gds, verify=verify) for _ in "wr")
    writer.put_many(dict(zip("abcd", cupy.asarray(BLOCKS), strict=True)))
    for path in files(tmp_path / "cache"):
        drop_from_cache(path)
    reader.get_many(list("abcd"), out=(out := cupy.zeros(BLOCKS.shape, "u1")))
    assert (out.get() == BLOCKS).all()
    assert (writer.routes(), reader.routes()) == ({written: BLOCKS.nbytes}, {read: BLOCKS.nbytes})
    rot(files(tmp_path / "cache")[0])
    assert sum(row is None for row in reader.get_many(list("abcd"), out=out)) == verify


def test_a_disk_that_is_full_for_cufile_gives_a_miss(tmp_path, cupy, working_cufile, simgpu):
    (cache := on_disk(tmp_path, gds="require")).put("k", cupy.asarray(BLOCKS[0]))
    simgpu.fail("cuFileWrite", errno.ENOSPC)
    cache.put("k", cupy.asarray(BLOCKS[1]))
    assert cache.get("k") is None
    assert not files(tmp_path)


def test_require_says_why_there_is_no_gds(tmp_path, cupy, monkeypatch):
    obstacle = platform.Obstacle("no driver", "Load it.")
    monkeypatch.setattr(platform, "gds_obstacle", lambda *file, write: obstacle)
    (cache := on_disk(tmp_path, gds="require")).put("k", BLOCKS[0])
    for call in (lambda: cache.get("k", device="cuda"), lambda: cache.put("k", cupy.ones(3))):
        with pytest.raises(gs.GdsUnavailable, match="no driver"):
            call()
    assert not [path for path in files(tmp_path) if not path.stat().st_size]
