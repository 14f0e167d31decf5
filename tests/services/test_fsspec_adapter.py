"""What the fsspec adapter may not do in silence."""

import os
import pickle

import fsspec
import pytest

import gds_store as gs


@pytest.fixture
def fs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fsspec.filesystem("gds")


def test_a_pickled_file_does_not_go_on_in_another_version(fs):
    fs.pipe("a", b"aaaa")
    with fs.open("a") as file:
        file.read(2)
        pickled = pickle.dumps(file)
    fs.pipe("a", b"bbbb")
    with pytest.raises(gs.Changed):
        pickle.loads(pickled)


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


@pytest.mark.parametrize("mode", ["wb", "w"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_file_that_is_never_closed_is_said_to_be_lost(fs, caplog, mode, compression):
    with pytest.warns(ResourceWarning):
        fs.open("a", mode, compression=compression).write(b"x" if "b" in mode else "x")
    assert ("never closed" in caplog.text, os.listdir()) == (True, [])
