"""The settings and the identity of weights, which need no vLLM. `make test-vllm` has the rest."""

import importlib
import os
import shutil
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

import gds_store as gs
from tests.servers import Response, Server, files
from tests.support import optional

optional("torch")
Settings = importlib.import_module("gds_store.adapters.vllm._settings").Settings
weights = importlib.import_module("gds_store.adapters.vllm._weights")
namespaces = importlib.import_module("gds_store.adapters.vllm._namespace")

USUAL = {"disk": "/blocks", "disk_bytes": 100}


def test_settings_have_safe_defaults():
    found = Settings.parse({"disk": "~/blocks", "disk_bytes": 1e11, "remote": None})
    assert found == (os.path.expanduser("~/blocks"), 10**11, None, True, None)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"verfy": False}, "Did you mean 'verify'"),
        ({"x": 1}, "It has disk, disk_bytes"),
        ({"disk": None}, "needs the setting 'disk'"),
        ({"disk": "s3://bucket"}, "local path"),
        ({"disk_bytes": None}, "needs the setting 'disk_bytes'"),
        *(({"disk_bytes": wrong}, "'disk_bytes' must be") for wrong in ("1G", True, 0.5, 0, -1)),
        ({"verify": "false"}, "true or false"),
        ({"weights_name": ""}, "is empty"),
        ({"remote": ["s3://bucket"]}, "a URL"),
    ],
)
def test_a_wrong_setting_is_named(given, words):
    with pytest.raises(ValueError, match=words):
        Settings.parse(USUAL | given)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    (folder := tmp_path / "models/a").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(b"first")
    return folder


def identify(model, loader="auto", revision=None, started_ns=None, **settings):
    config = SimpleNamespace(model=str(model), model_weights="", revision=revision, hf_config=None)
    load = SimpleNamespace(
        load_format=loader, ignore_patterns=[], model_loader_extra_config=settings
    )
    return weights.identify(config, load, started_ns or time.time_ns())


@pytest.mark.parametrize(
    "name", ["model.safetensors", "tensors/2.safetensors", "modeling.py", "hf_quant_config.json"]
)
def test_local_weights_go_by_their_content(folder, name):
    first = identify(folder)
    copy = shutil.copytree(folder, folder.with_name("b"))
    (copy / "optimizer.pt").write_bytes(b"no part of the model")
    assert identify(copy) == first
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_bytes(b"other")
    assert identify(copy) != first


def test_a_hash_is_remembered_until_its_file_is_written(folder, monkeypatch):
    monkeypatch.setattr(weights, "_SETTLED_NS", 0)
    first, before = identify(folder), (path := folder / "model.safetensors").stat()
    with monkeypatch.context() as patch:
        patch.delattr(weights.xxhash, "xxh3_128")
        assert identify(folder) == first
    time.sleep(0.02)
    path.write_bytes(b"other")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert identify(folder) != first


@pytest.mark.parametrize("how", ["write", "link", "move"])
def test_weights_that_were_swapped_after_the_start_are_noticed(folder, how):
    other = shutil.copytree(folder, folder.with_name("b"))
    (link := folder.with_name("current")).symlink_to(folder)
    started_ns = time.time_ns()
    time.sleep(0.02)
    (folder / "notes.txt").touch()
    folder.parent.chmod(0o750)
    assert identify(link, started_ns=started_ns) == identify(other)
    if how == "write":
        (folder / "model.safetensors").write_bytes(b"other")
    elif how == "link":
        link.unlink()
        link.symlink_to(other)
    else:
        shutil.rmtree(folder)
        other.rename(folder)
    with pytest.raises(gs.Changed):
        identify(link, started_ns=started_ns)


def test_a_model_of_the_hub_needs_a_commit():
    resolved = SimpleNamespace(resolved="a" * 40)
    assert identify("org/name", revision=resolved) == identify("org/name", revision="a" * 40)
    assert identify("org/name", revision=resolved) != identify("org/name", revision="b" * 40)
    for revision in (None, "main"):
        with pytest.raises(ValueError, match=r"no commit.*weights_name"):
            identify("org/name", revision=revision)


def test_a_url_with_a_commit_needs_no_look(folder):
    one, other = (identify(folder, "gds_store", url=f"hf://org/name@{c * 40}") for c in "ab")
    assert one != other


def test_unknown_loaders_and_folders_without_weights_need_a_name(folder):
    with pytest.raises(ValueError, match=r"tensorizer.*weights_name"):
        identify(folder, "tensorizer")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"no file of weights.*weights_name"):
        identify(folder)


def test_our_loader_goes_by_the_etags_at_its_url(folder, s3):
    found = []
    for content in (b"first", b"other", b"first"):
        s3.put("config.json", b"{}")
        s3.put("model.safetensors", content)
        later = time.time_ns() + 10**9
        found.append(identify(folder, "gds_store", None, later, url=s3.url, options=s3.options))
    assert found[0] == found[2] != found[1]
    with pytest.raises(gs.Changed):
        identify(folder, "gds_store", None, 1, url=s3.url, options=s3.options)


def test_a_local_folder_goes_by_the_weights_that_it_stands_for(folder):
    from gds_store.raw.pytorch import Mirror

    def save(value):
        gs.save(folder / "model.safetensors", {"w": gs.Store(folder).read("config.json") + value})

    save(0)
    (mirror := Mirror(f"file://{folder}")).close()
    assert identify(mirror.folder, "gds_store") == identify(folder, "gds_store")
    save(1)
    with pytest.raises(gs.Changed):
        identify(mirror.folder, "gds_store")


@pytest.mark.parametrize(
    ("told", "words"), [({}, "ETag"), ({"ETag": 'W/"1"'}, "ETag"), ({"ETag": '"1"'}, "no date")]
)
def test_weights_without_a_strong_etag_and_a_date_need_a_name(folder, told, words):
    def answer(request):
        response = files(folder)(request)
        headers = {k: v for k, v in response.headers.items() if k == "Content-Range"}
        return Response(response.status, headers | told, response.body)

    with Server(answer) as server, pytest.raises(ValueError, match=f"{words}.*weights_name"):
        identify(folder, "gds_store", url=server.url)


def test_a_config_is_described_without_addresses_or_what_is_irrelevant():
    class Opaque:
        def __init__(self):
            self.layers = {"b", "a"}

    @dataclass
    class Config:
        model: str = "/path"
        hf_config: dict = field(default_factory=lambda: {"_name_or_path": "/path", "model": 1})
        more: Opaque = field(default_factory=Opaque)

    expected = {"hf_config": {"model": 1}, "more": ["Opaque", {"layers": ["a", "b"]}]}
    assert namespaces.plain(Config()) == expected
