"""`GdsOffloadingSpec`, and its worker for each rank."""

from __future__ import annotations

import logging
from typing import Any

from vllm.v1.kv_offload.base import (
    CanonicalKVCaches,
    DevicePointers,
    OffloadingSpec,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from gds_store import TensorCache

from ._engine import Engine
from ._mover import Blocks, Mover, check_route
from ._namespace import Namespace
from ._settings import KEYS, Settings
from ._spec_manager import Chunks, Manager

log = logging.getLogger("vllm.gds_store")

# Options of `TensorCache` that only the ranks use.
_OF_RANKS = frozenset({"host_bytes", "gds"})


class GdsOffloadingSpec(OffloadingSpec):  # type: ignore[misc]
    """Keeps vLLM's attention blocks in a `TensorCache`, to and from the GPU's own pages.

    It sets `kv_load_failure_policy` to "recompute", so that a bad block fails no request.

    Raises:
        ValueError: A setting is wrong, or vLLM is set up so that a bad block would not be a miss.
    """

    extra_config_keys = OffloadingSpec.extra_config_keys | KEYS | _OF_RANKS

    def __init__(self, config: OffloadingConfig) -> None:
        super().__init__(config)
        given = self.extra_config
        self._settings = Settings.parse({key: given[key] for key in KEYS if key in given})
        self._settings.check_room(config.worker_kv_bytes_per_block * self.blocks_per_chunk)
        self._of_ranks = {key: given[key] for key in _OF_RANKS if given.get(key) is not None}
        if isinstance(nbytes := given.get("host_bytes"), float) and nbytes.is_integer():
            self._of_ranks["host_bytes"] = int(nbytes)  # JSON's 1e10
        if int(given.get("sync_load_budget_bytes", 0)):
            raise ValueError(
                "GdsOffloadingSpec cannot have sync_load_budget_bytes: the model would wait for "
                "storage, and vLLM stops if such a load fails. Remove that setting."
            )
        parallel = config.parallel
        if parallel.local_world_size < parallel.world_size and not self._settings.remote:
            raise ValueError(
                "GdsOffloadingSpec needs the setting 'remote' where ranks are on several "
                "machines, or the scheduler would never find the others' blocks."
            )

    def get_manager(self) -> Manager:
        engine = Engine.calling()
        config, ranks = engine.config, self.config.parallel.world_size
        if ranks > 1 and config.parallel_config.distributed_executor_backend == "external_launcher":
            raise ValueError(
                "GdsOffloadingSpec cannot serve several ranks under external_launcher, "
                "whose schedulers would disagree on when a block is found."
            )
        _recompute_failed_loads(config)
        engine.finish_stores_before_sleep()
        namespace = Namespace.of(self, self._settings)
        return Manager(self._settings.open(), namespace, ranks)

    def get_worker(self, kv_caches: CanonicalKVCaches) -> Worker:
        if not kv_caches.tensors:
            raise ValueError("GdsOffloadingSpec needs a layer with a KV cache in each stage")
        if self._of_ranks.get("gds") == "require":
            with self._settings._replace(remote=None).open(gds="require") as local:
                check_route(local, kv_caches.tensors[0].tensor)
        cache = self._settings.open(**self._of_ranks)
        return Worker(cache, kv_caches, self.blocks_per_chunk, self.config.parallel.rank)


def _recompute_failed_loads(config: Any) -> None:
    """By default vLLM fails the request. Its scheduler reads the policy after it has made us.

    To check the blocks at their look-up instead would read them twice, and still leave a gap.
    """
    transfer = config.kv_transfer_config
    if transfer.kv_load_failure_policy == "recompute":
        return
    # The policy holds for other connectors too, and the workers have read it for embeddings.
    if transfer.kv_connector != "OffloadingConnector" or config.model_config.enable_prompt_embeds:
        raise ValueError(
            'Give --kv-transfer-config "kv_load_failure_policy": "recompute", or a damaged block '
            "would fail its request. GdsOffloadingSpec does not set that itself beside other "
            "connectors, or with enable_prompt_embeds."
        )
    transfer.kv_load_failure_policy = "recompute"
    log.info("gds_store sets kv_load_failure_policy to recompute, so that a bad block is a miss")


class Worker(OffloadingWorker):  # type: ignore[misc]
    """One rank's half of `GdsOffloadingSpec`. It logs each route when it is first taken."""

    def __init__(
        self, cache: TensorCache, kv_caches: CanonicalKVCaches, blocks_per_chunk: int, rank: int
    ) -> None:
        self._blocks_per_chunk, self._rank = blocks_per_chunk, rank
        self._mover = Mover(cache, [one.tensor for one in kv_caches.tensors], blocks_per_chunk)
        self._loads: set[int] = set()
        self._routes: set[str] = set()
        log.info("gds_store stores rank %d's blocks by the %s route", rank, self._mover.store_route)

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: Chunks) -> bool:
        self._mover.store(job_id, dst_spec.of_rank(self._rank), self._groups(device_ptrs))
        return True

    def submit_load(
        self, job_id: int, src_spec: Chunks, device_ptrs: DevicePointers, expedited: bool = False
    ) -> bool:
        self._loads.add(job_id)
        self._mover.load(job_id, src_spec.of_rank(self._rank), self._groups(device_ptrs))
        return True

    def get_finished(self) -> list[TransferResult]:
        outcomes = self._mover.finished()
        if any(outcome.job in self._loads for outcome in outcomes):
            self._loads.difference_update(outcome.job for outcome in outcomes)
            for route in self._mover.load_routes() - self._routes:
                log.info("gds_store loads rank %d's blocks by the %s route", self._rank, route)
                self._routes.add(route)
        return [TransferResult(*outcome) for outcome in outcomes]

    def wait(self, job_ids: set[int]) -> None:
        self._mover.wait(job_ids)

    def make_compute_wait(self, job_ids: set[int]) -> None:
        self._mover.release(job_ids)

    def shutdown(self) -> None:
        self._mover.close()

    def _groups(self, pointers: DevicePointers) -> list[Blocks]:
        groups = []
        for group in iter_pointer_groups(pointers, self._blocks_per_chunk):
            start, shape = group.dev_ptr_offset, (group.n_data_refs, group.group_size)
            own = slice(start, start + shape[0] * shape[1])
            addresses, sizes = (a[own].reshape(shape).T for a in (pointers.ptrs, pointers.sizes))
            groups.append(Blocks(addresses, sizes[0], group.skip))
        return groups
