"""The base of layers, and the service that shows a layer every call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from typing import NamedTuple, TypeVar

from gds_store.memory.host import Bytes
from gds_store.services.contract import Entry, Metadata, Reader, Service, Writer
from gds_store.services.metadata import Version
from gds_store.transfer.plans import Plan, Plans, Request, Tuning

T = TypeVar("T")


class Call(NamedTuple):
    """One call to a service.

    Attributes:
        operation: "stat", "list", "delete", "create_dir", "copy" or "rename"; for a read, "open",
            "read" and "verify"; for a write, "create", "write" and "commit"; "read_many" for a
            batch of small objects. More may come.
        path: The path, or the first of several.
        nbytes: How many bytes a "read" or a "write" moves. A large transfer makes many calls.
    """

    operation: str
    path: str
    nbytes: int = 0


class Layer:
    """The base of layers. A subclass overrides `around`."""

    def around(self, call: Call, proceed: Callable[[], T]) -> T:
        """Make a call by calling `proceed`, and return its result. Threads call it at once."""
        return proceed()

    def __call__(self, service: Service) -> Service:
        return Layered(service, self)


class Layered(Service):
    """A service whose calls go through a layer."""

    def __init__(self, inner: Service, layer: Layer) -> None:
        self.remote = inner.remote
        self.inner = inner
        self._layer = layer

    def __repr__(self) -> str:
        return repr(self.inner)

    def growing(self) -> Service:
        return Layered(self.inner.growing(), self._layer)

    def snapshot(self) -> Service:
        inner = self.inner.snapshot()
        return self if inner is self.inner else Layered(inner, self._layer)

    def limited(self, attempts: int, timeout_seconds: float) -> Service:
        return Layered(self.inner.limited(attempts, timeout_seconds), self._layer)

    def identity(self, key: str) -> str | None:
        return self.inner.identity(key)

    def credentials_tag(self) -> str | None:
        return self.inner.credentials_tag()

    def has_writer(self, key: str) -> bool:
        return self.inner.has_writer(key)

    def stat(self, key: str) -> Metadata:
        return self._layer.around(Call("stat", key), lambda: self.inner.stat(key))

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        def start() -> Iterator[Entry]:
            entries = iter(self.inner.list(key, recursive))
            return chain(tuple(islice(entries, 1)), entries)

        return self._layer.around(Call("list", key), start)

    def names(self, key: str, prefix: str) -> Iterable[str]:
        return self._layer.around(Call("list", key), lambda: self.inner.names(key, prefix))

    def delete(self, key: str, recursive: bool) -> None:
        self._layer.around(Call("delete", key), lambda: self.inner.delete(key, recursive))

    def create_dir(self, key: str) -> None:
        self._layer.around(Call("create_dir", key), lambda: self.inner.create_dir(key))

    def copy(self, source: str, target: str) -> None:
        self._layer.around(Call("copy", source), lambda: self.inner.copy(source, target))

    def rename(self, source: str, target: str) -> None:
        self._layer.around(Call("rename", source), lambda: self.inner.rename(source, target))

    def reader(self, key: str) -> Reader:
        inner = self._layer.around(Call("open", key), lambda: self.inner.reader(key))
        return _Reader(inner, self._layer, key)

    def open_or_read(
        self, key: str, offset: int, size: int | None, most_bytes: int
    ) -> Reader | Bytes:
        found = self._layer.around(
            Call("open", key), lambda: self.inner.open_or_read(key, offset, size, most_bytes)
        )
        if isinstance(found, Reader):
            return _Reader(found, self._layer, key)
        self._show_read(key, len(found))
        return found

    def read_short(
        self, keys: Sequence[str], most_bytes: int, workers: int
    ) -> Sequence[Bytes | None]:
        """What the layer refuses is left to a read of its own, whose error names the path."""
        found: Sequence[Bytes | None] = [None] * len(keys)
        with suppress(OSError):
            found = self._layer.around(
                Call("read_many", keys[0]), lambda: self.inner.read_short(keys, most_bytes, workers)
            )
        return [self._admit(key, data) for key, data in zip(keys, found, strict=True)]

    def _admit(self, key: str, data: Bytes | None) -> Bytes | None:
        if data is not None:
            with suppress(OSError):
                self._layer.around(Call("open", key), _done)
                self._show_read(key, len(data))
                return data
        return None

    def _show_read(self, key: str, nbytes: int) -> None:
        """Let the layer count or refuse the bytes that came with the call before."""
        if nbytes:
            self._layer.around(Call("read", key, nbytes), _done)
        self._layer.around(Call("verify", key), _done)

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        def create() -> Writer:
            return self.inner.writer(
                key, if_not_exists=if_not_exists, durable=durable, nbytes=nbytes
            )

        return _Writer(self._layer.around(Call("create", key), create), self._layer, key)

    def appender(self, key: str) -> tuple[Writer, int]:
        inner, size = self._layer.around(Call("create", key), lambda: self.inner.appender(key))
        return _Writer(inner, self._layer, key), size


def _done() -> None:
    """The `proceed` of a step that an earlier call has taken already."""


class ForwardingReader(Reader):
    """A reader that passes every call on to another."""

    def __init__(self, inner: Reader) -> None:
        self.size = inner.size
        self.inner = inner

    def locate(self, request: Request) -> Plans:
        return self.inner.locate(request)

    def plans(self, request: Request) -> Plans:
        return self.inner.plans(request)

    def prefetch(self, request: Request) -> Plans:
        return self.inner.prefetch(request)

    def version_tag(self) -> str | None:
        return self.inner.version_tag()

    def version(self, keep: bool = False) -> Version:
        return self.inner.version(keep)

    def catch_up(self) -> None:
        self.inner.catch_up()
        self.size = self.inner.size

    def verify(self) -> None:
        self.inner.verify()

    def close(self) -> None:
        self.inner.close()


class _Reader(ForwardingReader):
    def __init__(self, inner: Reader, layer: Layer, key: str) -> None:
        super().__init__(inner)
        self._layer = layer
        self._key = key

    def plans(self, request: Request) -> Plans:
        return self._within_layer(self.inner.plans(request))

    def prefetch(self, request: Request) -> Plans:
        return self._within_layer(self.inner.prefetch(request))

    def verify(self) -> None:
        self._layer.around(Call("verify", self._key), self.inner.verify)

    def _within_layer(self, plans: Plans) -> Plans:
        with closing(plans):
            for plan in plans:
                yield plan.within(self._around_read)

    def _around_read(self, nbytes: int, read: Callable[[], None]) -> None:
        self._layer.around(Call("read", self._key, nbytes), read)


class _Writer(Writer):
    def __init__(self, inner: Writer, layer: Layer, key: str) -> None:
        self._inner = inner
        self._layer = layer
        self._key = key

    def plan(self, offset: int, nbytes: int, tuning: Tuning) -> Plan:
        plan = self._inner.plan(offset, nbytes, tuning)
        return plan.within(lambda n, write: self._layer.around(Call("write", self._key, n), write))

    def descriptor(self) -> int | None:
        return self._inner.descriptor()

    def divert(self, key: str) -> bool:
        if diverted := self._inner.divert(key):
            self._key = key
        return diverted

    def commit(self) -> None:
        self._layer.around(Call("commit", self._key), self._inner.commit)

    def close(self) -> None:
        self._inner.close()
