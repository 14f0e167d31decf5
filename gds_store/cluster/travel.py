"""Lets the CuPy chunks of a Dask array pass between workers, and reach a client without a GPU.

Each takes effect only where Dask would otherwise raise.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import re
from typing import Any, NoReturn

import numpy as np
from distributed.protocol import dask_serialize, register_serialization_family
from distributed.protocol.serialize import families

from gds_store.memory import cuda

# What CuPy's pickles call, with a NumPy array.
_UPLOAD = "cupy._core.core", "array"
_mentions_cupy = re.compile(re.escape(_UPLOAD[0].encode())).search


@functools.cache
def let_cupy_leave() -> None:
    """Without Numba or RMM, Dask fails to send CuPy's arrays, where it could pickle them."""

    def decline(array: object) -> NoReturn:
        raise NotImplementedError

    try:
        importlib.import_module("distributed.protocol.cupy")
    except ImportError:
        dask_serialize.register(cuda.load().cupy.ndarray, decline)


@functools.cache
def let_cupy_arrive() -> None:
    """If this process has no GPU, Dask gives it NumPy's arrays for CuPy's."""
    (to_pickle, from_pickle, _), (to_frames, from_frames, _) = families["pickle"], families["dask"]

    def unpickle(header: dict[str, Any], frames: list[Any]) -> Any:
        if _mentions_cupy(frames[0]) and _lacks_gpu():
            return _HostUnpickler(io.BytesIO(frames[0]), buffers=frames[1:]).load()
        return from_pickle(header, frames)

    def assemble(header: dict[str, Any], frames: list[Any]) -> Any:
        if header.get("type") == "cupy.ndarray" and _lacks_gpu():
            shape, dtype, strides = map(header["sub-header"].get, ("shape", "typestr", "strides"))
            return np.ndarray(shape, dtype, frames[0], strides=strides).copy("K")
        return from_frames(header, frames)

    register_serialization_family("pickle", to_pickle, unpickle)
    register_serialization_family("dask", to_frames, assemble)


def _lacks_gpu() -> bool:
    return not isinstance(cuda.probe(), cuda.Cuda)


class _HostUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return np.array if (module, name) == _UPLOAD else super().find_class(module, name)
