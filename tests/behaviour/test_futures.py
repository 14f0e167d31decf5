"""`wait=False` gives a future of what the call would have returned or raised."""

import gc
import threading
from concurrent.futures import Future, wait

import numpy as np
import pytest

import gds_store as gs
from tests.support import MIB, Gate, packed, python, watched


def test_each_verb_gives_its_usual_result(store, seed, memory, backend, setup):
    payload, out = seed("blob", 2 * MIB + 1), memory.empty(2 * MIB)
    future = store.read_into("blob", out, offset=1, wait=False)
    assert isinstance(future, Future)
    assert (future.result().route, memory.to_bytes(out)) == (setup.route, payload[1:])
    assert store.write("copy", out, wait=False).result().nbytes == 2 * MIB
    assert backend.contents()["copy"] == payload[1:]
    fresh = store.read_ranges("blob", [9, 0], 5, wait=False).result()
    assert memory.to_bytes(fresh) == packed(payload, [9, 0], 5)
    assert store.read_ranges("blob", [1, 2], 5, out=fresh, wait=False).result() is fresh
    assert memory.to_bytes(fresh) == packed(payload, [1, 2], 5)


def test_a_bad_buffer_raises_at_once_and_the_rest_from_the_future(store, seed, memory, caplog):
    seed("blob", 10)
    with pytest.raises(ValueError, match="read-only"):
        store.read_into("blob", b"x", wait=False)
    assert isinstance(store.read_into("gone", memory.empty(1), wait=False).exception(), gs.NotFound)
    assert isinstance(store.read_ranges("blob", [9], 2, wait=False).exception(), gs.OutOfRange)
    assert "'gone'" in caplog.text


def test_it_outlives_its_store_and_arguments(setup, seed, memory, backend):
    payload, gate, offsets = seed("blob", 5000), Gate(), np.array([7, 100])
    with setup.open_store(layers=watched(gate)) as store:
        futures = [
            store.write("copy", memory.of(payload), wait=False),
            store.read_ranges("blob", offsets, 9, wait=False),
        ]
    offsets[:] = 0
    assert gate.reached.wait(30)
    gc.collect()
    garbage = memory.empty(5000)
    assert not any(future.done() for future in futures)
    gate.opened.set()
    assert memory.to_bytes(futures[1].result()) == packed(payload, [7, 100], 9)
    assert futures[0].result().nbytes == len(garbage)
    assert backend.contents()["copy"] == payload


@pytest.mark.on("fs-host", "fs-bounce", "s3-host")
@pytest.mark.parametrize("last", ["future", "write", "delete"])
def test_an_earlier_write_does_not_undo_a_later_call(setup, memory, backend, last):
    gate = Gate()
    store = setup.open_store(layers=watched(lambda moved: moved or gate(moved)))
    futures = [store.write("k", memory.of(b"old"), wait=False)]
    assert gate.reached.wait(30)
    threading.Timer(0.2, gate.opened.set).start()
    if last == "delete":
        store.delete("k")
    elif last == "write":
        store.write("./k", memory.of(b"new"))
    else:
        futures += [store.write("k", memory.of(value), wait=False) for value in (b"no", b"new")]
        futures[1].cancel()
    assert not wait(futures, 30).not_done
    assert backend.contents() == ({} if last == "delete" else {"k": b"new"})


def test_a_long_chain_of_writes_ends_before_the_interpreter(tmp_path):
    code = """
import sys, time, gds_store as gs
from tests.support import watched
store = gs.Store(sys.argv[1], device="cpu", layers=watched(lambda moved: moved or time.sleep(0.3)))
for i in range(400):
    store.write("k", b"%d" % i, wait=False, durable=False)
"""
    python(code, tmp_path)
    assert (tmp_path / "k").read_bytes() == b"399"
