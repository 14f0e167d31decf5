"""Loads real models by the real vLLM on a CPU, with its own loader and ours, and compares them.

`make test-vllm` runs it. The wheel has no attention for a CPU, so parameters are compared.
"""

import functools
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GELU = {"hf_overrides": {"activation_function": "gelu_pytorch_tanh"}}
# The model, the ranks, further arguments, and the most of the file that a rank's plan may read.
CASES = [(SMOL, 1, {}, 1.01), ("openai-community/gpt2", 2, GELU, 0.5), (SMOL, 3, {}, 0.35)]
PLATFORM = """
from vllm.platforms.cpu import CpuPlatform

class Platform(CpuPlatform):
    check_and_update_config = classmethod(lambda cls, config: None)
"""


def load(folder, rank, count, arguments, scratch):
    """On a rank: the bytes that each way of ours read, over the file's."""
    import torch
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import base_loader, get_model

    from gds_store.adapters.vllm import _loader

    def state(**options):
        sizes.clear()
        config = EngineArgs(
            model=folder,
            enforce_eager=True,
            max_model_len=128,
            tensor_parallel_size=count,
            distributed_executor_backend="mp",
            skip_tokenizer_init=True,
            **arguments | options,
        ).create_engine_config()
        with set_current_vllm_config(config):
            place = f"file://{scratch}/store"
            distributed.init_distributed_environment(count, rank, place, rank, "gloo")
            distributed.ensure_model_parallel_initialized(count, 1)
            model = get_model(vllm_config=config)
        return [processed.pop(), model.state_dict(), *processed]

    def process(model, *rest):
        """For a CPU it packs weights where no comparison reaches them, so a copy comes first."""
        processed.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        really_process(model, *rest)

    sizes = []
    _loader.Store = functools.partial(_loader.Store, on_transfer=lambda t: sizes.append(t.nbytes))
    processed, really_process = [], base_loader.process_weights_after_loading
    base_loader.process_weights_after_loading = process
    expected, shares = state(), {}
    assert sum(tensor.nbytes for tensor in expected[0].values()) > 50e6
    cached = {"url": f"file://{folder}", "cache": f"{scratch}/cache", "cache_bytes": 1 << 30}
    for way, mode, settings in (("plan", "auto", {}), ("iterator", "layerwise", cached)):
        os.environ["VLLM_RELOAD_MODE"] = mode
        found = state(load_format="gds_store", model_loader_extra_config=settings)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        shares[way] = sum(sizes) / Path(folder, "model.safetensors").stat().st_size
    return shares


def main(plugins):
    from huggingface_hub import snapshot_download

    (plugins / "cpu-0.dist-info").mkdir()
    (plugins / "cpu-0.dist-info/METADATA").write_text("Name: cpu\nVersion: 0\n")
    points = "[vllm.platform_plugins]\ntest = cpu_plugin:name\n"
    (plugins / "cpu-0.dist-info/entry_points.txt").write_text(points)
    (plugins / "cpu_plugin.py").write_text("def name(): return 'cpu_platform.Platform'")
    (plugins / "cpu_platform.py").write_text(PLATFORM)
    sys.path.append(str(plugins))
    os.environ.update(
        PYTHONPATH=str(plugins),
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOGGING_LEVEL="ERROR",
        GLOO_SOCKET_IFNAME="lo",
    )
    for model, count, arguments, most in CASES:
        folder = snapshot_download(model, allow_patterns=["*config.json", "model.safetensors"])
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as scratch, pool:
            work = functools.partial(
                load, folder, count=count, arguments=arguments, scratch=scratch
            )
            shares = list(pool.map(work, range(count)))
        print(f"{model} on {count}: every parameter is equal; each rank read {shares}", flush=True)
        assert all(share["plan"] <= most < share["iterator"] + 0.02 for share in shares)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
