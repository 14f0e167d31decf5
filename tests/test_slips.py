"""Slips that would put bytes under the wrong name get what was meant, or a refusal."""

import gzip
import io
import os
from pathlib import Path

import numpy as np
import pytest

import gds_store as gs


@pytest.mark.parametrize("root", [None, "memory://"])
@pytest.mark.parametrize("path", [Path("s3://b/k"), "gs:/b/k", Path("out") / "https://host/k"])
def test_what_is_left_of_a_url_is_no_path_in_a_store(tmp_path, root, path):
    store = gs.Store(root or tmp_path)
    store.write("f", b"x")
    for verb, *arguments in (
        (store.write, path, b"x"),
        (store.open, path, "wb"),
        (store.open, path, "ab"),
        (store.copy, "f", path),
        (store.rename, "f", path),
        (store.create_dir, path),
        (store.delete, path),
        (store.exists, path),
        (gs.save, (store, path), {"x": np.ones(1)}),
    ):
        with pytest.raises(gs.InvalidPath, match="damaged"):
            verb(*arguments)
    assert [entry.path for entry in store.list()] == ["f"]


def test_a_folder_that_is_named_as_a_scheme_is_usable(tmp_path):
    (store := gs.Store(tmp_path)).create_dir("s3:")
    store.write("s3:/k", b"x")
    store.write("12:/k", b"x")
    assert sorted(os.listdir(tmp_path)) == ["12:", "s3:"]


def test_a_bare_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    gs.save("~/model.safetensors", {"w": np.ones(1)})
    for home in ("~", Path("~"), "gds://~"):
        assert list(gs.load(home, device="cpu")) == ["w"]


@pytest.mark.parametrize("count", [0, 2, 100])
@pytest.mark.parametrize("name", ["a.npy", "a.H5", "a.parquet", "a.safetensors", "a.tar.gz"])
def test_a_flow_writes_no_bare_items_under_a_formats_name(tmp_path, name, count):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(gs.FormatError, match="bare bytes"):
        gs.Flow.from_iter([np.arange(3.0)] * count).write(tmp_path / name)
    assert (tmp_path / name).read_bytes() == b"old"


@pytest.mark.parametrize("name", ["a.csv", "a.fits", "a.nii", "a.orc", "a.xlsx"])
def test_numbers_without_a_zero_byte_are_no_text_nor_any_other_format(tmp_path, name):
    numbers = np.random.default_rng(0).normal(size=100)
    numbers.view("u1")[numbers.view("u1") == 0] = 255
    with pytest.raises(gs.FormatError, match="bare bytes"):
        gs.Flow.from_iter([numbers]).write(tmp_path / name)


def test_a_flow_writes_a_formats_own_bytes(tmp_path):
    np.save(saved := io.BytesIO(), np.arange(500))
    for name, data in {
        "a.npy": saved.getvalue(),
        "a.gz": gzip.compress(b""),
        "a.csv": b"1,2",
    }.items():
        gs.Flow.from_iter([data[:2], b"", data[2:]]).write(tmp_path / name)
        assert (tmp_path / name).read_bytes() == data
