"""The base of layers, and the service that shows a layer every call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from time import perf_counter
from typing import NamedTuple, TypeVar

from gds_store.errors import StorageFailure
from gds_store.memory.host import Bytes
from gds_store.services.contract import Entry, Metadata, Reader, Service, Writer
from gds_store.services.hooks import MISSING
from gds_store.services.metadata import Version
from gds_store.transfer.plans import Plan, Plans, Request, Tuning, amended

T = TypeVar("T")


class Call(NamedTuple):
    """One call to a service.

    Attributes:
        operation: "stat", "list", "delete", "create_dir", "copy" or "rename"; for a read, "open",
            "read" and "verify"; for a write, "create", "write" and "commit". More may come.
        path: The path, or the first of several.
        nbytes: How many bytes a "read" or a "write" moves. A large transfer may make many.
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
    """A service whose calls go through a layer.

    A batch of small objects is one call to the service, and a layer is promised the calls of each
    object. So under a layer they are read one by one, unless it can do without guarding them.

    Args:
        passes_batches: The layer refuses nothing, and adds nothing to a call that succeeds.
        record: Is told afterwards of each call that a batch stood for, and of its seconds.
    """

    def __init__(
        self,
        inner: Service,
        layer: Layer,
        *,
        passes_batches: bool = False,
        record: Callable[[Call, float], None] | None = None,
    ) -> None:
        self.remote = inner.remote
        self.inner = inner
        self._layer, self._passes_batches, self._record = layer, passes_batches, record

    def __repr__(self) -> str:
        return repr(self.inner)

    def _over(self, inner: Service) -> Service:
        return Layered(inner, self._layer, passes_batches=self._passes_batches, record=self._record)

    def growing(self) -> Service:
        return self._over(self.inner.growing())

    def files_only(self) -> Service:
        inner = self.inner.files_only()
        return self if inner is self.inner else self._over(inner)

    @property
    def is_snapshot(self) -> bool:
        return self.inner.is_snapshot

    def snapshot(self) -> Service:
        inner = self.inner.snapshot()
        return self if inner is self.inner else self._over(inner)

    def scoped(self, scope: str) -> Service:
        inner = self.inner.scoped(scope)
        return self if inner is self.inner else self._over(inner)

    def limited(self, attempts: int, timeout_seconds: float) -> Service:
        return self._over(self.inner.limited(attempts, timeout_seconds))

    def identity(self, key: str) -> str | None:
        return self.inner.identity(key)

    def credentials_tag(self) -> str | None:
        return self.inner.credentials_tag()

    def has_writer(self, key: str) -> bool:
        return self.inner.has_writer(key)

    def stat(self, key: str) -> Metadata:
        return self._layer.around(Call("stat", key), lambda: self.inner.stat(key))

    def stat_file(self, key: str) -> Metadata:
        return self._layer.around(Call("stat", key), lambda: self.inner.stat_file(key))

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        def start() -> Iterator[Entry]:
            entries = iter(self.inner.list(key, recursive))
            return chain(tuple(islice(entries, 1)), entries)

        return self._layer.around(Call("list", key), start)

    def names(self, key: str, prefix: str) -> Iterable[str]:
        return self._layer.around(Call("list", key), lambda: self.inner.names(key, prefix))

    def delete(self, key: str, recursive: bool) -> None:
        self._layer.around(Call("delete", key), lambda: self.inner.delete(key, recursive))

    def delete_file(self, key: str) -> None:
        self._layer.around(Call("delete", key), lambda: self.inner.delete_file(key))

    def delete_dir(self, key: str) -> None:
        self._layer.around(Call("delete", key), lambda: self.inner.delete_dir(key))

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
        for call in _after_open(key, found):  # The layer may still count or refuse the bytes.
            self._layer.around(call, lambda: None)
        return found

    def presumed_reader(self, key: str, offset: int, size: int) -> Reader | None:
        if (inner := self.inner.presumed_reader(key, offset, size)) is None:
            return None
        return _Reader(self._layer.around(Call("open", key), lambda: inner), self._layer, key)

    def read_short(
        self, keys: Sequence[str], most_bytes: int, workers: int
    ) -> Sequence[Bytes | None]:
        if not self._passes_batches:
            return [None] * len(keys)
        started = perf_counter()
        found = self.inner.read_short(keys, most_bytes, workers)
        if self._record:
            # The layer has to see the failure, which the object's own read shows it.
            found = [None if data is MISSING else data for data in found]
            seconds_each = (perf_counter() - started) / len(keys)
            for key, data in zip(keys, found, strict=True):
                if data is not None:
                    self._record(Call("open", key), seconds_each)
                    for call in _after_open(key, data):
                        self._record(call, 0.0)
        return found

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        def create() -> Writer:
            return self.inner.writer(
                key, if_not_exists=if_not_exists, durable=durable, nbytes=nbytes
            )

        return _Writer(self._layer.around(Call("create", key), create), self._layer, key)

    def appender(self, key: str) -> tuple[Writer, int]:
        inner, size = self._layer.around(Call("create", key), lambda: self.inner.appender(key))
        return _Writer(inner, self._layer, key), size


def _after_open(key: str, data: Bytes) -> Iterator[Call]:
    """The other calls of a read whose bytes came with "open"."""
    if len(data):
        yield Call("read", key, len(data))
    yield Call("verify", key)


class ForwardingReader(Reader):
    """A reader that passes every call on to another, and amends each of its plans."""

    def __init__(self, inner: Reader, amend: Callable[[Plan], Plan]) -> None:
        self.size = inner.size
        self.inner = inner
        self._amend = amend

    def locate(self, request: Request) -> Plans:
        return amended(self.inner.locate(request), self._amend)

    def plans(self, request: Request) -> Plans:
        return amended(self.inner.plans(request), self._amend)

    def prefetch(self, request: Request) -> Plans:
        return amended(self.inner.prefetch(request), self._amend)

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
        around = partial(_read_within, layer, key)
        super().__init__(inner, lambda plan: plan.within(around))
        self._layer = layer
        self._key = key

    def verify(self) -> None:
        self._layer.around(Call("verify", self._key), self.inner.verify)


def _read_within(layer: Layer, key: str, nbytes: int, read: Callable[[], None]) -> None:
    """A read that was skipped, or whose error was swallowed, would leave a cache wrong for good."""
    filled = False

    def proceed() -> None:
        nonlocal filled
        filled = False
        read()
        filled = True

    layer.around(Call("read", key, nbytes), proceed)
    if not filled:
        raise StorageFailure(f"the layer {type(layer).__name__} returned without the read's bytes")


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

    def etag(self) -> str | None:
        return self._inner.etag()

    def divert(self, key: str) -> bool:
        if diverted := self._inner.divert(key):
            self._key = key
        return diverted

    def commit(self) -> None:
        self._layer.around(Call("commit", self._key), self._inner.commit)

    def close(self) -> None:
        self._inner.close()
