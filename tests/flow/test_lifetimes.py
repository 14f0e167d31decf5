"""A run holds a bounded amount while it lasts, and nothing afterwards."""

import gc
import itertools
import re
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import gds_store as gs
from gds_store.flow.contract import Run
from gds_store.flow.sources import stored
from tests.support import MIB, noise, open_descriptors, python, watched


def flow_threads():
    return [thread for thread in threading.enumerate() if thread.name == "gds-flow"]


def settled(count):
    """The value of a counter, once it has stopped moving."""
    seen = None
    while seen != (seen := count()):
        time.sleep(0.05)
    return seen


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def by_break(flow):
    for _ in flow:
        break


def by_close(flow):
    next(iterator := flow.iterate(on_report=str))
    iterator.close()
    return iterator


def by_error(flow):
    with pytest.raises(gs.FlowError):
        flow.map(lambda _: 1 / 0).collect()


def by_error_on_a_worker(flow):
    with pytest.raises(gs.FlowError):
        flow.map(lambda _: 1 / 0, workers=2).collect()


def by_ctrl_c(flow):
    main, once = threading.main_thread().ident, [True]

    def strike(item):
        if once and once.pop():
            signal.pthread_kill(main, signal.SIGINT)
        time.sleep(0.02)

    with pytest.raises(KeyboardInterrupt):
        flow.map(strike, workers=2).collect()


@pytest.mark.parametrize("end", [by_break, by_close, by_error, by_error_on_a_worker, by_ctrl_c])
def test_an_early_end_leaves_nothing(tmp_path, no_collector, end):
    (tmp_path / "f").write_bytes(bytes(24 * MIB))
    arrays, descriptors = [], open_descriptors()

    def note(chunk):
        arrays.append(weakref.ref(chunk))
        return chunk

    store = gs.Store(tmp_path, device="cpu")
    kept = end(gs.Flow.from_chunks((store, "f"), chunk_bytes=MIB).map(note, workers=3))
    assert flow_threads() == []
    assert open_descriptors() <= descriptors
    gc.collect()  # pytest's record of an exception is a cycle.
    assert arrays
    assert [array for array in arrays if array() is not None] == [], kept


def test_a_break_closes_the_generator_that_the_run_made():
    events = []

    class Endless:
        def __iter__(self):
            try:
                yield from itertools.count()
            finally:
                events.append("closed")

    with pytest.raises(gs.FlowError) as held:
        gs.Flow.from_iter(Endless()).map(lambda n: 1 / n).collect()
    assert events == ["closed"], held


def test_ctrl_c_on_entry_to_any_function_leaves_nothing(tmp_path):
    store = gs.Store(tmp_path, device="cpu")
    store.write("in", payload := noise(3000))
    flow = gs.Flow.from_chunks((store, "in"), chunk_bytes=1000).map(bytes, workers=2)
    descriptors = open_descriptors()
    for at in itertools.count():
        entries = itertools.count()

        def strike(frame, event, argument, at=at, entries=entries):
            ours = re.search("gds_store/(flow|runtime/(ahead|pool))", frame.f_code.co_filename)
            if ours and not frame.f_code.co_flags & 0x20 and next(entries) == at:
                raise KeyboardInterrupt

        sys.settrace(strike)
        try:
            flow.write((store, "out"))
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert not flow_threads(), at
        assert open_descriptors() <= descriptors, at
        assert {path.read_bytes() for path in tmp_path.iterdir()} == {payload}
    assert at > 20
    assert (tmp_path / "out").read_bytes() == payload


@pytest.mark.parametrize(("chunk_mib", "read_mib"), [(1, 4), (6, 12)])
def test_a_source_reads_ahead_within_its_bound(tmp_path, monkeypatch, chunk_mib, read_mib):
    monkeypatch.setattr(stored, "QUEUE_BYTES", 4 * MIB)
    (tmp_path / "f").write_bytes(bytes(24 * MIB))
    layers = watched(lambda _: None)
    store = gs.Store(tmp_path, device="cpu", layers=layers)
    next(iterator := iter(gs.Flow.from_chunks((store, "f"), chunk_bytes=chunk_mib * MIB)))
    deadline = time.monotonic() + 10
    while layers[0].moved < read_mib * MIB and time.monotonic() < deadline:
        time.sleep(0.01)
    assert settled(lambda: layers[0].moved) == read_mib * MIB
    iterator.close()


@pytest.mark.parametrize(("result_bytes", "most_ahead"), [(8, 8), (MIB, 3)])
def test_workers_stop_when_their_results_fill_the_queue(monkeypatch, result_bytes, most_ahead):
    monkeypatch.setattr(Run, "queue_bytes", 2 * MIB)
    drawn = itertools.count()
    flow = gs.Flow.from_iter(drawn).map(lambda _: {"x": [np.empty(result_bytes, "u1")]}, workers=2)
    assert len(list(itertools.islice(flow, 20))) == 20
    assert 20 <= next(drawn) <= 20 + most_ahead


def test_workers_run_at_once():
    barrier = threading.Barrier(4, timeout=10)
    assert len(gs.Flow.from_iter(range(8)).map(lambda _: barrier.wait(), workers=4).collect()) == 8


@pytest.mark.parametrize(
    "keep",
    [lambda c: c, lambda c: c[9:].view("i1")[:99], memoryview, lambda c: np.from_dlpack(c[:9])],
)
def test_memory_is_reused_but_never_that_of_a_kept_item(tmp_path, keep):
    (tmp_path / "f").write_bytes(payload := noise(30 * MIB))
    store, kept, addresses = gs.Store(tmp_path, device="cpu", threads=1), {}, set()
    for number, chunk in enumerate(gs.Flow.from_chunks((store, "f"), chunk_bytes=MIB)):
        addresses.add(chunk.ctypes.data)
        if number % 5 == 0:
            kept[number] = keep(chunk)
    assert len(addresses) < 15
    originals = np.frombuffer(payload, "u1").reshape(-1, MIB).copy()
    assert all(bytes(view) == bytes(keep(originals[number])) for number, view in kept.items())


def test_without_threads_the_caller_does_the_work(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("_thread.start_new_thread", refuse)
    assert gs.Flow.from_iter(range(9)).map(str, workers=3).collect() == list("012345678")


def test_the_interpreter_waits_for_a_function_that_is_under_way():
    code = """
        import threading, time, gds_store as gs
        begun = threading.Event()
        def work(n):
            if n == 1:
                begun.set(), time.sleep(0.2), print("finished")
        next(left := iter(gs.Flow.from_iter(range(9)).map(work, workers=2)))
        begun.wait()
    """
    assert python(code) == "finished"
