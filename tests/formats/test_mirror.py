"""The local folder of a model: current, whole, private, and within its bounds."""

import json
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gds_store.adapters.vllm.__main__ import serve_arguments
from gds_store.adapters.vllm._files import open_weights

import gds_store as gs
from bench.bucket import Model, serve
from gds_store.formats.mirror import Mirror, listing
from gds_store.formats.mirror.folders import origin_of
from gds_store.services.contract import Entry, Metadata, Service
from tests.support import optional, watched


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/gds_store/models"


@pytest.fixture
def model(tmp_path):
    gs.save(tmp_path / "b/m/model.safetensors", {"w": np.ones(100_000, "f4")}, metadata={"a": "b"})
    (tmp_path / "b/m/config.json").write_text("{}")
    return tmp_path / "b/m"


def names(folder):
    found = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    return found - {".gds_store.json"}


def test_each_version_has_a_folder_that_is_fetched_once(model):
    reads = []
    url = gs.Store(model, layers=watched(reads.append)), ""
    first = Mirror(url).folder
    assert reads
    reads.clear()
    assert (Mirror(url).folder, reads) == (first, [])
    (model / "config.json").write_text("[]")
    second = Mirror(url).folder
    assert [(folder / "config.json").read_text() for folder in (first, second)] == ["{}", "[]"]
    gs.save(model / "model.safetensors", {"w": np.zeros(100_000, "f4")}, metadata={"a": "b"})
    assert Mirror(url).folder not in (first, second)


def test_a_stand_in_has_the_header_and_no_values(model):
    data = (Mirror(model).folder / "model.safetensors").read_bytes()
    true = (model / "model.safetensors").read_bytes()
    assert int.from_bytes(data[:8], "little") == len(data) - 8
    assert json.loads(data[8:]) == json.loads(true[8:-400_000])
    with pytest.raises(gs.FormatError):
        gs.load(Mirror(model).folder)


@pytest.mark.parametrize("name", ["config.json", "added.json"])
def test_a_folder_that_was_written_to_is_made_again(model, name):
    (Mirror(model).folder / name).write_text("[]")
    folder = Mirror(model).folder
    assert names(folder) == {"config.json", "model.safetensors"}
    assert (folder / "config.json").read_text() == "{}"


def test_it_is_private_and_never_behind_a_link(model, cache, tmp_path, monkeypatch):
    cache.mkdir(0o755, parents=True)
    assert stat.S_IMODE(Mirror(model).folder.parent.stat().st_mode) == 0o700
    cache.rename(tmp_path / "elsewhere")
    cache.symlink_to(tmp_path / "elsewhere")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert Mirror(model).folder.parent == tmp_path / f"gds_store-models-{os.geteuid()}"


def test_those_that_race_share_one_whole_folder(model, cache):
    for number in range(30):
        (model / f"{number}.txt").write_text("x")
    with ThreadPoolExecutor(8) as pool:  # They share no lock, just as processes do not.
        found = [*pool.map(lambda _: len(names(Mirror(model).folder)), range(8))]
    assert (found, len([*cache.iterdir()])) == ([32] * 8, 1)


def test_folders_that_nobody_has_used_for_long_go(model, cache):
    kept = Mirror(model).folder
    (model / "config.json").write_text("[]")
    os.utime(Mirror(model).folder, (0, 0))
    (model / "config.json").write_text("[1]")
    assert {Mirror(model).folder, kept} == {*cache.iterdir()}


def test_a_model_that_is_pushed_often_keeps_few_folders(model, cache):
    made = []
    for number in range(8):
        (model / "config.json").write_text(f"{[0] * number}")
        made.append(Mirror(model).folder)
        os.utime(made[-1], (then := time.time() - 7200 + number, then))
    assert {*cache.iterdir()} == {*made[-4:]}


def test_exports_and_data_are_not_fetched_and_vocabularies_are(model):
    needed = ["tokenizer_2/tokenizer.json", "text/spiece.model", "words.txt"]
    for name in (*needed, "optimizer.pt", "model.onnx.data", "q4.gguf", "eval/answers.json"):
        gs.Store(model).write(name, bytes(5 << 20))
    folder = Mirror(model).folder
    assert {name for name in names(folder) if (folder / name).stat().st_size > 1000} == {*needed}


def test_odd_keys_stay_out_and_so_does_a_trainers_litter(model, tmp_path):
    odd = ["../up", "a/../../up", "a//b", "./c", "n" * 300, "nul\0", "sub", "/up"]

    class Bucket(Service):
        def __init__(self):
            self.inner = gs.Store(model.parent).service

        def open(self, key, *rest):
            return self.inner.open(key, *rest)

        def reader(self, key):
            return self.inner.reader(key)

        def stat(self, key):
            return self.inner.stat(key)

        def list(self, key, recursive):
            yield from self.inner.list(key, recursive)
            for path in [*(f"m/{name}" for name in odd), "other/x"]:
                yield Entry(path, Metadata(1, False, None, "tag"))

    for name in ("sub/a.json", "checkpoint-5/config.json", ".git/x", "train.log", "runs/x"):
        gs.Store(model).write(name, b"x")
    folder = Mirror((gs.Store(Bucket()), "m")).folder
    assert names(folder) == {"config.json", "model.safetensors", "sub/a.json"}
    assert not [*tmp_path.rglob("up")]


def test_an_index_cannot_lead_out_of_the_folder(model):
    index = {"weight_map": {"w": "../other/model.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(gs.FormatError, match="outside its folder"):
        Mirror(model)


def test_an_adapter_chooses_no_host_for_its_base_model(model):
    for base in ("http://127.0.0.1:9/m", "s3://b/m?endpoint=http://127.0.0.1:9"):
        (model / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
        assert Mirror(model).base is None


def test_a_folder_of_very_many_files_is_refused_with_a_way_out(model, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", 5)
    for number in range(5):
        gs.Store(model).write(f"data/{number}", b"x")
    with pytest.raises(gs.Unsupported, match="Name the file of weights"):
        Mirror(model)
    assert names(Mirror(model / "model.safetensors").folder) == {"config.json", "model.safetensors"}


def test_a_bucket_is_asked_once_for_each_file_and_then_only_for_the_listing(model):
    with serve(model.parent, Model(slowdown=1, wait_seconds=0)) as bucket:
        url = gs.Store(bucket.url, options=bucket.options), "m"
        for targets in (3, 1):
            Mirror(url).open(["model.safetensors"] if targets == 3 else [])
            assert len(bucket.take_log()) == targets


def test_vllm_gets_a_folder_and_the_weights_of_its_version(model):
    optional("torch")
    verb, folder, *options = serve_arguments([url := f"file://{model}", "--port", "1"])
    assert (verb, origin_of(folder).url, origin_of(model)) == ("serve", str(model), None)
    assert options == ["--served-model-name", url, "--load-format", "gds_store", "--port", "1"]
    with open_weights(gs.Store(model), "", folder) as tensors:
        assert tensors["w"][0] == 1
    gs.save(model / "model.safetensors", {"w": np.zeros(100_000, "f4")})
    with pytest.raises(gs.Changed, match="Start vLLM again"):
        open_weights(gs.Store(model), "", folder)
