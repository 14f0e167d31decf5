"""`gds-store cache`."""

import errno
import json
import os

import pytest
import typer

import gds_store as gs
from gds_store.cache.tiers import index
from gds_store.cli.cache import app
from tests.layers.caching import rot, used_bytes
from tests.support import MIB


@pytest.fixture
def run(capfd):
    def run(*words):
        status = app(list(map(str, words)), standalone_mode=False)
        return status or 0, "".join(capfd.readouterr())

    return run


def test_what_is_warmed_is_a_hit_for_a_program(origin, run):
    payload, _ = origin.put("d/a", 2 * MIB), origin.put("b", 10)
    with pytest.raises(typer.BadParameter, match="--size"):
        run("warm", origin.disk, origin.root)
    assert run("warm", origin.disk, origin.root / "d", "--size", "64M")[0] == 0
    status, text = run("warm", origin.disk, origin.root / "missing", origin.root)
    assert status == 1
    assert f"fetched 10 bytes of {2 * MIB + 10}" in text
    assert "missing: No such file" in text
    assert origin.store(origin.cache()).read("d/a").tobytes() == payload
    facts = json.loads(run("stats", origin.disk, "--json")[1])
    assert (origin.read_bytes, facts["entries"], facts["budget_bytes"]) == (0, 2, 64 * MIB)
    assert "entries: 2\n" in run("stats", origin.disk)[1]


def test_warming_says_why_nothing_was_kept(origin, run):
    origin.put("f", MIB)
    assert "--size is too small" in run("warm", origin.disk, origin.root, "--size", "1025K")[1]
    with pytest.raises(typer.BadParameter, match="more than 0"):
        run("warm", origin.disk, origin.root, "--size", "0")


def test_a_bucket_is_warmed_with_options(origin, run, s3):
    s3.put("d/a", b"0123456789")
    options = [f"-o{name}={value}" for name, value in s3.options.items()]
    assert run("warm", origin.disk, f"{s3.url}/d/", "--size", "1M", *options)[0] == 0
    store = gs.Store(s3.url, options=s3.options, layers=[cache := origin.cache()])
    assert (store.read("d/a").tobytes(), cache.stats().misses) == (b"0123456789", 0)


def test_prune_keeps_what_is_used_and_what_is_not_ours(origin, run):
    store = origin.store(origin.cache())
    for name in "aabcd":
        if not (origin.root / name).exists():
            origin.put(name, MIB)
        store.read(name)
    (notes := origin.disk / "files/notes.txt").write_text("mine")
    assert "removed: 0;" in run("prune", origin.disk)[1]
    assert "removed: 3;" in run("prune", origin.disk, "--size", "2M")[1]
    assert used_bytes(origin.disk) <= 2 * MIB
    assert "disk tier" in store.explain("a").reason
    run("prune", origin.disk, "--size", "0")
    assert origin.files() == [notes]


def test_prune_needs_no_room_on_the_disk(origin, run, monkeypatch):
    origin.put("f", 4 * MIB)
    origin.store(origin.cache(budget=8 * MIB)).read("f")
    transaction = index._transaction

    def on_a_full_disk(*arguments):
        if len(origin.files()) == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        return transaction(*arguments)

    monkeypatch.setattr(index, "_transaction", on_a_full_disk)
    assert "removed: 3;" in run("prune", origin.disk, "--size", "2M")[1]
    assert len(origin.files()) == 1


def test_verify_finds_what_a_hit_cannot(origin, run):
    payload, store = origin.put("f", 3 * MIB), origin.store(origin.cache(budget=8 * MIB))
    store.read("f")
    rot(origin.files()[0])
    assert run("verify", origin.disk) == (1, "entries checked: 3; damaged, and dropped: 1\n")
    assert run("verify", origin.disk)[0] == 0
    assert store.read("f").tobytes() == payload


@pytest.mark.parametrize("words", [["stats"], ["verify"], ["prune", "--size", "0"], ["warm", "x"]])
def test_a_folder_that_is_no_cache_is_left_alone(tmp_path, run, words):
    (tmp_path / "entries").mkdir()
    with pytest.raises(gs.FormatError, match="not a cache"):
        run(words[0], tmp_path, *words[1:])
    with pytest.raises((gs.NotFound, typer.BadParameter)):
        run(words[0], tmp_path / "missing", *words[1:])
    assert os.listdir(tmp_path) == ["entries"]
