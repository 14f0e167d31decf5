"""Items on a GPU, taken to their places and made values: byte order, casts, fills and scaling."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gds_store.formats.arrays.selection import Axis
from gds_store.formats.chunks.gpu.lane import Lane
from gds_store.memory.dtypes import DType

_FRACTION_BITS = {2: 10, 4: 23, 8: 52}


class Scaling(Protocol):
    """What the kernel needs of CF's `Decoding`."""

    @property
    def packed(self) -> DType: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def missing(self) -> list[Any]: ...
    @property
    def scale(self) -> Any: ...
    @property
    def offset(self) -> Any: ...


class Conversion(NamedTuple):
    """The way from a stored item to a value. An item is `words` numbers, as a complex one is two.

    Attributes:
        plan: The kernel's `Plan`, but for its last member.
    """

    plan: bytes
    source_bytes: int
    target: DType
    words: int
    missing: list[float]


def conversion(stored: DType, scaling: Scaling | None = None) -> Conversion | None:
    """None if the kernel lacks it. Without `scaling`, only the byte order changes."""
    source = target = stored.newbyteorder("=")
    missing, operands = [], [None, None]
    if scaling:
        source, target, missing = scaling.packed, scaling.dtype, scaling.missing
        operands = [scaling.scale, scaling.offset]
    word_bytes = stored.itemsize
    if source == target and not missing and all(operand is None for operand in operands):
        word_bytes = math.gcd(word_bytes // (2 if stored.kind == "c" else 1), 8)
        if not stored.isnative and (stored.kind not in "iufc" or stored.char in "gG"):
            return None
        types = [np.dtype(f"u{word_bytes}")] * 2
    elif target.kind in "fb":
        types = [source, target]
    else:
        return None
    wides = [target if o is None else np.promote_types(target, o.dtype) for o in operands]
    if any(dtype.kind not in "biuf" or dtype.itemsize > 8 for dtype in (*types, *wides) if scaling):
        return None

    plan = b"".join(map(_type, types)) + struct.pack("2q", not stored.isnative, len(missing))
    for operand, wide in zip(operands, wides, strict=True):
        plan += bytes(32) if operand is None else _type(wide) + struct.pack("d", wide.type(operand))
    words = stored.itemsize // word_bytes
    return Conversion(plan, word_bytes, target, words, [float(value) for value in missing])


def _type(dtype: DType) -> bytes:
    return struct.pack("3q", ord(dtype.kind), dtype.itemsize, _FRACTION_BITS.get(dtype.itemsize, 0))


class Move(NamedTuple):
    """Items from one address to another, along axes of the same lengths.

    Attributes:
        source: 0 if they all get the fill value.
    """

    source: int
    source_axes: Sequence[Axis]
    target: int
    target_axes: Sequence[Axis]


def place(lane: Lane, how: Conversion, moves: Sequence[Move], fill: bytes = b"") -> None:
    """All moves have one number of axes. `fill` is a stored item."""
    if not moves:
        return
    last = how.words, how.source_bytes, how.target.itemsize // how.words, -1
    axes: list[tuple[int, int, int, int]] = []
    listed, rows = [np.zeros((0, 2), np.int64)], 0
    for move in moves:
        for source, target in zip(move.source_axes, move.target_axes, strict=True):
            if source.table is None and target.table is None:
                axes.append((source.length, source.step, target.step, -1))
            else:
                axes.append((source.length, 0, 0, rows))
                listed.append(np.column_stack([source.offsets(), target.offsets()]))
                rows += source.length
        axes.append(last)
    table = np.array(axes, np.int64).reshape(len(moves), -1, 4)
    addresses, _ = lane.upload(
        np.frombuffer(how.plan + struct.pack("q", table.shape[1]), np.uint8),
        np.array([(move.source, move.target) for move in moves], np.int64),
        table,
        np.concatenate(listed, dtype=np.int64),
        np.array(how.missing, np.float64),
        np.frombuffer(fill, np.uint8),
    )
    lane.launch("items.place", len(moves), int(table[..., 0].prod(axis=1).max()), *addresses)
