"""The start of each block's key, which keeps the blocks of different models apart."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from gds_store import Changed

from ._engine import Engine
from ._settings import Settings
from ._weights import identify

log = logging.getLogger("vllm.gds_store")

_PREFIX_BYTES = 16
# A field that is not named here counts, so that one which vLLM adds costs hits and no wrong block.
_IRRELEVANT = frozenset(
    {
        # Where the model came from. `identify` speaks for these.
        *("model", "model_weights", "revision", "hf_config_path", "hf_token", "config_format"),
        *("served_model_name", "hf_overrides"),  # The overrides are in `hf_config` by now.
        # What happens before and after the model.
        *("tokenizer", "tokenizer_mode", "tokenizer_revision", "skip_tokenizer_init"),
        *("generation_config", "override_generation_config", "logits_processors"),
        *("max_logprobs", "logprobs_mode", "renderer_num_workers", "allowed_local_media_path"),
        *("allowed_media_domains", "mm_shm_cache_buffer_name", "mm_processor_cache_gb"),
        # How much room there is.
        *("gpu_memory_utilization", "num_gpu_blocks", "num_gpu_blocks_override", "num_cpu_blocks"),
        *("kv_cache_size_tokens", "kv_cache_max_concurrency", "kv_cache_memory_bytes"),
        *("kv_offloading_size", "user_specified_block_size", "enforce_eager", "enable_sleep_mode"),
        # Which replica this is.
        *("engine_id", "extra_config", "enable_kv_cache_events", "default_num_blocks", "rank"),
        *("data_parallel_index", "data_parallel_size", "data_parallel_rank_local"),
    }
)
_IRRELEVANT_KEYS = frozenset({"_name_or_path", "_commit_hash", "transformers_version"})
_changes_blocks = re.compile(
    r"[QKV]_SCALE_CONSTANT|VLLM_\w*(ROCM|KV_CACHE|FP[48]|MLA|ATTENTION|QUANT|PP_LAYER|INVARIANT)"
).match


class Namespace:
    """The prefix of the keys of one engine's blocks. Only the scheduler's process has one."""

    def __init__(self, description: object) -> None:
        text = json.dumps(description, sort_keys=True)
        self._prefix = hashlib.sha256(text.encode()).digest()[:_PREFIX_BYTES]
        self._is_shared = True
        self._kept_out: set[str] = set()

    @classmethod
    def of(cls, spec: Any, settings: Settings) -> Namespace:
        """That of the engine which is making the manager of this `OffloadingSpec`.

        Raises:
            ValueError: The weights cannot be told from others, and have no name.
        """
        engine = Engine.calling()
        config = engine.config
        try:
            namespace = cls([_weights(engine, settings.weights_name), _describe(engine, spec)])
        except Changed as error:
            (namespace := cls(None)).leave(f"a change to {error.path} while vLLM was starting")
        engine.on_new_weights(namespace.leave)
        if config.lora_config:
            namespace._keep_out(engine, lambda request: request.lora_request)
            log.warning(
                "gds_store keeps no blocks of requests with a LoRA adapter, "
                "since vLLM does not tell an adapter from a later one at its path."
            )
        media, has_prefixes = (
            config.model_config.multimodal_config,
            config.cache_config.enable_prefix_caching,
        )
        if media and not media.mm_processor_cache_gb and not has_prefixes:
            namespace._keep_out(engine, lambda request: request.mm_features)
            log.warning(
                "gds_store keeps no blocks of requests with images, sound or video, since vLLM "
                "only numbers those under --mm-processor-cache-gb 0 without prefix caching."
            )
        algorithm = config.cache_config.prefix_caching_hash_algo
        if algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
            log.warning(
                "gds_store will have no hits after a restart, since vLLM seeds %s at random. "
                "Set PYTHONHASHSEED, or use --prefix-caching-hash-algo sha256.",
                algorithm,
            )
        log.info("gds_store keeps blocks in %s, as %s", settings.disk, namespace._prefix.hex())
        return namespace

    def prefix(self, request_id: str) -> bytes | None:
        """The prefix as of now, or None if this request's blocks must stay out of storage."""
        return None if request_id in self._kept_out else self._prefix

    def forget(self, request_id: str) -> None:
        """No more blocks of this request will come."""
        self._kept_out.discard(request_id)

    def leave(self, cause: str) -> None:
        """The weights may be others now, so take a prefix that nobody has had."""
        if self._is_shared:
            log.warning(
                "After %s gds_store cannot tell which weights vLLM has. Until a restart, "
                "it serves only the blocks that this engine computes from now on.",
                cause,
            )
        self._prefix, self._is_shared = os.urandom(_PREFIX_BYTES), False

    def _keep_out(self, engine: Engine, is_ambiguous: Callable[[Any], object]) -> None:
        """Keep out of storage the requests whose hashes may stand for other blocks elsewhere."""

        def note(request: Any) -> None:
            if is_ambiguous(request):
                self._kept_out.add(request.request_id)

        engine.on_request(note)


def _weights(engine: Engine, name: str | None) -> object:
    if name:
        return name
    config, started_ns = engine.config, engine.started_ns
    found = [identify(config.model_config, config.load_config, started_ns)]
    # The layers of a draft model lie in the same blocks.
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft and draft.model != config.model_config.model:
        load = config.speculative_config.draft_load_config or config.load_config
        found.append(identify(draft, load, started_ns, is_draft=True))
    return found


def _describe(engine: Engine, spec: Any) -> object:
    """All but the weights that bears on the bytes of a block."""
    import vllm
    from vllm.platforms import current_platform

    config, offloading = engine.config, spec.config
    speculation = ("method", "num_speculative_tokens", "draft_model_config")
    parts = ("model", "cache", "attention", "mamba", "engram", "diffusion", "additional")
    return plain(
        [
            vllm.__version__,
            type(spec).__name__,
            # The GPU decides the attention's kernels, and so the order within a page.
            [current_platform.device_name, current_platform.get_device_capability()],
            {name: value for name, value in os.environ.items() if _changes_blocks(name)},
            [getattr(config, f"{part}_config", None) for part in parts],
            [getattr(config.speculative_config, name, None) for name in speculation],
            config.parallel_config.cp_kv_cache_interleave_size,
            engine.kv_cache_config.kv_cache_groups,
            offloading,
            # Under torchrun each rank has a scheduler.
            offloading.parallel.rank % offloading.parallel.world_size,
        ]
    )


def plain(value: Any) -> object:
    """A config as JSON's values, the same in every process, and without what is irrelevant."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif dataclasses.is_dataclass(value):
        names = {field.name for field in dataclasses.fields(value)} - _IRRELEVANT
        value = {name: getattr(value, name, None) for name in names}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if key not in _IRRELEVANT_KEYS}
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if " at 0x" in repr(value):
        return [type(value).__name__, plain(getattr(value, "__dict__", None))]
    return repr(value)
