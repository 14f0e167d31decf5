"""The description of a cached array, and its stored form."""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gds_store.memory import dtypes
from gds_store.memory.allocators import NUMPY
from gds_store.memory.arrays import Layout, device_of, framework_of, layout_of
from gds_store.memory.borrow import is_instance
from gds_store.memory.regions import Memory
from gds_store.memory.rows import Row
from gds_store.runtime.process import Process

BYTE = np.dtype(np.uint8)

# The index of a GPU means nothing to another process.
_PROCESS = os.urandom(8).hex()


class Description(NamedTuple):
    """An array's layout, framework and device, as they were when it was put."""

    layout: Layout
    framework: str | None
    device: str


def describe(array: object) -> Description:
    """Raises `TypeError` for what is no array of plain bytes."""
    if type(array) is np.ndarray:
        return _description(array.dtype, array.shape, None, "cpu")
    if isinstance(array, Memory | Row):
        device = f"cuda:{array.gpu.index}" if array.gpu else "cpu"
        return _description(BYTE, (array.nbytes,), None, device)
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; put its data and its mask apart")
    return _description(*layout_of(array), framework_of(array), device_of(array))


def describe_pieces(pieces: Sequence[object]) -> Description:
    """Of the array that has these pieces along its first axis, and lies where the first does."""
    if not pieces:
        raise ValueError("an empty list is not an array")
    first, *others = described = [describe(piece) for piece in pieces]
    dtype, shape = first.layout
    for other in others:
        if other.layout.dtype != dtype or other.layout.shape[1:] != shape[1:]:
            both = f"{format_layout(first.layout)} and {format_layout(other.layout)}"
            raise ValueError(f"the pieces {both} do not join along their first axis")
    length = sum(math.prod(one.layout.shape[:1]) for one in described)
    return _description(dtype, (length, *shape[1:]), first.framework, first.device)


def format_layout(layout: Layout) -> str:
    return f"{layout.dtype}{list(layout.shape)}"


def encode(description: Description) -> bytes:
    (dtype, shape), framework, device = description
    process = "" if device == "cpu" else _process()
    return json.dumps([dtypes.to_text(dtype), shape, framework, device, process]).encode()


def decode(text: bytes) -> Description | None:
    """None if it is damaged."""
    return _decode(text, _process())


@functools.lru_cache(maxsize=256)
def _decode(text: bytes, reader: str) -> Description | None:
    try:
        dtype, shape, framework, device, writer = json.loads(text)
        layout = Layout(dtypes.from_text(dtype), tuple(shape))
    except (SyntaxError, TypeError, ValueError):
        return None
    return Description(layout, framework, device if device == "cpu" or writer == reader else "auto")


@functools.lru_cache(maxsize=256)
def _description(
    dtype: dtypes.DType, shape: tuple[int, ...], framework: str | None, device: str
) -> Description:
    dtypes.to_text(NUMPY.dtype(dtype))
    return Description(Layout(dtype, shape), framework, device)


def _process() -> str:
    return f"{_PROCESS}-{Process().pid}"
