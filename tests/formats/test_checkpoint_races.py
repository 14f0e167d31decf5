"""Saves and loads of one checkpoint, which do not know of each other."""

import itertools
import os
import subprocess
import threading
import time

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.save import claims, replacement
from tests.formats.test_checkpoint import (
    INDEX,
    NAME,
    PLAIN,
    SHARDED,
    assert_only,
    contents,
    save,
    version_in,
)
from tests.support import REPOSITORY, python_command


class Meddler(gs.layers.Layer):
    """Calls a function ahead of every call."""

    def __init__(self, function):
        self.function = function

    def around(self, call, proceed):
        self.function(call)
        return proceed()


@pytest.fixture(params=["threads", "machines"])
def blocked(monkeypatch, request):
    """Saves do not wait in one line. Gives an event for a save that waits for a lock."""
    event, sleep = threading.Event(), time.sleep
    monkeypatch.setattr("gds_store.store.order.WriteOrder.places", lambda *keys: {(object(),)})
    monkeypatch.setattr(time, "sleep", lambda seconds: (event.set(), sleep(0.001)))
    monkeypatch.setattr(replacement.Replacement, "note_commit", lambda self, number: None)
    if request.param == "machines":
        monkeypatch.setattr(claims, "_machine", lambda: os.urandom(8).hex())
    return event


@pytest.mark.parametrize("old", [PLAIN, SHARDED])
@pytest.mark.parametrize(("first", "second"), [(PLAIN, SHARDED), (SHARDED, PLAIN), (SHARDED,) * 2])
def test_a_save_that_begins_at_any_moment_of_another_stays(tmp_path, blocked, old, first, second):
    refused = 0
    for moment in itertools.count():
        save(folder := tmp_path / str(moment), 1, old)
        calls, others = [], []

        def meddle(call, calls=calls, others=others, folder=folder, moment=moment):
            # A save has begun once it has written, or is about to.
            if calls or call.operation == "create":
                calls.append(call)
            if len(calls) == moment + 1:
                blocked.clear()
                tensors = {name: np.full(4, 3, "i4") for name in "ab"}
                others.append(gs.save(folder / NAME, tensors, shard_bytes=second, wait=False))
                others[0].add_done_callback(lambda future: blocked.set())
                assert blocked.wait(20)

        try:
            save(gs.Store(folder, layers=[Meddler(meddle)]), 2, first)
        except gs.Changed:
            refused += 1
        if not others:
            break
        others[0].result()
        assert version_in(contents(folder)) == 3, calls[moment]
        save(folder, 4, second)
        assert_only(4, contents(folder))
    assert 0 < refused < moment


def test_the_lock_of_another_machine_is_outlasted_and_keeps_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(replacement, "LOCK_SECONDS", 0.2)
    ends = ".committing", "-00001-of-00002.safetensors"
    for path in (theirs := [tmp_path / f"{NAME}-{'0' * 16}{end}" for end in ends]):
        path.write_text('{"machine": "another", "pid": 1}')
    started = time.monotonic()
    save(tmp_path, 1, SHARDED)
    assert time.monotonic() - started >= 0.2
    assert (version_in(contents(tmp_path)), theirs[1].exists()) == (1, True)
    os.utime(theirs[0], (time.time() - 16 * 60,) * 2)
    save(tmp_path, 2, SHARDED)
    assert_only(2, contents(tmp_path))


def test_a_commit_that_another_machine_passed_is_whole_and_raises(tmp_path, monkeypatch):
    def stall(call):
        if call[:2] == ("commit", INDEX):
            save(tmp_path, 3, SHARDED)

    monkeypatch.setattr("gds_store.store.order.WriteOrder.places", lambda *keys: {(object(),)})
    monkeypatch.setattr(claims, "_machine", lambda: os.urandom(8).hex())
    monkeypatch.setattr(replacement, "LOCK_SECONDS", 0.05)
    with pytest.raises(gs.Changed, match="stalled"):
        save(gs.Store(tmp_path, layers=[Meddler(stall)]), 2, SHARDED)
    assert_only(2, contents(tmp_path))


@pytest.mark.parametrize("refused", [{"list"}, {"delete"}, {"list", "delete"}])
def test_a_user_who_may_not_list_or_delete_saves_again_and_again(tmp_path, refused):
    def deny(call):
        if call.operation in refused:
            raise PermissionError(13, "denied")

    for version in range(3):
        save(gs.Store(tmp_path, layers=[Meddler(deny)]), version, SHARDED)
        assert version_in(contents(tmp_path)) == version


def test_a_cached_index_does_not_decide_what_is_deleted(tmp_path):
    def full(call):
        if call.operation == "commit" and "-of-" in call.path:
            raise OSError("full")

    cache = gs.layers.Cache(host_bytes=8 << 20, ttl_seconds=3600)
    save(gs.Store(tmp_path, layers=[cache]), 1, SHARDED)
    save(tmp_path, 2, SHARDED)
    with pytest.raises(OSError, match="full"):
        save(gs.Store(tmp_path, layers=[cache, Meddler(full)]), 3, SHARDED)
    assert_only(2, contents(tmp_path))


def test_a_load_gets_past_a_cached_index_whose_shards_are_gone(tmp_path):
    cache = gs.layers.Cache(host_bytes=8 << 20, ttl_seconds=3600)
    location = gs.Store(tmp_path, device="cpu", layers=[cache]), NAME
    save(tmp_path, 1, SHARDED)
    assert gs.load(location, select="a")["a"][0] == 1
    save(tmp_path, 2, SHARDED)
    assert [tensor[0] for tensor in gs.load(location).values()] == [2, 2]


def test_a_remembered_shard_is_not_mixed_with_those_of_another_saver(tmp_path):
    def save_under_the_same_names(version):
        for name in "ab":
            gs.save(tmp_path / f"{name}.safetensors", {name: np.full(2, version)})
        (tmp_path / INDEX).write_text(
            '{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}'
        )

    cache = gs.layers.Cache(host_bytes=8 << 20, ttl_seconds=3600)
    location = gs.Store(tmp_path, device="cpu", layers=[cache]), NAME
    save_under_the_same_names(1)
    assert gs.load(location, select="a")["a"][0] == 1
    save_under_the_same_names(2)
    assert [tensor[0] for tensor in gs.load(location).values()] == [2, 2]


def test_shards_stay_if_the_upload_of_their_index_is_interrupted(s3):
    def interrupt(call):
        if call == ("commit", INDEX, 0):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(gs.Store(s3.url, options=s3.options, layers=[Meddler(interrupt)]), 1, SHARDED)
    assert sum("-of-" in name for name in s3.contents()) == 2


def test_loads_while_other_processes_save(tmp_path):
    code = """
        import contextlib, os, sys
        import gds_store as gs
        from tests.formats.test_checkpoint import PLAIN, SHARDED, save
        kinds = [SHARDED, SHARDED, PLAIN] if (child := os.fork()) else [PLAIN, SHARDED]
        for step in range(30):
            with contextlib.suppress(gs.Changed):
                save(sys.argv[1], 2 * step + bool(child), kinds[step % len(kinds)])
        sys.exit(child and os.wait()[1] != 0)
    """
    save(tmp_path, -1, SHARDED)
    seen = set()
    with subprocess.Popen(python_command(code, tmp_path), cwd=REPOSITORY) as savers:
        while savers.poll() is None:
            try:
                loaded = gs.load(tmp_path, device="cpu")
            except gs.Changed:  # Eight saves in a row overtook it.
                continue
            (version,) = np.unique([loaded["a"], loaded["b"]])
            seen.add(version)
    assert savers.returncode == 0
    assert len(seen) > 2
    assert version_in(contents(tmp_path)) >= 58
