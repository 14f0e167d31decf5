"""Sharded checkpoints and models' folders, also while they are replaced."""

import codecs
import resource
import threading

import numpy as np
import pytest

import gds_store as gs
from tests import servers, support
from tests.formats.samples import assert_same, index_bytes, numbers, safetensors_bytes, write_shards

INDEX = "model.safetensors.index.json"


def version(number):
    return {name: np.full(3, number, "i4") for name in "abc"}


def shards_of(tensors):
    return [{name: tensor} for name, tensor in tensors.items()]


def load(path, **options):
    return gs.load(path, device="cpu", **options)


class Before(gs.layers.Layer):
    def __init__(self, action):
        self.action = action

    def around(self, call, proceed):
        self.action(call)
        return proceed()


def test_every_name_of_a_checkpoint(tmp_path, monkeypatch):
    write_shards(tmp_path / "m", shards_of(version(1)))
    monkeypatch.chdir(tmp_path / "m")
    for path in (tmp_path / "m", f"{tmp_path}/m/", ".", "../m", INDEX, "model.safetensors"):
        assert_same(load(path), version(1))
    assert_same(load((gs.Store("."), "")), version(1))
    (tmp_path / "m/model.safetensors").write_bytes(safetensors_bytes(version(2)))
    for path, number in ((".", 2), ("model.safetensors", 2), (INDEX, 1)):
        assert_same(load(path), version(number))


def test_a_web_server_that_answers_for_the_folder_with_a_page(tmp_path):
    write_shards(tmp_path / "m", shards_of(version(1)))
    files = servers.files(tmp_path)
    page = servers.Response(200, body=b"<!DOCTYPE html>")
    with servers.Server(lambda asked: page if asked.target[-1] == "/" else files(asked)) as site:
        assert_same(load(f"{site.url}/m/"), version(1))
        with pytest.raises(gs.FormatError, match="HTML"):
            load(f"{site.url}/other/")


def test_the_hugging_face_cache(tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, revision in enumerate(["0ld", "c0ffee"]):
        write_shards(snapshot := tmp_path / "snapshots" / revision, shards_of(version(number)))
        for index, file in enumerate(list(snapshot.iterdir())):
            file.rename(tmp_path / f"blobs/{revision}{index}")
            file.symlink_to(f"../../blobs/{revision}{index}")
        if not number:
            assert_same(load(tmp_path), version(0))
    with pytest.raises(gs.IsADirectory, match="no refs/main"):
        load(tmp_path)
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs/main").write_text("c0ffee\n")
    assert_same(load(tmp_path), version(1))
    (tmp_path / "refs/main").write_text("../..")
    with pytest.raises(gs.FormatError, match="names no revision"):
        load(tmp_path)


def test_a_folder_must_hold_one_whole_model(tmp_path):
    with pytest.raises(gs.NotFound, match="holds no safetensors model"):
        load(tmp_path)
    write_shards(tmp_path, [version(0)])
    (tmp_path / INDEX).unlink()
    with pytest.raises(gs.NotFound, match="shards, but not their index"):
        load(tmp_path)
    (tmp_path / "unet.safetensors").write_bytes(safetensors_bytes(version(1)))
    assert_same(load(tmp_path), version(1))
    (tmp_path / "vae.safetensors").write_bytes(safetensors_bytes(version(2)))
    with pytest.raises(gs.IsADirectory, match=r"several models.*unet.*vae"):
        load(tmp_path)


@pytest.mark.parametrize("verb", [gs.load, gs.open_array, lambda url: gs.save(url, version(1))])
def test_an_error_names_the_path_as_it_was_given(tmp_path, monkeypatch, verb):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for url in ("file/m", tmp_path / "file/m", (gs.Store("."), "file/m")):
        with pytest.raises(gs.NotADirectory) as raised:
            verb(url)
        assert raised.value.path == ("file/m" if isinstance(url, tuple) else str(url))


def test_a_missing_file_is_named_and_not_its_index(tmp_path):
    with pytest.raises(gs.NotFound) as raised:
        load(tmp_path / "absent.safetensors")
    assert raised.value.path == str(tmp_path / "absent.safetensors")


def test_the_index_decides(tmp_path):
    (tmp_path / "sub").mkdir()
    for number, name in enumerate(["one", "sub/two"]):
        (tmp_path / name).write_bytes(safetensors_bytes(version(number)))
    text = index_bytes({"a": "sub/two", "b": "./one"}).replace(b"\n", b"\r\n")
    (tmp_path / INDEX).write_bytes(codecs.BOM_UTF8 + text)
    assert_same(load(tmp_path), version(1) | {"b": version(0)["b"]})
    (tmp_path / INDEX).write_bytes(index_bytes({"z": "one"}))
    with pytest.raises(gs.FormatError, match=r"one'.*places 'z' in this shard, which lacks it"):
        load(tmp_path)


def test_a_shards_tensors_load_though_the_index_omits_or_misplaces_them(tmp_path):
    write_shards(tmp_path, [{n: version(1)[n] for n in names} for names in ("ab", "c")])
    one, two = sorted(path.name for path in tmp_path.glob("*.safetensors"))
    for places in {"a": one, "c": two}, {"a": one, "b": two, "c": two}:
        (tmp_path / INDEX).write_bytes(index_bytes(places))
        expected, into = {"b": version(1)["b"]}, {"b": version(0)["b"].copy()}
        assert_same(dict(sorted(load(tmp_path).items())), version(1))
        assert_same(load(tmp_path, select="b"), expected)
        assert_same(load(tmp_path, select=lambda name: name == "b"), expected)
        assert_same(load(tmp_path, select="B", rename=str.upper)["B"], expected["b"])
        assert_same(gs.load(tmp_path, into=into, select="b"), expected)
        assert_same(gs.open_array(tmp_path, name="b", device="cpu")[...], expected["b"])
        with gs.open_tensors(tmp_path) as tensors:
            assert sorted(tensors) == ["a", "b", "c"]


def test_a_missing_shard_is_named_before_anything_is_allocated(tmp_path, monkeypatch):
    write_shards(tmp_path, shards_of(version(1)))
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    for select in ["a", "c"], lambda name: name != "b":
        assert list(load(tmp_path, select=select)) == ["a", "c"]
    monkeypatch.setattr("gds_store.memory.allocators.Allocator._empty", None)
    with pytest.raises(gs.NotFound, match="model-00002-of-00003"):
        load(tmp_path)


@pytest.mark.parametrize("shard", ["../secret", "m/../../secret", "{root}/secret", "a\0", "", "."])
def test_shards_cannot_lie_outside_the_folder(tmp_path, shard):
    (tmp_path / "secret").write_bytes(safetensors_bytes(version(1)))
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / INDEX).write_bytes(index_bytes({"a": shard.format(root=tmp_path)}))
    with pytest.raises(gs.FormatError, match="no file inside the model's folder"):
        load((gs.Store(tmp_path), "m"))


def test_shards_are_read_at_once(tmp_path):
    write_shards(tmp_path, shards_of(tensors := {name: numbers(1000) for name in "abc"}))
    barrier = threading.Barrier(3, timeout=20)
    layer = Before(lambda call: call.nbytes == 4000 and barrier.wait())
    assert_same(load((gs.Store(tmp_path, layers=[layer]), "")), tensors)


def test_more_shards_than_descriptors(tmp_path):
    write_shards(tmp_path, shards_of(tensors := {f"t{n}": numbers(2, start=n) for n in range(300)}))
    before, limits = support.open_descriptors(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 100, limits[1]))
    try:
        assert_same(load(tmp_path), tensors)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert support.open_descriptors() <= before


@pytest.mark.parametrize("held_shards", [0, 32])
@pytest.mark.parametrize(("old", "new"), [(None, 12), (12, 12), (12, None), (None, None)])
def test_a_save_at_any_moment_of_a_load(tmp_path, monkeypatch, old, new, held_shards):
    monkeypatch.setattr("gds_store.formats.arrays.shards._HELD_SHARDS", held_shards)
    monkeypatch.setattr("gds_store.formats.arrays.shards.io_depth", lambda: 1)
    path, seen, lock = tmp_path / "model.safetensors", set(), threading.Lock()
    for moment in range(1, 100):
        gs.save(path, version(1), shard_bytes=old)
        calls = []

        def interfere(call, calls=calls, moment=moment):
            with lock:
                calls.append(call)
                if len(calls) == moment:
                    gs.save(path, version(2), shard_bytes=new)

        loaded = load((gs.Store(tmp_path, layers=[Before(interfere)]), path.name))
        assert_same(loaded, version(number := int(loaded["a"][0])))
        seen.add(number)
        if len(calls) < moment:
            break
    assert seen == {1, 2}


def test_a_load_gives_up_on_a_checkpoint_that_never_stands_still(tmp_path):
    def save_again(call):
        if call.operation == "open" and "-of-" in call.path:
            gs.save(tmp_path / "model.safetensors", version(1), shard_bytes=12)

    gs.save(tmp_path / "model.safetensors", version(0), shard_bytes=12)
    with pytest.raises(gs.Changed, match="each of 8 attempts"):
        load((gs.Store(tmp_path, layers=[Before(save_again)]), ""), select="a")
