"""No engine gets blocks that it would not have computed, and the same model gets its own."""

import logging
import re
import shutil
import subprocess
import sys
import time

import pytest
from gds_store.adapters.vllm import _loader
from vllm.config import LoadConfig, ModelConfig, MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests.vllm import harness
from tests.vllm.harness import TOKENS, prompt, write_model

ALL = 8 * TOKENS
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}


@pytest.fixture
def warnings(caplog):
    (log := logging.getLogger("vllm.gds_store")).addHandler(caplog.handler)
    log.setLevel(logging.WARNING)
    yield caplog
    log.removeHandler(caplog.handler)


def test_other_weights_at_the_same_path_miss(start, model):
    for weights, hits in [(b"first", 0), (b"second", 0), (b"first", ALL), (b"second", ALL)]:
        write_model(model, weights)
        with start() as engine:
            assert engine.run(prompt(1)) == hits


def test_whatever_changes_a_block_misses(start, monkeypatch):
    for options in [
        {},
        {"dtype": "float16"},
        {"kv_cache_dtype": "fp8"},
        {"hf_overrides": ROPE},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"hf_overrides": {"rank": 2}},
        {"quantization": "fp8"},
        {"ranks": 2},
        {"window": 32},
        {"window": 64},
        {"block_size": 32},
        {"extra": {"blocks_per_chunk": 2}},
    ]:
        with start(**options) as engine:
            assert engine.run(prompt(1)) == 0, options
    for change in (
        lambda: monkeypatch.setenv("K_SCALE_CONSTANT", "100"),
        lambda: monkeypatch.setattr("vllm.__version__", "0.36.1"),
    ):
        change()
        with start() as engine:
            assert engine.run(prompt(1)) == 0


def test_what_changes_no_block_hits(start, model, tmp_path):
    with start() as engine:
        engine.run(prompt(1))
    moved = shutil.copytree(model, tmp_path / "moved")
    (moved / "README.md").write_text("A model")
    options = {"num_gpu_blocks_override": 99, "served_model_name": "ours", "max_num_seqs": 3}
    with start(model=moved, gpu_memory_utilization=0.5, **options) as engine:
        assert engine.run(prompt(1)) == ALL


def test_a_draft_model_counts_as_weights(start, tmp_path):
    draft = {"model": str(tmp_path / "draft"), "method": "draft_model", "num_speculative_tokens": 2}
    for weights, is_hit in [(b"first", False), (b"second", False), (b"first", True)]:
        write_model(tmp_path / "draft", weights)
        with start(speculative_config=dict(draft)) as engine:
            assert bool(engine.run(prompt(1))) == is_hit


def test_a_new_interpreter_hits(model, tmp_path):
    """A fork would share the addresses of objects, and the order of sets."""
    settings = {"disk": str(tmp_path / "blocks"), "disk_bytes": 1 << 28}
    program = f"""if True:
        import sys; sys.path.append({harness.__file__.rsplit("/", 3)[0]!r})
        from tests.vllm.harness import Engine, prompt
        for way in ("tier", "spec"):
            with Engine({str(model)!r}, way, {settings!r}) as engine:
                engine.run(prompt(1))
    """
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
    for way in ("tier", "spec"):
        with harness.Engine(model, way, settings) as engine:
            assert engine.run(prompt(1)) == ALL


def test_a_model_of_the_hub_goes_by_its_commit(start):
    for hits in (0, ALL):
        with start(model=SMOL, weights=b"smol", max_model_len=256) as engine:
            assert engine.run(prompt(1)) == hits


def test_weights_that_cannot_be_told_apart_need_a_name(start):
    with pytest.raises(ValueError, match=r"--load-format dummy.*weights_name"):
        start(load_format="dummy")
    for name, hits in [("a", 0), ("b", 0), ("a", ALL)]:
        with start({"weights_name": name}, load_format="dummy", weights=name) as engine:
            assert engine.run(prompt(1)) == hits


def test_weights_that_are_replaced_during_the_start_share_nothing(
    start, model, monkeypatch, warnings
):
    def replace(worker):
        time.sleep(0.02)  # Files' times are coarse.
        write_model(model, b"second")

    with monkeypatch.context() as patch:
        patch.setattr(harness.Workers, "compile_or_warm_up_model", replace)
        with start() as engine:
            engine.run(prompt(1))
    assert "while vLLM was starting" in warnings.text
    with start() as engine:
        assert engine.run(prompt(1)) == 0


@pytest.mark.parametrize("how", ["reload", "reset", "reset with the connector"])
def test_weights_that_change_at_run_time_neither_get_nor_leave_blocks(start, how, warnings):
    with start() as engine:
        engine.run(prompt(1))
    with start() as engine:
        engine.core.collective_rpc("synchronize_device")
        assert "cannot tell" not in warnings.text
        if how == "reload":
            engine.core.collective_rpc("reload_weights", args=(b"second",))
        else:
            engine.weights = b"second"
            assert engine.core.reset_prefix_cache(reset_connector=how != "reset")
        assert "cannot tell" in warnings.text
        assert engine.run(prompt(1)) == engine.run(prompt(2)) == 0
        engine.empty_memory()
        assert engine.run(prompt(2)) == ALL
    with start() as engine:
        assert [engine.run(prompt(1)), engine.run(prompt(2))] == [ALL, 0]


def test_an_adapter_does_not_get_the_blocks_of_an_earlier_one_of_its_name(start, warnings):
    for adapter, hits in [(b"first", 0), (b"second", ALL)]:
        with start(enable_lora=True) as engine:
            engine.adapter = adapter
            assert engine.run(prompt(1), lora_request=LoRARequest("sql", 1, "/adapter")) == 0
            assert engine.run(prompt(1)) == hits
    assert "LoRA" in warnings.text


@pytest.mark.parametrize("is_numbered", [False, True])
def test_an_image_does_not_get_the_blocks_of_an_earlier_one(
    start, monkeypatch, is_numbered, warnings
):
    """Without either of its caches vLLM names each input by a count, which a restart resets."""

    def see_images(workers):
        workers.vllm_config.model_config.multimodal_config = MultiModalConfig(
            mm_processor_cache_gb=0
        )

    monkeypatch.setattr(harness.Workers, "compile_or_warm_up_model", see_images)
    for image, hits in [("cat", 0), ("dog", 0), ("cat", 0 if is_numbered else ALL)]:
        with start(enable_prefix_caching=not is_numbered) as engine:
            name = "uuid:renderer0-mm-1-image-0" if is_numbered else f"content:{image}"
            engine.image, place = image, PlaceholderRange(offset=0, length=4)
            # The stand-in has no encoder, so the scheduler must not plan for one.
            monkeypatch.setattr("vllm.v1.request.Request.has_encoder_inputs", False)
            features = [MultiModalFeatureSpec(None, "image", name, place)]
            assert engine.run(prompt(1), mm_features=features) == hits
    assert ("--mm-processor-cache-gb" in warnings.text) == is_numbered


def test_an_unknown_release_or_shape_of_vllm_stops_the_start(start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vllm.__version__", "0.37.0")
        with pytest.raises(ImportError, match=r"vLLM 0\.36, and this is vLLM 0\.37\.0"):
            start()
    monkeypatch.delattr("vllm.v1.core.sched.scheduler.Scheduler.reset_connector_cache")
    with pytest.raises(RuntimeError, match="lacks the method reset_connector_cache"):
        start()


def test_the_loader_reads_the_commit_that_the_config_came_from(monkeypatch):
    config, urls = ModelConfig(SMOL, skip_tokenizer_init=True), []
    monkeypatch.setattr(_loader, "split_url", lambda url: urls.append(url) or (".", ""))
    monkeypatch.setattr(_loader, "open_weights", lambda store, *_: store.close())
    _loader.GdsStoreLoader(LoadConfig())._open(config)
    assert re.fullmatch(f"hf://{SMOL}@[0-9a-f]{{40}}", *urls)


def test_a_salt_keeps_users_apart(start):
    for salt, hits in [("a", 0), ("b", 0), (None, 0), ("a", ALL)]:
        with start() as engine:
            assert engine.run(prompt(1), cache_salt=salt) == hits


def test_a_random_seed_of_the_hashes_is_named_at_the_start(start, monkeypatch, warnings):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with start(prefix_caching_hash_algo="xxhash"):
        assert "PYTHONHASHSEED" in warnings.text
    warnings.clear()
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    for hits in (0, ALL):
        with start(prefix_caching_hash_algo="xxhash") as engine:
            assert engine.run(prompt(1)) == hits
    assert "PYTHONHASHSEED" not in warnings.text
