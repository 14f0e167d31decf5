"""Selections: what an index, as NumPy understands it, picks from an array in a file."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gds_store.formats.headers import Stored
from gds_store.memory.allocators import NUMPY, brought
from gds_store.memory.arrays import contiguous
from gds_store.memory.borrow import is_instance
from gds_store.memory.dtypes import DType
from gds_store.ranges import Int64s


class Axis(NamedTuple):
    """Places in a file: `length` of them `step` bytes apart, or else at the offsets in `table`."""

    length: int
    step: int = 0
    table: Int64s | None = None

    def offsets(self) -> Int64s:
        return np.arange(self.length) * self.step if self.table is None else self.table

    def bounds(self) -> tuple[int, int]:
        if self.table is not None:
            return int(self.table.min()), int(self.table.max())
        last = (self.length - 1) * self.step
        return min(last, 0), max(last, 0)


class Selection(NamedTuple):
    """Items in C order. Each lies at `offset` plus one offset from every axis.

    The axes are those of `shape`, except that NumPy's index arrays together make one.
    """

    offset: int
    axes: tuple[Axis, ...]
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def items_in(self, data: Any) -> np.ndarray[Any, Any]:
        """The items, where the offsets are those in a buffer. Without a table it is a view."""
        offset, axes, dtype, _ = self
        picked = [i for i, axis in enumerate(axes) if axis.table is not None]
        items, index = strided_view(data, dtype, offset, axes, picked)
        return np.moveaxis(items[index], range(len(picked)), picked) if picked else items


def strided_view(
    data: Any, dtype: DType, offset: int, axes: Sequence[Axis], first: Sequence[int]
) -> tuple[np.ndarray[Any, Any], Any]:
    """A view of a buffer, and the index that picks from it the items at these offsets.

    The axes `first`, among which are all that have a table, come first in what that gives.
    """
    if first:
        axes = [*(axes[i] for i in first), *(a for i, a in enumerate(axes) if i not in first)]
    shape, strides = [axis.length for axis in axes], [axis.step for axis in axes]
    if not first or all(axis.table is None for axis in axes):
        return np.ndarray(shape, dtype, data, offset, strides), ...
    indices = []
    for i, axis in enumerate(axes[: len(first)]):
        low, high = axis.bounds()
        strides[i] = int(np.gcd.reduce(ahead := axis.offsets() - low)) or 1
        offset, shape[i] = offset + low, (high - low) // strides[i] + 1
        indices.append(ahead // strides[i])
    return np.ndarray(shape, dtype, data, offset, strides), np.ix_(*indices)


def offsets_of(offset: int, axes: Iterable[Axis]) -> Int64s:
    """Every sum of the offset and one place on each axis, in C order."""
    offsets = np.array([offset], np.int64)
    for axis in axes:
        offsets = np.add.outer(offsets, axis.offsets()).reshape(-1)
    return offsets


def strides_of(shape: Sequence[int], item_bytes: int) -> tuple[int, ...]:
    """In C order."""
    return tuple(math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape)))


def strides_in(stored: Stored) -> tuple[int, ...]:
    order = -1 if stored.fortran else 1
    return stored.strides or strides_of(stored.shape[::order], stored.dtype.itemsize)[::order]


def select(stored: Stored, index: Any) -> Selection:
    """Raises `IndexError` where NumPy would."""
    shape, strides = stored.shape, strides_in(stored)
    terms = [_term(term) for term in (index if isinstance(index, tuple) else (index,))]
    spare = len(shape) - sum(map(_width, terms))
    if spare < 0:
        raise IndexError(f"too many indices: the array has {len(shape)} axes")
    if (ellipses := sum(term is ... for term in terms)) > 1:
        raise IndexError("an index can only have a single ellipsis")

    offset, at = stored.offset, 0
    axes: list[Axis] = []
    tables: list[Int64s] = []
    picking: list[int] = []  # the terms that are integers or arrays
    table_place = 0
    for position, term in enumerate(terms if ellipses else [*terms, ...]):
        width = spare if term is ... else _width(term)
        if term is None:
            axes.append(Axis(1))
        elif term is ...:
            axes += map(Axis, shape[at : at + width], strides[at : at + width])
        elif isinstance(term, slice):
            chosen = range(shape[at])[term]
            offset += chosen.start * strides[at]
            axes.append(Axis(len(chosen), strides[at] * (chosen.step if len(chosen) > 1 else 1)))
        else:
            picking.append(position)
            table_place = len(axes)
            if isinstance(term, int):
                _check_bounds(term, term, at, shape[at])
                offset += term % shape[at] * strides[at]
            else:
                tables.append(_table(term, at, shape, strides))
        at += width

    result = [axis.length for axis in axes]
    if tables:
        try:
            table = functools.reduce(np.add, tables)
        except ValueError:
            shapes = ", ".join(str(table.shape) for table in tables)
            raise IndexError(f"index arrays of shapes {shapes} do not broadcast") from None
        if picking[-1] - picking[0] >= len(picking):  # Apart, their axes go first.
            table_place = 0
        axes.insert(table_place, Axis(table.size, table=table.reshape(-1)))
        result[table_place:table_place] = table.shape
    return Selection(offset, tuple(axes), stored.dtype, tuple(result))


def outer_terms(shape: tuple[int, ...], index: Any) -> list[int | slice | Int64s]:
    """A term for each axis. An array has one axis, and its indices count from the start."""
    terms = [_term(term) for term in (index if isinstance(index, tuple) else (index,))]
    ellipses = [i for i, term in enumerate(terms) if term is ...]
    at = ellipses[0] if ellipses else len(terms)
    terms[at : at + 1] = [slice(None)] * (len(shape) - len(terms) + bool(ellipses))
    if len(terms) != len(shape):
        raise IndexError(f"too many indices: the array has {len(shape)} axes")
    for axis, term in enumerate(terms):
        if term is None or term is ... or getattr(term, "ndim", 1) != 1:
            raise IndexError("oindex takes integers, slices, an ellipsis and arrays of one axis")
        if isinstance(term, np.ndarray):
            terms[axis] = _table(term, axis, shape, [1] * len(shape))
        elif isinstance(term, int):
            _check_bounds(term, term, axis, shape[axis])
    return terms


def _term(term: Any) -> Any:
    """None, an ellipsis, a slice, an int, or a NumPy array of integers or of booleans."""
    if term is None or term is ... or isinstance(term, slice) or type(term) is int:
        return term
    if is_instance(term, "cupy", "ndarray"):
        term = brought(NUMPY, contiguous(term))
    elif is_instance(term, "torch", "Tensor"):
        term = term.cpu().numpy()
    array = np.asarray(term)
    if not array.size and not isinstance(term, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind == "b" or (array.dtype.kind in "iu" and array.ndim):
        return array
    try:
        return operator.index(term)
    except TypeError:
        raise IndexError(
            "only integers, slices, an ellipsis, None and arrays of integers or booleans "
            f"are valid indices, not {type(term).__name__} of {array.dtype}"
        ) from None


def _width(term: Any) -> int:
    """How many of the array's axes it stands for."""
    if isinstance(term, np.ndarray) and term.dtype == bool:
        return term.ndim
    return 0 if term is None or term is ... else 1


def _table(array: Any, at: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """The offsets that an index array picks along the axes from `at` on."""
    if array.dtype != bool:
        if array.size:
            _check_bounds(int(array.min()), int(array.max()), at, shape[at])
        return np.mod(array.astype(np.int64), shape[at] or 1) * strides[at]
    if array.shape != (masked := shape[at : at + array.ndim]):
        raise IndexError(f"a mask of shape {array.shape} does not match axes of lengths {masked}")
    return np.argwhere(array) @ np.array(strides[at : at + array.ndim], np.int64)


def _check_bounds(least: int, most: int, axis: int, length: int) -> None:
    if least < -length or most >= length:
        index = most if most >= length else least
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
