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
from typing import NamedTuple

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import is_mamba_group, resolve_dcp_kv_block_size
from vllm.v1.engine import core
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, MambaSpec, MLAAttentionSpec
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


class Work(NamedTuple):
    """A request's part of a step, which computes `tokens[start:]`."""

    cause: list
    tokens: list
    start: int
    tables: tuple


class Worker:
    """One rank. `pages` has each layer's KV cache as rows of bytes."""

    def __init__(self, engine, config, rank):
        self.engine, self.rank, self.config = engine, rank, copy.copy(config)
        self.config.parallel_config = copy.copy(config.parallel_config)
        self.config.parallel_config.rank = rank
        self.connector = None

    def get_kv_cache_layer_configs(self):
        engine, parallel = self.engine, self.config.parallel_config
        page = {
            "block_size": self.config.cache_config.block_size,
            "num_kv_heads": max(HEADS // parallel.tensor_parallel_size, 1),
            "head_size": engine.head_size,
            "dtype": self.config.model_config.dtype,
        }
        full, spec = managers.FullAttentionManager.layer_config, AttentionSpec(**page)
        state = MambaSpec(page["block_size"], ((spec.page_size_bytes,),), (torch.uint8,))
        kinds = {
            "full": full(spec),
            "mla": full(MLAAttentionSpec(**page | {"num_kv_heads": 1})),
            "mamba": managers.MambaManager.layer_config(state, enable_prefix_caching=True),
        }
        if engine.window:
            windowed = managers.SlidingWindowManager.layer_config
            kinds["window"] = windowed(spec, sliding_window=engine.window)
        count = self.config.model_config.hf_config.num_hidden_layers
        layers = zip(range(count), itertools.cycle(engine.layers))
        stages = parallel.pipeline_parallel_size
        stage = self.rank * stages // parallel.world_size
        return {
            f"model.layers.{at}.attn": kinds[kind]
            for at, kind in layers
            if at * stages // count == stage
        }

    def get_supported_kv_cache_layouts(self):
        return [self.engine.layout]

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

    def sleep(self, level):
        for pages in self.pages.values():
            pages[:] = 0

    def shutdown(self):
        if self.connector:
            self.connector.shutdown()

    def execute_model(self, step, works):
        connector = self.connector
        metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))  # as for a rank's process
        connector.handle_preemptions(metadata)
        connector.bind_connector_metadata(metadata)
        connector.start_load_kv(None)
        for move, pages in itertools.product(step.kv_cache_block_copies or (), self.pages.values()):
            pages[move.dst_block_id] = pages[move.src_block_id]
        for work in works:
            self.attend(work)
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
        return transfers

    def attend(self, work):
        start, end = work.start, len(work.tokens)
        for group, table in zip(self.groups, work.tables, strict=True):
            size = resolve_dcp_kv_block_size(
                group, self.config.parallel_config.decode_context_parallel_size
            )
            # A block of a Mamba layer has the state after the last of its tokens so far.
            is_state = is_mamba_group(group)
            for stop in filter(None, (start, end)) if is_state else range(size, end + 1, size):
                block = table[at := (stop - 1) // size]
                # 0 is outside the window.
                for layer in group.layer_names if block or is_state else ():
                    page = self.pages[layer][block]
                    rank = 0 if self.engine.layers == ["mla"] else self.rank  # All have one copy.
                    seed = repr([work.cause, work.tokens[:stop], rank, layer]).encode()
                    right = np.frombuffer(hashlib.shake_128(seed).digest(len(page)), "u1")
                    if stop > start:
                        page[:] = right
                    elif not np.array_equal(page, right):
                        raise AssertionError(f"block {at} of {layer} is wrong on rank {self.rank}")


class Apart:
    """A worker that goes on in a process of its own."""

    def __init__(self, worker):
        def serve():
            while call := theirs.recv():
                theirs.send(getattr(worker, call[0])(*call[1], **call[2]))
            worker.shutdown()

        self.pipe, theirs = multiprocessing.Pipe()
        self.child = forked(serve)
        theirs.close()

    def __getattr__(self, method):
        def call(*args, **kwargs):
            self.pipe.send((method, args, kwargs))
            return self.pipe.recv()

        return call

    def shutdown(self):
        self.pipe.send(None)
        self.child.join(60)
        assert self.child.exitcode == 0


class Workers(Executor):
    """All ranks. A call that `Worker` lacks does nothing."""

    def __init__(self, engine, config):
        self.engine = engine
        super().__init__(config)

    def _init_executor(self):
        ranks = range(self.parallel_config.world_size)
        self.engine.workers = [Worker(self.engine, self.vllm_config, rank) for rank in ranks]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if not hasattr(Worker, method):
            return []
        if method == "initialize_from_config" and self.engine.apart:
            self.engine.workers = list(map(Apart, self.engine.workers))
        return [getattr(worker, method)(*args, **kwargs or {}) for worker in self.engine.workers]

    def execute_model(self, step, non_block=False):
        engine, works, sampled = self.engine, [], []
        for name, count in step.num_scheduled_tokens.items():
            request = engine.scheduler.requests[name]
            end = request.num_computed_tokens
            engine.hits.setdefault(name, end - count)
            # The model always says 7, which an asynchronous scheduler has yet to hear.
            tokens = [*request.all_token_ids, *[7] * end][:end]
            cause = [engine.weights, request.lora_request and engine.adapter]
            cause += [engine.image] * bool(request.mm_features)
            tables = engine.scheduler.kv_cache_manager.get_block_ids(name)
            works.append(Work(cause, tokens, end - count, tables))
            sampled.append([7] * (end >= request.num_tokens))
        names = list(step.num_scheduled_tokens)
        outputs = [
            ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, kv_connector_output=one)
            for one in self.collective_rpc("execute_model", args=(step, works))
        ]
        self.output = Future()
        self.output.set_result(self.kv_output_aggregator.aggregate(outputs))
        return self.output

    def sample_tokens(self, grammar, non_block=False):
        return self.output

    def check_health(self):
        pass


class Engine:
    """An engine under vLLM's default settings, but for `arguments`, which are `EngineArgs`.

    Args:
        way: "tier" or "spec".
        settings: Ours.
        extra: More of `kv_connector_extra_config`.
        window: Every second layer has a sliding window of so many tokens.
        layers: The kinds that the layers take in turn: "full", "window", "mla" or "mamba".
        layout: vLLM's name for the order of the axes of its cache.
        apart: Each rank is a process.
        weights: What the pages follow from, if not from the model's file.

    Attributes:
        hits: For each request, the tokens that it did not have to compute at first.
    """

    def __init__(
        self,
        model,
        way,
        settings,
        *,
        ranks=1,
        window=0,
        layers=None,
        layout="LBHNC",
        apart=False,
        extra=None,
        weights=None,
        **arguments,
    ):
        self.layers = layers or ["full", "window"][: 1 + bool(window)]
        self.layout, self.apart, self.image = layout, apart, b""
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
            "async_scheduling": True,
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
        if not self.core.step_fn()[1]:
            time.sleep(0.001)

    def finish(self):
        """Step until nothing is left to do, stores included. No request may have failed."""
        deadline = time.monotonic() + 120
        while self.scheduler.has_requests() or self.core.batch_queue:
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
            worker.sleep(1)
