"""The description of a cached array, and its layout in a file of the disk tier."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from gds_store import core
from gds_store.cache.tiers.memory import Key
from gds_store.memory import dtypes
from gds_store.memory.allocators import NUMPY
from gds_store.memory.arrays import Layout, device_of, framework_of, layout_of
from gds_store.memory.borrow import is_instance
from gds_store.memory.regions import Memory
from gds_store.runtime.process import Process

_LENGTH_BYTES = 4
_NONCE_BYTES = 16

# The index of a GPU means nothing to another process.
_PROCESS = os.urandom(8).hex()


class Description(NamedTuple):
    """An array's layout, framework and device, as they were when it was put."""

    layout: Layout
    framework: str | None
    device: str

    def trailer(self) -> memoryview:
        """The stored form. It follows the array's bytes, so that those begin on a page."""
        dtype, shape = self.layout
        fields = [dtypes.to_text(dtype), shape, self.framework, self.device, _process()]
        text = json.dumps(fields).encode()
        return memoryview(text + len(text).to_bytes(_LENGTH_BYTES, "little"))


def describe(array: object) -> Description:
    """Raises `TypeError` for what is no array of plain bytes."""
    if isinstance(array, Memory):
        device = f"cuda:{array.gpu.index}" if array.gpu else "cpu"
        return Description(Layout(np.dtype(np.uint8), (array.nbytes,)), None, device)
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; put its data and its mask apart")
    layout = layout_of(array)
    dtypes.to_text(NUMPY.dtype(layout.dtype))
    return Description(layout, framework_of(array), device_of(array))


def describe_pieces(pieces: Sequence[object]) -> Description:
    """Of the array that has these pieces along its first axis."""
    if not pieces:
        raise ValueError("an empty list is not an array")
    first, *others = described = [describe(piece) for piece in pieces]
    dtype, shape = first.layout
    for other in others:
        if other.layout.dtype != dtype or other.layout.shape[1:] != shape[1:]:
            raise ValueError(f"the pieces {first.layout} and {other.layout} do not join")
    length = sum(math.prod(one.layout.shape[:1]) for one in described)
    return first._replace(layout=Layout(dtype, (length, *shape[1:])))


def read_description(file: core.File) -> Description | None:
    """The description at the end of a file, or None if it is damaged."""
    fd, end = file.fd, file.size - _LENGTH_BYTES
    try:
        start = end - int.from_bytes(os.pread(fd, _LENGTH_BYTES, end), "little")
        dtype, shape, framework, device, process = json.loads(os.pread(fd, end - start, start))
        layout = Layout(dtypes.from_text(dtype), tuple(shape))
    except (OSError, SyntaxError, TypeError, ValueError):
        return None
    if device != "cpu" and process != _process():
        device = "auto"
    return Description(layout, framework, device) if layout.nbytes == start else None


def stand_in() -> memoryview:
    """The file of an array that only its writer's memory holds. No two are alike."""
    return memoryview(os.urandom(_NONCE_BYTES) + bytes(_LENGTH_BYTES))


def is_stand_in(file: core.File) -> bool:
    return file.size == _NONCE_BYTES + _LENGTH_BYTES  # Any description is longer.


def memory_key(key: str | bytes) -> Key:
    if not isinstance(key, str | bytes):
        raise TypeError(f"a key must be a str or bytes, not {type(key).__name__}")
    return (key,)


def disk_name(key: Key) -> str:
    (given,) = cast(tuple[str | bytes], key)
    text = b"\xff" + given if isinstance(given, bytes) else given.encode(errors="surrogatepass")
    return "t" + hashlib.sha256(text).hexdigest()[:40]


def _process() -> str:
    return f"{_PROCESS}-{Process().pid}"
