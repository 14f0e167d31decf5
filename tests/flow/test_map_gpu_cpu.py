"""The CPU as a processor: its threads, its memory, and its trials beside a quicker one."""

import gc
import itertools
import threading
import time

import numpy as np
import pytest

import gds_store as gs
from gds_store import system
from gds_store.flow.batching import Single
from tests.flow.offloading import double, flow_threads, mapped, reported
from tests.support import python, watched


def test_the_function_keeps_to_a_thread_for_each_core_however_many_read(tmp_path):
    (tmp_path / "f").write_bytes(bytes(100))
    store = gs.Store(tmp_path, device="cpu", layers=watched(lambda _: time.sleep(0.002)))
    flow = gs.Flow.from_chunks((store, "f"), chunk_bytes=1)
    threads = flow.map_gpu(lambda _: [threading.get_ident()], devices="cpu", batching=Single())
    assert len(set(threads)) <= system.cores()
    assert not flow_threads()


def test_a_flow_may_outlast_the_main_thread():
    code = """
        import threading, gds_store as gs
        flow = gs.Flow.from_iter(range(500)).map_gpu(abs, devices="cpu")
        next(items := iter(flow))
        threading.Thread(target=lambda: (threading.main_thread().join(), print(sum(items)))).start()
    """
    assert python(code) == str(sum(range(500)))


def test_the_collector_may_close_a_flow_from_inside_its_kernel():
    dropped = threading.Event()

    def kernel(batch):
        if batch[0] == 1:
            dropped.wait(10), gc.collect()
        return batch

    cycle = [iter(mapped(range(9), kernel, devices="cpu", batching=Single()))]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    dropped.set()
    deadline = time.monotonic() + 10
    while flow_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not flow_threads()


@pytest.mark.parametrize("verb", ["filter", "flat_map"])
def test_a_break_ends_a_search_that_will_find_nothing_more(verb):
    source = getattr(gs.Flow.from_iter(itertools.count()), verb)(lambda n: [n] * (n < 3))
    assert list(itertools.islice(source.map_gpu(double, devices="cpu"), 3)) == [0, 2, 4]
    assert not flow_threads()


def beside_a_stuck_cpu(then):
    """The CPU's first batch lasts until the GPU is far ahead. `then` gives its result."""
    ahead, ended = threading.Event(), threading.Event()

    def on_cpu(batch):
        if not ended.is_set():
            assert ahead.wait(10)
            ended.set()
            return then(batch)
        return batch

    def items():
        yield from range(150)
        ahead.set(), ended.wait(10)
        yield from range(150, 200)

    return mapped(items(), gs.Kernel(lambda batch: batch, on_cpu), batching=Single())


def out_of_memory(batch):
    raise MemoryError


@pytest.mark.parametrize("then", [np.negative, out_of_memory])
def test_the_gpu_takes_over_an_overdue_trial(cupy, then):
    results, stage = reported(beside_a_stuck_cpu(then))
    assert results == list(range(200))
    assert stage.batch_sizes == {1: 200}


def test_the_failure_of_a_trial_is_not_hidden_by_taking_it_over(cupy):
    with pytest.raises(gs.FlowError, match="item 1 of from_iter with ZeroDivisionError"):
        beside_a_stuck_cpu(lambda _: 1 / 0).collect()
    assert not flow_threads()
