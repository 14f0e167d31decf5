"""What a store gives the code that stands on it: adapters, formats, flows and third parties.

These names are left out of the users' reference, and may change between releases.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

from gds_store.errors import Operation
from gds_store.layers.cached_service import caches_of
from gds_store.memory.allocators import BYTES, Allocator, Array
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import Memory
from gds_store.paths import StrPath, to_key
from gds_store.services.contract import Service
from gds_store.store.engine import Engine, Settings


class StoreBase:
    """A `Memory` from `borrow` may stand for an array in any verb, and then on any thread."""

    _open_engine: Engine | None

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise ValueError("the store is closed")
        return self._open_engine

    @property
    def service(self) -> Service:
        """Internal. With the layers around it."""
        return self._engine.service

    @property
    def remote(self) -> bool:
        """Internal. Whether its calls cross a network."""
        return self._engine.service.remote

    @property
    def settings(self) -> Settings:
        """Internal."""
        return self._engine.settings

    def variant(self, **settings: Any) -> Self:
        """Internal. The same objects and layers under other `Settings`. It is closed by itself."""
        twin = copy.copy(self)
        twin._open_engine = Engine(self.service, self.settings._replace(**settings))
        return twin

    def growing(self) -> Self:
        """Internal. For reading files that are being appended to."""
        twin = copy.copy(self)
        twin._open_engine = Engine(self.service.growing(), self.settings)
        return twin

    def snapshot(self) -> Self:
        """For files that belong together: on the Hub, all that it reads is of one commit."""
        if (service := self.service.snapshot()) is self.service:
            return self
        twin = copy.copy(self)
        twin._open_engine = Engine(service, self.settings)
        return twin

    def allocator(self, device: str | None = None) -> Allocator:
        """Internal. It binds the calling thread's GPU and stream, for reads on any thread."""
        return self._engine.allocator(device)

    def read_as(
        self,
        target: Allocator | Memory,
        path: StrPath,
        offset: int = 0,
        size: int | None = None,
        *,
        clamp: bool = False,
    ) -> Array:
        """Internal. As `read`; or it fills memory, which must have the size of the range.

        With `clamp` the range stops at the end, and a negative offset counts from there.
        """
        return self._engine.read(path, offset, size, target, clamp)

    def read_bytes(
        self, path: StrPath, offset: int = 0, size: int | None = None, *, clamp: bool = False
    ) -> bytes:
        """Internal. As `read_as`."""
        data: bytes = self._engine.read(path, offset, size, BYTES, clamp)
        return data

    def read_short(self, target: Allocator, paths: Sequence[StrPath]) -> list[Array | None]:
        """Internal. The small local files among these, in one call, and None for the rest."""
        return self._engine.read_short(paths, target)

    def names(self, folder: str, prefix: str) -> Iterable[str]:
        """Internal. Those in a folder that begin so, with no look at what they name."""
        with Operation("list", folder):
            return self._engine.service.names(to_key(folder), prefix)

    def revalidate(self, path: StrPath) -> None:
        """Have the next read ask the origin, even if the cached version has time to live."""
        revalidate(self.service, to_key(path))

    def fill_caches(self, paths: Iterable[StrPath], gpu: Gpu | None) -> int:
        """Internal. What `Cache.prefetch` does."""
        return self._engine.prefetch(list(paths), gpu)


def revalidate(service: Service, key: str) -> None:
    for cache in caches_of(service):
        cache.revalidate(key)
