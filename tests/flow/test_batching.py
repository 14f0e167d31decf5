"""The batching policies in real time. `test_schedule_model.py` has `Adaptive` in virtual time."""

import math
import queue
import sys

import numpy as np
import pytest

import gds_store as gs
from gds_store.flow.batching import Adaptive, Fixed, Single, Timed
from tests.flow.offloading import mapped, reported


def test_exports_only_the_policies():
    names = {name for name in vars(gs.batching) if not name.startswith("_")} - {"annotations"}
    assert names == set(gs.batching.__all__) == {"Single", "Fixed", "Timed", "Adaptive"}
    assert {Fixed(3), Fixed(items=3), Adaptive(), Adaptive()} == {Fixed(3), Adaptive(0.1)}


@pytest.mark.parametrize(
    ("policy", "arguments", "error"),
    [
        (Fixed, (), TypeError),
        (Fixed, (0,), ValueError),
        (Fixed, (2.5,), TypeError),
        (Fixed, (True,), TypeError),
        (Fixed, (None, -1), ValueError),
        (Timed, (0, 1), ValueError),
        (Timed, (1, -1), ValueError),
        (Timed, (1, "1"), TypeError),
        (Adaptive, (0,), ValueError),
        (Adaptive, (math.nan,), ValueError),
    ],
)
def test_bad_values_are_refused(policy, arguments, error):
    with pytest.raises(error, match=r"items|nbytes|seconds"):
        policy(*arguments)


@pytest.mark.parametrize(
    ("batching", "sizes"),
    [
        (Single(), {1: 10}),
        (Fixed(np.int64(4)), {4: 2, 2: 1}),
        (Fixed(nbytes=100), {3: 3, 1: 1}),
        (Fixed(nbytes=1), {1: 10}),
        (Fixed(2, 100), {2: 5}),
        (Timed(6, 1e30), {6: 1, 4: 1}),
    ],
    ids=repr,
)
def test_sizes(batching, sizes):
    _, stage = reported(mapped([np.ones(4)] * 10, devices=["cpu"], batching=batching))
    assert stage.batch_sizes == sizes


@pytest.mark.parametrize("batching", [Timed(100, 0.01), Adaptive(0.02)], ids=repr)
def test_a_batch_goes_on_time_though_no_further_item_comes(batching):
    inbox = queue.SimpleQueue()
    results = iter(mapped(iter(inbox.get, None), devices=["cpu"], batching=batching))
    for burst in [50, 1, 3, 1, 7]:
        for n in range(burst):
            inbox.put(n)
        assert [next(results) for _ in range(burst)] == list(range(0, 2 * burst, 2))
    inbox.put(None)
    assert list(results) == []


def test_the_timer_loses_nothing_when_it_races_the_items():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        items = [n if n % 500 else float(n) for n in range(30_000)]
        results, stage = reported(mapped(items, devices=["cpu"], batching=Timed(300, 1e-5)))
    finally:
        sys.setswitchinterval(interval)
    assert [(r, type(r)) for r in results] == [(2 * item, type(item)) for item in items]
    assert max(stage.batch_sizes) <= 300


def test_the_default_makes_large_batches_of_small_items():
    _, stage = reported(mapped(range(100_000), devices=["cpu"]))
    assert max(stage.batch_sizes) > 100
