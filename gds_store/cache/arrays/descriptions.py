"""The description of a cached array, and its layout in a file of the disk tier."""

from __future__ import annotations

import hashlib
import json
import os
from typing import NamedTuple, cast

from gds_store import core
from gds_store.cache.tiers.memory import Key
from gds_store.memory import dtypes
from gds_store.memory.allocators import NUMPY
from gds_store.memory.arrays import Layout, device_of, framework_of, layout_of
from gds_store.memory.borrow import is_instance
from gds_store.runtime.process import Process

_LENGTH_BYTES = 4
_LONGEST_KEY = 64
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
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; put its data and its mask apart")
    layout = layout_of(array)
    dtypes.to_text(NUMPY.dtype(layout.dtype))
    return Description(layout, framework_of(array), device_of(array))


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


def memory_key(key: str) -> Key:
    """The key in the memory tiers. A long one is hashed, as no budget counts its memory."""
    if not isinstance(key, str):
        raise TypeError(f"a key must be a str, not {type(key).__name__}")
    return (key if len(key) <= _LONGEST_KEY else _digest(key),)


def disk_name(key: Key) -> str:
    (short,) = key
    return "t" + (short if isinstance(short, bytes) else _digest(cast(str, short))).hex()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()[:20]


def _process() -> str:
    return f"{_PROCESS}-{Process().pid}"
