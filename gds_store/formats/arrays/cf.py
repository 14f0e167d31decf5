"""CF's packed and missing values, decoded as xarray does, on the device that they are read to."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from gds_store.errors import Unsupported
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.index import Picks
from gds_store.formats.arrays.pieces import (
    Pieces,
    Refile,
    chunks_of,
    is_encoded,
    reads_of,
    undecoded,
)
from gds_store.formats.arrays.read import Read, carry_out
from gds_store.formats.arrays.selection import Axis, strides_of
from gds_store.formats.chunks.gpu.items import Move, conversion, place
from gds_store.formats.chunks.gpu.lane import on_lane
from gds_store.formats.headers import Stored, checked_shape
from gds_store.memory.allocators import allocator
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import HostRegion

# "dtype" is how xarray marks the bytes that stand for booleans.
ATTRIBUTES = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "dtype"


class Decoding(NamedTuple):
    """The steps from stored items to values.

    Attributes:
        packed: What the stored bytes are taken for, whose sign may not be the file's.
        dtype: Of the values.
        missing: The values that become NaN, before they are scaled.
    """

    packed: np.dtype[Any]
    dtype: np.dtype[Any]
    missing: list[Any]
    scale: Any
    offset: Any

    def apply(self, xp: Any, values: Any) -> None:
        """Decode in place items that have been cast to `dtype`. `xp` is NumPy or CuPy."""
        nan = complex(math.nan, math.nan) if self.dtype.kind == "c" else math.nan
        for missing in self.missing:
            xp.copyto(values, self.dtype.type(nan), where=values == missing)
        for step, operand in (xp.multiply, self.scale), (xp.add, self.offset):
            if operand is not None:
                # Spelt out, as CuPy and NumPy have not always promoted scalars alike.
                wide = np.promote_types(self.dtype, operand.dtype)
                step(values, wide.type(operand), out=values, dtype=wide)


def decoding_of(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> Decoding | None:
    """None if the attributes change nothing. Their values are arrays, or `str` for text."""
    if stored.kind not in "iufc":
        return None
    stored = packed = stored.newbyteorder("=")
    scale, offset = (_factor(attributes, name) for name in ("scale_factor", "add_offset"))
    fill, others = (_fills(attributes.get(name, [])) for name in ("_FillValue", "missing_value"))
    flag = attributes.get("_Unsigned")
    if isinstance(flag, str) and (stored.kind, flag) in (("i", "true"), ("u", "false")):
        packed = np.dtype(f"{'u' if flag == 'true' else 'i'}{stored.itemsize}")
        others = [value for value in others if value not in fill]
        fill = [v if isinstance(v, str) else v.astype(stored).view(packed).item() for v in fill]
    fills, is_scaled = fill + others, scale is not None or offset is not None

    has_nan_fill = stored.kind in "fc" and {"_FillValue", "missing_value"} & attributes.keys()
    if is_scaled and (fills or not has_nan_fill) and stored.kind != "c":
        dtype = _scaled_dtype(packed, scale, offset)
    else:
        dtype = packed
    if fills and dtype.kind in "iu":
        dtype = np.dtype("f4" if dtype.itemsize <= 2 and not is_scaled else "f8")
    if dtype == "i1" and not is_scaled and str(attributes.get("dtype")) == "bool":
        dtype = np.dtype(bool)
    with np.errstate(over="ignore"):
        missing = [dtype.type(v) for v in fills if not isinstance(v, str) and dtype.type(v) == v]
    if dtype == stored and not (missing or is_scaled):
        return None
    # NumPy rounds Python's numbers, as JSON gives them, to the array's dtype before it uses them.
    if dtype.kind in "fc" and type(attributes.get("scale_factor")) in (int, float):
        scale = dtype.type(scale)
    if dtype.kind in "fc" and type(attributes.get("add_offset")) in (int, float):
        offset = dtype.type(offset)
    return Decoding(packed, dtype, missing, scale, offset)


def applied(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> list[str]:
    """Those that the values have been through, and that no longer describe them."""
    if stored.kind not in "iufc":
        return []
    return [name for name, value in attributes.items() if name != "dtype" or str(value) == "bool"]


def _factor(attributes: Mapping[str, Any], name: str) -> Any:
    if name not in attributes:
        return None
    if (value := np.ravel(attributes[name])).size != 1 or value.dtype.kind not in "iuf":
        cause = f"its {name} is {attributes[name]!r}, which is not one number"
        raise Unsupported(cause, fix="Pass mask_and_scale=False for the stored values.")
    return value[0]


def _fills(attribute: Any) -> list[Any]:
    """Text equals no item, but like a number it makes floats of integers."""
    if (values := np.ravel(attribute)).dtype.kind not in "iufc":
        return [str(attribute)]
    return list(values[~np.isnan(values)])


def _scaled_dtype(packed: np.dtype[Any], scale: Any, offset: Any) -> np.dtype[Any]:
    if offset is None:
        return scale.dtype  # type: ignore[no-any-return]
    is_single = scale is not None and scale.dtype == offset.dtype == "f4"
    return np.dtype("f4" if is_single and packed not in ("i4", "u4") else "f8")


class Decoded(Pieces):
    """An array whose stored items go to the device as they are, and become values there."""

    def __init__(self, source: ArrayEntry | Pieces, decoding: Decoding) -> None:
        self._source, self._decoding, self.file = source, decoding, source.file
        shape = checked_shape(source.stored.shape, decoding.dtype.itemsize)
        self.stored, self.chunks = Stored(0, decoding.dtype, shape), chunks_of(source)

    @property
    def is_encoded(self) -> bool:
        return is_encoded(self._source)

    def undecoded(self) -> tuple[float, str]:
        return undecoded(self._source)

    def refiled(self, change: Refile) -> Self:
        return type(self)(self._source.refiled(change), self._decoding)

    def reads(self, picks: Picks, dest: Destination) -> list[Read]:
        if isinstance(source := self._source, Pieces) and source.fill_scaled(
            picks, dest, self._decoding
        ):
            return []
        decoding, lengths = self._decoding, picks.lengths
        memory, stored = borrow(dest.flat, writable=True), self._source.stored.dtype
        region, stored = memory.regions[0], stored.newbyteorder("=")
        gpu = None if isinstance(region, HostRegion) else region.gpu
        packed = None
        if stored == decoding.packed == decoding.dtype:
            carry_out(reads_of(self._source, picks, dest))
        else:
            device = f"cuda:{gpu.index}" if gpu else "cpu"
            flat, _ = allocator(device, None).empty(math.prod(lengths) * stored.itemsize)
            carry_out(reads_of(self._source, picks, Destination(flat, stored)))
            packed = flat.view(decoding.packed).reshape(lengths)
        memory.wait()
        view: Any = region.views[0]
        if gpu is None:
            values = np.ndarray(lengths, dest.dtype, view, dest.start, dest.strides)
            self._decode(np, packed, values)
            return []
        if how := conversion(stored, decoding):
            strides = dest.strides or strides_of(lengths, dest.dtype.itemsize)
            target, axes = view.address + dest.start, [*map(Axis, lengths, strides)]
            move = Move(target, axes, target, axes)
            if packed is not None:
                move = Move(packed.data.ptr, [*map(Axis, lengths, packed.strides)], target, axes)
            on_lane(gpu, lambda lane: place(lane, how, [move]))
            return []
        # Complex numbers, and integers that are scaled to integers.
        cupy = gpu.cuda.cupy
        with gpu.current():
            pointer = cupy.asarray(view).data + dest.start
            self._decode(cupy, packed, cupy.ndarray(lengths, dest.dtype, pointer, dest.strides))
            cupy.cuda.get_current_stream().synchronize()
        return []

    def _decode(self, xp: Any, packed: Any, values: Any) -> None:
        if packed is not None:
            xp.copyto(values, packed, casting="unsafe")
        self._decoding.apply(xp, values)
