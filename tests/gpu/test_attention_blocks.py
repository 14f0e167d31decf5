"""The mover of attention blocks on PyTorch's tensors, as vLLM gives them to it."""

from contextlib import closing

import numpy as np
import pytest
from gds_store.adapters.vllm._mover import Blocks, Mover

import gds_store as gs
from tests.gpu.tensors import assert_same, hold_up, random
from tests.gpu.test_capture import capture_on_another_thread

pytestmark = pytest.mark.gpu

SHAPE = LAYERS, BLOCKS, PAGE_BYTES = 4, 32, 32 << 10
KEYS = [b"block %d" % n for n in range(BLOCKS // 2)]
FRONT, BACK = range(BLOCKS // 2), range(BLOCKS // 2, BLOCKS)


def values(seed):
    return random(*SHAPE, dtype="int8", seed=seed)


def front_twice(seed):
    return values(seed)[:, : BLOCKS // 2].repeat(1, 2, 1)


def blocks(pages, ids):
    addresses = np.add.outer(np.array(ids) * PAGE_BYTES, [layer.data_ptr() for layer in pages])
    return [Blocks(addresses, np.full(LAYERS, PAGE_BYTES))]


def succeeds(mover):
    mover.wait([0])
    return [outcome.succeeded for outcome in mover.finished()] == [True]


@pytest.fixture
def pages(device):
    return values(0).to(device)


@pytest.fixture(params=["bounce", "cufile"])
def mover(request, tmp_path, device, pages):
    gds = "never"
    if (request.param, device) == ("cufile", "cuda"):
        request.getfixturevalue("working_cufile")
        gds = "require"
    cache = gs.TensorCache(disk=tmp_path / "cache", disk_bytes=64 << 20, gds=gds)
    with closing(Mover(cache, list(pages))) as mover:
        yield mover


@pytest.mark.parametrize("is_preempted", [False, True])
def test_jobs_keep_their_order_with_a_side_stream(torch, device, pages, mover, is_preempted):
    streams, first, second = (
        torch.get_device_module(device),
        *(values(n).to(device) for n in (1, 2)),
    )
    streams.synchronize()
    with streams.stream(streams.Stream()):
        hold_up(device)
        pages.copy_(first)
        mover.store(0, KEYS, blocks(pages, FRONT))
        if is_preempted:
            mover.release([0])
            pages.copy_(second)
        assert succeeds(mover)
        hold_up(device)
        pages.copy_(second)
        mover.load(0, KEYS + KEYS, blocks(pages, range(BLOCKS)))
        assert succeeds(mover)
    streams.synchronize()
    assert_same(pages, front_twice(1), device)


def test_jobs_during_a_capture(torch, device, pages, mover):
    with capture_on_another_thread(torch, device):
        mover.store(0, KEYS, blocks(pages, FRONT))
        assert succeeds(mover)
        mover.load(0, KEYS, blocks(pages, BACK))
        assert succeeds(mover)
    assert_same(pages, front_twice(0), device)
