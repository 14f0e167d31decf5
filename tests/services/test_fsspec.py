"""An fsspec filesystem as a service."""

import gc
import pickle
import tempfile
import time

import fsspec
import pytest

import gds_store as gs
from gds_store.services.fsspec.service import FsspecService
from tests import s3 as s3_tools
from tests import servers
from tests.support import MIB, noise, optional, watched


def s3fs(endpoint, **options):
    return optional("s3fs").S3FileSystem(
        key=s3_tools.KEY,
        secret=s3_tools.SECRET,
        endpoint_url=endpoint,
        default_block_size=5 * MIB,
        skip_instance_cache=True,
        **options,
    )


@pytest.fixture(params=["file", "memory", "s3"])
def place(request, tmp_path):
    """A filesystem, and a root in it."""
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        yield s3fs(s3.server.endpoint), s3.url.removeprefix("s3://")
    else:
        fs = fsspec.filesystem(request.param)
        fs.makedirs(root := f"{tmp_path}/root")
        yield fs, root
        fs.rm(root, recursive=True)


def store_of(place, **options):
    return gs.Store(FsspecService(*place), device="cpu", **options)


def test_the_tree(place):
    store = store_of(place)
    for path in ("a/b/c", "a/*", "a/d"):
        store.write(path, b"xy")
    assert (store.stat("a/d").size, store.stat("a").is_dir) == (2, True)
    assert store.stat("a/d").modified.timestamp() == pytest.approx(time.time(), abs=60)
    assert {entry.path for entry in store.list("a")} == {"a/b", "a/*", "a/d"}
    store.delete("a/*")
    store.delete("missing")
    assert {entry.path for entry in store.list(recursive=True)} == {"a", "a/b", "a/b/c", "a/d"}
    with pytest.raises(gs.IsADirectory):
        store.read("a")
    with pytest.raises(gs.IsADirectory):
        store.delete("a")
    store.delete("a", recursive=True)
    assert not store.exists("a/b/c")


def test_deleting_does_not_follow_a_link(tmp_path):
    for folder in ("kept", "doomed"):
        (tmp_path / folder).mkdir()
    (tmp_path / "kept/f").write_bytes(b"x")
    (tmp_path / "doomed/link").symlink_to("../kept")
    store_of((fsspec.filesystem("file"), str(tmp_path))).delete("doomed", recursive=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["f", "kept"]


@pytest.mark.parametrize("size", [0, 100, 17 * MIB])
def test_round_trip_through_a_pickled_store(place, size):
    fs, root = place
    store = pickle.loads(pickle.dumps(store_of(place)))
    store.write("f", payload := noise(size))
    fs.invalidate_cache()
    assert fs.cat_file(f"{root}/f") == store.read("f").tobytes() == payload
    assert s3_tools.SECRET not in repr(store)


@pytest.mark.parametrize(
    "new", [b"b" * 9 * MIB, b"b", None], ids=["same size", "shorter", "deleted"]
)
def test_a_read_does_not_mix_versions(place, new):
    fs, root = place
    fs.pipe_file(f"{root}/f", b"a" * 9 * MIB)
    with store_of(place).open("f") as file:
        assert file.read_array(10).tobytes() == b"a" * 10
        time.sleep(0.02)  # A local file is told by its time, which moves in ticks.
        fs.rm_file(f"{root}/f") if new is None else fs.pipe_file(f"{root}/f", new)
        file.seek(8 * MIB)
        with pytest.raises(gs.Changed):
            file.read_array(10)


def test_a_failed_write_leaves_the_old_object_and_no_debris(place, tmp_path, monkeypatch):
    def fail(moved):
        if moved > 12 * MIB:
            raise ZeroDivisionError

    fs, root = place
    fs.pipe_file(f"{root}/f", b"old")
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    with pytest.raises(ZeroDivisionError):
        store_of(place, layers=watched(fail)).write("f", noise(24 * MIB))
    gc.collect()
    fs.invalidate_cache()
    assert fs.cat_file(f"{root}/f") == b"old"
    assert not list(tmp_path.rglob("gds-store-*"))
    if hasattr(fs, "list_multipart_uploads"):
        bucket, prefix = root.split("/")
        assert not [u for u in fs.list_multipart_uploads(bucket) if u["Key"].startswith(prefix)]


@pytest.mark.parametrize("size", [1, 9 * MIB])
def test_the_second_of_two_creators_loses(s3, size):
    store = store_of((s3fs(s3.server.endpoint), s3.url.removeprefix("s3://")))
    file = store.open("f", "xb")
    file.write(noise(size))
    s3.put("f", b"first")
    with pytest.raises(gs.AlreadyExists):
        file.close()
    assert s3.contents() == {"f": b"first"}


@pytest.fixture
def local(tmp_path):
    return store_of((fsspec.filesystem("file"), str(tmp_path)))


@pytest.mark.parametrize("path", ["f/x", "f/x/y"])
def test_a_file_among_the_parents_is_not_taken_for_an_existing_target(local, path):
    local.write("f", b"x")
    with pytest.raises(gs.NotADirectory):
        local.write(path, b"y", if_not_exists=True)
    with pytest.raises(gs.NotADirectory):
        local.open(path, "ab")
    with pytest.raises(gs.NotADirectory):
        local.create_dir(path)
    with pytest.raises(gs.AlreadyExists):
        local.create_dir("f")


@pytest.mark.parametrize("path", ["a*", "a?", "[a]/f"])
def test_an_append_that_s3fs_would_botch_is_refused_and_loses_nothing(s3, path):
    s3.put(path, b"old")
    store = store_of((s3fs(s3.server.endpoint), s3.url.removeprefix("s3://")))
    with pytest.raises(gs.Unsupported, match="cannot append"):
        store.open(path, "ab")
    gc.collect()
    assert s3.contents() == {path: b"old"}


def test_a_folder_of_a_local_filesystem_is_local(tmp_path):
    store = gs.Store(FsspecService(fsspec.filesystem("dir", path=str(tmp_path))), device="cpu")
    store.write("b/k", b"new")
    assert (tmp_path / "b/k").read_bytes() == store.read("b/k").tobytes() == b"new"
    assert [path for path, _ in store.list(recursive=True)] == ["b", "b/k"]


def test_an_append_creates_parents(local):
    with local.open("a/b/f", "ab") as file:
        file.write(b"x")
    assert local.read("a/b/f").tobytes() == b"x"


def test_an_open_file_whose_folder_became_a_file_has_changed(local):
    local.write("a/f", b"x")
    with local.open("a/f") as file:
        local.delete("a", recursive=True)
        local.write("a", b"y")
        with pytest.raises(gs.Changed):
            file.read()


@pytest.mark.parametrize("deleting", [False, True])
def test_a_folder_that_vanishes_during_a_walk_is_passed_over(
    local, tmp_path, monkeypatch, deleting
):
    filesystem = type(fsspec.filesystem("file"))
    plain_ls = filesystem.ls

    def ls(self, path, **options):
        listing = plain_ls(self, path, **options)
        (tmp_path / "a/gone").rmdir()
        return listing

    local.create_dir("a/gone")
    local.write("a/f", b"x")
    monkeypatch.setattr(filesystem, "ls", ls)
    if deleting:
        local.delete("a", recursive=True)
        assert not local.exists("a")
    else:
        assert {entry.path for entry in local.list("a", recursive=True)} == {"a/f", "a/gone"}


@pytest.fixture
def web(tmp_path):
    optional("aiohttp")
    (tmp_path / "f").write_bytes(b"0123456789")
    with servers.Server(servers.files(tmp_path)) as server:
        yield server, store_of((fsspec.filesystem("http"), server.url))


@pytest.mark.parametrize(
    "failure", [servers.Response(503), servers.Response(206, {}, b"234", cut_at=1)]
)
def test_a_passing_fault_is_retried(web, failure):
    (server, store), failures = web, [failure]
    server.fault = lambda ask, answer: failures.pop() if ask.range and failures else answer(ask)
    assert store.read("f", offset=2, size=3).tobytes() == b"234"
    assert not failures


@pytest.mark.parametrize("body", [b"2", b"0123456789"])
def test_a_range_of_the_wrong_size_is_an_error(web, body):
    server, store = web
    server.fault = lambda ask, answer: servers.Response(200, {}, body) if ask.range else answer(ask)
    with pytest.raises(gs.StoreError, match=f"{len(body)} bytes came"):
        store.read("f", offset=2, size=3)


def test_an_error_that_the_caller_is_handling_is_not_taken_for_the_cause(web):
    try:
        raise ConnectionError
    except ConnectionError:
        assert not web[1].exists("missing")


def test_a_filesystem_that_retries_is_not_retried_again():
    with servers.Server(lambda request: servers.Response(503)) as server:
        fs = s3fs(server.url, config_kwargs={"retries": {"total_max_attempts": 1}})
        with pytest.raises(ConnectionError, match="503"):
            store_of((fs, "bucket")).exists("f")
    assert len(server.requests) == 1


def test_a_url_behind_the_adapter_says_that_it_is_read_only(web):
    fs, url = fsspec.url_to_fs(f"gds::{web[0].url}/f?signature=hush")
    for write in (lambda: fs.pipe_file(url, b"x"), lambda: fs.open(url, "ab")):
        with pytest.raises(gs.Unsupported, match="read-only") as caught:
            write()
        assert "hush" not in str(caught.value)


def test_an_asynchronous_filesystem_is_refused():
    optional("aiohttp")
    with pytest.raises(ValueError, match="asynchronous"):
        FsspecService(fsspec.filesystem("http", asynchronous=True))
