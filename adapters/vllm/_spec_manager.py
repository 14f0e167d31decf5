"""The scheduler's half of `GdsOffloadingSpec`. It does no I/O on the scheduler's thread."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from vllm.v1.kv_offload.base import (
    LoadStoreSpec,
    LookupResult,
    Medium,
    OffloadingManager,
    OffloadPolicy,
    PrepareStoreOutput,
    ReqContext,
    RequestOffloadingContext,
    ScheduleEndContext,
    StepEndContext,
    StepResult,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

import gds_store as gs
from gds_store.raw.clients import submit

from ._namespace import Namespace

log = logging.getLogger("vllm.gds_store")

# After so long a look-up is a miss, as computing the blocks would have been quicker.
_LOOKUP_SECONDS = 5.0
# For so long the chunks of a failed load are misses, unless they are stored again.
_BARRED_SECONDS = 300.0
_REMEMBERED_KEYS = 1 << 18


@dataclass
class Chunks(LoadStoreSpec):  # type: ignore[misc]
    """What a job moves. The keys have their namespace, which only the scheduler knows."""

    keys: list[bytes]

    def of_rank(self, rank: int) -> list[bytes]:
        """The keys, in the cache, of one rank's parts."""
        suffix = rank.to_bytes(4, "big")
        return [key + suffix for key in self.keys]


class _Lookup(NamedTuple):
    keys: list[bytes]
    pins: ExitStack
    future: Future[list[bool]]
    deadline: float


@dataclass
class _Request:
    """A request's look-ups, from its first until it has loaded or runs without a load.

    Attributes:
        prefix: The namespace in which it last looked.
        found: Whether each key is there, and so pinned. None while that is being asked.
    """

    prefix: bytes
    found: dict[bytes, bool | None] = field(default_factory=dict)
    unasked: list[bytes] = field(default_factory=list)
    pending: list[_Lookup] = field(default_factory=list)
    lookups: list[_Lookup] = field(default_factory=list)
    is_committed: bool = False
    loading: list[bytes] | None = None


class Manager(OffloadingManager):  # type: ignore[misc]
    """Finds the chunks of which the cache has every rank's part, and pins them until their load."""

    def __init__(self, cache: gs.TensorCache, namespace: Namespace, ranks: int) -> None:
        self._cache, self._namespace, self._ranks = cache, namespace, ranks
        self._requests: dict[str, _Request] = {}
        # By vLLM's key. All other keys here begin with their namespace.
        self._storing: dict[bytes, bytes] = {}
        # Last seen in the cache. That spares a store, but is never taken for a hit.
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        # The keys of failed loads, and until when each is a miss.
        self._failed: OrderedDict[bytes, float] = OrderedDict()
        self._unpinning: set[Future[None]] = set()

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        # vLLM then offers the chunks that hit too, so a failed load's are stored again at once.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        name, prefix = req_context.req_id, self._namespace.prefix(req_context.req_id)
        if prefix is None or not req_context.load_tier_filter.allows(Medium.STORAGE, None):
            return LookupResult.MISS
        if (key := prefix + key) in self._failed and self._failed[key] > time.monotonic():
            return LookupResult.MISS
        if not (request := self._requests.get(name)):
            request = self._requests[name] = _Request(prefix)
        request.prefix = prefix
        if request.pending:
            self._collect(request)
        # A request may wait long, and meanwhile another may store what it missed.
        if key not in request.found or (request.found[key] is False and key in self._seen):
            request.found[key] = None
            request.unasked.append(key)
        if (found := request.found[key]) is None:
            return LookupResult.RETRY
        return LookupResult.HIT if found else LookupResult.MISS

    def commit_hits(
        self, keys: Collection[bytes], req_context: ReqContext
    ) -> Mapping[bytes, CacheHitSource] | None:
        if (request := self._requests.get(req_context.req_id)) and request.loading is None:
            request.is_committed = bool(keys)
        return dict.fromkeys(keys, CacheHitSource.DISK) or None

    def prepare_load(self, keys: Collection[bytes], req_context: ReqContext) -> Chunks:
        # A reset may have come since the look-up. No chunk has an empty prefix, so the load fails.
        request = self._requests.setdefault(req_context.req_id, _Request(b"", is_committed=True))
        request.loading = [request.prefix + key for key in keys]
        return Chunks(request.loading)

    def prepare_store(
        self, keys: Collection[bytes], req_context: ReqContext, **why: object
    ) -> PrepareStoreOutput:
        new = {}
        if (prefix := self._namespace.prefix(req_context.req_id)) is not None:
            idle = (key for key in keys if key not in self._storing)
            new = {key: prefix + key for key in idle if prefix + key not in self._seen}
        self._storing.update(new)
        return PrepareStoreOutput(list(new), Chunks(list(new.values())), evicted_keys=[])

    def on_schedule_end(self, context: ScheduleEndContext) -> bool:
        for name, request in list(self._requests.items()):
            if name in context.live_plan_req_ids and not request.is_committed:
                self._release(name)
            elif request.unasked:
                self._ask(request)
        return False

    def on_step_end(self, context: StepEndContext) -> StepResult:
        for transfer in context.transfers:
            if transfer.trigger is None:
                keys = self._requests[name := transfer.req_context.req_id].loading or []
                self._release(name)
                if not transfer.success:
                    self._distrust(keys)
            else:
                keys = [self._storing.pop(key) for key in transfer.keys]
            if transfer.success:
                self._see(keys)
                for key in keys:
                    self._failed.pop(key, None)
        return StepResult()

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._namespace.forget(name := req_context.req_id)
        if name in self._requests and self._requests[name].loading is None:
            self._release(name)

    def reset_cache(self) -> None:
        # vLLM reports none of the jobs that are in flight. Other engines still need the blocks.
        for name in list(self._requests):
            self._release(name)
        self._storing.clear()

    def shutdown(self) -> None:
        for name in list(self._requests):
            self._release(name)
        wait(self._unpinning)
        self._cache.close()

    def _ask(self, request: _Request) -> None:
        keys, request.unasked, pins = request.unasked, [], ExitStack()
        work = partial(self._pin, Chunks(keys), pins)
        future = submit(work, remote=True, label="a look-up of attention blocks")
        lookup = _Lookup(keys, pins, future, time.monotonic() + _LOOKUP_SECONDS)
        request.pending.append(lookup)
        request.lookups.append(lookup)

    def _pin(self, chunks: Chunks, pins: ExitStack) -> list[bool]:
        parts = [part for rank in range(self._ranks) for part in chunks.of_rank(rank)]
        # First the pins, or a part could be evicted between the two.
        pins.enter_context(self._cache.pinned(parts))
        there, count = self._cache.contains_many(parts), len(chunks.keys)
        return [all(there[n::count]) for n in range(count)]

    def _collect(self, request: _Request) -> None:
        for lookup in request.pending[:]:
            future = lookup.future
            if not future.done() and time.monotonic() < lookup.deadline:
                continue
            request.pending.remove(lookup)
            if future.cancel() or not future.done():
                log.warning("A look-up of attention blocks took over %g s", _LOOKUP_SECONDS)
                there = [False] * len(lookup.keys)
            else:
                there = [False] * len(lookup.keys) if future.exception() else future.result()
            for key, is_there in zip(lookup.keys, there, strict=True):
                request.found[key] = is_there
                self._seen.pop(key, None)
            self._see(k for k in lookup.keys if request.found[k] and k not in self._failed)

    def _see(self, keys: Iterable[bytes]) -> None:
        self._seen.update(dict.fromkeys(keys))
        while len(self._seen) > _REMEMBERED_KEYS:
            self._seen.popitem(last=False)

    def _distrust(self, keys: Collection[bytes]) -> None:
        """vLLM does not say which chunk failed, and the cache may be unable to drop it."""
        self._failed.update(dict.fromkeys(keys, time.monotonic() + _BARRED_SECONDS))
        for key in keys:
            self._seen.pop(key, None)
        while len(self._failed) > _REMEMBERED_KEYS:
            self._failed.popitem(last=False)

    def _release(self, name: str) -> None:
        if (request := self._requests.pop(name, None)) and request.lookups:
            self._unpinning = {future for future in self._unpinning if not future.done()}
            work = partial(_unpin, request.lookups)
            self._unpinning.add(submit(work, remote=True, label="unpinning attention blocks"))


def _unpin(lookups: list[_Lookup]) -> None:
    with ExitStack() as stack:
        for lookup in lookups:
            stack.push(lookup.pins)
            if not lookup.future.cancel():
                wait([lookup.future])
