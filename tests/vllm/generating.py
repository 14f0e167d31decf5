"""The harness's engine with vLLM's own model in it, whose keys and values live in vLLM's pages.

The wheel has no attention for a CPU, so that one operation is plain PyTorch here.
"""

import functools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec

from tests.vllm import harness
from tests.vllm.harness import TOKENS, Engine, Worker, Workers


def load(name):
    import vllm.v1.worker.cpu.shm  # noqa: F401 (It patches PyTorch for the whole process.)

    native = {"custom_ops": ["none"]}
    config = EngineArgs(name, enforce_eager=True, compilation_config=native).create_engine_config()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        return get_model(vllm_config=config)


class ModelWorker(Worker):
    """It serves one request."""

    def __init__(self, engine, config, rank):
        super().__init__(engine, config, rank)
        self.model = load(config.model_config.model)
        self.layers = [layer for layer in self.model.modules() if isinstance(layer, Attention)]

    def get_kv_cache_layer_configs(self):
        heads, size = self.layers[0].num_kv_heads, self.layers[0].head_size
        dtype = self.config.model_config.dtype
        spec = AttentionSpec(block_size=TOKENS, num_kv_heads=heads, head_size=size, dtype=dtype)
        return {layer.layer_name: FullAttentionManager.layer_config(spec) for layer in self.layers}

    @torch.no_grad()
    def attend(self, *_):
        """Goes block by block, so that the rounding does not depend on where a hit ended."""
        (request,), count = self.engine.requests, self.count
        end = request.num_computed_tokens
        self.engine.hits.setdefault(request.request_id, end - count)
        (table,) = self.engine.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for positions in torch.arange(end - count, end).split(TOKENS):
            for layer in self.layers:
                layer.forward = functools.partial(self.attention, layer, table, positions)
            hidden = self.model(torch.tensor(request.all_token_ids[:end])[positions], positions)
        self.logits = self.model.compute_logits(hidden[-1:]).float()

    def attention(self, layer, table, positions, *inputs):
        query, key, value = (part.unflatten(1, (-1, layer.head_size)) for part in inputs)
        pages = torch.from_numpy(self.pages[layer.layer_name]).view(key.dtype)
        pages = pages.unflatten(1, (layer.num_kv_heads, TOKENS, -1))
        table, seen = torch.tensor(table), torch.arange(positions[-1] + 1)
        pages[table[positions // TOKENS], :, positions % TOKENS] = torch.cat([key, value], -1)
        keys, values = pages[table[seen // TOKENS], :, seen % TOKENS].chunk(2, -1)
        result = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1).float() for part in (query, keys, values)),
            attn_mask=seen <= positions[:, None],
            enable_gqa=True,
        )
        return result.transpose(0, 1).flatten(1).to(query.dtype)


class ModelWorkers(Workers):
    def execute_model(self, step, non_block=False):
        (worker,) = self.engine.workers
        worker.count = step.total_num_scheduled_tokens
        output = super().execute_model(step, non_block)
        for sampled in filter(None, output.result().sampled_token_ids):
            sampled[0] = int(worker.logits.argmax())
        return output


def generate(name, extra, tokens, new_tokens):
    """Serves one prompt in a new process: the tokens that hit, the answer, and its last logits."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(serve, name, extra, tokens, new_tokens).result()


def serve(name, extra, tokens, new_tokens):
    way = "tier" if "secondary_tiers" in extra else "spec"
    harness.Worker, harness.Workers = ModelWorker, ModelWorkers
    options = {"weights": b"unused", "max_model_len": 2048, "async_scheduling": False}
    with Engine(name, way, {}, extra=extra, **options) as engine:
        hits = engine.run(tokens, new_tokens=new_tokens)
        (request,), (worker,) = engine.requests, engine.workers
        return hits, list(request.output_token_ids), worker.logits.numpy()
