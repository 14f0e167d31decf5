"""An entry belongs to one version of one object of one service."""

import itertools
import os
import re
import tempfile
import time
import uuid

import fsspec
import numpy as np
import pytest

import gds_store as gs
from gds_store.cache.objects import versions
from gds_store.cache.tiers import Tiers
from gds_store.services.fs import reader
from gds_store.services.fsspec.service import FsspecService
from gds_store.services.metadata import Version
from gds_store.services.urls import open_service
from tests import servers
from tests.support import MIB, noise


@pytest.fixture(params=["host", "disk"])
def tier(request):
    return request.param


def test_a_file_rewritten_in_place_is_never_stale(origin):
    store, path = origin.store(cache := origin.cache()), origin.root / "f"
    for step in range(10):
        path.write_bytes(b"%d" % step)
        os.utime(path, ns=(0, 0))
        assert store.read("f").tobytes() == store.read("f").tobytes() == b"%d" % step
    assert cache.stats().disk.hits == 10


@pytest.mark.parametrize("parent", [None, "/dev/shm"])
def test_writes_through_a_mapping_show(tmp_path, parent):
    with tempfile.TemporaryDirectory(dir=parent or tmp_path) as folder:
        values = np.memmap(f"{folder}/f", mode="w+", dtype="u1", shape=2 * MIB)
        store = gs.Store(folder, device="cpu", layers=[gs.layers.Cache(host_bytes=8 * MIB)])
        for step in range(3):
            values[:] = step
            assert (store.read("f") == step).all()


def test_a_time_to_live_holds_only_for_the_credentials_that_asked(origin, tier):
    def answer(request):
        login = f"{request.target} {request.headers.get('authorization')}"
        if not re.search("good|Basic dTpnb29k", login):
            return servers.Response(403)
        return servers.Response(200, {"ETag": '"1"'}, b"private")

    cache = origin.cache(tier, ttl_seconds=60)
    with servers.Server(answer) as server:
        bucket = {"endpoint": server.url, "region": "r", "secret_access_key": "secret"}
        bucket |= {"disable_config_load": True, "disable_ec2_metadata": True}
        for place in (
            lambda word: (server.url, {"username": "u", "password": word}),
            lambda word: (f"{server.url}?X-Amz-Signature={word}", {}),
            lambda word: ("s3://test", bucket | {"access_key_id": word}),
        ):
            owner, twin, guest = (
                gs.Store(url, options=options, layers=[cache], device="cpu")
                for url, options in map(place, ("good", "good", "bad"))
            )
            assert owner.read("f").tobytes() == b"private"
            server.requests.clear()
            assert (twin.read("f").tobytes(), len(server.requests)) == (b"private", 0)
            with pytest.raises(gs.PermissionDenied):
                guest.read("f")


@pytest.mark.parametrize("most", [4, 1000])
def test_a_change_of_a_folder_ends_the_versions_below_it_and_no_others(monkeypatch, most):
    monkeypatch.setattr(versions, "_FEWEST_REMEMBERED", most)
    known, model = versions.Versions(Tiers(0, 0, None, 0), 1000), {}
    random, files = np.random.default_rng(0), [*map("/".join, itertools.product("ab", repeat=4))]
    for step in range(300):
        path = str(random.choice(files))
        if random.random() < 0.8:
            model[path] = Version(step, "tag", True)
            known.remember(path, "", model[path], time.time(), known.changes)
        else:
            path = path[: random.choice([1, 3, 5, 7])]
            known.invalidate(path, below=True)
            model = {file: model[file] for file in model if not file.startswith(path)}
        found = {file: version for file in files if (version := known.recall(file, ""))}
        assert found == model if most > len(files) else found.items() <= model.items()
        assert max(len(found), len(known._changed_folders)) <= most


def test_a_file_too_new_for_a_coarse_clock_is_not_cached(origin, monkeypatch):
    store, now = origin.store(cache := origin.cache("host")), time.time_ns()
    monkeypatch.setattr(gs.core.File, "changed_ns", now // 10**9 * 10**9)
    monkeypatch.setattr(reader.time, "time_ns", lambda: now)
    for seed in range(2):
        payload = origin.put("f", 10, seed)
        assert store.read("f").tobytes() == payload
    assert "nothing tells this version" in store.explain("f").reason
    assert cache.stats().host.held_bytes == 0


def test_bytes_of_two_versions_are_not_kept(origin):
    origin.put("f", 100)
    store = origin.store(cache := origin.cache())
    origin.before_read = lambda: origin.put("f", 100, seed=1)
    with pytest.raises(gs.Changed):
        store.read("f")
    assert cache.stats().disk.held_bytes == 0


def with_etag(etag):
    def fault(request, answer):
        response = answer(request)
        response.headers["ETag"] = etag
        return response

    return fault


@pytest.mark.parametrize("etag", [None, 'W/"1"'])
def test_an_object_without_a_version_is_cached_only_with_a_time_to_live(site, tmp_path, etag):
    site.fault = with_etag(etag)
    strict = gs.Store(site.url, layers=[gs.layers.Cache(host_bytes=8 * MIB)])
    lenient = gs.Store(site.url, layers=[gs.layers.Cache(host_bytes=8 * MIB, ttl_seconds=60)])
    payloads = [noise(2 * MIB, seed) for seed in range(3)]
    for step, payload in enumerate(payloads):
        (tmp_path / "f").write_bytes(payload)
        assert strict.read("f").tobytes() == payload
        # Its first block alone is never joined with blocks that come later.
        size = 2 * MIB if step else 5
        assert lenient.read("f", size=size).tobytes() == payloads[min(step, 1)][:size]


def test_a_filesystem_that_has_only_times_is_not_cached():
    filesystem, root = fsspec.filesystem("memory"), f"/{uuid.uuid4()}"
    filesystem.pipe(f"{root}/f", b"x")
    store = gs.Store(FsspecService(filesystem, root), layers=[gs.layers.Cache(host_bytes=MIB)])
    assert "not cached" in store.explain("f").reason


def test_services_that_look_alike_share_nothing(origin):
    def echo(request):
        text = f"{request.headers['host']} {request.target} {request.headers.get('authorization')}"
        return servers.Response(200, {"ETag": '"same"'}, text.encode().ljust(99))

    cache = origin.cache(ttl_seconds=60)
    with servers.Server(echo) as one, servers.Server(echo) as two:
        places = [(url, {}) for url in (one.url, two.url, f"{one.url}/d", f"{one.url}?id=hush")]
        places += [(one.url, {"token": "hush"}), (one.url, {"username": "u", "password": "hush"})]
        stores = [gs.Store(url, options=options, layers=[cache]) for url, options in places]
        for name in (b"one", b"two"):
            stores.append(gs.Store("memory://", layers=[cache]))
            stores[-1].write("f", name)
        assert len({store.read("f").tobytes() for store in stores}) == len(stores)
    for url, options in places:
        assert "hush" not in open_service(url, options).identity("f")


def test_a_bucket_is_known_by_its_endpoint_and_not_by_its_spelling_or_keys(s3):
    def identity(url, key, **more):
        return open_service(url, s3.options | more).identity(key)

    ours = identity("s3://test/a", "b")
    assert ours == identity("s3://test", "a/b") == identity("s3://test", "b", root="/a/")
    assert ours == identity("s3://test/a", "b", secret_access_key="other")
    others = (
        identity("s3://other/a", "b"),
        identity("s3://test/a", "b", endpoint="http://127.0.0.1"),
    )
    assert ours not in others
    assert "dummy" not in ours
    settings = {"key": s3.options["access_key_id"], "secret": s3.options["secret_access_key"]}
    filesystem = fsspec.filesystem("s3", endpoint_url=s3.options["endpoint"], **settings)
    assert FsspecService(filesystem, "test/a").identity("b") == ours


@pytest.mark.parametrize("how", ["token", "endpoint"])
def test_two_logins_to_one_server_share_nothing(how):
    def options(user):
        login = f"{user}:hush@" if how == "endpoint" else ""
        return {how: user} | {"endpoint": f"http://{login}127.0.0.1:1"}

    assert [open_service("webdav://", options(user)).identity("f") for user in "ab"] == [None] * 2


def test_signing_a_url_again_keeps_its_entries(s3):
    s3.put("f", payload := noise(100))
    cache, address = gs.layers.Cache(host_bytes=MIB), s3._address("f")
    for seconds in (100, 200):
        url = s3.client.generate_presigned_url("get_object", address, ExpiresIn=seconds)
        assert gs.Store(url, layers=[cache]).read("").tobytes() == payload
    assert cache.stats().host.hits == 1


def test_with_a_time_to_live_a_hit_makes_no_call(origin, tier, monkeypatch):
    old, cache = origin.put("f", 3 * MIB), origin.cache(tier, ttl_seconds=60)
    origin.store(cache).read("f", size=MIB)
    new = origin.put("f", 3 * MIB, seed=1)
    origin.calls.clear()
    store = origin.store(origin.cache(ttl_seconds=60) if tier == "disk" else cache)
    assert (store.read("f", size=9).tobytes(), origin.calls) == (old[:9], [])
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert store.read("f", size=9).tobytes() == new[:9]


@pytest.mark.parametrize("verb", ["read", "read_ranges", "file"])
def test_a_miss_of_an_outdated_version_mixes_nothing(origin, tier, verb):
    origin.put("f", 3 * MIB)
    store = origin.store(origin.cache(tier, ttl_seconds=60))
    store.read("f", size=1)
    new = origin.put("f", 3 * MIB, seed=1)
    if verb == "file":
        with store.open("f") as file, pytest.raises(gs.Changed, match="ttl_seconds"):
            file.read()
    found = store.read_ranges("f", [0], 3 * MIB) if verb == "read_ranges" else store.read("f")
    assert found.tobytes() == new


@pytest.mark.parametrize("successor", [None, "d", "d/f/g"])
def test_an_open_file_whose_remembered_object_is_gone_has_changed(successor):
    cache = gs.layers.Cache(host_bytes=8 * MIB, ttl_seconds=60)
    store = gs.Store("memory://", device="cpu", layers=[cache])
    store.write("d/f", noise(3 * MIB))
    store.read("d/f", size=1)
    with store.open("d/f") as file:
        store.delete("d", recursive=True)
        if successor:
            store.write(successor, b"")
        with pytest.raises(gs.Changed):
            file.read()


def test_an_open_file_without_a_version_says_that_it_was_evicted(site, tmp_path):
    site.fault = with_etag(None)
    (tmp_path / "f").write_bytes(noise(MIB))
    cache = gs.layers.Cache(host_bytes=8 * MIB, ttl_seconds=60)
    store = gs.Store(site.url, device="cpu", layers=[cache])
    store.read("f")
    with store.open("f") as file:
        cache.close()
        with pytest.raises(gs.Changed, match="left the cache"):
            file.read()


def append(store):
    with store.open("d/f", "ab") as file:
        file.write(b"er")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda store: store.write("d/f", b"new"), b"new"),
        (append, b"older"),
        (lambda store: store.copy("other", "d/f"), b"other"),
        (lambda store: store.rename("other", "d/f"), b"other"),
        (lambda store: store.rename("d", "e"), None),
        (lambda store: store.delete("d/f"), None),
        (lambda store: store.delete("d", recursive=True), None),
    ],
)
def test_a_change_through_any_store_of_the_cache_invalidates(origin, tier, change, expected):
    store = origin.store(cache := origin.cache(tier, ttl_seconds=60))
    store.write("d/f", b"old"), store.write("other", b"other")
    store.read("d/f")
    change(origin.store(origin.cache() if tier == "disk" else cache))
    if expected:
        assert getattr(cache.stats(), tier).held_bytes == 0
        assert store.read("d/f").tobytes() == expected
    else:
        with pytest.raises(gs.NotFound):
            store.read("d/f")


def test_a_version_opened_before_a_write_is_not_remembered_after_it(origin, tier):
    class WriteOnce(gs.layers.Layer):
        def around(self, call, proceed):
            result = proceed()
            if call.operation == "open" and pending:
                store.write("f", pending.pop())
            return result

    pending, old = [b"new"], origin.put("f", 3)
    store = gs.Store(origin.root, layers=[WriteOnce(), origin.cache(tier, ttl_seconds=60)])
    assert [store.read("f").tobytes() for _ in range(2)] == [old, b"new"]
