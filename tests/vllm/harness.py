"""vLLM's real engine core, scheduler and offloading connector, on a CPU.

The wheel has no attention for a CPU, so the workers stand in for the model. They fill each page
with bytes that follow from the weights, the rank, the layer and the tokens so far, and at every
step check each page that they are told is computed. `memmove` stands in for the GPU's copies.
"""

import copy
import ctypes
import hashlib
import itertools
import json
import multiprocessing
import pickle
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.engine import core
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.kv_offload.tiering import spec as tiering
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.utils import allocate_kv_cache

MODULE = "gds_store.adapters.vllm"
TOKENS, LAYERS, HEADS, HEAD_SIZE = 16, 4, 2, 32
BLOCK_BYTES = LAYERS * TOKENS * HEADS * HEAD_SIZE * 2 * 2
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4 * HEAD_SIZE,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 1024,
    "vocab_size": 1000,
}


def write_model(folder, weights=b"first"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "model.safetensors").write_bytes(weights.ljust(64))
    return folder


def prompt(seed, blocks=8):
    """Whole blocks and nine tokens more, so at most `blocks * TOKENS` can hit."""
    return np.random.default_rng(seed).integers(1000, size=blocks * TOKENS + 9).tolist()


def forked(work):
    """A child that has begun on `work`, and need not import vLLM again."""
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    return child


def extra_config(way, settings, host_bytes=256 * BLOCK_BYTES):
    if way == "spec":
        return {"spec_name": "GdsOffloadingSpec", "spec_module_path": MODULE, **settings}
    tiers = [{"type": "GdsTier", "module_path": MODULE, **settings}]
    usual = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": host_bytes}
    return {**usual, "secondary_tiers": tiers}


class Memmove(DeviceRuntime, CopyEngine, CopyStream):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu, **_):
        engine = Memmove()
        engine.device_to_cpu = device_to_cpu
        return engine

    def new_stream(self):
        return Memmove()

    def new_batch(self, count):
        return CopyBatch(*(np.empty(count, kind) for kind in ("u8", "u8", "i8")))

    def submit(self, batch, count):
        for at in range(count):
            ctypes.memmove(int(batch.dst_ptrs[at]), int(batch.src_ptrs[at]), int(batch.sizes[at]))

    def done(self):
        return True

    def nothing(self, *_):
        return None

    wait_for_compute = make_compute_wait = wait_for = nothing
    abort = synchronize = elapsed_seconds = nothing


DeviceRuntimeFactory.register(current_platform._enum, __name__, "Memmove")
tiering._reject_workers_across_nodes = lambda: None  # It needs a process for each rank.
core.freeze_gc_heap = lambda: None  # Its three collections would be most of a start.
torch.set_num_threads(1)


class Worker:
    """One rank. `pages` has each layer's KV cache as rows of bytes."""

    def __init__(self, engine, config, rank):
        self.engine, self.rank, self.config = engine, rank, copy.copy(config)
        self.config.parallel_config = copy.copy(config.parallel_config)
        self.config.parallel_config.rank = rank
        self.connector = None

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(
            block_size=self.config.cache_config.block_size,
            num_kv_heads=HEADS // self.config.parallel_config.tensor_parallel_size,
            head_size=self.engine.head_size,
            dtype=self.config.model_config.dtype,
        )
        kinds = [FullAttentionManager.layer_config(spec)]
        if window := self.engine.window:
            kinds.append(SlidingWindowManager.layer_config(spec, sliding_window=window))
        count = self.config.model_config.hf_config.num_hidden_layers
        return {f"model.layers.{at}.attn": kinds[at % len(kinds)] for at in range(count)}

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        return 1 << 30

    def initialize_from_config(self, configs):
        layout = KVCacheLayout[self.config.cache_config.kv_cache_layout]
        self.groups = (config := configs[self.rank]).kv_cache_groups
        caches = allocate_kv_cache(config, torch.device("cpu"), layout)
        self.pages = {
            name: cache.view(config.num_blocks, -1).view(torch.uint8).numpy()
            for name, cache in caches.items()
        }
        with set_current_vllm_config(self.config):
            self.connector = OffloadingConnector(self.config, KVConnectorRole.WORKER, config)
            self.connector.register_kv_caches(caches)

    def reload_weights(self, weights):
        self.engine.weights = weights

    def shutdown(self):
        if self.connector:
            self.connector.shutdown()

    def execute_model(self, step):
        connector, scheduler = self.connector, self.engine.scheduler
        metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))  # as for a rank's process
        connector.handle_preemptions(metadata)
        connector.bind_connector_metadata(metadata)
        connector.start_load_kv(None)
        requests = [scheduler.requests[name] for name in step.num_scheduled_tokens]
        for request in requests:
            self.attend(request, step.num_scheduled_tokens[request.request_id])
        connector.wait_for_save()
        results = connector.get_transfer_results(step.finished_req_ids)
        transfers = KVConnectorOutput(
            finished_sending=results.finished_sending or None,
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return ModelRunnerOutput(
            req_ids=list(step.num_scheduled_tokens),
            sampled_token_ids=[[7] * (r.num_computed_tokens >= r.num_tokens) for r in requests],
            kv_connector_output=transfers,
        )

    def attend(self, request, count):
        engine, end = self.engine, request.num_computed_tokens
        engine.hits.setdefault(request.request_id, end - count)
        tables = engine.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for group, table in zip(self.groups, tables, strict=True):
            for at, block in enumerate(table[: end // group.block_size]):
                tokens = request.all_token_ids[: (at + 1) * group.block_size]
                for layer in group.layer_names if block else ():  # 0 is outside the window.
                    page = self.pages[layer][block]
                    cause = [engine.weights, request.lora_request and engine.adapter, tokens]
                    seed = hashlib.shake_128(repr([cause, self.rank, layer]).encode())
                    right = np.frombuffer(seed.digest(len(page)), "u1")
                    if len(tokens) > end - count:
                        page[:] = right
                    elif not np.array_equal(page, right):
                        raise AssertionError(f"block {at} of {layer} is wrong on rank {self.rank}")


class Workers(Executor):
    """All ranks, in this process. A call that `Worker` lacks does nothing."""

    def __init__(self, engine, config):
        self.engine = engine
        super().__init__(config)

    def _init_executor(self):
        ranks = range(self.parallel_config.world_size)
        self.engine.workers = [Worker(self.engine, self.vllm_config, rank) for rank in ranks]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if not hasattr(Worker, method):
            return []
        return [getattr(worker, method)(*args, **kwargs or {}) for worker in self.engine.workers]

    def execute_model(self, step, non_block=False):
        outputs, future = self.collective_rpc("execute_model", args=(step,)), Future()
        future.set_result(self.kv_output_aggregator.aggregate(outputs))
        return future

    def check_health(self):
        pass


class Engine:
    """An engine under vLLM's default settings, but for `arguments`, which are `EngineArgs`.

    Args:
        way: "tier" or "spec".
        settings: Ours.
        extra: More of `kv_connector_extra_config`.
        window: Every second layer has a sliding window of so many tokens.
        weights: What the pages follow from, if not from the model's file.

    Attributes:
        hits: For each request, the tokens that it did not have to compute at first.
    """

    def __init__(
        self, model, way, settings, *, ranks=1, window=0, extra=None, weights=None, **arguments
    ):
        self.weights = weights or Path(model, "model.safetensors").read_bytes()
        self.window, self.adapter, self.hits, self.requests = window, b"", {}, []
        self.names, self.workers = map(str, itertools.count()), []
        transfer = KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config=extra_config(way, settings) | (extra or {}),
        )
        usual = {
            "skip_tokenizer_init": True,
            "enforce_eager": True,
            "enable_prefix_caching": True,
            "async_scheduling": False,
            "block_size": TOKENS,
            "num_gpu_blocks_override": 160,
            "tensor_parallel_size": ranks,
            "distributed_executor_backend": "mp",
            "kv_transfer_config": transfer,
        }
        self.config = EngineArgs(str(model), **usual | arguments).create_engine_config()
        self.head_size = self.config.model_config.get_head_size()
        try:
            self.core = core.EngineCore(self.config, lambda config: Workers(self, config), False)
        except BaseException:
            for worker in self.workers:
                worker.shutdown()
            raise
        self.scheduler = self.core.scheduler

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.scheduler.shutdown()
        self.core.model_executor.shutdown()

    def add(self, tokens, new_tokens=1, **more):
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        hasher = self.core.request_block_hasher
        request = Request(next(self.names), tokens, sampling, None, block_hasher=hasher, **more)
        self.core.add_request(request)
        self.requests.append(request)
        return request

    def step(self):
        if not self.core.step()[1]:
            time.sleep(0.001)

    def finish(self):
        """Step until nothing is left to do, stores included. No request may have failed."""
        deadline = time.monotonic() + 120
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()
        fine = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ABORTED)
        assert [request.status for request in self.requests if request.status not in fine] == []

    def run(self, tokens, **more):
        """Serve one request, and return how many of its tokens hit."""
        request = self.add(tokens, **more)
        self.finish()
        return self.hits[request.request_id]

    def empty_memory(self):
        """Empty the GPU's cache and the host's, as other requests would in time."""
        assert self.scheduler.kv_cache_manager.reset_prefix_cache()
        self.scheduler.connector.reset_cache()
        self.run([1])  # vLLM loads nothing until a step has passed.
        for worker in self.workers:
            for pages in worker.pages.values():
                pages[:] = 0
