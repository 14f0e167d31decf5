"""What the vLLM loader does with a plan. `make test-vllm` has vLLM make real ones."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import gds_store as gs
from tests.support import optional

torch = optional("torch")
plans = importlib.import_module("gds_store.adapters.vllm._plans")


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(error):
        def refuse(*arguments, **options):
            raise error

        target = torch.zeros(2)
        plan = SimpleNamespace(
            get_dest=lambda name: [([(1, 3)], target)], entries={"w": SimpleNamespace(writes=[])}
        )
        monkeypatch.setattr(plans, "_plan", lambda *arguments: plan)
        monkeypatch.setattr(plans.filling, "read_into", refuse)
        gs.save(path := tmp_path / "m.safetensors", {"w": np.arange(4, dtype="f4")})
        with gs.open_tensors(path, device="cpu", framework="torch") as tensors:
            plans.load_by_plan(SimpleNamespace(), tensors, ["w"])
        return target.tolist()

    return load


def test_a_target_that_cannot_be_filled_in_place_gets_a_copy(load):
    assert load(ValueError("it has another order")) == [1, 2]


def test_a_missing_cupy_is_not_hidden_behind_the_slow_way(load):
    with pytest.raises(gs.DeviceError, match="CuPy is not installed"):
        load(gs.DeviceError("there is a GPU, but CuPy is not installed"))
