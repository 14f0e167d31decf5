"""What the fsspec adapter may not do in silence."""

import os
import pickle
import tempfile

import fsspec
import numpy as np
import pytest

import gds_store as gs
from tests.support import optional


@pytest.fixture
def fs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fsspec.filesystem("gds")


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("parent", [None, "/dev/shm"])
def test_a_pickled_file_does_not_go_on_in_another_version(tmp_path, parent, cached):
    fs = fsspec.filesystem("gds", layers=[gs.layers.Cache(host_bytes=1 << 23)] * cached)
    with tempfile.TemporaryDirectory(dir=parent or tmp_path) as folder:
        fs.pipe(path := f"{folder}/a", b"aaaa")
        with fs.open(path) as file:
            file.read(2)
            pickled = pickle.dumps(file)
        fs.pipe(path, b"bbbb")
        with pytest.raises(gs.Changed):
            pickle.loads(pickled)


def test_a_read_without_a_cache_syncs_nothing(fs, monkeypatch):
    fs.pipe("a", b"aaaa")
    monkeypatch.setattr(os, "fdatasync", (synced := []).append)
    with fs.open("a") as file, pickle.loads(pickle.dumps(file)) as again:
        assert file.read() == again.read() == b"aaaa"
    assert not synced


@pytest.mark.parametrize("url", ["s3://b/k", "s3:/b/k", "gds::s3://b/k"])
def test_a_url_is_no_local_path(fs, url):
    fs.pipe("a", b"a")
    for verb, *arguments in (
        (fs.pipe, url, b""),
        (fs.makedirs, url),
        (fs.cp, "a", url),
        (fs.mv, "a", url),
        (fs.get_file, "a", url),
    ):
        with pytest.raises(gs.InvalidPath):
            verb(*arguments)
    assert os.listdir() == ["a"]


@pytest.mark.parametrize("verb", ["cp", "get", "put"])
def test_a_copy_of_a_private_file_is_private(fs, tmp_path, verb):
    (tmp_path / "a").touch(0o600)
    getattr(fs, verb)("a", "b")
    assert os.stat("b").st_mode & 0o777 == 0o600


def test_json_shows_secrets_only_when_asked():
    inner = {"headers": {"X-Login": "hush"}, "client_kwargs": {"auth": "hush"}, "block_size": 7}
    inner["params"] = {"sig": "hush"}
    for options in (
        {"target_protocol": "http", "target_options": inner},
        {"fs": fsspec.filesystem("http", **inner)},
    ):
        fs = fsspec.filesystem("gds", **options)
        assert "hush" not in f"{fs.to_json()} {fs.to_dict()} {fs!r}"
        assert fsspec.AbstractFileSystem.from_json(fs.to_json()).target.filesystem.block_size == 7
        assert fs.to_json(include_password=True).count("hush") == 3


def test_json_hides_a_secret_that_was_given_by_position():
    wrapped = optional("s3fs").S3FileSystem(False, "http://127.0.0.1:1", "id", "hush")
    text = fsspec.filesystem("gds", fs=wrapped).to_json()
    assert "hush" not in text
    assert '"endpoint_url": "http://127.0.0.1:1"' in text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_appended_text_has_no_second_byte_order_mark(fs, encoding):
    for word in ("one", "two"):
        with fsspec.open("gds://a", "a", encoding=encoding) as file:
            file.write(word)
    assert fs.cat("a") == "onetwo".encode(encoding)


@pytest.mark.parametrize("path", ["d", "./d", "d/", "~/d", "file://d"])
def test_a_relative_url_is_spelt_as_the_listings_are(fs, tmp_path, monkeypatch, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    fs.pipe("d/f", b"x")
    found, root = fsspec.url_to_fs(f"gds://{path}")
    assert found is fs
    assert found.find(root) == [f"{root}/f"]
    with pytest.raises(gs.InvalidPath, match="chain"):
        fsspec.url_to_fs(f"gds://{path}", target_protocol="memory")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_zarr_group_at_a_relative_url_has_its_members(fs):
    zarr = optional("zarr")
    zarr.open_group("gds://cube.zarr", mode="w").create_array("t", shape=(2,), dtype="u1")
    zarr.consolidate_metadata("gds://cube.zarr")
    assert list(zarr.open_group("cube.zarr", mode="r")) == ["t"]


@pytest.mark.parametrize("mode", ["wb", "w+b"])
def test_h5py_writes_through_a_local_file(fs, mode):
    h5py, values = optional("h5py"), np.arange(400_000).reshape(-1, 100)
    with fsspec.open("gds://a.h5", mode) as sink, h5py.File(sink, "w", rdcc_nbytes=0) as file:
        dataset = file.create_dataset("x", values.shape, "i8", compression="gzip")
        dataset[:, :33], dataset[:, 33:] = values[:, :33], values[:, 33:]
    with h5py.File("a.h5") as file:
        assert np.array_equal(file["x"], values)
