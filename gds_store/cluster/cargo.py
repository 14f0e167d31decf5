"""What passes between a client and a node, and how Dask's serializers take it apart."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
from distributed.protocol import cuda_deserialize, cuda_serialize, dask_deserialize, dask_serialize

from gds_store.flow.offload.batch import empty
from gds_store.memory import cuda, dtypes
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import Layout, layout_of
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy

Frames = tuple[dict[str, Any], list[Any]]


class Cargo:
    """A pickle, and contiguous NumPy or CuPy arrays on which no stream is working.

    Dask's own serializer for CuPy would need CuPy, and Numba or RMM, at both ends. And since Dask
    logs the messages that it fails on, the pickle, which may hold secrets, is kept out of sight.

    Attributes:
        direct: The receiver has a GPU, so a transport that can may leave arrays in device memory.
            Otherwise they arrive as NumPy's.
    """

    __slots__ = ("arrays", "direct", "pickled")

    def __init__(self, pickled: bytes, arrays: Sequence[Array] = ()) -> None:
        self.pickled, self.arrays, self.direct = pickled, arrays, False

    @classmethod
    def of(cls, value: object = None, arrays: Sequence[Array] = ()) -> Cargo:
        return cls(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), arrays)

    @property
    def value(self) -> Any:
        return pickle.loads(self.pickled)

    def __sizeof__(self) -> int:
        # By this Dask decides to serialize off its event loop, which only a download calls for.
        return sum(array.nbytes for array in self.arrays if not isinstance(array, np.ndarray))


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def on_host(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return array
    copy(borrow(array, writable=False), borrow(out := empty(layout_of(array)), writable=True))
    return out


def _frames(cargo: Cargo, arrays: Sequence[Array]) -> Frames:
    layouts = [(dtypes.to_text(array.dtype), array.shape) for array in arrays]
    frames = [flat.data if isinstance(flat, np.ndarray) else flat for flat in map(as_bytes, arrays)]
    return {"layouts": layouts}, [cargo.pickled, *frames]


def _by_host(cargo: Cargo) -> Frames:
    return _frames(cargo, [on_host(array) for array in cargo.arrays])


def _by_device(cargo: Cargo) -> Frames:
    if not cargo.direct:
        raise NotImplementedError  # Dask goes on to its next serializer.
    return _frames(cargo, cargo.arrays)


def _assemble(header: dict[str, Any], frames: list[Any]) -> Cargo:
    layouts = [Layout(dtypes.from_text(text), tuple(shape)) for text, shape in header["layouts"]]
    return Cargo(frames[0], [*map(_array, frames[1:], layouts)])


def _array(frame: Any, layout: Layout) -> Array:
    if not layout.nbytes:
        return empty(layout)
    if hasattr(frame, "__cuda_array_interface__"):
        return cuda.load().cupy.asarray(frame).view(layout.dtype).reshape(layout.shape)
    # Small frames share one buffer, at any offset.
    return np.require(np.ndarray(layout.shape, layout.dtype, frame), requirements=("A", "W"))


dask_serialize.register(Cargo, _by_host)
cuda_serialize.register(Cargo, _by_device)
dask_deserialize.register(Cargo, _assemble)
cuda_deserialize.register(Cargo, _assemble)


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a node: where it was raised there."""


def pack_error(error: Exception) -> Cargo:
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:  # It may hold anything.
        pickled = b""
    summary = f"{type(error).__name__}: {error}"
    text = "".join(traceback.format_exception(error))
    return Cargo.of((pickled, summary, isinstance(error, MemoryError), text))


def unpack_error(cargo: Cargo, node: str) -> Exception:
    """The same exception, or one with its words if it cannot be rebuilt here."""
    pickled, summary, out_of_memory, text = cargo.value
    try:
        error: Exception = pickle.loads(pickled)
    except Exception:
        error = MemoryError(summary) if out_of_memory else RuntimeError(summary)
    error.__cause__ = RemoteTraceback(f"on the node {node}\n{text.rstrip()}")
    return error
