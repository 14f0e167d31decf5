"""What goes into `map_gpu` and what comes out, on each kind of processor."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gds_store as gs
from gds_store import system
from gds_store.flow.batching import Adaptive, Fixed, Single, Timed
from gds_store.flow.offload.processor import ProcessorLost
from gds_store.flow.schedule import Feedback, Predictive, Static, WorkStealing
from tests import support
from tests.flow.offloading import Pool, double, flow_threads, mapped, reported


@pytest.fixture(params=["cpu", "cuda:0"])
def devices(request):
    if request.param != "cpu":
        request.getfixturevalue("cupy")
    return [request.param]


def same(batch):
    return batch


def in_place(batch):
    batch += 1
    return batch


def test_numbers_come_back_as_numbers_of_their_kind(devices):
    items = [1, 2, 2.5, True, 1j, 2**62 + 1, np.float32(3), np.uint8(4)]
    results = mapped(items, same, devices=devices, batching=Fixed(8)).collect()
    assert [(type(r), r) for r in results] == [(type(item), item) for item in items]


def test_no_items_give_no_results(devices):
    assert mapped([], devices=devices).collect() == []


def test_an_item_of_another_shape_or_dtype_starts_a_new_batch(devices):
    items = [np.ones(2, "f4"), np.ones(2, "f4"), np.ones(3, "f4"), np.ones(3, "i4")]
    items += [np.ones((0, 2), "f4"), np.ones((2, 0), "f4"), np.array(5, "f4"), np.array(6, "f4")]
    results, stage = reported(mapped(items, same, devices=devices, batching=Fixed(9)))
    assert stage.batch_sizes == {1: 4, 2: 2}
    for result, item in zip(results, items, strict=True):
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, item, strict=True)


@pytest.mark.parametrize("rows", [3, 1 << 17], ids=["small", "large"])
def test_takes_strided_big_endian_and_read_only_arrays(devices, rows):
    base = np.arange(rows * 4, dtype="i4").reshape(rows, 4)
    items = [base.T, base[::-1], base.astype(">i4"), np.broadcast_to(base[0], base.shape)]
    results = mapped(items, in_place, devices=devices, batching=Fixed(2)).collect()
    for result, item in zip(results, items, strict=True):
        np.testing.assert_array_equal(result, item + 1)


def test_takes_bytes(devices):
    results = mapped([b"ab", bytearray(b"cd"), b""], same, devices=devices).collect()
    assert [result.tobytes() for result in results] == [b"ab", b"cd", b""]


def test_a_tuple_gives_several_arguments_and_several_results(devices):
    items = [(np.full(3, n, "f4"), n) for n in range(7)]
    flow = mapped(items, lambda x, n: (n, x[:, ::2], x[:, 1]), devices=devices, batching=Fixed(3))
    results = [(n, x.tolist(), middle) for n, x, middle in flow]
    assert results == [(n, [n, n], n) for n in range(7)]
    assert [type(member) for member in results[0]] == [int, list, float]


@pytest.mark.parametrize("batching", [Single(), Fixed(4)], ids=repr)
@pytest.mark.parametrize("kernel", [same, in_place, lambda x: x[:, :1], lambda x: x[::1, ::2]])
def test_neither_items_nor_kept_results_are_overwritten(devices, batching, kernel):
    items = [np.full(8, n, "i4") for n in range(40)]
    results = mapped(items, kernel, devices=devices, batching=batching).collect()
    assert [set(item.tolist()) for item in items] == [{n} for n in range(40)]
    assert [set(r.tolist()) for r in results] == [{n + (kernel is in_place)} for n in range(40)]


def test_the_cpu_reuses_its_batch_buffers():
    blocks = []
    kernel = lambda x: blocks.append(x.ctypes.data) or x * 2  # noqa: E731
    flow = mapped([np.ones(1 << 14)] * 400, kernel, devices=["cpu"], batching=Fixed(4))
    assert flow.fold(0, lambda total, row: total + row[0]) == 800
    assert len(set(blocks)) <= 2 * (system.cores() + 1)


def test_arrays_come_back_where_each_item_was(devices, cupy, two_gpus):
    with cupy.cuda.Device(1):
        far = cupy.asarray(np.arange(4, dtype="i4"))
    near = cupy.asarray(np.arange(8, dtype="i4"))
    items = [near[:4], near[::2], np.arange(4, dtype="i4"), far, far]
    results = mapped(items, in_place, devices=devices, batching=Fixed(2)).collect()
    assert [getattr(result.device, "id", "cpu") for result in results] == [0, 0, "cpu", 1, 1]
    assert [r.tolist() for r in results] == [[n + 1 for n in item.tolist()] for item in items]
    assert near.tolist() == list(range(8))


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_frameworks_items_come_back_as_its_own(devices, framework):
    module = support.optional(framework)
    make = module.tensor if framework == "torch" else module.numpy.asarray
    items = [make([[n, 1], [2, 3]]).T for n in range(5)]
    results = mapped(items, in_place, devices=devices, batching=Fixed(2)).collect()
    assert {type(result) for result in results} == {type(items[0])}
    assert [r.tolist() for r in results] == [[[n + 1, 3], [2, 4]] for n in range(5)]
    assert items[0].tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize("home", ["cpu", "cuda:0"])
def test_parts_are_read_by_the_processor_and_come_back_on_the_sources_device(
    devices, home, tmp_path, request
):
    kind = np.ndarray if home == "cpu" else request.getfixturevalue("cupy").ndarray
    (tmp_path / "f").write_bytes(payload := support.noise(10_500))
    routes = set()
    store = gs.Store(tmp_path, device=home, on_transfer=lambda transfer: routes.add(transfer.route))
    flow = gs.Flow.from_chunks((store, "f"), chunk_bytes=1000)
    results, stage = reported(flow.map_gpu(same, devices=devices, batching=Fixed(3)))
    assert {type(result) for result in results} == {kind}
    assert b"".join(result.tobytes() for result in results) == payload
    assert (routes == {"host"}) == (devices == ["cpu"])
    assert stage.reading_seconds > 0


@pytest.mark.parametrize("batching", [Single(), Fixed(8), None], ids=repr)
def test_small_parts_are_read_concurrently(devices, batching, tmp_path):
    (tmp_path / "f").write_bytes(payload := support.noise(6400))
    eight = threading.Barrier(8, timeout=10)
    # The first may go alone, while nothing is known of the processor.
    layers = support.watched(lambda moved: 1600 <= moved < 2400 and eight.wait())
    store = gs.Store(tmp_path, device="cpu", gds="never", layers=layers)
    flow = gs.Flow.from_chunks((store, "f"), chunk_bytes=100)
    assert b"".join(flow.map_gpu(same, devices=devices, batching=batching)) == payload


def test_the_next_part_is_read_while_every_core_computes(tmp_path):
    cores, ahead = system.cores(), threading.Event()
    (tmp_path / "f").write_bytes(bytes(100 * (cores + 1)))
    layers = support.watched(lambda moved: moved == 100 * cores and ahead.set())
    flow = gs.Flow.from_chunks((gs.Store(tmp_path, layers=layers), "f"), chunk_bytes=100)
    waiting = flow.map_gpu(lambda x: [ahead.wait(10)], devices=["cpu"], batching=Single())
    assert waiting.collect() == [True] * (cores + 1)


def test_batches_in_flight_have_streams_of_their_own(cupy):
    three, streams = threading.Barrier(3, timeout=10), set()

    def kernel(batch):
        streams.add(cupy.cuda.get_current_stream().ptr)
        three.wait()
        return batch

    assert mapped(range(9), gs.Kernel(gpu=kernel), batching=Single()).collect() == list(range(9))
    assert len(streams - {0}) == 3


def test_waits_for_the_stream_that_makes_an_item_and_that_reads_a_result(devices, cupy, simgpu):
    ones = cupy.ones(64, "i4")
    simgpu.delay(2000)
    with cupy.cuda.Stream(non_blocking=True):
        flow = mapped(
            (ones + ones * n for n in range(12)), same, devices=devices, batching=Single()
        )
        copies = [result.copy() for result in flow]
        assert [copy.get()[-1] for copy in copies] == list(range(1, 13))


def test_by_default_the_gpu_and_the_cpu_are_both_tried(cupy):
    results, stage = reported(mapped(range(200), same, batching=Fixed(5)))
    assert results == list(range(200))
    assert set(stage.shares) == {"cuda:0", "cpu"}
    assert stage.note == ""


def test_without_a_gpu_the_cpu_function_runs_and_the_report_says_so():
    code = """
        import gds_store as gs
        flow = gs.Flow.from_iter([1, 2])
        print(flow.map_gpu(abs).collect(on_report=lambda report: print(report.stages[1].note)))
        for kernel, devices in [(gs.Kernel(gpu=abs), None), (abs, ["cuda"])]:
            try:
                flow.map_gpu(kernel, devices=devices).collect()
            except gs.DeviceError as error:
                print(error)
    """
    note, results, gpu_only, explicit = support.python(code, CUDA_VISIBLE_DEVICES="").splitlines()
    assert note.startswith("the CPU function ran, as ")
    assert results == "[1, 2]"
    assert "abs has no CPU function" in gpu_only
    assert "GPU" in explicit


def test_the_report_has_sizes_shares_latency_and_times():
    def pause(batch):
        threading.Event().wait(0.02)
        return batch

    _, stage = reported(mapped(range(10), pause, devices=["cpu"], batching=Fixed(4)))
    assert (stage.name, stage.items, stage.shares) == ("map_gpu(pause)", 10, {"cpu": 1.0})
    assert stage.batch_sizes == {4: 2, 2: 1}
    assert 0.019 < stage.latency_p50_seconds <= stage.latency_p99_seconds
    assert stage.computing_seconds >= 0.06
    assert stage.copying_seconds > 0 == stage.reading_seconds


def test_two_in_a_row_and_two_runs_at_once(devices):
    flow = mapped(range(300), devices=devices).map_gpu(double, devices=devices, batching=Fixed(7))
    assert list(zip(flow, flow, strict=True)) == [(4 * n, 4 * n) for n in range(300)]


BATCHINGS = st.one_of(
    st.just(Single()),
    st.builds(Fixed, st.integers(1, 9)),
    st.builds(Fixed, nbytes=st.integers(1, 100)),
    st.builds(Timed, st.integers(1, 9), st.sampled_from([0, 1e-4, 1e-2])),
    st.builds(Adaptive, st.sampled_from([1e-4, 1e-2, 1])),
)
SCHEDULES = st.sampled_from([WorkStealing(), Predictive(), Feedback()]) | st.builds(
    Static, st.lists(st.integers(0, 3), min_size=3, max_size=3).filter(any)
)
# Runs of items: how many, their length (0 for a number), and whether they are on a GPU.
RUNS = st.lists(st.tuples(st.integers(1, 15), st.integers(0, 3), st.booleans()), max_size=5)


def check_nothing_is_lost_doubled_or_reordered(runs, upload, **options):
    kinds = [(length, on_gpu) for count, length, on_gpu in runs for _ in range(count)]
    plain = [np.full(length, n) if length else n for n, (length, _) in enumerate(kinds)]
    items = [upload(x) if all(kind) else x for x, kind in zip(plain, kinds, strict=True)]
    results, stage = reported(mapped(items, in_place, **options))
    assert list(map(type, results)) == list(map(type, items))
    assert [getattr(r, "tolist", lambda r=r: r)() for r in results] == [
        np.add(item, 1).tolist() for item in plain
    ]
    assert sum(size * count for size, count in stage.batch_sizes.items()) == len(items)
    assert not flow_threads()


@settings(max_examples=80)
@given(runs=RUNS, batching=BATCHINGS, schedule=SCHEDULES, delay=st.sampled_from([0, 100, 1000]))
def test_order_holds_on_lagging_gpus(cupy, simgpu, runs, batching, schedule, delay):
    simgpu.delay(delay)
    options = {"batching": batching, "schedule": schedule, "devices": ["cuda:0", "cpu", "cuda:1"]}
    check_nothing_is_lost_doubled_or_reordered(runs, cupy.asarray, **options)


@settings(max_examples=150)
@given(
    runs=RUNS,
    batching=BATCHINGS,
    schedule=SCHEDULES,
    room=st.integers(1, 9),
    life=st.integers(0, 20),
)
def test_order_holds_while_nodes_lag_fill_up_and_die(runs, batching, schedule, room, life):
    lives = iter(range(life))

    def before(name, batch):
        threading.Event().wait(1e-3 * (len(batch) % 3))
        if name == "mortal" and next(lives, None) is None:
            raise ProcessorLost("gone")
        if name == "small" and len(batch) >= room:
            raise MemoryError

    pool = Pool("mortal", "small", before=before)
    options = {"batching": batching, "schedule": schedule, "devices": ["cpu"], "pool": pool}
    check_nothing_is_lost_doubled_or_reordered(runs, lambda item: item, **options)
