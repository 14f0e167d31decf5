"""`wait=False`: the snapshot, the order of saves, failures and the exit."""

import errno
import json
import threading
from concurrent.futures import Future

import numpy as np
import pytest

import gds_store as gs
from tests.support import Gate, python, watched


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.opened.set()


@pytest.fixture
def held(tmp_path, gate):
    """A store whose writes wait for the gate."""
    return gs.Store(tmp_path, layers=watched(gate))


@pytest.mark.parametrize("route", ["host", "bounce"])
@pytest.mark.parametrize("shard_bytes", [None, 40])
def test_the_values_are_those_at_the_call(make_setup, gate, route, shard_bytes):
    setup = make_setup("fs", route)
    tensors = {name: setup.memory.of(name.encode() * 32) for name in "ab"}
    with setup.open_store(layers=watched(gate)) as store:
        future = gs.save((store, "m"), tensors, shard_bytes=shard_bytes, wait=False)
    assert isinstance(future, Future)
    tensors.pop("a").fill(0)
    tensors["b"].fill(0)
    assert not future.done()
    gate.opened.set()
    assert future.result() is None
    found = gs.load((setup.open_store(), "m"), device="cpu")
    assert {name: array.tobytes() for name, array in found.items()} == {
        name: name.encode() * 32 for name in "ab"
    }


def test_saves_commit_in_call_order_however_the_target_is_spelt(tmp_path, gate, held):
    (tmp_path / "link").symlink_to(tmp_path)
    targets = [(held, "a.npy"), tmp_path / "link/a.npy", f"file://{tmp_path}/a.npy"]
    futures = [gs.save(target, np.array(n), wait=False) for n, target in enumerate(targets)]
    assert gate.reached.wait(30)
    threading.Timer(0.1, gate.opened.set).start()
    gs.save(tmp_path / "a.npy", np.array(3))
    assert gate.opened.is_set()
    assert [future.result() for future in futures] == [None] * 3
    assert np.load(tmp_path / "a.npy") == 3


def test_other_targets_do_not_wait(tmp_path, gate, held):
    stuck = gs.save((held, "a.npy"), np.array(1), wait=False)
    gs.save(tmp_path / "b.npy", np.array(2))
    gs.save(tmp_path / "other/a.npy", np.array(2))
    assert not stuck.done()
    gate.opened.set()
    stuck.result()


def test_a_save_that_has_not_begun_can_be_cancelled(tmp_path, gate, held):
    gs.save((held, "a.npy"), np.array(1), wait=False)
    assert gs.save((held, "a.npy"), np.array(2), wait=False).cancel()
    last = gs.save(tmp_path / "a.npy", np.array(3), wait=False)
    gate.opened.set()
    last.result()
    assert (gate.calls, np.load(tmp_path / "a.npy")) == (1, 3)


def test_a_callback_may_save_to_the_same_target(tmp_path, gate, held):
    done = threading.Event()
    future = gs.save((held, "a.npy"), np.array(1), wait=False)
    future.add_done_callback(lambda _: (gs.save(tmp_path / "a.npy", np.array(2)), done.set()))
    gate.opened.set()
    assert done.wait(30)
    assert np.load(tmp_path / "a.npy") == 2


def test_a_failure_is_in_the_future_and_does_not_stop_the_next_save(tmp_path):
    def full(moved):
        raise OSError(errno.ENOSPC, "No space left on device")

    failed = gs.save((gs.Store(tmp_path, layers=watched(full)), "a.npy"), np.array(1), wait=False)
    gs.save(tmp_path / "a.npy", np.array(2))
    assert failed.exception().errno == errno.ENOSPC
    assert np.load(tmp_path / "a.npy") == 2


def test_at_exit_pending_saves_finish_and_failures_show(tmp_path):
    code = """
        import atexit, os, sys, time, numpy as np, gds_store as gs
        class Slow(gs.layers.Layer):
            def around(self, call, proceed):
                time.sleep(0.05)
                return proceed()
        sys.stderr = sys.stdout
        store = gs.Store(sys.argv[1], layers=[Slow()])
        atexit.register(gs.save, (store, "late.npy"), np.array(9), wait=False)
        for n in range(3):
            gs.save((store, "a.npy"), np.full(1 << 20, n), wait=False)
        gs.save((store, "file/b.npy"), np.array(1), wait=False)
    """
    (tmp_path / "file").touch()
    assert "saving 'file/b.npy' in the background failed" in python(code, tmp_path)
    assert (np.load(tmp_path / "a.npy") == 2).all()
    assert np.load(tmp_path / "late.npy") == 9


def test_at_exit_a_pending_save_to_a_bucket_finishes(s3):
    code = """
        import json, sys, time, numpy as np, gds_store as gs
        class Slow(gs.layers.Layer):
            def around(self, call, proceed):
                time.sleep(0.02)
                return proceed()
        store = gs.Store(sys.argv[1], options=json.loads(sys.argv[2]), layers=[Slow()])
        gs.save((store, "m"), {"a": np.array(1), "b": np.array(2)}, shard_bytes=1, wait=False)
    """
    python(code, s3.url, json.dumps(s3.options))
    assert gs.load((gs.Store(s3.url, options=s3.options), "m"), device="cpu") == {"a": 1, "b": 2}


def test_a_forked_child_does_not_wait_for_its_parents_saves(tmp_path):
    code = """
        import os, signal, sys, threading, numpy as np, gds_store as gs
        class Held(gs.layers.Layer):
            def around(self, call, proceed):
                opened.wait()
                return proceed()
        opened = threading.Event()
        gs.save((gs.Store(sys.argv[1], layers=[Held()]), "a.npy"), np.array(1), wait=False)
        if not os.fork():
            signal.alarm(20)
            gs.save(sys.argv[1] + "/a.npy", np.array(2), wait=False).result()
            os._exit(0)
        try:
            print(os.wait()[1], np.load(sys.argv[1] + "/a.npy"))
        finally:
            opened.set()
    """
    assert python(code, tmp_path) == "0 2"
