"""Saves and loads of one checkpoint, which do not know of each other."""

import itertools
import subprocess
import threading
import time

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.saving import checkpoint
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


@pytest.fixture
def as_processes(monkeypatch):
    """Threads' saves do not wait in one line. Gives an event for a save that waits otherwise."""
    blocked = threading.Event()
    sleep = time.sleep
    monkeypatch.setattr("gds_store.formats.saving.order._target", lambda store, key: object())
    monkeypatch.setattr(time, "sleep", lambda seconds: (blocked.set(), sleep(0.001)))
    return blocked


@pytest.mark.parametrize(("outer", "inner"), [(PLAIN, SHARDED), (SHARDED, PLAIN)])
def test_a_save_of_the_other_kind_at_any_moment_of_a_save(tmp_path, as_processes, outer, inner):
    for moment in itertools.count():
        save(folder := tmp_path / str(moment), 1, SHARDED)
        calls, others = itertools.count(), []

        def meddle(call, calls=calls, others=others, folder=folder, moment=moment):
            if next(calls) == moment:
                as_processes.clear()
                tensors = {name: np.full(4, 3, "i4") for name in "ab"}
                others.append(gs.save(folder / NAME, tensors, shard_bytes=inner, wait=False))
                others[0].add_done_callback(lambda future: as_processes.set())
                assert as_processes.wait(20)

        save(gs.Store(folder, layers=[Meddler(meddle)]), 2, outer)
        if not others:
            break
        others[0].result()
        assert version_in(contents(folder)) in (2, 3)
    assert moment > 10


def test_a_plain_save_that_stalled_leaves_the_index(tmp_path, monkeypatch):
    save(tmp_path, 1, SHARDED)
    monkeypatch.setattr(checkpoint, "_NOTICE_SECONDS", 0)
    save(tmp_path, 2, PLAIN)
    assert (version_in(contents(tmp_path)), INDEX in contents(tmp_path)) == (2, True)


def test_the_notice_of_another_machine_is_outlasted(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_NOTICE_SECONDS", 0.2)
    (tmp_path / f"{NAME}-{'0' * 16}.deleting").write_text('{"machine": "another", "pid": 1}')
    started = time.monotonic()
    save(tmp_path, 1, SHARDED)
    assert time.monotonic() - started >= 0.2
    assert_only(1, contents(tmp_path))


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


def test_shards_stay_if_the_upload_of_their_index_is_interrupted(s3):
    def interrupt(call):
        if call == ("commit", INDEX, 0):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(gs.Store(s3.url, options=s3.options, layers=[Meddler(interrupt)]), 1, SHARDED)
    assert sum("-of-" in name for name in s3.contents()) == 2


def test_loads_while_other_processes_save(tmp_path):
    code = """
        import os, sys
        from tests.formats.test_checkpoint import PLAIN, SHARDED, save
        kinds = [SHARDED, SHARDED, PLAIN] if (child := os.fork()) else [PLAIN, SHARDED]
        for step in range(30):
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
