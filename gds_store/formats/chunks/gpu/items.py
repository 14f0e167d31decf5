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

_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}
_Type = tuple[int, int, int]


class Scaling(Protocol):
    """What the kernel needs of CF's `Decoding`."""

    @property
    def packed(self) -> DType: ...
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


def conversion(
    stored: DType, target: DType, scaling: Scaling | None = None, *, by_torch: bool = False
) -> Conversion | None:
    """None if the kernel lacks it. With `scaling`, the target is its dtype.

    Args:
        by_torch: Round as PyTorch does, which takes a double to 16 bits by way of 32.
    """
    source = scaling.packed if scaling else stored.newbyteorder("=")
    missing, operands = (
        (scaling.missing, [scaling.scale, scaling.offset]) if scaling else ([], [None] * 2)
    )
    computes = bool(missing) or any(operand is not None for operand in operands)
    words = 2 if source.kind == target.kind == "c" else 1
    of, to = (_type(np.dtype(f"f{t.itemsize // 2}") if words == 2 else t) for t in (source, target))
    if source == target and not computes and not of:
        if not stored.isnative:
            return None
        word_bytes = math.gcd(stored.itemsize, 8)
        of = to = ord("u"), word_bytes, 0
        words = stored.itemsize // word_bytes
    if not (of and to) or (of[2] and not to[2]) or (computes and target.kind != "f"):
        return None

    rounds_to_single = to[1] == 2 and (by_torch or target.name == "bfloat16") and not scaling
    plan = struct.pack("9q", *of, *to, not stored.isnative, rounds_to_single, len(missing))
    for operand in operands:
        wide = None if operand is None else np.promote_types(target, operand.dtype)
        if wide is None:
            plan += bytes(32)
        elif kind := _type(wide):
            plan += struct.pack("3qd", *kind, wide.type(operand))
        else:
            return None
    return Conversion(plan, of[1], target, words, [float(value) for value in missing])


def _type(dtype: DType) -> _Type | None:
    if dtype.name in _FRACTION_BITS:
        return ord("f"), dtype.itemsize, _FRACTION_BITS[dtype.name]
    return (ord(dtype.kind), dtype.itemsize, 0) if dtype.kind in "biu" else None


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
    """All moves have one number of axes. `fill` is a stored item.

    Raises:
        ValueError: An integer does not fit in the target's dtype.
    """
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
    addresses, misfits = lane.upload(
        np.frombuffer(how.plan + struct.pack("q", table.shape[1]), np.uint8),
        np.array([(move.source, move.target) for move in moves], np.int64),
        table,
        np.concatenate(listed, dtype=np.int64),
        np.array(how.missing, np.float64),
        np.frombuffer(fill, np.uint8),
        np.zeros(1, np.int64),
    )
    lane.launch("items.place", len(moves), int(table[..., 0].prod(axis=1).max()), *addresses)
    if lane.download(misfits)[0]:
        raise ValueError(f"the file has values that do not fit in {how.target}")
