"""A service whose reads go through a cache, and whose changes invalidate it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from gds_store.cache.objects.cached_object import CachedObject, Shared
from gds_store.cache.objects.read import CachedRead
from gds_store.layers.layer import Call, ForwardingReader, Layer, Layered
from gds_store.runtime.process import Process
from gds_store.runtime.workers import and_finally
from gds_store.services.contract import Reader, Service, Writer
from gds_store.services.metadata import Version
from gds_store.transfer.plans import Plan, Plans, Request

T = TypeVar("T")


class CachedService(Layered):
    """A service behind a `Cache`."""

    # The origin's short cuts would go past the cache.
    open_or_read = Service.open_or_read
    presumed_reader = Service.presumed_reader

    def __init__(self, inner: Service, shared: Shared, scope: str = "", token: str = "") -> None:
        super().__init__(inner, Layer())
        self.shared = shared
        self._scope, self._token = scope, token or os.urandom(16).hex()

    def __reduce__(self) -> tuple[object, ...]:
        return CachedService, (self.inner, self.shared, self._scope)

    def growing(self) -> Service:
        uncached: Service = self.inner.growing()
        return uncached

    def _over(self, inner: Service) -> Service:
        return CachedService(inner, self.shared, self._scope)

    def scoped(self, scope: str) -> Service:
        inner = self.inner.scoped(scope)
        if inner is self.inner and not self.shared.versions.ttl_seconds:
            return self
        return CachedService(inner, self.shared, scope, self._token)

    def _identity(self, key: str) -> str:
        # Of a service that does not say where it is, any copy may come to hold other bytes.
        return self.inner.identity(key) or f"{self._token}-{Process().pid}/{key}"

    def _asker(self) -> str:
        """Whose credentials found a version current, in which scope. No others may rely on that."""
        tag = self.inner.credentials_tag()
        return (self._token if tag is None else tag) + self._scope

    def reader(self, key: str) -> Reader:
        """Open the version that is remembered, or else the one that the origin has now."""
        identity, versions = self._identity(key), self.shared.versions
        asker = self._asker() if versions.ttl_seconds else ""
        if version := versions.recall(identity, asker):
            cached = CachedObject(self.shared, identity, version, partial(self.inner.reader, key))
            # Without a tag, nothing would show that further blocks are of the same version.
            if version.strong or cached.is_whole():
                return _CachedReader(cached)
        changes, checked = versions.changes, time.time()
        origin = self.inner.reader(key)
        try:
            if not (version := origin.version(keep=True)).strong:
                if not versions.ttl_seconds:
                    return ForwardingReader(origin, _as_uncached)
                version = Version(origin.size, os.urandom(16).hex())
            versions.remember(identity, asker, version, checked, changes)
            return _CachedReader(CachedObject(self.shared, identity, version, origin))
        except BaseException:
            origin.close()
            raise

    def revalidate(self, key: str, below: bool) -> None:
        """Have the next read ask the origin, even if the cached version has time to live."""
        if below:
            self.shared.versions.invalidate(self._identity(key), below=True)
        else:
            self.shared.versions.revalidate(self._identity(key))

    def changing(self, change: Callable[[], T], *keys: str, below: bool = False) -> T:
        """Make a change and invalidate the keys. Even one that failed may have taken effect."""

        def invalidate() -> None:
            for key in keys:
                self.shared.versions.invalidate(self._identity(key), below=below)

        return and_finally(change, invalidate)

    def delete(self, key: str, recursive: bool) -> None:
        self.changing(lambda: self.inner.delete(key, recursive), key, below=recursive)

    def delete_file(self, key: str) -> None:
        self.changing(lambda: self.inner.delete_file(key), key)

    def copy(self, source: str, target: str) -> None:
        self.changing(lambda: self.inner.copy(source, target), target)

    def rename(self, source: str, target: str) -> None:
        self.changing(lambda: self.inner.rename(source, target), source, target, below=True)

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        watched = _Invalidating(self, "commit")(self.inner)
        return watched.writer(key, if_not_exists=if_not_exists, durable=durable, nbytes=nbytes)

    def appender(self, key: str) -> tuple[Writer, int]:
        return _Invalidating(self, "write", "commit")(self.inner).appender(key)


def caches_of(service: Service) -> Iterator[CachedService]:
    """The caches among its layers, from the outside in."""
    while isinstance(service, Layered):
        if isinstance(service, CachedService):
            yield service
        service = service.inner


class _Invalidating(Layer):
    def __init__(self, service: CachedService, *operations: str) -> None:
        self._service = service
        self._operations = operations

    def around(self, call: Call, proceed: Callable[[], T]) -> T:
        if call.operation in self._operations:
            return self._service.changing(proceed, call.path)
        return proceed()


class _CachedReader(Reader):
    """A `CachedObject` as a reader. Each request gets a `CachedRead` of its own."""

    def __init__(self, cached: CachedObject) -> None:
        self.size = cached.size
        self._cached = cached

    def locate(self, request: Request) -> Plans:
        return CachedRead(self._cached, request, "locate").locate()

    def plans(self, request: Request) -> Plans:
        return CachedRead(self._cached, request, "read").plans()

    def prefetch(self, request: Request) -> Plans:
        return CachedRead(self._cached, request, "prefetch").prefetch()

    def version_tag(self) -> str | None:
        return self._cached.version.tag if self._cached.version.strong else None

    def verify(self) -> None:
        self._cached.verify()

    def close(self) -> None:
        self._cached.close()


def _as_uncached(plan: Plan) -> Plan:
    remark = "not cached, as nothing tells this version of the object from another"
    extents = [extent._replace(how=f"{extent.how}; {remark}") for extent in plan.extents]
    return plan._replace(extents=extents)
