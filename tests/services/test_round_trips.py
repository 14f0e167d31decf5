"""How often a verb has to wait for a bucket, one answer after another."""

import threading
from contextlib import contextmanager

import fsspec
import numpy as np
import pytest

import gds_store as gs
from bench.bucket import Model, serve
from tests import servers
from tests.support import optional

TENSORS = {f"layer.{n}.weight": np.full(100, n, "f4") for n in range(200)}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    gs.save(folder / "plain/model.safetensors", TENSORS)
    gs.save(folder / "sharded/model.safetensors", TENSORS, shard_bytes=20_000)
    (folder / "files").mkdir()
    for number in range(40):
        (folder / f"files/{number}").write_bytes(b"x")
    with serve(folder, Model(slowdown=1, wait_seconds=0)) as running:
        yield running


@pytest.fixture
def proxy(bucket):
    with servers.Server(servers.forward(bucket.endpoint)) as server:
        server.store = gs.Store(
            bucket.url, options=bucket.options | {"endpoint": server.url}, device="cpu"
        )
        yield server


@contextmanager
def together(proxy, count, is_guest):
    """None of the first so many requests is answered before all of them have come."""
    barrier, guests = threading.Barrier(count, timeout=20), []

    def fault(request, answer):
        if is_guest(request):
            guests.append(request)
            if request in guests[:count]:
                barrier.wait()
        return answer(request)

    proxy.fault = fault
    yield
    assert len(guests) >= count
    assert not barrier.broken


def distinct(proxy):
    """A request that is late gets a second one, which does not count."""
    return len({(r.method, r.target, r.range and r.range[1]) for r in proxy.requests})


def assert_loaded(found):
    assert {name: array[0] for name, array in found.items()} == {
        name: array[0] for name, array in TENSORS.items()
    }


def test_a_file_takes_its_header_and_then_its_data(proxy):
    assert_loaded(gs.load((proxy.store, "plain/model.safetensors")))
    assert distinct(proxy) <= 2


@pytest.mark.parametrize(("folder", "most_requests"), [("plain", 6), ("sharded", 9)])
def test_what_a_folder_may_hold_is_asked_for_at_once(proxy, folder, most_requests):
    with together(proxy, 3, lambda request: "list-type" not in request.target):
        assert_loaded(gs.load((proxy.store, folder)))
    assert distinct(proxy) <= most_requests


def test_shards_are_opened_at_once(proxy):
    with together(proxy, 4, lambda request: "-of-" in request.target):
        assert_loaded(gs.load((proxy.store, "sharded")))


def test_the_old_shards_are_deleted_at_once(proxy):
    gs.save(where := (proxy.store, "saved/m.safetensors"), TENSORS, shard_bytes=20_000)
    proxy.requests.clear()
    with together(proxy, 4, lambda r: r.method == "DELETE" and "-of-" in r.target):
        gs.save(where, TENSORS, shard_bytes=20_000, wait=False).result()
    assert sum(request.method != "GET" for request in proxy.requests) <= 26


def test_a_flow_asks_for_many_files_at_once(proxy):
    with together(
        proxy, 40, lambda request: "/files/" in request.target and request.method == "GET"
    ):
        assert len(list(gs.Flow.from_files((proxy.store, "files/*")))) == 40


def test_bytes_behind_s3fs_go_by_the_s3_service(bucket):
    optional("s3fs")
    options = {"key": "key", "secret": "secret", "endpoint_url": bucket.endpoint}
    fs, root = fsspec.url_to_fs(f"gds::{bucket.url}/chain", s3=options)
    fs.pipe_file(f"{root}/first", b"1")
    assert len(fs.ls(root)) == 1
    fs.pipe_file(f"{root}/second", b"2")
    assert len(fs.ls(root)) == 2
    bucket.take_log()
    assert fs.cat_file(f"{root}/second") == b"2"
    assert len(bucket.take_log()) == 1
