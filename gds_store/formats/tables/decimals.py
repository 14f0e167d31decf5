"""Decimals as float64, and back. A float stands for the shortest decimal that gives it.

pyarrow's own cast to floats is often one bit off, so that 0.07 would not equal 0.07. Its casts to
and from text are exact, but slow, and so serve only for long numbers.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from gds_store.formats.tables.forms import nulls_of

_SAFE_DIGITS = 15  # A float64 tells any two numbers of so many digits apart.
_EXACT_POWERS = range(23)  # of ten, in a float64


def to_floats(decimals: Any) -> Any:
    """A pyarrow array of float64, or None if that would lose a digit."""
    kind, nulls = decimals.type, nulls_of(decimals)
    if not len(decimals):
        return pa.array([], pa.float64())
    word, count = _words(kind)
    start = decimals.offset * kind.byte_width
    words = np.frombuffer(decimals.buffers()[1], word, len(decimals) * count, start)
    low = words[::count].astype(np.int64)
    is_short = (low > -(10**_SAFE_DIGITS)) & (low < 10**_SAFE_DIGITS)
    for dest in range(1, count):
        is_short &= words[dest::count] == low >> 63
    if kind.scale in _EXACT_POWERS and (is_short if nulls is None else is_short | nulls).all():
        return pa.array(low / float(10**kind.scale), mask=nulls)
    floats = decimals.cast(pa.string()).cast(pa.float64())
    try:
        return floats if _by_text(floats, kind).equals(decimals) else None
    except pa.ArrowInvalid:
        return None


def to_decimals(floats: np.ndarray[Any, Any], nulls: Any, kind: Any) -> Any:
    """Raises `ArrowInvalid` if one of them does not fit the type."""
    if nulls is not None:
        floats = np.where(nulls, 0, floats)
    if kind.scale in _EXACT_POWERS:
        unit, limit = float(10**kind.scale), 10 ** min(kind.precision, _SAFE_DIGITS)
        whole = np.rint(floats * unit)
        if ((np.abs(whole) < limit) & (whole / unit == floats)).all():
            word, count = _words(kind)
            words = np.empty((len(floats), count), word)
            words[:, 0] = whole
            words[:, 1:] = words[:, :1] >> 63
            bits = None if nulls is None else pa.array(~nulls).buffers()[1]
            return pa.Array.from_buffers(kind, len(floats), [bits, pa.py_buffer(words)])
    return _by_text(pa.array(floats, mask=nulls), kind)


def _words(kind: Any) -> tuple[str, int]:
    """The integers of which one decimal consists, the lowest first."""
    return ("i4", 1) if kind.byte_width == 4 else ("i8", kind.byte_width // 8)


def _by_text(floats: Any, kind: Any) -> Any:
    return floats.cast(pa.string()).cast(kind)
