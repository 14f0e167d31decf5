"""The remote tier of `TensorCache`, in a shared folder and in a bucket."""

import hashlib
import json
import os
import pickle
import random
import struct
import threading
import time
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import urlencode

import ml_dtypes
import numpy as np
import pytest
import xxhash

import gds_store as gs
from gds_store.cache.arrays import remote_changes, remote_health, remote_objects, remote_uploads
from tests import servers
from tests.support import DeviceMemory, Folder, HostMemory, noise, optional, python

ROOM = 8 << 20
OLD, NEW = np.arange(1000), np.arange(1000, 2000)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not pass for a slow bucket, and no pause may end by itself."""
    monkeypatch.setattr(remote_health, "LIMIT_SECONDS", 60)
    monkeypatch.setattr(remote_health, "FIRST_PAUSE_SECONDS", 60)
    monkeypatch.setattr(remote_objects, "READ_SECONDS", 60)
    monkeypatch.setattr(remote_objects, "WRITE_SECONDS", 60)


@pytest.fixture(params=["folder", "s3-bucket"])
def shared(request, tmp_path):
    """A location, with a way to its objects behind the cache's back."""
    if request.param != "folder":
        s3 = request.getfixturevalue("s3")
        location = gs.Store(s3.url, options=s3.options), ""
        return SimpleNamespace(location=location, contents=s3.contents, put=s3.put)
    folder = Folder(tmp_path / "shared")
    return SimpleNamespace(location=folder.root, contents=folder.contents, put=folder.put)


@pytest.fixture(scope="module")
def proxy_server(s3_server):
    with servers.Server(servers.forward(s3_server.endpoint)) as server:
        yield server


@pytest.fixture
def proxy(s3, proxy_server):
    """A server before the bucket, whose `location` holds OLD under the key "k"."""
    proxy_server.fault = passing
    proxy_server.location = (
        gs.Store(s3.url, options=s3.options | {"endpoint": proxy_server.url}),
        "",
    )
    share(proxy_server.location, {"k": OLD})
    proxy_server.requests.clear()
    return proxy_server


def passing(request, answer):
    return answer(request)


def refusing(*methods, status=403, code="AccessDenied"):
    body = f"<Error><Code>{code}</Code></Error>".encode()
    return lambda r, answer: (
        servers.Response(status, {}, body) if r.method in methods else answer(r)
    )


class Gate:
    """A fault that holds back the answers to one method until it is opened."""

    def __init__(self, method):
        self.method, self.reached, self.opened = method, threading.Event(), threading.Event()

    def __call__(self, request, answer):
        if request.method != self.method:
            return answer(request)
        early = answer(request) if request.method == "GET" else None
        self.reached.set()
        self.opened.wait(60)
        return early or answer(request)


def share(location, arrays):
    with gs.TensorCache(remote=location) as cache:
        cache.put_many(arrays)
    assert cache.stats().remote.uploads == len(arrays)


def same(found, expected):
    described = (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return described and found.tobytes() == expected.tobytes()


def path_of(key):
    name = "s" + key.encode().hex()
    return f"{hashlib.sha256(name.encode()).hexdigest()[:2]}/{name}"


def by_the_manual(key, data, **changes):
    """An object as the manual describes it."""
    fields = {"key": path_of(key)[3:], "dtype": "'<i8'", "shape": [len(data) // 8]}
    text = json.dumps(fields | {"framework": None, "gpu": False} | changes).encode()
    binding, start = hashlib.sha256(path_of(key).encode()).digest()[:16], 64 + len(text)
    header = b"GDSARRAY" + struct.pack("<IIQQ", 1, start, start + len(data), 1) + binding
    return header + xxhash.xxh3_128_digest(header + text + data) + text + data


def test_another_machine_finds_what_was_put(shared, tmp_path):
    arrays = {
        "a": OLD.reshape(10, 100),
        b"a": NEW.astype(">f4"),
        "A": np.ones(5, ml_dtypes.bfloat16),
        "": np.zeros((0, 3)),
        "../é \udc80/": np.array(7),
        "long" * 100: np.ones(3, [("x", "i2"), ("y", "f8")]),
        b"\0" * 113: np.frombuffer(noise(3 << 20), np.uint8),
    }
    share(shared.location, arrays)
    cache = gs.TensorCache(disk=tmp_path / "disk", disk_bytes=ROOM, remote=shared.location)
    assert set(cache.keys()) == set(arrays)
    assert cache.contains_many([*arrays, "absent"]) == [True] * len(arrays) + [False]
    for _ in range(2):
        *found, twice, absent = cache.get_many([*arrays, "a", "absent"])
        assert all(map(same, [*found, twice], [*arrays.values(), arrays["a"]]))
        assert absent is None
    stats = cache.stats()
    assert (stats.remote.hits, stats.disk.hits, stats.misses) == (7, 8, 2)
    assert (stats.remote.uploads, stats.remote.error) == (0, None)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_it_gathers_and_scatters_pages(tmp_path, request, device):
    memory = HostMemory() if device == "cpu" else DeviceMemory(request.getfixturevalue("cupy"))
    pages = [memory.of(noise(5000, seed)) for seed in range(3)]
    share(tmp_path, {"k": pages})
    cache, out = gs.TensorCache(remote=tmp_path), [memory.empty(5000) for _ in pages]
    assert cache.get("k", out=out) is out
    assert list(map(memory.to_bytes, out)) == [noise(5000, seed) for seed in range(3)]
    assert memory.to_bytes(cache.get("k")) == b"".join(map(memory.to_bytes, pages))
    with pytest.raises(ValueError, match="out is"):
        cache.get("k", out=out[:2])


def test_an_object_made_by_the_manual_is_a_hit_and_all_others_are_misses(shared):
    data = OLD.tobytes()
    spoilt = {
        "empty": b"",
        "foreign": noise(9000),
        "cut": by_the_manual("cut", data)[:-8],
        "longer": by_the_manual("longer", data) + b"\0",
        "moved": by_the_manual("sound", data),
        "flipped": by_the_manual("flipped", data)[:-1] + b"\1",
        "retyped": by_the_manual("retyped", data).replace(b"<i8", b"<f8"),
        "pointers": by_the_manual("pointers", data, dtype="'|O'"),
        "reshaped": by_the_manual("reshaped", data, shape=[999]),
        "negative": by_the_manual("negative", data, shape=[-1, -1000]),
        "unknown": by_the_manual("unknown", data, framework="other"),
    }
    for key, payload in (spoilt | {"sound": by_the_manual("sound", data)}).items():
        shared.put(f"gds-tensors-1/{path_of(key)}", payload)
    cache, out = gs.TensorCache(remote=shared.location), np.zeros((len(spoilt), 1000), np.int64)
    assert not any(cache.contains_many(list(spoilt)[:5]))
    assert cache.get_many(spoilt, out=out) == [None] * len(spoilt)
    assert not out.any()
    assert not any(cache.contains_many(spoilt))
    assert same(cache.get("sound"), OLD)
    assert (cache.stats().remote.damaged, cache.stats().remote.error) == (len(spoilt), None)
    with cache:
        cache.put("flipped", NEW)
    assert "flipped" in cache
    assert same(cache.get("flipped"), NEW)


def test_delete_and_clear_touch_only_the_caches_own_objects(shared):
    others = {"notes": b"1", "gds-tensors-1/notes": b"2", "gds-tensors-1/00/s61": b"3"}
    for path, payload in others.items():
        shared.put(path, payload)
    share(shared.location, {"a": OLD, "b": OLD, "c" * 200: OLD})
    cache = gs.TensorCache(host_bytes=ROOM, remote=shared.location)
    cache.delete("a")
    cache.delete("absent")
    assert set(gs.TensorCache(remote=shared.location).keys()) == {"b", "c" * 200}
    cache.put("d", NEW)
    cache.clear()
    cache.close()
    assert shared.contents() == others
    assert cache.get_many(["a", "b", "d"]) == [None] * 3
    share(shared.location, {"d": OLD})
    assert same(cache.get("d"), OLD)


@pytest.mark.parametrize("host_bytes", [0, 40_000])
def test_it_always_gives_the_latest_put(tmp_path, host_bytes):
    dice, expected = random.Random(host_bytes), {}
    cache = gs.TensorCache(host_bytes=host_bytes, remote=tmp_path)
    for step in range(200):
        key, action = str(dice.randrange(8)), dice.random()
        if action < 0.4:
            expected[key] = OLD + step
            cache.put(key, expected[key])
        elif action < 0.5:
            cache.delete(key)
            expected.pop(key, None)
        elif key in expected:
            assert same(cache.get(key), expected[key])
        else:
            assert cache.get(key) is None
    cache.close()
    other = gs.TensorCache(remote=tmp_path)
    assert set(other.keys()) == set(expected)
    assert all(map(same, other.get_many(expected), expected.values()))


def test_a_large_batch_is_read_in_bounded_rounds(tmp_path, monkeypatch):
    arrays = {str(n): np.full(300_000 if n % 3 else 10, n) for n in range(12)}
    share(tmp_path, arrays)
    monkeypatch.setattr(remote_objects, "ROUND_BYTES", 5 << 20)
    rounds, read = [], remote_objects.Objects.read

    def watched(self, names):
        found = read(self, names)
        rounds.append(sum(map(len, found.values())))
        return found

    monkeypatch.setattr(remote_objects.Objects, "read", watched)
    assert all(map(same, gs.TensorCache(remote=tmp_path).get_many(arrays), arrays.values()))
    assert max(rounds) <= 5 << 20


@pytest.mark.parametrize("verb", ["get_many", "contains_many"])
def test_requests_are_in_flight_together_and_one_for_each_key(proxy, verb):
    cache, together = gs.TensorCache(remote=proxy.location), threading.Barrier(8)
    proxy.requests.clear()
    proxy.fault = lambda request, answer: (together.wait(30), answer(request))[1]
    found = getattr(cache, verb)(["k", *"1234567"])
    assert np.any(found[0])
    assert not any(found[1:])
    assert (len(proxy.requests), cache.stats().remote.error) == (8, None)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (refusing("GET"), "AccessDenied"),
        (refusing("GET", status=500, code="InternalError"), "InternalError"),
        (refusing("GET", status=404, code="NoSuchBucket"), "no such bucket"),
        (lambda request, answer: None, "Unreachable"),
        (lambda request, answer: replace(answer(request), cut_at=100), "Unreachable"),
        (Gate("GET"), "TimedOut"),
    ],
)
def test_a_failing_bucket_is_a_miss_and_then_left_alone(proxy, monkeypatch, caplog, fault, cause):
    cache = gs.TensorCache(host_bytes=ROOM, remote=proxy.location)
    proxy.fault = fault
    with monkeypatch.context() as hurried:
        if isinstance(fault, Gate):
            hurried.setattr(remote_health, "LIMIT_SECONDS", 0.1)
            hurried.setattr(remote_objects, "_SLOWEST_LINK", 1 << 30)
        assert cache.get("k") is None
    assert cause in cache.stats().remote.error
    assert cause in caplog.text
    proxy.fault = passing
    assert cache.get("k") is None
    assert "k" not in cache
    assert (cache.stats().remote.failures, cache.stats().misses) == (1, 2)
    clock = remote_health.monotonic
    monkeypatch.setattr(remote_health, "monotonic", lambda: clock() + 61)
    assert same(cache.get("k"), OLD)
    assert cache.stats().remote.error is None
    if isinstance(fault, Gate):
        fault.opened.set()


def test_a_silent_bucket_is_not_asked_again_for_each_key_of_a_batch(proxy, monkeypatch):
    cache = gs.TensorCache(remote=proxy.location)
    proxy.fault = gate = Gate("GET")
    monkeypatch.setattr(remote_objects, "READ_SECONDS", 0.1)
    hurried = gs.TensorCache(remote=proxy.location)
    assert "TimedOut" in hurried.stats().remote.error
    clock = remote_health.monotonic
    monkeypatch.setattr(remote_health, "monotonic", lambda: clock() + 61)
    proxy.requests.clear()
    assert hurried.get_many(["k", "other"]) == [None, None]
    gate.opened.set()
    assert hurried.stats().remote.failures == 2
    assert not any(request.range for request in proxy.requests)
    assert same(cache.get("k"), OLD)


@pytest.mark.parametrize("most_names", [1, 100])
def test_the_older_array_is_not_served_after_a_failed_upload(proxy, monkeypatch, most_names):
    monkeypatch.setattr(remote_changes, "MOST_NAMES", most_names)
    share(proxy.location, {"other": OLD})
    cache = gs.TensorCache(host_bytes=ROOM, remote=proxy.location)
    proxy.fault = refusing("PUT")
    with cache:  # It empties the memory.
        cache.put("k", NEW)
        cache.put("later", NEW)
    assert "AccessDenied" in cache.stats().remote.error
    assert (cache.stats().remote.dropped, cache.stats().remote.pending) == (2, 0)
    for one in (cache, pickle.loads(pickle.dumps(cache))):
        assert one.get("k") is None
        assert "k" not in one
        assert list(one.keys()) == ["other"]
        assert same(one.get("other"), OLD)
    proxy.fault = passing
    with cache:
        cache.put("k", NEW)
    assert same(cache.get("k"), NEW)
    assert cache.stats().remote.error is None


@pytest.mark.parametrize("remove", [lambda cache: cache.delete("k"), gs.TensorCache.clear])
def test_a_refused_deletion_raises_and_the_array_stays_hidden(proxy, remove):
    cache = gs.TensorCache(host_bytes=ROOM, remote=proxy.location)
    assert same(cache.get("k"), OLD)
    proxy.fault = refusing("DELETE")
    with pytest.raises(gs.PermissionDenied):
        remove(cache)
    assert cache.get("k") is None


def test_stalled_uploads_hold_up_nothing_and_close_finishes_them(proxy, monkeypatch):
    monkeypatch.setattr(remote_uploads, "QUEUE_BYTES", 2 * OLD.nbytes)
    cache, arrays = gs.TensorCache(host_bytes=ROOM, remote=proxy.location), {}
    proxy.fault = gate = Gate("PUT")
    for step in range(12):
        arrays[str(step % 6)] = OLD + step
        cache.put(str(step % 6), OLD + step)
    assert all(map(same, cache.get_many(arrays), arrays.values()))
    assert cache.stats().remote.uploads == 0
    assert cache.stats().remote.pending >= 6
    gate.opened.set()
    cache.close()
    assert (cache.stats().host.hits, cache.stats().remote.dropped) == (6, 0)
    assert all(map(same, gs.TensorCache(remote=proxy.location).get_many(arrays), arrays.values()))


def test_without_local_tiers_a_put_waits_for_room_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(remote_uploads, "QUEUE_BYTES", OLD.nbytes)
    share(tmp_path, {str(n): OLD + n for n in range(10)})
    assert same(gs.TensorCache(remote=tmp_path).get("9"), OLD + 9)


@pytest.mark.parametrize("expected", [NEW, None])
def test_a_slow_get_does_not_undo_a_later_change(proxy, expected):
    cache = gs.TensorCache(host_bytes=ROOM, remote=proxy.location)
    proxy.fault = gate = Gate("GET")
    slow = cache.get_many(["k"], wait=False)
    assert gate.reached.wait(60)
    if expected is None:
        cache.delete("k")
    else:
        cache.put("k", NEW)
        while cache.stats().remote.pending:
            time.sleep(0.001)
    gate.opened.set()
    slow.result()
    assert cache.get("k") is None if expected is None else same(cache.get("k"), NEW)


@pytest.mark.parametrize("remove", [lambda cache: cache.delete("k"), gs.TensorCache.clear])
@pytest.mark.parametrize("is_ahead", [False, True])
def test_a_get_that_begins_during_a_deletion_does_not_undo_it(proxy, monkeypatch, remove, is_ahead):
    with monkeypatch.context() as other_machine:
        clock = SimpleNamespace(time_ns=lambda: time.time_ns() + is_ahead * 10**15)
        other_machine.setattr(remote_changes, "time", clock)
        share(proxy.location, {"k": OLD})
    cache = gs.TensorCache(host_bytes=ROOM, remote=proxy.location)
    gate, slow = Gate("GET"), []

    def get_first(request, answer):
        if request.method == "DELETE":
            proxy.fault = gate
            slow.append(cache.get_many(["k"], wait=False))
            gate.reached.wait(60)
        return answer(request)

    proxy.fault = get_first
    remove(cache)
    gate.opened.set()
    assert slow[0].result()[0] is None
    assert cache.get("k") is None


@pytest.mark.parametrize(
    "change", [lambda c: c.put("k", NEW), lambda c: c.delete("k"), gs.TensorCache.clear]
)
def test_an_upload_that_lands_late_does_not_undo_a_later_change(tmp_path, change):
    with gs.TensorCache(remote=tmp_path) as cache:
        cache.put("k", OLD)
    late = (path := tmp_path / "gds-tensors-1" / path_of("k")).read_bytes()
    with cache:
        change(cache)
    path.write_bytes(late)
    assert cache.get("k") is None
    assert "k" not in cache
    assert not cache.keys()
    share(tmp_path, {"k": NEW + 1})
    assert same(cache.get("k"), NEW + 1)


@pytest.mark.parametrize(("seconds", "is_hit"), [(4, True), (8, False)])
def test_a_slow_link_gives_hits_unless_it_crawls(proxy, monkeypatch, seconds, is_hit):
    share(proxy.location, {"k": np.ones(3 << 20, np.uint8)})
    cache, now = gs.TensorCache(remote=proxy.location), [0]
    monkeypatch.setattr(remote_health, "LIMIT_SECONDS", 3)
    monkeypatch.setattr(remote_health, "monotonic", lambda: now[0])
    first, ended = remote_objects.Objects._first, threading.Event()

    def slowly(*arguments):
        now[0] += seconds
        ended.wait(0.2 if is_hit else 60)
        return first(*arguments)

    monkeypatch.setattr(remote_objects.Objects, "_first", slowly)
    assert (cache.get("k") is not None) == is_hit
    ended.set()


def test_a_forked_child_has_uploads_of_its_own(proxy):
    cache = gs.TensorCache(remote=proxy.location)
    proxy.fault = refusing("PUT")
    with cache:
        cache.put("k", NEW)
    proxy.fault = passing
    if not (pid := os.fork()):
        is_right = False
        try:
            with cache:
                cache.put("child", NEW)
            is_right = cache.get("k") is None and same(cache.get("child"), NEW)
        finally:
            os._exit(not is_right)
    assert os.waitpid(pid, 0)[1] == 0
    assert same(cache.get("child"), NEW)


def test_uploads_are_finished_at_exit(tmp_path):
    code = """
        import sys, numpy as np, gds_store as gs
        gs.TensorCache(remote=sys.argv[1]).put_many({str(n): np.ones(9) for n in range(200)})
    """
    python(code, tmp_path)
    assert len(set(gs.TensorCache(remote=tmp_path).keys())) == 200


def test_a_wrong_location_is_refused_at_once(tmp_path, proxy, s3):
    (tmp_path / "file").touch()
    with pytest.raises(gs.NotADirectory):
        gs.TensorCache(remote=tmp_path / "file")
    with pytest.raises(gs.Unsupported):
        gs.TensorCache(remote=proxy.url)
    for location in ("", "memory://"):
        with pytest.raises(gs.InvalidPath):
            gs.TensorCache(remote=location)
    with pytest.raises(TypeError):
        gs.TensorCache(remote=7)
    proxy.fault = refusing("GET", status=404, code="NoSuchBucket")
    with pytest.raises(gs.StoreError, match="no such bucket"):
        gs.TensorCache(remote=proxy.location)


def test_a_bucket_that_refuses_from_the_start_shows_its_cause_and_no_secret(proxy, s3, caplog):
    proxy.fault = refusing("GET")
    cache = gs.TensorCache(remote=f"{s3.url}?{urlencode(s3.options | {'endpoint': proxy.url})}")
    assert "AccessDenied" in repr(cache.stats())
    assert s3.prefix in repr(cache)
    assert s3.options["secret_access_key"] not in f"{cache!r} {cache.stats()} {caplog.text}"


def test_stats_still_unpack_as_five():
    *_, misses, fetched_bytes = stats = gs.TensorCache(host_bytes=ROOM).stats()
    assert (len(stats), misses, fetched_bytes, stats.remote.hits) == (5, 0, 0, 0)


@pytest.mark.parametrize("reads_back", [False, True])
@pytest.mark.parametrize("kind", ["empty", "torch", "jax", "cupy"])
def test_an_array_comes_back_as_what_it_was(tmp_path, monkeypatch, request, kind, reads_back):
    if kind == "torch":
        array = optional("torch").arange(6).bfloat16().reshape(2, 3).T
    elif kind == "jax":
        array = optional("jax.numpy").arange(6, dtype="bfloat16")
    elif kind == "cupy":
        array = request.getfixturevalue("cupy").asarray(OLD)
    else:
        array = np.zeros((0, 3))
    monkeypatch.setattr(remote_uploads.Uploads, "has_room", lambda *_: not reads_back)
    with gs.TensorCache(host_bytes=ROOM, remote=tmp_path) as cache:
        cache.put("k", array)
    assert (cache.stats().remote.uploads, cache.stats().remote.error) == (1, None)
    for _ in ("remote", "host"):
        found = cache.get("k")
        assert (type(found), found.dtype, found.shape) == (type(array), array.dtype, array.shape)
        assert found.tolist() == array.tolist()
    assert cache.stats().remote.hits == 1
