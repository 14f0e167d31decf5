"""`map_gpu` under bad input, failing kernels, full GPUs, lost nodes and early ends."""

import gc
import itertools
import queue
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import gds_store as gs
from gds_store import system
from gds_store.flow.batching import Fixed, Single, Timed
from gds_store.flow.offload.processor import ProcessorLost
from gds_store.flow.schedule import Feedback, Predictive, Static, WorkStealing
from tests import support
from tests.campaign import holdings
from tests.flow.offloading import Pool, double, flow_threads, mapped, reported


@pytest.fixture(autouse=True)
def leaves_no_thread():
    yield
    assert not flow_threads()


@pytest.fixture(params=["cpu", "cuda:0"])
def devices(request):
    if request.param != "cpu":
        request.getfixturevalue("cupy")
    return [request.param]


@pytest.fixture
def chunks(tmp_path):
    """Sixty chunks, each filled with its number."""
    (tmp_path / "f").write_bytes(np.arange(60, dtype="u1").repeat(100).tobytes())
    return gs.Flow.from_chunks((gs.Store(tmp_path, device="cpu"), "f"), chunk_bytes=100)


def picky(batch):
    if 13 in batch.ravel().tolist():
        raise KeyError("unlucky")
    return batch


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"kernel": 3}, TypeError, "a Kernel or a function"),
        ({"batching": 64}, TypeError, "gs.batching"),
        ({"batching": Single}, TypeError, "gs.batching"),
        ({"schedule": "feedback"}, TypeError, "gs.schedule"),
        ({"pool": object()}, TypeError, "AcceleratorPool"),
        ({"devices": 0}, TypeError, "a list"),
        ({"devices": []}, ValueError, "no pool"),
        ({"devices": ["gpu"]}, ValueError, "cuda:N"),
        ({"devices": ["cpu", "cpu"]}, ValueError, "twice"),
        ({"devices": ["MIG-1234"]}, ValueError, "CUDA_VISIBLE_DEVICES"),
        ({"kernel": gs.Kernel(gpu=abs), "devices": ["cpu"]}, ValueError, "no CPU function"),
        ({"kernel": gs.Kernel(cpu=abs), "devices": ["cuda"]}, ValueError, "no GPU function"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        mapped([1], **options)


def test_a_gpu_that_is_missing_or_named_twice_is_refused(cupy):
    with pytest.raises(gs.DeviceError, match="no cuda:99"):
        mapped([1], devices=["cuda:99"]).collect()
    with pytest.raises(ValueError, match="twice"):
        mapped([1], devices=["cuda", "cuda:0"]).collect()


@pytest.mark.parametrize(
    "item", ["x", None, [1], {}, (), ((1,),), np.array([None]), np.ma.array([1]), 2**70], ids=repr
)
def test_a_bad_item_is_named_after_the_results_before_it(item):
    results = iter(mapped([1.0, 2.0, item, 3.0], devices=["cpu"], batching=Fixed(9)))
    assert (next(results), next(results)) == (2, 4)
    with pytest.raises(gs.FlowError, match=r"map_gpu\(double\) failed on item 2"):
        next(results)


def test_a_kernel_that_raises_names_the_item_within_its_batch(devices):
    results = []
    with pytest.raises(
        gs.FlowError, match=r"map_gpu\(picky\) failed on item 13\b.*unlucky"
    ) as info:
        results.extend(mapped(range(99), picky, devices=devices, batching=Fixed(10)))
    assert isinstance(info.value.__cause__, KeyError)
    assert results == list(range(10))


def test_a_kernel_that_raises_names_the_file(chunks):
    with pytest.raises(gs.FlowError, match=r"picky.*f.*1300"):
        chunks.map_gpu(picky, devices=["cpu"], batching=Fixed(10)).collect()


def test_a_failure_that_does_not_come_again_still_ends_the_flow():
    once = iter([0])
    flow = mapped(range(4), lambda x: x * (1 // next(once, 1)), devices=["cpu"], batching=Fixed(4))
    with pytest.raises(gs.FlowError, match=r"batch of 4, from item 0\b.* to item 3\b"):
        flow.collect()


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: x[:-1], "3 results for a batch of 4"),
        (lambda x: (x, x[:1]), "1 results for a batch of 4"),
        (lambda x: x[0], "a single number.*Axis 0 holds the items"),
        (lambda x: None, "must return arrays, not NoneType"),
        (lambda x: (), "empty tuple"),
        (lambda x: np.array([None] * len(x)), "Python objects"),
    ],
)
def test_a_wrong_result_is_an_error(devices, kernel, words):
    with pytest.raises(gs.FlowError, match=rf"map_gpu\(<lambda>\) failed on .*item 0.*{words}"):
        mapped(range(4), kernel, devices=devices, batching=Fixed(4)).collect()


def test_an_error_upstream_comes_as_it_is_after_the_items_before_it():
    results = []
    flow = gs.Flow.from_iter([1, 1, 0]).map(lambda n: 1 // n).map_gpu(double, batching=Fixed(9))
    with pytest.raises(gs.FlowError, match=r"^map\(<lambda>\)"):
        results.extend(flow)
    assert results == [2, 2]


def test_a_failed_read_is_the_stores_own_error(tmp_path):
    def refuse(moved):
        raise gs.PermissionDenied("no")

    (tmp_path / "f").write_bytes(bytes(100))
    store = gs.Store(tmp_path, device="cpu", layers=support.watched(refuse))
    with pytest.raises(gs.PermissionDenied):
        gs.Flow.from_chunks((store, "f"), chunk_bytes=10).map_gpu(double, devices=["cpu"]).collect()


def test_a_batch_that_is_too_large_is_split_and_a_spoilt_input_is_made_anew(cupy):
    def greedy(batch):
        batch += 1
        cupy.empty(1 << 50 if len(batch) > 5 else 1, "u1")
        return batch

    results, stage = reported(mapped(range(64), gs.Kernel(gpu=greedy), batching=Fixed(16)))
    assert results == list(range(1, 65))
    assert stage.batch_sizes == {4: 16}
    assert "cuda:0 ran out of memory" in stage.note


def test_a_batch_that_cannot_even_be_uploaded_is_split(cupy):
    items, pool = [np.full(1 << 18, n, "u1") for n in range(32)], cupy.get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + (1 << 20))
    try:
        results = mapped(items, gs.Kernel(gpu=lambda x: x), batching=Fixed(16)).collect()
    finally:
        pool.set_limit(0)
    assert np.array_equal(results, items)


def test_an_item_too_large_for_the_gpu_goes_to_the_cpu_or_is_an_error(cupy):
    def full(batch):
        return cupy.empty(1 << 50, "u1")

    assert mapped(range(9), gs.Kernel(full, double)).collect() == list(range(0, 18, 2))
    with pytest.raises(gs.FlowError, match=r"item 0\b.*out of memory"):
        mapped(range(9), gs.Kernel(full), batching=Fixed(4)).collect()


def test_a_cuda_fault_ends_the_flow(cupy, simgpu):
    simgpu.fail("cuMemcpyBatchAsync", 700, times=-1)
    with pytest.raises(gs.FlowError, match="CUDA failed"):
        mapped(range(9), devices=["cuda"]).collect()


@pytest.mark.parametrize("end", ["break", "error", "interrupt", "exhaustion"])
def test_no_buffer_is_left(cupy, simgpu, end):
    def in_use():
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        return simgpu.live_bytes(), simgpu.live_bytes(pinned=True) - holdings.ring_bytes()

    def items():
        for n in range(60):
            if end == "interrupt" and n == 20:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            yield np.full(1000, n if end == "error" else 0, "i4")

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    before, caught = in_use(), None
    simgpu.delay(200)
    try:
        for _ in mapped(items(), gs.Kernel(gpu=picky), batching=Fixed(2)):
            if end == "break":
                break
    except (gs.FlowError, KeyboardInterrupt) as error:
        caught = error
    assert type(caught) is {"error": gs.FlowError, "interrupt": KeyboardInterrupt}.get(
        end, type(None)
    )
    assert in_use() == before


def test_a_batch_that_outlives_the_flow_is_given_back_whole(cupy, simgpu):
    def keep_the_short_one(batch):
        if len(batch) < 3:
            kept.append(batch)
        return batch

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    before, kept = simgpu.live_bytes(), []
    for _ in range(5):
        items = (np.full(1 << 18, n, "u1") for n in range(31))
        mapped(items, keep_the_short_one, devices=["cuda:0"], batching=Fixed(3)).collect()
    assert [(batch.get() == 30).all() for batch in kept] == [True] * 5
    kept.clear()
    assert simgpu.live_bytes() <= before


def test_a_break_closes_an_endless_source_and_drops_its_items():
    closed, alive = [], weakref.WeakValueDictionary()

    def endless():
        try:
            for n in itertools.count():
                yield alive.setdefault(n, np.full(3, n))
        finally:
            closed.append(True)

    for result in mapped(endless(), devices=["cpu"]):
        if result[0] > 5000:
            break
    assert closed
    assert not alive


def test_a_break_does_not_wait_for_a_source_that_is_stuck(monkeypatch):
    monkeypatch.setattr("gds_store.flow.offload.pipeline.JOIN_TIMEOUT_SECONDS", 0.01)
    (inbox := queue.SimpleQueue()).put(1)
    assert next(iter(mapped(iter(inbox.get, None), devices=["cpu"]))) == 2
    (stuck,) = flow_threads()
    inbox.put(2)
    stuck.join(10)


@pytest.mark.parametrize("batching", [Fixed(5), Timed(5, 0)], ids=repr)
def test_a_slow_consumer_holds_the_source_back(batching):
    drawn = itertools.count()

    def trickle():
        while True:
            time.sleep(1e-5)
            yield next(drawn)

    results = iter(mapped(trickle(), devices=["cpu"], batching=batching))
    next(results)
    time.sleep(0.4)
    results.close()
    assert next(drawn) <= 5 * (system.cores() + 70)


def test_a_flow_left_open_lets_the_process_end(devices):
    code = """
        import itertools, sys, gds_store as gs
        flow = gs.Flow.from_iter(itertools.count(5))
        results = iter(flow.map_gpu(lambda x: x, devices=sys.argv[1:]))
        print(next(results))
    """
    assert support.python(code, *devices) == "5"


SCHEDULES = [WorkStealing(), Predictive(), Feedback(), Static([1, 1, 1])]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda s: type(s).__name__)
def test_a_lost_node_changes_nothing(chunks, schedule):
    lives = iter(range(1))

    def before(name, batch):
        if name == "b" and next(lives, None) is None:
            raise ProcessorLost("b is gone")

    pool = Pool("a", "b", "c", before=before)
    flow = chunks.map_gpu(double, devices=[], pool=pool, schedule=schedule, batching=Fixed(4))
    results, stage = reported(flow)
    assert [result.tolist() for result in results] == [[2 * n] * 100 for n in range(60)]
    assert "b was lost" in stage.note
    assert all(node.closed for node in pool.nodes)


def test_no_node_left_is_an_error(chunks):
    def before(name, batch):
        raise ProcessorLost(f"{name} is gone")

    for flow, devices in [(chunks, None), (gs.Flow.from_iter(range(99)), [])]:
        with pytest.raises(gs.FlowError, match=r"no processor left.*is gone"):
            flow.map_gpu(double, devices=devices, pool=Pool("a", "b", before=before)).collect()
        with pytest.raises(gs.DeviceError, match="no nodes"):
            flow.map_gpu(double, devices=devices, pool=Pool()).collect()


def test_with_a_pool_parts_stay_off_this_machine_and_other_items_do_not(chunks):
    pool = Pool("a", "b", before=lambda name, batch: seen.add(batch.portable))
    seen = set()
    _, stage = reported(chunks.map_gpu(double, pool=pool))
    assert seen == {True}
    assert {name for name, share in stage.shares.items() if share} == {"a", "b"}
    _, stage = reported(mapped(range(99), gs.Kernel(cpu=double), pool=pool, batching=Single()))
    assert stage.shares["cpu"] > 0
