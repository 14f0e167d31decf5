import asyncio
import os
import threading
import time
from concurrent.futures import CancelledError, Future

import ml_dtypes
import numpy as np
import pytest

import gds_store as gs
from tests.cluster.clusters import eventually, fails, patiently
from tests.support import MIB, optional

DOUBLE = """
extern "C" __global__ void twice(const float* x, float* out, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) out[i] = 2 * x[i];
}
"""
ARRAYS = {
    "large": np.arange(3 * MIB, dtype="u4").reshape(3, -1),
    "strided": np.arange(24, dtype="f4").reshape(4, 6).T[::2],
    "big-endian": np.arange(5, dtype=">i4"),
    "bfloat16": np.array([1, -2], ml_dtypes.bfloat16),
    "no columns": np.empty((3, 0), "f4"),
    "no rows": np.empty((0, 3), "f4"),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_comes_back_as_it_went(pool, name):
    future = pool.submit(lambda x: x, array := ARRAYS[name])
    assert isinstance(future, Future)
    result = future.result()
    assert type(result) is np.ndarray
    assert result.flags.writeable
    assert result.flags.aligned
    assert result.dtype.name == array.dtype.name
    np.testing.assert_array_equal(result, array)


def test_tuples_give_arguments_and_results(pool):
    a, b = np.arange(3, dtype="u1"), np.ones((3, 2))
    second, first = pool.submit(lambda a, b: (b, a), (a, b)).result()
    assert (first.tolist(), second.tolist()) == (a.tolist(), b.tolist())
    assert pool.submit(lambda a: {"twice": a * 2}, a).result()["twice"].tolist() == [0, 2, 4]


def test_cuda_c_runs_on_the_nodes_and_is_sent_and_compiled_once_on_each(gpu_nodes, pool, client):
    def compilations():
        from gds_store.flow.offload.cuda_c import _compile

        return _compile.cache_info().misses

    class Counted:
        def __init__(self):
            self.function = gs.Kernel.from_cuda(DOUBLE, "twice").gpu

        def __setstate__(self, state):
            vars(self).update(state)
            os.environ["ARRIVALS"] = os.environ.get("ARRIVALS", "") + "x"

        def __call__(self, x):
            return self.function(x)

    before, kernel = client.run(compilations), gs.Kernel(gpu=Counted())
    futures = [pool.submit(kernel, np.full(300, i, "f4")) for i in range(12)]
    assert [f.result().tolist() for f in futures] == [[2 * i] * 300 for i in range(12)]
    assert client.run(compilations) == {address: n + 1 for address, n in before.items()}
    assert set(client.run(lambda: os.environ.pop("ARRIVALS")).values()) == {"x"}


def test_no_request_is_taken_for_another(pool):
    offset, array = np.zeros(1), np.zeros(2)
    kernel = gs.Kernel(cpu=lambda x: x + offset)
    futures = []
    # More kernels than a node keeps, and then the first ones again.
    for step in [*range(40), 0, 1]:
        offset[0], array[:] = step, 100 * step
        futures.append((step, pool.submit(kernel, array)))
    assert all(future.result().tolist() == [101 * step] * 2 for step, future in futures)
    random = gs.Kernel(cpu=lambda x: np.frombuffer(os.urandom(16), "u8"))
    assert len({pool.submit(random, array).result().tobytes() for _ in range(4)}) == 4


def test_requests_are_pipelined_within_a_bound(pool, tmp_path):
    def held(x):
        (tmp_path / f"began-{int(x.tolist()[0])}").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return x

    futures = []
    feeder = threading.Thread(
        target=lambda: [futures.append(pool.submit(held, np.array([i]))) for i in range(20)]
    )
    feeder.start()
    try:
        eventually(lambda: len([*tmp_path.glob("began-*")]) >= 4 and len(futures) >= 8)
        time.sleep(0.2)
        assert len(futures) == 8
    finally:
        (tmp_path / "go").touch()
        feeder.join()
    assert [future.result()[0] for future in futures] == [*range(20)]


def test_an_exception_arrives_with_its_remote_traceback(pool):
    def faulty_kernel(x):
        raise ConnectionError("no such row")

    with pytest.raises(ConnectionError, match="no such row") as caught:
        pool.submit(faulty_kernel, np.ones(1)).result()
    assert "in faulty_kernel" in str(caught.value.__cause__)
    assert "on the node a" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    "kind",
    [KeyError, SystemExit, StopIteration, GeneratorExit, CancelledError, asyncio.CancelledError],
)
def test_an_exception_that_cannot_travel_keeps_its_words_and_spares_the_node(pool, kind):
    def kernel(x):
        raise kind("mine", threading.Lock())

    (cache := pool.cache(host_bytes=MIB)).put_many(dict.fromkeys(keys := "abcdefgh", np.ones(1)))
    with pytest.raises(RuntimeError, match=f"{kind.__name__}.*mine") as caught:
        pool.submit(kernel, np.ones(1)).result()
    assert "in kernel" in str(caught.value.__cause__)
    assert cache.get_many([*keys]) == [1] * len(keys)


def test_a_node_of_another_release_is_named_and_not_used(client, monkeypatch):
    monkeypatch.setattr("gds_store.cluster.node.release", lambda: "0.0.1")
    with patiently(lambda: gs.AcceleratorPool(client, timeout_seconds=0.3)) as pool:
        words = f"gds-store {gs.__version__}, and this client 0.0.1"
        fails(lambda: pool.submit(abs, np.ones(1)).result(), words)


def test_bad_input_is_named(pool, client):
    lock = threading.Lock()
    for kernel, batch, error, words in [
        (abs, [1, 2], TypeError, "list is not an array"),
        (abs, (), ValueError, "at least one"),
        (abs, np.float32(1), ValueError, "first axis"),
        (abs, (np.ones(2), np.ones(3)), ValueError, "one length"),
        (abs, np.array([None]), TypeError, "Python objects"),
        (abs, np.ma.array([1], mask=[1]), TypeError, "mask"),
        ("abs", np.ones(1), TypeError, "must be a Kernel"),
        (lambda x: lock, np.ones(1), TypeError, "cannot be pickled"),
    ]:
        with pytest.raises(error, match=words):
            pool.submit(kernel, batch)
    with pytest.raises(ValueError, match="1 results for a batch of 2"):
        pool.submit(gs.Kernel(cpu=lambda x: x[:1]), np.ones(2)).result()
    with pytest.raises(TypeError, match=r"distributed\.Client"):
        gs.AcceleratorPool("tcp://127.0.0.1:1")
    with pytest.raises(ValueError, match="timeout_seconds"):
        gs.AcceleratorPool(client, timeout_seconds=0)
    with pytest.raises(ValueError, match="n must be at least 1"):
        gs.AcceleratorPool.local(0)


def test_a_result_comes_back_on_the_device_and_in_the_framework_of_the_batch(cupy, pool):
    result = pool.submit(lambda x: x, cupy.asarray(np.arange(6.0).reshape(3, 2))).result()
    assert isinstance(result, cupy.ndarray)
    assert result.get().tolist() == [[0, 1], [2, 3], [4, 5]]
    torch = optional("torch")
    tensor = torch.tensor([1.0, -2.0], dtype=torch.bfloat16)
    assert torch.equal(pool.submit(lambda x: x, tensor).result(), tensor)


def test_closing_frees_the_nodes_memory_and_leaves_the_cluster(simgpu, make_pool, client):
    def live():
        import simgpu

        from gds_store.memory import rings

        kept = sum(ring.pinned_bytes for ring in rings.made.values())
        return simgpu.live_bytes() + simgpu.live_bytes(pinned=True) - kept

    with make_pool() as first:
        first.submit(lambda x: x, np.ones((1, MIB))).result()  # The ring is made once, and stays.
        first.cache(device_bytes=MIB).put_many({str(i): np.ones(9) for i in range(20)})
    before, pool = sum(client.run(live).values()), make_pool()
    cache = pool.cache(device_bytes=64 * MIB)
    cache.put_many({str(i): np.ones(MIB, "u1") for i in range(16)})
    pool.submit(lambda x: x, np.ones((1, MIB))).result()
    assert sum(client.run(live).values()) >= before + 24 * MIB
    time.sleep(1.1)  # The nodes look over their sessions meanwhile.
    pool.close()
    pool.close()
    eventually(lambda: sum(client.run(live).values()) <= before)
    assert client.submit(abs, -1).result() == 1
    for use in (lambda: pool.submit(abs, np.ones(1)), lambda: cache.get("0"), pool.cache):
        with pytest.raises(ValueError, match="the pool is closed"):
            use()
    cache.close()


def test_closing_fails_the_requests_in_flight(pool, tmp_path):
    def held(x):
        (tmp_path / "held").touch()
        while (tmp_path / "held").exists():
            time.sleep(0.01)
        return x

    future = pool.submit(held, np.ones(1))
    eventually((tmp_path / "held").exists)
    try:
        pool.close()
        with pytest.raises(ValueError, match="the pool is closed"):
            future.result(30)
    finally:
        (tmp_path / "held").unlink()


def test_the_scheduler_sees_kernels_as_tasks(pool, client):
    def negated(batch):
        return -batch

    def counts(dask_scheduler):
        return dask_scheduler.task_prefixes["negated"].state_counts["memory"]

    for index in range(3):
        assert pool.submit(gs.Kernel(cpu=negated), np.array([index])).result() == -index
    assert client.run_on_scheduler(counts) == 3
