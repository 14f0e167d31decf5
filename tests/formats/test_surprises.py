"""A load or a save does what its user meant, or says that it did not."""

import errno
import json
import os
import signal
import struct
import zipfile

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.headers import zips
from tests.support import MIB, optional, watched

W = np.arange(24, dtype="f4").reshape(4, 6)
SHARING = {
    "tied": lambda a: a,
    "transposed": lambda a: a.T,
    "rows": lambda a: a[1:3],
    "columns": lambda a: a[:, ::2],
    "flat": lambda a: a.reshape(-1),
}


@pytest.fixture(params=["numpy", "torch", "cupy"])
def zeros(request):
    library = request.getfixturevalue("cupy") if request.param == "cupy" else None
    library = library or optional(request.param)
    return library.zeros((4, 6), dtype=library.float32)


@pytest.mark.parametrize("view", SHARING.values(), ids=SHARING)
def test_shared_memory_needs_one_name_and_equal_values(tmp_path, zeros, view):
    path, into = tmp_path / "m.safetensors", {"part": view(zeros), "whole": zeros}
    for stored in ({"whole": W}, {"whole": W, "part": view(W)}):
        zeros[...] = 0
        gs.save(path, stored)
        gs.load(path, into=into)
        assert zeros.tolist() == W.tolist()
    gs.save(path, {"whole": W, "part": view(W + 1)})
    with pytest.raises(ValueError, match="share their memory, but differ"):
        gs.load(path, into=into)
    gs.load(path, into=into, select=["whole"])
    assert zeros.tolist() == W.tolist()


def test_a_part_does_not_stand_in_for_the_whole(tmp_path):
    gs.save(path := tmp_path / "m.safetensors", {"part": W[:, ::2]})
    out = np.zeros_like(W)
    with pytest.raises(ValueError, match="the file lacks: 'other'"):
        gs.load(path, into={"part": out[:, ::2], "other": out[:2, 1::2]})


def test_extra_state_is_said_to_need_load_state_dict(tmp_path):
    gs.save(path := tmp_path / "m.safetensors", {"layer._extra_state": W})
    with pytest.raises(ValueError, match=r"layer\._extra_state.*load_state_dict"):
        gs.load(path, into={"layer._extra_state": np.zeros_like(W)})


@pytest.mark.parametrize("name", ["a.PT", "a.parquet", "a.h5", "a.npy.gz", "pytorch_model.bin"])
def test_a_name_for_another_format_needs_format(tmp_path, name):
    with pytest.raises(ValueError, match="giving format"):
        gs.save(tmp_path / name, {"a": W})
    assert not list(tmp_path.iterdir())
    gs.save(tmp_path / name, {"a": W}, format="safetensors")
    assert list(gs.load(tmp_path / name)) == ["a"]


def test_a_mask_is_not_dropped(tmp_path):
    masked = np.ma.masked_less(W, 3)
    for keep in (gs.save, lambda path, data: gs.Store(path.parent).write(path.name, data)):
        with pytest.raises((TypeError, ValueError), match="its mask"):
            keep(tmp_path / "a.npy", masked)


def test_strays_in_an_archive_and_in_a_folder(tmp_path):
    np.savez(tmp_path / "a.npz", w=W)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("__MACOSX/._w.npy", b"\0\5\26\7")
        archive.writestr("notes.txt", "x" * 99, zipfile.ZIP_DEFLATED)
        archive.writestr("bare", archive.read("w.npy"))
    assert list(gs.load(tmp_path / "a.npz")) == ["w", "bare"]
    gs.save(tmp_path / "unet.safetensors", {"w": W})
    (tmp_path / "._unet.safetensors").write_bytes(b"\0\5\26\7")
    assert list(gs.load(tmp_path)) == ["w"]


def test_a_stored_member_is_held_to_its_crc(tmp_path):
    np.savez(path := tmp_path / "a.npz", w=W)
    path.write_bytes(path.read_bytes().replace(W[2].tobytes(), bytes(24)))
    for options in ({"device": "cpu"}, {"into": {"w": np.zeros_like(W)}}):
        with pytest.raises(gs.FormatError, match="CRC"):
            gs.load(path, **options)


def test_shuffled_rows_are_expanded_twice_at_most(tmp_path, monkeypatch):
    monkeypatch.setattr("gds_store.formats.arrays.read.BLOCK_BYTES", MIB)
    table = np.arange(12 * MIB // 8).reshape(-1, 512)
    np.savez_compressed(path := tmp_path / "a.npz", a=table)
    order, transfers = np.random.default_rng(0).permutation(len(table)), []
    store = gs.Store(tmp_path, device="cpu", on_transfer=transfers.append)
    assert np.array_equal(gs.load((store, "a.npz"), select={"a": order})["a"], table[order])
    assert sum(transfer.nbytes for transfer in transfers) < 2.5 * path.stat().st_size
    assert table.nbytes > zips._PIECE_BYTES


def test_a_header_of_empty_lists_is_not_parsed(tmp_path, monkeypatch):
    header = b'{"a":[' + b"[]," * 300_000 + b"[]]}"
    (tmp_path / "m").write_bytes(struct.pack("<Q", len(header)) + header)
    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(gs.FormatError, match="300003 lists and objects"):
        gs.load(tmp_path / "m")


@pytest.mark.parametrize("shard_bytes", [None, W.nbytes])
def test_a_save_in_a_signal_handler_is_made_and_stays(tmp_path, shard_bytes):
    path, signals = tmp_path / "m.safetensors", [signal.SIGUSR1]
    store = gs.Store(
        tmp_path, layers=watched(lambda _: signals and signal.raise_signal(signals.pop()))
    )
    previous = signal.signal(signal.SIGUSR1, lambda *_: gs.save(path, {"last": W}))
    try:
        gs.save((store, path.name), {"a": W, "b": W}, shard_bytes=shard_bytes)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert list(gs.load(path)) == ["last"]


@pytest.mark.parametrize("target", ["model.safetensors", ""])
def test_a_checkpoint_that_always_escapes_is_changed_and_not_missing(tmp_path, target):
    path, tensors = tmp_path / "model.safetensors", {"a": W, "b": W}

    class Swapping(gs.layers.Layer):
        def around(self, call, proceed):
            if call.operation == "open" and call.path.startswith(path.name):
                gs.save(path, tensors, shard_bytes=W.nbytes if call.path == path.name else None)
            return proceed()

    gs.save(path, tensors)
    with pytest.raises(gs.Changed, match="8 attempts"):
        gs.load((gs.Store(tmp_path, layers=[Swapping()]), target))


def test_a_sharded_save_outlasts_a_late_deletion_of_its_index(tmp_path):
    path = tmp_path / "m.safetensors"

    class Late(gs.layers.Layer):
        def around(self, call, proceed):
            if call[:2] == ("delete", path.name):
                os.unlink(f"{path}.index.json")
            return proceed()

    gs.save(path, {"old": W})
    gs.save((gs.Store(tmp_path, layers=[Late()]), path.name), {"a": W, "b": W}, shard_bytes=1)
    assert list(gs.load(path)) == ["a", "b"]


@pytest.mark.parametrize(
    ("call", "way_out"), [("replace", "own URL"), ("fsync", "durable=False"), ("fchmod", None)]
)
def test_a_mount_that_lacks_a_call(tmp_path, monkeypatch, call, way_out):
    calls = []

    def missing(*arguments):
        calls.append(arguments)
        raise OSError(errno.ENOSYS, "Function not implemented")

    gs.save(path := tmp_path / "a.npy", W)
    monkeypatch.setattr(os, call, missing)
    if way_out:
        with pytest.raises(gs.Unsupported, match=way_out):
            gs.save(path, -W)
    else:
        gs.save(path, -W)
    assert calls
    assert (os.listdir(tmp_path), np.load(path)[0, 1]) == (["a.npy"], 1 if way_out else -1)
