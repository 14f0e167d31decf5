"""A batch as cargo: its arrays, or the paths and ranges from which a node is to read them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from types import MethodType
from typing import Any

import cloudpickle

from gds_store.cluster.cargo import Cargo
from gds_store.flow.contract import Part
from gds_store.flow.offload.batch import STORAGE, Batch, Column, empty
from gds_store.layers.cached_service import caches_of
from gds_store.memory import allocators
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import device_of
from gds_store.services.contract import Service


class Unreadable(Exception):
    """A node could not read a part for itself, for the reason given."""


def pack(batch: Batch, *, by_reference: bool) -> Cargo:
    """With `by_reference` the batch must be portable. Otherwise its parts are read here."""
    if not by_reference:
        return Cargo.of([(None, c.layout) for c in batch.columns], [*map(_stacked, batch.columns)])
    _Pickler(pickled := io.BytesIO()).dump([(c.values, c.layout) for c in batch.columns])
    return Cargo(pickled.getvalue())


def unpack(cargo: Cargo, home: str, service_of: Callable[[bytes], Service]) -> Batch:
    """The batch on a node. `service_of` unpickles a service, or finds it from an earlier batch."""
    try:
        columns = _Unpickler(cargo.pickled, service_of).load()
    except Exception as error:  # A layer's module, say, may be missing here.
        raise Unreadable(_reason(error)) from error
    if not cargo.arrays:
        return Batch([Column([*map(_Far, parts)], form, STORAGE) for parts, form in columns], home)
    pairs = zip(cargo.arrays, columns, strict=True)
    return Batch([Column(array, form, device_of(array)) for array, (_, form) in pairs], home)


def load_service(pickled: bytes) -> Service:
    service: Service = pickle.loads(pickled)
    revalidate(service)
    return service


def revalidate(service: Service) -> None:
    """Have a node's own copy of a service ask for the version at each opening.

    Its caches do not see the client's writes, so a time to live would vouch for an old version.
    """
    for cache in caches_of(service):
        cache.shared.versions.ttl_seconds = None


def _stacked(column: Column) -> Array:
    if column.memory != STORAGE:
        if not isinstance(column.values, list):
            return column.values
        only = column.values[0]
        if len(column.values) == 1 and column.layout.shape and only.flags.c_contiguous:
            return only[None]
    if column.memory in ("cpu", STORAGE):
        out = empty(column.stacked)
    else:
        allocator = allocators.allocator(column.memory, None)
        out = allocator.finish(allocator.empty(column.stacked.nbytes)[0], *column.stacked)
    column.stack_into(out)
    return out


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sets services apart, so that a node keeps each one's connections and cache."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._services: dict[int, bytes] = {}

    def persistent_id(self, value: object) -> bytes | None:
        if not isinstance(value, Service):
            return None
        if id(value) not in self._services:
            self._services[id(value)] = cloudpickle.dumps(value)
        return self._services[id(value)]

    def reducer_override(self, value: object) -> Any:
        # A method goes by its name, as with pickle: its object may arrive as one of another class.
        if isinstance(value, MethodType):
            return value.__reduce__()
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, service_of: Callable[[bytes], Service]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._service_of = service_of

    def persistent_load(self, pickled: Any) -> Service:
        return self._service_of(pickled)


class _Far(Part):
    """Tells a failure to read from a failure of the kernel."""

    def __init__(self, part: Part) -> None:
        self.layout, self.label, self.portable = part.layout, part.label, part.portable
        self._part = part

    def read_into(self, out: Array) -> None:
        try:
            self._part.read_into(out)
        except MemoryError:
            raise
        except Exception as error:
            raise Unreadable(_reason(error)) from error


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
