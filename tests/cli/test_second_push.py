"""A newer model goes over an older one, by sync and by cp."""

import itertools
import json
import os
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gds_store as gs
from gds_store.cli.locations import locate
from gds_store.cli.transfer import batch, models
from gds_store.cli.transfer.file_copy import Copy, FileCopy
from gds_store.formats.arrays import shards
from gds_store.formats.arrays.catalog import Catalog
from gds_store.store.handle import Handle
from tests.cli.conftest import Place
from tests.support import MIB

FORMS = "plain", "published", "ours"
INDEX = "model.safetensors.index.json"
both_commands = pytest.mark.parametrize("command", ["sync", "cp -r"])


def save(form, value):
    """Returns the model's folder."""
    shutil.rmtree(folder := Path("source"), ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"value": value}))
    tensors = {name: np.full(100, value, "u1") for name in "xyz"}
    if form == "published":
        names = {name: f"model-0000{n}-of-00003.safetensors" for n, name in enumerate(tensors, 1)}
        for name, shard in names.items():
            safetensors.numpy.save_file({name: tensors[name]}, folder / shard)
        (folder / INDEX).write_text(json.dumps({"weight_map": names}))
    else:
        gs.save(folder / "model.safetensors", tensors, shard_bytes=100 if form == "ours" else None)
    return f"{folder}/"


def served(url="target"):
    try:
        return {int(array[0]) for array in gs.load(url, device="cpu").values()}
    except gs.NotFound:
        return None


@pytest.fixture
def after_each_file(monkeypatch):
    def arrange(event):
        publish = FileCopy.publish
        monkeypatch.setattr(FileCopy, "publish", lambda file: (publish(file), event())[0])

    monkeypatch.setattr(batch, "_LOCAL_AT_ONCE", 1)
    return arrange


@both_commands
@pytest.mark.parametrize(("old", "new"), [*itertools.product(FORMS, FORMS)])
def test_a_reader_gets_the_newer_model_and_never_a_mix(cli, after_each_file, command, old, new):
    assert cli(*command.split(), save(old, 1), "target").status == 0
    Path("target/notes").touch()
    seen = []
    after_each_file(lambda: seen.append((served(), Path("target/config.json").read_text())))
    assert cli(*command.split(), save(new, 2), "target").status == 0
    assert served() == {2}
    assert all(
        values in ({1}, {2}) or (not values and old == new == "published") for values, _ in seen
    )
    # The config comes after all the weights.
    assert ["2" in config for _, config in seen].index(True) >= len(seen) - 2
    left = set(os.listdir("target")) - set(os.listdir("source")) - {"notes"}
    assert Path("target/notes").exists()
    assert len(left) == (3 if (old, new) == ("published", "ours") else 0)
    assert all("-of-" in name for name in left)


def test_the_shards_of_an_older_save_stay_if_the_new_one_lacks_a_shard(cli):
    assert cli("sync", save("ours", 1), "target").status == 0
    old = set(os.listdir("target"))
    next(Path(save("ours", 2)).glob("*-00002-of-*")).unlink()
    cli("sync", "source", "target")
    assert old <= set(os.listdir("target"))


@both_commands
def test_in_a_bucket_too(cli, bucket, command):
    first, second = f"{bucket.url}/staging", f"{bucket.url}/prod"
    for value, form in enumerate(["plain", "published", "published", "plain"]):
        for source, target in ((save(form, value), first), (f"{first}/", second)):
            assert cli(*command.split(), source, target).status == 0
            assert served(target) == {value}


def test_shards_past_the_limit_of_waiting_files_are_copied_in_their_turn(cli, monkeypatch):
    monkeypatch.setattr(batch, "_MOST_STAGED", 1)
    for value in (1, 2):
        assert (cli("sync", save("published", value), "target").status, served()) == (0, {value})


@both_commands
@pytest.mark.parametrize("fault", ["unreadable", "saved over", "dangling"])
def test_a_failed_push_leaves_the_old_model_whole(cli, monkeypatch, command, fault):
    def stage(file, share, stage=FileCopy.stage):
        if fault == "unreadable":
            shard.unlink(missing_ok=True)
        elif fault == "saved over":
            shard.write_bytes(data)
        stage(file, share)

    cli(*command.split(), save("published", 1), "target")
    before, source = Place("target").files(), save("published", 2)
    data = (shard := Path(source, "model-00002-of-00003.safetensors")).read_bytes()
    if fault == "dangling":
        shard.unlink()
        shard.symlink_to("nowhere")
    if fault == "saved over":
        os.utime(shard, (1, 1))
    monkeypatch.setattr(batch, "_LOCAL_AT_ONCE", 1)
    monkeypatch.setattr(FileCopy, "stage", stage)
    status, _, errors = cli(*command.split(), source, "target")
    assert (status, len(errors), Place("target").files()) == (1, 2, before)


def test_a_push_that_was_stopped_among_the_shards_is_finished_by_the_next(
    cli, after_each_file, monkeypatch
):
    def interrupt():
        raise KeyboardInterrupt

    cli("sync", save("published", 1), "target")
    publish = FileCopy.publish
    after_each_file(interrupt)
    status, _, [error] = cli("sync", save("published", 2), "target")
    assert (status, served(), f"{INDEX}: it is deleted" in error) == (130, None, True)
    monkeypatch.setattr(FileCopy, "publish", publish)
    assert (cli("sync", "source", "target").status, served()) == (0, {2})


@pytest.mark.parametrize(
    ("source", "changed", "target", "fate"),
    [
        ("pytorch_model.bin", True, "model.safetensors", "obstacles"),
        ("pytorch_model.bin", False, "model.safetensors", None),
        ("adapter_model.bin", True, "adapter_model.safetensors", "obstacles"),
        ("model.safetensors", True, "pytorch_model.bin model.fp16.safetensors", None),
        ("data.bin", True, "data.safetensors data.bin.index.json", None),
        ("model.safetensors", True, "adapter_config.json", "obstacles"),
        ("model.safetensors", False, "adapter_config.json", None),
        (f"{INDEX} model-00001-of-00001.safetensors", True, "model.safetensors", "superseded"),
        (f"{INDEX} model-00001-of-00002.safetensors", True, "model.safetensors", "obstacles"),
        (INDEX, True, "model.safetensors", None),
        ("model.safetensors", True, "model.safetensors.index.fp16.json", None),
        (
            "m.fp16.safetensors",
            False,
            "m.safetensors.index.fp16.json m.fp16-00001-of-00002.safetensors",
            "superseded",
        ),
    ],
)
def test_only_the_same_models_older_form_is_deleted(source, changed, target, fate):
    source, target = {*source.split()}, {*target.split()}
    found = models.handover({*source, "config.json"}, source if changed else set(), target)
    for field in ("superseded", "obstacles"):
        assert getattr(found, field) == (target if field == fate else set())


def test_an_adapter_in_the_way_goes_only_with_delete(cli):
    (target := Place("target")).put(before := {"adapter_config.json": b"{}"})
    source = save("plain", 1)
    for command in ("sync", "sync --dry-run", "cp -r"):
        status, out, [error] = cli(*command.split(), source, "target")
        assert (status, out, target.files()) == (1, b"", before)
        assert "target/adapter_config.json" in error
    assert cli("sync", source, "target", "--exclude", "adapter_*").status == 0
    assert target.files() == before | Place("source").files()
    assert b"delete target/adapter_c" in cli("sync", save("plain", 2), "target", "--delete").out
    assert target.files() == Place("source").files()


@pytest.mark.parametrize("remote", [False, True])
def test_a_load_under_way_gets_one_model(cli, request, monkeypatch, remote):
    def open_after_a_push(store, path, **options):
        if "00002" in path and waiting:
            assert cli("sync", save("published", waiting.pop()), url).status == 0
        return Handle(store, path, **options)

    url, waiting = f"{request.getfixturevalue('bucket').url}/m" if remote else "target", [2]
    cli("sync", save("published", 1), url)
    monkeypatch.setattr(shards, "io_depth", lambda: 1)
    monkeypatch.setattr(shards, "Handle", open_after_a_push)
    assert served(url) == {2}
    index = Handle(gs.Store(url, device="cpu"), INDEX, head_bytes=100)
    with closing(Catalog(index)) as catalog:
        catalog.entries(["x"])
        cli("sync", save("published", 3), url)
        for _ in range(2):
            with pytest.raises(gs.Changed):
                catalog.entries(["y"])


@pytest.mark.parametrize("shard_bytes", [256 * MIB, 5000 * MIB])
def test_a_tokenizer_and_the_shards_are_under_way_together(monkeypatch, shard_bytes):
    def refuse_to_wait():
        raise TimeoutError

    monkeypatch.setattr(batch.system, "spare_memory_bytes", lambda: 1 << 40)
    monkeypatch.setattr(batch, "check_cancelled", refuse_to_wait)
    here = locate(".", {})
    sizes = [7 * MIB, *range(shard_bytes, shard_bytes + 4)]
    copies = [Copy(here, here, gs.Metadata(size, False, None, None)) for size in sizes]
    window = batch._Window(copies)
    with ExitStack() as stack:
        shares = [stack.enter_context(window.share(copy)).nbytes for copy in copies]
    assert 1000 * MIB < sum(shares) <= 1024 * MIB


def test_uploads_that_waited_for_a_failed_file_are_aborted(cli, bucket):
    target = Place("target", bucket)
    target.put(before := {"model.safetensors": b"old", "config.json": b"old"})
    Place("source").put({"model.safetensors": bytes(9 * MIB), "config.json": b"new"})
    Path("source/tokenizer.json").symlink_to("nowhere")
    status, _, errors = cli("sync", "source", target.url)
    assert any("partNumber" in request.target for request in bucket.proxy.requests)
    assert (status, len(errors), target.files(), bucket.uploads()) == (1, 2, before, [])
