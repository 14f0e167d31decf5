"""A secondary tier behind vLLM's cache of attention blocks in host memory."""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.kv_offload.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.base import Locality, LookupResult, Medium
from vllm.v1.kv_offload.tiering.base import (
    JobResult,
    SecondaryTierManager,
    SecondaryTierRequestContext,
)

from gds_store import TensorCache
from gds_store.raw import Rows
from gds_store.raw.clients import submit
from gds_store.raw.pytorch import ThreadPool

from ._namespace import Namespace, log
from ._settings import Settings

# Jobs at once. The core spreads each over threads of its own.
_LOADS, _STORES = 8, 2
_LOCK_SECONDS, _WARNING_SECONDS = 0.01, 60


class _Outcome(NamedTuple):
    """vLLM's result of a job, and the keys that it has stored or found missing."""

    result: Any
    stored: Sequence[bytes] = ()
    missing: Sequence[bytes] = ()


class _Lookups(AsyncLookupManager):  # type: ignore[misc]
    """Look-ups of whole keys on vLLM's thread for them, in a batch for each request and step."""

    def __init__(self, tier_type: str, cache: TensorCache) -> None:
        self._cache = cache
        super().__init__(tier_type)

    def batch_lookup(self, keys: list[bytes], req_context: Any) -> Iterable[bool]:
        return self._cache.contains_many(keys)


class GdsTier(SecondaryTierManager):  # type: ignore[misc]
    """Keeps the blocks of `TieringOffloadingSpec` in a `TensorCache`.

    The scheduler's calls only queue work. Whatever goes wrong with a block later is a miss.
    Besides vLLM's own arguments it takes the fields of `Settings`.
    """

    allows_deferred_primary = True
    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        parent_ctx: Any,
        tier_type: str,
        backpressure_detector: Any = None,
        access_mode: Any = None,
        locality: str | None = None,
        **given: Any,
    ) -> None:
        super().__init__(offloading_spec, parent_ctx, tier_type, backpressure_detector, access_mode)
        self.locality = Locality(locality) if locality else None
        settings = Settings.parse(given)
        settings.check_room(self.block_size_bytes)
        self._namespace = Namespace.of(offloading_spec, settings)
        self._cache = settings.open()
        self._view = parent_ctx.kv_view
        self._lookups = _Lookups(tier_type, self._cache)
        self._loaders = ThreadPool("gds-vllm-load", _LOADS)
        self._storers = ThreadPool("gds-vllm-store", _STORES)
        self._jobs: set[concurrent.futures.Future[_Outcome]] = set()
        self._is_draining = False
        self._quiet_until = 0.0

    def on_new_request(self, req_context: Any) -> Any:
        is_kept = self._namespace.prefix(req_context.req_id) is not None
        return SecondaryTierRequestContext(receives_stores=is_kept)

    def lookup(self, key: bytes, req_context: Any) -> Any:
        if (prefix := self._namespace.prefix(req_context.req_id)) is None:
            return LookupResult.MISS
        if (found := self._lookups.lookup(prefix + key, req_context)) is None:
            return LookupResult.RETRY
        return LookupResult.HIT if found else LookupResult.MISS

    def submit_load(self, job_metadata: Any) -> None:
        self._submit(self._load, job_metadata, self._loaders)

    def submit_store(self, job_metadata: Any) -> None:
        self._submit(self._store, job_metadata, self._storers)

    def get_finished_jobs(self) -> list[Any]:
        results = []
        for future in [future for future in self._jobs if future.done()]:
            self._jobs.remove(future)
            result, stored, missing = future.result()
            self._lookups.mark_present(stored)
            # Or vLLM would ask for the same load for ever.
            self._lookups.mark_miss(missing)
            results.append(result)
        return results

    def on_schedule_end(self, context: Any) -> None:
        self._lookups.flush()

    def on_request_finished(self, req_context: Any) -> None:
        self._lookups.cleanup(req_context.req_id)
        self._namespace.forget(req_context.req_id)

    def drain_jobs(self) -> None:
        self._is_draining = True
        try:
            concurrent.futures.wait(self._jobs)
        finally:
            self._is_draining = False

    def shutdown(self) -> None:
        self.drain_jobs()
        self._lookups.shutdown()
        self._loaders.close()
        self._storers.close()
        self._cache.close()

    def _submit(self, work: Callable[[Any, bytes], _Outcome], job: Any, pool: ThreadPool) -> None:
        prefix = self._namespace.prefix(job.req_context.req_id)
        assert prefix is not None
        self._jobs.add(submit(partial(work, job, prefix), label=None, pool=pool))

    def _load(self, job: Any, prefix: bytes) -> _Outcome:
        if not self._materialize(job):
            return _Outcome(JobResult(job.job_id, True))
        began, keys = time.monotonic(), list(job.keys)
        names = [prefix + key for key in keys]
        try:
            hits = [row is not None for row in self._cache.get_many(names, out=self._rows(job))]
        except Exception as error:
            self._warn("load", error)
            hits = [False] * len(keys)
        loaded = [key for key, hit in zip(keys, hits, strict=True) if hit]
        result = self._result(job, began, len(loaded))
        result.successful_keys = None if result.success else loaded
        missing = [name for name, hit in zip(names, hits, strict=True) if not hit]
        return _Outcome(result, missing=missing)

    def _store(self, job: Any, prefix: bytes) -> _Outcome:
        began, names = time.monotonic(), [prefix + key for key in job.keys]
        try:
            self._cache.put_many(dict(zip(names, self._rows(job), strict=True)))
        except Exception as error:
            self._warn("store", error)
            return _Outcome(self._result(job, began, 0))
        return _Outcome(self._result(job, began, len(names)), stored=names)

    def _materialize(self, job: Any) -> bool:
        """Get room for a load in vLLM's cache. Whoever drains the jobs holds the lock for that."""
        while not self._is_draining:
            if self.manager_lock.acquire(timeout=_LOCK_SECONDS):
                try:
                    return bool(job.materialize())
                finally:
                    self.manager_lock.release()
        return False

    def _rows(self, job: Any) -> Rows:
        """No array outlives its job, as vLLM cannot unmap its cache while there is one."""
        cache, nbytes = np.asarray(self._view), self.block_size_bytes
        addresses = cache.ctypes.data + job.chunk_ids.astype(np.int64) * nbytes
        return Rows(cache, addresses[:, None], [nbytes])

    def _result(self, job: Any, began: float, blocks: int) -> Any:
        now = time.monotonic()
        return JobResult(
            job.job_id,
            success=blocks == len(job.keys),
            transfer_time=now - began,
            transfer_bytes=blocks * self.block_size_bytes,
            finished_at=now,
        )

    def _warn(self, verb: str, error: Exception) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARNING_SECONDS
            log.warning("gds_store cannot %s blocks, so vLLM computes them: %s", verb, str(error))
