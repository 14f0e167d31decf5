"""The local tiers of a `TensorCache` and its remote one, behind the verbs of the local tiers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from gds_store.cache.arrays.descriptions import Description
from gds_store.cache.arrays.keys import Key
from gds_store.cache.arrays.local import LocalCache
from gds_store.cache.arrays.remote import Item, RemoteTier
from gds_store.cache.arrays.sources import Put
from gds_store.cache.arrays.targets import Out, Target
from gds_store.errors import StoreError
from gds_store.memory.copies import copy
from gds_store.memory.host import Bytes
from gds_store.memory.regions import HostRegion, Memory
from gds_store.memory.rows import fences_of, memory_of


class SharedCache:
    """As a `LocalCache`, whose misses and changes go on to the remote tier."""

    def __init__(self, local: LocalCache, remote: RemoteTier) -> None:
        self._local, self._remote, tiers = local, remote, local.tiers
        self.has_local = bool(tiers.device.budget_bytes or tiers.host.budget_bytes or tiers.disk)

    def put(self, puts: Sequence[Put]) -> None:
        items = [(key, description, memory_of(source)) for (key,), description, source in puts]
        read_back = self._read_back if self.has_local else None
        self._remote.put(items, partial(self._local.put, puts), read_back)

    def get(
        self, keys: Sequence[Key], outs: Sequence[Out | None], device: str | None
    ) -> list[Target | None]:
        targets = self._local.get(keys, outs, device)
        missing: dict[str | bytes, list[int]] = {}
        for index, target in enumerate(targets):
            if target is None:
                missing.setdefault(keys[index][0], []).append(index)

        def serve(items: list[Item]) -> None:
            sources, goals = [], []
            for key, description, source in items:
                for index in missing[key]:
                    targets[index] = target = Target(description, outs[index], device)
                    sources += source.regions
                    goals.append(target.memory)
            if goals:
                regions = [region for goal in goals for region in goal.regions]
                copy(Memory(sources, []), Memory(regions, fences_of(goals)))

        if missing:
            self._remote.get(missing, serve, self._fill)
        return targets

    def contains(self, keys: Sequence[Key]) -> list[bool]:
        held = self._local.contains(keys)
        missing = [key for (key,), is_held in zip(keys, held, strict=True) if not is_held]
        rest = iter(self._remote.contains(missing))
        return [is_held or next(rest) for is_held in held]

    def keys(self) -> list[Key]:
        return list({*self._local.keys(), *zip(self._remote.keys())})

    def delete(self, key: Key) -> None:
        self._remote.delete(key, partial(self._local.delete, key))

    def clear(self) -> None:
        self._remote.clear(self._local.clear)

    def _fill(self, items: list[Item]) -> None:
        puts = [Put((key,), description, source) for key, description, source in items]
        with suppress(StoreError):  # The caller has its arrays, whatever the disk does.
            # Another process may have put a newer one on the disk meanwhile.
            held = self._local.contains([put.key for put in puts])
            if puts := [put for put, is_held in zip(puts, held, strict=True) if not is_held]:
                self._local.put(puts)

    def _read_back(self, key: str | bytes) -> tuple[Description, Bytes] | None:
        (target,) = self._local.get([(key,)], [None], "cpu", count=False)
        if target is None:
            return None
        region = target.memory.regions[0]
        assert isinstance(region, HostRegion)
        return target.description, np.frombuffer(region.views[0], np.uint8)
