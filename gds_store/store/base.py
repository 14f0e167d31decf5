"""The members of a store that formats, flows and adapters use, beyond its public verbs."""

from __future__ import annotations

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
    """The base of `Store`, with its members for implementers.

    A `Memory` from `borrow` may stand for an array in any verb, and then on any thread.
    """

    _open_engine: Engine | None

    @property
    def engine(self) -> Engine:
        """What carries out the verbs. It raises `ValueError` once the store is closed."""
        if self._open_engine is None:
            raise ValueError("the store is closed")
        return self._open_engine

    @property
    def service(self) -> Service:
        """Its service, with the layers around that."""
        return self.engine.service

    @property
    def remote(self) -> bool:
        """Whether its calls cross a network."""
        return self.engine.service.remote

    @property
    def settings(self) -> Settings:
        """Its `device`, `framework`, `gds`, `tuning` and `on_transfer`."""
        return self.engine.settings

    def __copy__(self) -> Self:
        return self._with(self._open_engine)

    def _with(self, engine: Engine | None) -> Self:
        twin: Self = object.__new__(type(self))
        vars(twin).update(vars(self), _open_engine=engine)
        return twin

    def variant(self, **settings: Any) -> Self:
        """The same objects and layers under other settings. It is closed by itself."""
        engine = Engine(self.service, self.settings._replace(**settings))
        engine.router.warned = self.engine.router.warned
        return self._with(engine)

    def growing(self) -> Self:
        """A variant without caches, for reading files that are being appended to."""
        return self._with(Engine(self.service.growing(), self.settings))

    def files_only(self) -> Self:
        """For readers that take a directory for a miss. It spares S3 a listing for each miss."""
        service = self.service.files_only()
        return self if service is self.service else self._with(Engine(service, self.settings))

    def snapshot(self) -> Self:
        """For files that belong together: on the Hub, all that it reads is of one commit."""
        service = self.service.snapshot()
        return self if service is self.service else self._with(Engine(service, self.settings))

    def scoped(self, scope: str) -> Self:
        """For files whose meaning depends on another, which `scope` stands for.

        A cache's time to live then holds only for versions that were seen in the same scope.
        """
        service = self.service.scoped(scope)
        return self if service is self.service else self._with(Engine(service, self.settings))

    def allocator(self, device: str | None = None) -> Allocator:
        """The maker of its results. It binds this thread's GPU and stream, for any thread."""
        return self.engine.allocator(device)

    def read_as(
        self,
        target: Allocator | Memory,
        path: StrPath,
        offset: int = 0,
        size: int | None = None,
        *,
        clamp: bool = False,
    ) -> Array:
        """As `read`; or it fills memory, which must have the size of the range.

        With `clamp` the range stops at the end, and a negative offset counts from there.
        """
        return self.engine.read(path, offset, size, target, clamp)

    def read_bytes(
        self, path: StrPath, offset: int = 0, size: int | None = None, *, clamp: bool = False
    ) -> bytes:
        """As `read_as`, into `bytes`."""
        data: bytes = self.engine.read(path, offset, size, BYTES, clamp)
        return data

    def read_short(
        self,
        target: Allocator,
        paths: Sequence[StrPath],
        expected_bytes: int = 0,
        missing: set[StrPath] | None = None,
    ) -> list[Array | None]:
        """The small files or objects among these, in one call, and None for the rest.

        Args:
            expected_bytes: The most that one is likely to have. For a GPU, remote objects then
                count as small up to that size, as far as they would for the host.
            missing: Gets those of the rest that are known not to exist.
        """
        return self.engine.read_short(paths, target, expected_bytes, missing)

    def names(self, folder: str, prefix: str) -> Iterable[str]:
        """The names in a folder that begin so, with no look at what they name."""
        with Operation("list", folder):
            return self.engine.service.names(to_key(folder), prefix)

    def revalidate(self, path: StrPath, *, below: bool = False) -> None:
        """Have the next read ask the origin, even if the cached version has time to live."""
        revalidate(self.service, to_key(path), below)

    def fill_caches(self, paths: Iterable[StrPath], gpu: Gpu | None) -> int:
        """Have its caches fetch files and folders. Returns the bytes that they took."""
        return self.engine.prefetch(list(paths), gpu)


def revalidate(service: Service, key: str, below: bool = False) -> None:
    for cache in caches_of(service):
        cache.revalidate(key, below)
