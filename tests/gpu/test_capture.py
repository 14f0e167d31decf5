"""Another thread's `torch.cuda.graph` and our transfers leave each other whole.

It captures in global mode, in which one careless call on any thread spoils the graph.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

import gds_store as gs
from tests.gpu.tensors import assert_same, floats, random

pytestmark = pytest.mark.gpu


@contextmanager
def capture_on_another_thread(torch, device):
    """On the CPU there is the thread, and nothing to capture."""
    source, target = random(1000, seed=1).to(device), random(1000, seed=2).to(device)
    graph = torch.cuda.CUDAGraph() if device == "cuda" else None
    began, may_end = threading.Event(), threading.Event()

    def capture():
        try:
            with torch.cuda.graph(graph) if graph else nullcontext():
                target.copy_(source)
                began.set()
                may_end.wait()
        finally:
            began.set()

    with ThreadPoolExecutor(1) as pool:
        capturing = pool.submit(capture)
        try:
            began.wait()
            yield
        finally:
            may_end.set()
        capturing.result()
    if graph:
        assert_same(target, random(1000, seed=2), device)
        graph.replay()
    assert_same(target, random(1000, seed=1), device)


# Each has the same values in the file "stored" and in `tensor`, and gives them back.
def read(store, tensor, blank):
    return floats(store.read("stored"))


def read_into(store, tensor, blank):
    store.read_into("stored", blank)
    return blank


def write(store, tensor, blank):
    store.write("written", tensor)
    return floats(store.read("written", device="cpu"))


def save_without_waiting(store, tensor, blank):
    gs.save((store, "saved.npy"), tensor, wait=False).result()
    return gs.load((store, "saved.npy"), device="cpu")


def tensor_cache(store, tensor, blank):
    with gs.TensorCache(host_bytes=64 << 20) as cache:
        cache.put("key", tensor)
        return cache.get("key", out=blank)


def map_gpu(store, tensor, blank):
    rows = floats(store.read("stored", device="cpu")).numpy().reshape(8, -1)
    flow = gs.Flow.from_iter(rows).map_gpu(lambda batch: batch, devices=[tensor.device.type])
    return np.concatenate(flow.collect())


@pytest.mark.parametrize("items", [1024, 3 << 20])
@pytest.mark.parametrize(
    "operation", [read, read_into, write, save_without_waiting, tensor_cache, map_gpu]
)
def test_a_transfer_during_a_capture(tmp_path, torch, device, operation, items):
    (values := random(items)).numpy().tofile(tmp_path / "stored")
    tensor, blank = values.to(device), torch.zeros(items).to(device)
    store = gs.Store(tmp_path, device=device, framework="torch")
    with capture_on_another_thread(torch, device):
        result = operation(store, tensor, blank)
    assert_same(torch.as_tensor(result).cpu(), values, "cpu")
