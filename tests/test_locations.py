"""A path, a URL and a pair all name one object."""

import os
from pathlib import Path
from urllib.parse import urlencode

import fsspec
import numpy as np
import pytest

import gds_store as gs
from gds_store.store.locations import locate
from tests.support import optional


def test_every_spelling_finds_the_file(tmp_path, monkeypatch):
    (tmp_path / "a b").write_bytes(b"abc")
    monkeypatch.chdir(tmp_path)
    for location in ["a b", tmp_path / "a b", (tmp_path / "a b").as_uri(), (gs.Store("."), "a b")]:
        store, path = locate(location)
        assert store.stat(path).size == 3


@pytest.mark.parametrize("folder", [".", "d/..", "d/../"])
def test_a_folder_may_have_no_name_of_its_own(folder, tmp_path, monkeypatch):
    (tmp_path / "d").mkdir()
    monkeypatch.chdir(tmp_path)
    store, path = locate(folder)
    assert [entry.path for entry in store.list(path)] == ["d"]


@pytest.mark.parametrize(
    ("location", "kind", "words"),
    [
        ("", gs.InvalidPath, "empty"),
        ("memory://x", gs.InvalidPath, "new, empty store"),
        (b"x", TypeError, "not bytes"),
        (("dir", "x"), TypeError, "pair"),
    ],
)
def test_what_names_nothing_is_refused(location, kind, words):
    with pytest.raises(kind, match=words):
        locate(location)


ENTRY_POINTS = {
    "save": lambda url: gs.save(url, np.arange(3)),
    "load": gs.load,
    "open_array": gs.open_array,
    "Store": gs.Store,
    "from_files": lambda url: gs.Flow.from_files(url).collect(),
    "from_chunks": lambda url: gs.Flow.from_chunks(url).collect(),
    "Flow.write": lambda url: gs.Flow.from_iter([b"x"]).write(url),
    "a cache": lambda url: gs.TensorCache(disk=url, disk_bytes=1 << 20),
}


@pytest.mark.parametrize("enter", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
@pytest.mark.parametrize(
    "spoil", [Path, os.path.abspath, " {}".format, '"{}"'.format, "out/{}".format]
)
@pytest.mark.parametrize("url", ["s3://b/x.npy", "gds::gs://b/x.npy"])
def test_a_damaged_url_is_no_local_path(tmp_path, monkeypatch, enter, spoil, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gs.InvalidPath, match="looks like a damaged"):
        enter(spoil(url))
    assert not list(tmp_path.iterdir())


def test_folders_with_colons_stay_usable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s3:").mkdir()
    for path in ("run:/x.npy", "a::b/x.npy", "./s3:/x.npy"):
        gs.save(path, np.arange(3))
        assert np.load(path).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "form", ["gds://{}", "gds::{}", "gds::file://{}", "simplecache::file://{}"]
)
def test_fsspecs_forms_of_a_local_path(tmp_path, form):
    folder = form.format(tmp_path)
    gs.save(f"{folder}/x.npy", np.arange(3))
    assert np.load(tmp_path / "x.npy").tolist() == gs.load(f"{folder}/x.npy").tolist()
    assert [entry.path for entry in gs.Store(folder).list()] == ["x.npy"]
    assert len(gs.Flow.from_files(f"{folder}/*.npy").collect()) == 1


def test_fsspecs_form_of_a_bucket(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    query = urlencode(s3.options)
    gs.save(f"gds::{s3.url}/why?/x.npy?{query}", np.arange(3))
    assert list(s3.contents()) == ["why?/x.npy"]
    assert gs.Store(f"gds::{s3.url}/why?", options=s3.options).exists("x.npy")

    optional("s3fs")
    login = {"key": s3.options["access_key_id"], "secret": s3.options["secret_access_key"]}
    monkeypatch.setitem(fsspec.config.conf, "s3", login | {"endpoint_url": s3.server.endpoint})
    assert gs.load(f"gds::{s3.url}/why?/x.npy").tolist() == [0, 1, 2]
    assert not list(tmp_path.iterdir())


def test_a_filesystem_of_fsspecs(tmp_path):
    memory, name = fsspec.filesystem("memory"), tmp_path.name
    gs.save(f"gds::memory://{name}/x.npy", np.arange(3))
    assert [entry.path for entry in gs.Store(memory).list(name)] == [f"{name}/x.npy"]
    assert gs.load((gs.Store(memory), f"{name}/x.npy")).tolist() == [0, 1, 2]
    assert gs.Store(fsspec.filesystem("file")).stat(str(tmp_path)[1:]).is_dir


@pytest.mark.parametrize("other", ["./data", "data/../data", "link", "data//"])
def test_a_cache_knows_an_object_under_any_name(tmp_path, monkeypatch, other):
    monkeypatch.chdir(tmp_path)
    os.symlink("data", "link")
    layers = [gs.layers.Cache(host_bytes=4 << 20, ttl_seconds=600)]
    reader, writer = (gs.Store(root, device="cpu", layers=layers) for root in ("data", other))
    for value in (b"old", b"new"):
        (writer if value == b"new" else reader).write("k", value)
        assert reader.read("k").tobytes() == value
