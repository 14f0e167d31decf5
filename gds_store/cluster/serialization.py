"""The messages between a client and a node: values, errors and batches, as arrays of bytes.

Dask counts, spills and sends such arrays without a copy, and never logs what they hold.
"""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from gds_store.flow.contract import UnreadPart
from gds_store.flow.offload.batch import STORAGE, Batch, Column, empty
from gds_store.flow.offload.mappings import keyed, keys_of
from gds_store.memory import host
from gds_store.memory.allocators import NUMPY, Array, brought
from gds_store.memory.borrow import is_instance
from gds_store.services.contract import Service

Frames: TypeAlias = tuple[host.Bytes, ...]


class StaleRequest(Exception):
    """The error for a request that names a kernel or a token which the node does not know."""


class Unreadable(Exception):
    """The error for a stored array that a node could not read for itself."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a node: where it was raised there."""


def pack(value: object) -> Frames:
    """Serialize a value. Its arrays must be contiguous, and arrive as NumPy's.

    Large ones are not copied here.
    """
    large: list[Any] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < host.SMALL_BYTES:
            return True
        large.append(buffer)
        return False

    head = io.BytesIO()
    _Packer(head, 5, buffer_callback=stays_inline).dump(value)
    large.insert(0, head.getbuffer())
    return tuple(np.frombuffer(frame, np.uint8) for frame in large)


def unpack(frames: Frames) -> Any:
    return pickle.loads(frames[0].data, buffers=frames[1:])


def answer(function: Callable[..., object], request: Frames) -> Frames:
    """Call a function on a node, and pack its result or its error.

    Dask would log the arguments of a task that raises, or end the worker for it.
    """
    try:
        return pack((function(*unpack(request)), None))
    except BaseException as error:
        words = f"{type(error).__name__}: {error}"
        plain = MemoryError(words) if isinstance(error, MemoryError) else RuntimeError(words)
        try:
            pickled = cloudpickle.dumps(error) if isinstance(error, Exception) else b""
        except Exception:  # It may hold anything.
            pickled = b""
        return pack((None, (pickled, plain, traceback.format_exc().rstrip())))


def result_of(reply: Frames, node: str) -> Any:
    """Raises the node's exception, or one with its words if that cannot be rebuilt here."""
    value, failure = unpack(reply)
    if failure is None:
        return value
    pickled, plain, where = failure
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = plain
    raise error from RemoteTraceback(f"on the node {node}\n{where}")


def arrays_of(batch: Batch) -> tuple[Array, ...]:
    """An array for each column. Parts are read here."""
    return keyed(batch.keys, map(_stacked, batch.columns))


def references_to(batch: Batch) -> bytes:
    """The paths and ranges from which a node is to read a portable batch."""
    pickled = io.BytesIO()
    _PartPickler(pickled).dump([(c.values, c.layout) for c in batch.columns])
    return pickled.getvalue()


def batch_of(sent: Sequence[Array] | bytes, service_of: Callable[[bytes], Service]) -> Batch:
    """The batch that a node was sent. `service_of` unpickles a service, or finds an earlier one."""
    if not isinstance(sent, bytes):
        return Batch(Batch.of(*sent).columns, keys=keys_of(sent))

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(service_of)

    try:
        columns = Unpickler(io.BytesIO(sent)).load()
    except Exception as error:  # A layer's module, say, may be missing here.
        raise Unreadable(f"{type(error).__name__}: {error}") from error
    return Batch([Column([*map(_on_node, parts)], form, STORAGE) for parts, form in columns])


class _Packer(pickle.Pickler):
    """A pickler that hands over the bytes of arrays as buffers."""

    def reducer_override(self, value: Any) -> Any:
        if is_instance(value, "cupy", "ndarray"):
            value = brought(NUMPY, value)
        if not isinstance(value, np.ndarray):
            return NotImplemented
        # NumPy itself would copy those of a dtype that buffers lack, such as bfloat16.
        data = pickle.PickleBuffer(value.reshape(-1).view(np.uint8))  # type: ignore[arg-type]
        return _array, (value.shape, value.dtype, data)


def _array(shape: tuple[int, ...], dtype: np.dtype[Any], data: Any) -> Array:
    array = np.ndarray(shape, dtype, data)
    return array if array.flags.behaved else array.copy()


def _stacked(column: Column) -> Array:
    if not isinstance(column.values, list):
        return column.values
    first, *others = column.values
    if not others and isinstance(first, np.ndarray) and first.flags.c_contiguous:
        return first[None]
    column.stack_into(out := empty(column.stacked))
    return out


class _PartPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that sets services apart, so that a node keeps each one's connections and cache."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._services: dict[int, bytes] = {}

    def persistent_id(self, value: object) -> bytes | None:
        if isinstance(value, Service) and id(value) not in self._services:
            self._services[id(value)] = cloudpickle.dumps(value)
        return self._services.get(id(value))

    def reducer_override(self, value: object) -> Any:
        # A method goes by its name, as with pickle: its object may arrive as one of another class.
        if isinstance(value, MethodType):
            return value.__reduce__()
        return super().reducer_override(value)


def _on_node(part: UnreadPart) -> UnreadPart:
    """The same part, but it raises `Unreadable`, which no kernel's error is taken for."""

    def read_into(out: Array) -> None:
        try:
            part.read_into(out)
        except MemoryError:
            raise
        except Exception as error:
            raise Unreadable(f"{type(error).__name__}: {error}") from error

    return replace(part, read_into=read_into)
