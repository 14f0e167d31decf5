"""A cache in GPU memory, in host memory and on a local disk."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable
from typing import Any, Self

from gds_store.cache.objects.cached_object import Shared
from gds_store.cache.tiers import Stats, Tiers
from gds_store.layers.cached_service import CachedService, caches_of
from gds_store.paths import StrPath
from gds_store.services.contract import Service


class Cache:
    """A layer that keeps the blocks that reads fetch, within a budget of bytes for each tier.

    One cache may serve several stores. A pickled copy shares the disk, but not the memory.

    Args:
        device_bytes: The budget in GPU memory, which reads into GPU memory fill.
        host_bytes: The budget in host memory.
        disk: A folder that is new, empty or a cache. The user's processes may share it.
        disk_bytes: The budget of that folder.
        ttl_seconds: How long an object's version is trusted, so that a hit makes no request.
            By default each read asks the service for it.

    Raises:
        FormatError: The folder holds something else, or a cache of a newer format.
    """

    def __init__(
        self,
        *,
        device_bytes: int = 0,
        host_bytes: int = 0,
        disk: StrPath | None = None,
        disk_bytes: int = 0,
        ttl_seconds: float | None = None,
    ) -> None:
        if ttl_seconds is not None:
            if not isinstance(ttl_seconds, numbers.Real):
                raise TypeError(f"ttl_seconds must be a number, not {type(ttl_seconds).__name__}")
            if not ttl_seconds >= 0:
                raise ValueError(f"ttl_seconds must be at least 0, not {ttl_seconds}")
        self._shared = Shared(Tiers(device_bytes, host_bytes, disk, disk_bytes), ttl_seconds)

    def __repr__(self) -> str:
        return f"Cache({self._shared.tiers}, ttl_seconds={self._shared.versions.ttl_seconds})"

    def __call__(self, service: Service) -> Service:
        return CachedService(service, self._shared)

    def prefetch(
        self, store: Any, paths: StrPath | Iterable[StrPath], *, device: str | None = None
    ) -> int:
        """Fetch what is missing of some files, or of all files below some directories.

        `store` must have this cache. The device tier is filled if `device`, by default the
        store's, is a GPU. Returns the size of the objects, but for those that no tier can take.
        """
        if not hasattr(store, "fill_caches"):
            raise TypeError(f"prefetch takes a store, not {type(store).__name__}")
        if not any(cache.shared is self._shared for cache in caches_of(store.service)):
            raise ValueError("the store does not have this cache among its layers")
        wanted = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
        gpu = store.allocator(device).gpu if self._shared.tiers.device.budget_bytes else None
        return int(store.fill_caches(wanted, gpu))

    def stats(self) -> Stats:
        """Hits and bytes for `device`, `host` and `disk`, the `misses`, and the `fetched_bytes`."""
        return self._shared.tiers.stats()

    def close(self) -> None:
        """Free the memory tiers, and let go of the disk's index. Later use takes them up again."""
        self._shared.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
