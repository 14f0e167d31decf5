"""Transfers and kernels keep their order with work that PyTorch's streams still hold."""

import numpy as np
import pytest

import gds_store as gs
from tests.gpu.tensors import assert_same, floats, hold_up, needs_a_card, random

pytestmark = pytest.mark.gpu

ITEMS = 700_000


@pytest.fixture
def streams(torch, device):
    """`torch.cuda`, or its stand-in for the CPU."""
    return torch.get_device_module(device)


@pytest.fixture
def store(tmp_path, device):
    random(ITEMS).numpy().tofile(tmp_path / "stored")
    return gs.Store(tmp_path, device=device, framework="torch")


@pytest.fixture
def old_and_new(device, streams):
    tensors = random(ITEMS, seed=1).to(device), random(ITEMS, seed=2).to(device)
    streams.synchronize()
    return tensors


@pytest.mark.parametrize("verb", ["write", "save", "save without waiting", "put"])
def test_what_leaves_a_tensor_follows_a_side_stream(store, device, streams, old_and_new, verb):
    tensor, new = old_and_new
    with streams.stream(streams.Stream()), gs.TensorCache(host_bytes=64 << 20) as cache:
        hold_up(device)
        tensor.copy_(new)
        if verb == "write":
            store.write("taken", tensor)
            taken = floats(store.read("taken"))
        elif verb == "put":
            cache.put("taken", tensor)
            taken = cache.get("taken")
        else:
            if future := gs.save((store, "taken.npy"), tensor, wait=verb == "save"):
                future.result()
            taken = gs.load((store, "taken.npy"))
    streams.synchronize()
    assert_same(taken, random(ITEMS, seed=2), device)


def test_a_read_does_not_overtake_a_side_stream(store, device, streams, old_and_new):
    tensor, copy = old_and_new
    with streams.stream(streams.Stream()):
        hold_up(device)
        copy.copy_(tensor)
        store.read_into("stored", tensor)
    streams.synchronize()
    assert_same(copy, random(ITEMS, seed=1), device)
    assert_same(tensor, random(ITEMS), device)


def test_a_new_tensor_waits_for_the_last_user_of_its_block(
    torch, store, device, streams, old_and_new
):
    with streams.stream(streams.Stream()):
        dropped = torch.empty(ITEMS, device=device)
        hold_up(device)
        dropped.copy_(old_and_new[0])
        del dropped
        tensor = floats(store.read("stored"))
    streams.synchronize()
    assert_same(tensor, random(ITEMS), device)


@pytest.mark.parametrize("operation", ["copy_", "add_"])
def test_a_kernel_may_work_in_place_with_pytorch(torch, device, streams, operation):
    if operation == "add_":
        needs_a_card(device, "kernels of PyTorch's")
    sevens = torch.full((4, 1000), 7.0).to(device)
    streams.synchronize()

    def in_place(batch):
        tensor = torch.from_dlpack(batch)
        hold_up(device, 0.05)
        getattr(tensor, operation)(sevens[: len(tensor)])
        return batch

    flow = gs.Flow.from_iter([np.zeros(1000, "float32")] * 24)
    results = flow.map_gpu(in_place, devices=[device], batching=gs.batching.Fixed(4)).collect()
    assert np.array_equal(results, np.full((24, 1000), 7))
