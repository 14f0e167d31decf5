"""The schedulers' values, and `Static` on real processors. The rest is in virtual time."""

import math

import pytest

import gds_store as gs
from gds_store.flow.batching import Fixed
from gds_store.flow.schedule import Static
from tests.flow.offloading import mapped, reported


def test_exports_only_the_schedulers():
    names = {name for name in vars(gs.schedule) if not name.startswith("_")} - {"annotations"}
    assert names == set(gs.schedule.__all__) == {"Static", "WorkStealing", "Predictive", "Feedback"}


@pytest.mark.parametrize("shares", [0.5, "cpu", {}, [0, 0], [1, -1], {"cpu": math.inf}, ["1"]])
def test_bad_shares_are_refused(shares):
    with pytest.raises((TypeError, ValueError), match="share"):
        Static(shares)


def test_static_keeps_its_own_copy_of_the_shares():
    static = Static(shares := {"cpu": 1})
    shares.clear()
    assert {static} == {Static({"cpu": 1})}


@pytest.mark.parametrize("shares", [{"cuda:7": 1}, [1, 1]])
def test_shares_must_fit_the_processors(shares):
    with pytest.raises(ValueError, match="the processors are cpu"):
        mapped([1], devices=["cpu"], schedule=Static(shares)).collect()


@pytest.mark.parametrize("shares", [{"cuda": 5, "cuda:1": 3, "cpu": 2}, [0.2, 0.5, 0.3]])
def test_static_splits_over_the_cpu_and_two_gpus(two_gpus, shares):
    options = {"devices": ["cpu", "cuda:0", "cuda:1"], "batching": Fixed(2)}
    results, stage = reported(mapped(range(100), lambda x: x, schedule=Static(shares), **options))
    assert results == list(range(100))
    assert stage.shares == {"cpu": 0.2, "cuda:0": 0.5, "cuda:1": 0.3}
