"""Loads real models by the real vLLM on a CPU, with its own loader and ours, and compares them.

`make test-vllm` runs it. The wheel has no attention for a CPU, so parameters are compared.
"""

import functools
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["*config.json", "tokenizer.json", "model.safetensors"]
GELU = {"hf_overrides": {"activation_function": "gelu_pytorch_tanh"}}
# The model, the ranks, further arguments, and the most of the file that a rank's plan may read:
# from a disk, and from a bucket, where a slice of columns costs its whole tensor.
CASES = [
    (SMOL, 1, {}, 1.01, 1.01),
    ("openai-community/gpt2", 2, GELU, 0.5, 0.66),
    (SMOL, 3, {}, 0.35, 0.55),
]


def load(folder, url, rank, count, arguments, scratch):
    """On a rank: the bytes that each way of ours read, over the file's."""
    import torch
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from gds_store.adapters.vllm import _loader
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import base_loader, get_model
    from vllm.tokenizers import cached_tokenizer_from_config, get_tokenizer

    def state(**options):
        sizes.clear()
        usual = {"model": folder, "skip_tokenizer_init": True}
        config = EngineArgs(
            enforce_eager=True,
            max_model_len=128,
            tensor_parallel_size=count,
            distributed_executor_backend="mp",
            **usual | arguments | options,
        ).create_engine_config()
        configs.append(config)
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

    sizes, configs = [], []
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

    os.environ["VLLM_RELOAD_MODE"] = "auto"
    torch.testing.assert_close(state(**served(url)), expected, rtol=0, atol=0)
    shares["one URL"] = sum(sizes) / Path(folder, "model.safetensors").stat().st_size
    ours, theirs = cached_tokenizer_from_config(configs[-1].model_config), get_tokenizer(folder)
    assert ours.encode("From one URL") == theirs.encode("From one URL") != []
    assert ours.chat_template == theirs.chat_template
    assert configs[-1].model_config.served_model_name == url
    assert sum(path.stat().st_size for path in Path(configs[-1].model_config.model).iterdir()) < 9e6
    return shares


def served(url):
    """The engine's arguments that `python -m gds_store.adapters.vllm URL` comes to."""
    from gds_store.adapters.vllm.__main__ import serve_arguments
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    verb, folder, *options = serve_arguments([url])
    assert verb == "serve"
    given = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(options)
    names = ("load_format", "served_model_name", "skip_tokenizer_init", "model_loader_extra_config")
    return {"model": folder} | {name: getattr(given, name) for name in names}


def main(plugins):
    from huggingface_hub import snapshot_download

    from bench.bucket import Model, serve
    from tests.vllm.cpu import install_platform

    install_platform(plugins)
    for model, count, arguments, most, most_remote in CASES:
        folder = snapshot_download(model, allow_patterns=FILES)
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree(folder, f"{scratch}/bucket/model")
            with serve(Path(scratch, "bucket"), Model(slowdown=1, wait_seconds=0)) as bucket, pool:
                os.environ.update(bucket.environment, XDG_CACHE_HOME=f"{scratch}/home")
                given = {"count": count, "arguments": arguments, "scratch": scratch}
                work = functools.partial(load, folder, f"{bucket.url}/model", **given)
                shares = list(pool.map(work, range(count)))
        print(f"{model} on {count}: every parameter is equal; each rank read {shares}", flush=True)
        assert all(share["plan"] <= most < share["iterator"] + 0.02 for share in shares)
        assert all(share["plan"] <= share["one URL"] <= most_remote for share in shares)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))  # for bench, and after the installed package
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
