"""What the vLLM loader does with a plan or a URL. `make test-vllm` has the real vLLM."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import gds_store as gs
from bench.bucket import Model, serve
from tests.support import optional, python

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
        monkeypatch.setattr(plans, "read_into", refuse)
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


@pytest.mark.parametrize(("parts", "share"), [(3, 1), (1, 0.5)])
def test_a_bucket_sends_a_fused_tensor_at_most_once(tmp_path, monkeypatch, parts, share):
    gs.save(tmp_path / "b/m.safetensors", {"w": (saved := torch.randn(600, 600))})
    columns = [[(0, 600), (at, at + 100)] for at in (0, 200, 400)]
    boxes = columns if parts == 3 else [[(0, 300), (0, 600)]]
    targets = [(box, torch.zeros([stop - start for start, stop in box])) for box in boxes]
    plan = SimpleNamespace(get_dest=lambda name: targets, entries={"w": SimpleNamespace(writes=[])})
    monkeypatch.setattr(plans, "_plan", lambda *arguments: plan)
    with serve(tmp_path / "b", Model(slowdown=1, wait_seconds=0)) as bucket:
        url = gs.Store(bucket.url, options=bucket.options), "m.safetensors"
        with gs.open_tensors(url, device="cpu", framework="torch") as tensors:
            bucket.take_log()
            plans.load_by_plan(SimpleNamespace(), tensors, ["w"])
        assert sum(exchange.nbytes for exchange in bucket.take_log()) <= share * saved.nbytes
    for box, target in targets:
        assert torch.equal(target, saved[tuple(slice(*ends) for ends in box)])


def test_a_url_that_the_model_would_ignore_is_refused(tmp_path):
    (loaders := tmp_path / "vllm/model_executor/model_loader").mkdir(parents=True)
    (tmp_path / "vllm/config.py").write_text("def get_current_vllm_config_or_none(): ...")
    (tmp_path / "vllm/logger.py").write_text("from logging import getLogger as init_logger")
    (loaders / "default_loader.py").write_text(
        "class DefaultModelLoader:\n"
        "    def __init__(self, config): ...\n"
        "    def get_all_weights(self, config, model): yield 'from', config.model\n"
        "    def load_weights(self, model, config): print(*self.get_all_weights(config, model))"
    )
    code = """
        import dataclasses, sys, types
        sys.path.insert(0, sys.argv[1])
        from gds_store.adapters.vllm._loader import GdsStoreLoader

        Config = dataclasses.make_dataclass("Config", ["load_format", "model_loader_extra_config"])
        model = types.SimpleNamespace(allow_patterns_overrides=["own.safetensors"])
        for settings in {}, {"url": sys.argv[1]}:
            loader = GdsStoreLoader(Config("gds_store", settings))
            try:
                loader.load_weights(model, types.SimpleNamespace(model="MODEL"))
            except ValueError as error:
                print(error)
    """
    without_url, with_url = python(code, tmp_path).splitlines()
    assert without_url == "('from', 'MODEL')"
    assert "url would be ignored" in with_url
