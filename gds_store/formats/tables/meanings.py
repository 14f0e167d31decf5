"""What an array's values mean beyond their dtype, and what an operation makes of that.

Operations go by their names in NumPy, CuPy and PyTorch.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gds_store.formats.tables.column import NAT
from gds_store.memory.allocators import Array

# Of these the results are some of the first operand's values, or of its members'.
SELECTIONS = {"__getitem__", "take", "repeat", "flip", "copy", "clone", "reshape", "ravel"}
SELECTIONS |= {"flatten", "concatenate", "concat", "cat", "stack", "hstack", "vstack"}
SELECTIONS |= {"get", "cpu"}
# These put some of another operand's values into the first.
ASSIGNMENTS = {"__setitem__", "copyto", "put", "putmask", "place"}
# These give numbers, whatever the dtype. The first are PyTorch's `astype`.
NUMBERS = {"long", "int", "type", "argsort", "argmin", "argmax", "nonzero"}
EQUALITIES = {"equal", "not_equal", "eq", "ne", "isin", "in1d"}
_ORDERS = {"less", "less_equal", "greater", "greater_equal", "lt", "le", "gt", "ge", "searchsorted"}
_ORDERS |= {"__lt__", "__le__", "__gt__", "__ge__"}
_REDUCTIONS = {"min", "max", "amin", "amax", "reduce"}
_BOUNDS = {"minimum", "maximum", "clip", "clamp"}
_EXTREMES = (_REDUCTIONS - {"reduce"}) | _BOUNDS
_SUMS = {"add", "__add__", "__radd__", "__iadd__", "add_"}
_DIFFERENCES = {"subtract", "sub", "__sub__", "__isub__", "sub_"}
_PRODUCTS = {"multiply", "mul", "__mul__", "__rmul__", "__imul__", "mul_"}
_QUOTIENTS = {"divide", "true_divide", "floor_divide", "div", "__truediv__", "__floordiv__"}
_BY_ROW = _SUMS | _DIFFERENCES | _PRODUCTS | _BOUNDS | {"astype"}
_COMPARISONS = EQUALITIES | _ORDERS
_IN_ONE_UNIT = _COMPARISONS | _EXTREMES | _SUMS | _DIFFERENCES | _QUOTIENTS | {"where"}
_UNITS = ("s", "ms", "us", "ns")  # of Arrow's timestamps and durations


class Tag(NamedTuple):
    """The column of codes or times that an array's values come from.

    Attributes:
        name: That of the table's column.
        kind, categories: What its values are, as in `Column`.
        dtype: Results of any other dtype are plain numbers.
        is_exact: They are still of that kind. Otherwise nobody can tell.
    """

    name: str
    kind: Any
    categories: Any
    dtype: Any
    is_exact: bool = True

    @property
    def unit(self) -> str | None:
        """Of times."""
        found = self.categories is None and re.search(r"\[(\w+)", str(self.kind))
        return found[1] if found else None

    def is_like(self, other: Tag) -> bool:
        """Whether equal integers mean the same in both."""
        are_exact = self.is_exact and other.is_exact
        return are_exact and self.kind == other.kind and self.categories is other.categories

    def is_a(self, kind: str) -> bool:
        return str(self.kind).startswith(kind)


class Nulls(NamedTuple):
    """An array's nulls: where `valid`, which has its shape, is false, and `null` still stands."""

    valid: Array
    null: Any = math.nan

    @property
    def are_nan(self) -> bool:
        return isinstance(self.null, float) and math.isnan(self.null)


def is_integer(dtype: Any) -> bool:
    """Of any library."""
    return "int" in str(dtype)


def check_together(name: str, tags: list[Tag | None]) -> None:
    """Raises `ValueError` if the operation would take integers of two meanings for the same.

    PyTorch's operators would swallow a `TypeError`.
    """
    exact = [tag for tag in tags if tag and tag.is_exact and is_integer(tag.dtype)]
    for first, other in itertools.pairwise(exact):
        both = f"{first.name!r} and {other.name!r}"
        if name in _COMPARISONS and first.categories is not other.categories:
            raise ValueError(
                f"the codes of {both} stand for different things. Give both columns one list "
                "in categories=, or compare them in filter="
            )
        if name in _IN_ONE_UNIT and first.unit and other.unit and first.unit != other.unit:
            raise ValueError(
                f"{both} are integers in different units, {first.unit} and {other.unit}. "
                "Cast one with astype('int64'), and multiply it to the other's unit"
            )


def codes_for(words: Any, categories: Any) -> Any:
    """Strings, also in a collection, as their codes. One that has none yet equals no code."""
    if isinstance(words, np.ndarray) and words.dtype.kind in "OUS":
        words = words.tolist()
    if isinstance(words, list | tuple):
        return [codes_for(word, categories) for word in words]
    if words is None or isinstance(words, str | bytes):
        return categories.index(words) if words in categories else -1
    return words


def tag_after(name: str, operands: list[Any], tags: list[Tag | None], dtype: Any) -> Tag | None:
    """The tag of a result. `tags` has one for each operand."""
    if not (found := [tag for tag in tags if tag]):
        return None
    first, are_exact = found[0], all(tag.is_exact for tag in found)
    if are_exact and getattr(dtype, "kind", None) == "M":
        return _instants(found, dtype)
    are_counts = are_exact and all(tag.unit and is_integer(tag.dtype) for tag in found)
    if are_counts and is_integer(dtype) and (kind := _time_after(name, tags)) is not None:
        return first._replace(kind=kind, dtype=dtype)
    untagged = [operand for operand, tag in zip(operands, tags, strict=True) if not tag]
    # Beside the condition, `where` may have single numbers, which then are codes or times too.
    arrays = sum(bool(getattr(operand, "ndim", 0)) for operand in untagged)
    is_choice = (name in SELECTIONS and not untagged) or (name == "where" and arrays <= 1)
    is_extreme = name in _EXTREMES and first.categories is None
    is_shift = name in _SUMS | _DIFFERENCES and len(found) == 1 and bool(tags[0])
    is_shift &= not is_integer(dtype)  # NumPy's times of day and durations
    is_exact = (is_choice or is_extreme or is_shift) and all(map(first.is_like, found))
    return next((tag._replace(is_exact=is_exact) for tag in found if tag.dtype == dtype), None)


def _instants(tags: list[Tag], dtype: np.dtype[Any]) -> Tag | None:
    """NumPy vouches for them, but knows no zone."""
    import pyarrow as pa

    unit, _ = np.datetime_data(dtype)
    if zoned := [tag for tag in tags if getattr(tag.kind, "tz", None)]:
        kind = pa.timestamp(unit, zoned[0].kind.tz) if unit in _UNITS else None
        return kind and zoned[0]._replace(kind=kind, dtype=dtype)
    alike = [tag for tag in tags if tag.dtype == dtype]
    return alike[0] if alike and all(map(alike[0].is_like, alike)) else None


def _time_after(name: str, tags: list[Tag | None]) -> Any:
    """The type of arithmetic on integer times of one unit, if it has one."""
    import pyarrow as pa

    first, *others = (tag for tag in tags if tag)
    if not others:
        is_shift = name in _SUMS or (name in _DIFFERENCES and tags[0])
        return first.kind if is_shift or (name in _PRODUCTS and first.is_a("duration")) else None
    if name in _SUMS | _DIFFERENCES and others[0].is_a("duration"):
        return first.kind
    if name in _SUMS and first.is_a("duration"):
        return others[0].kind
    if name in _DIFFERENCES and first.unit in _UNITS and not first.is_a("duration"):
        return pa.duration(first.unit)
    return None


def nulls_among(select: Callable[[Any], Array], source: Any, nulls: list[Nulls | None]) -> Any:
    """Those of a selection from one array or from several, which is made of the masks too."""
    found = [one for one in nulls if one]
    if len({repr(one.null) for one in found}) != 1:
        return None
    if type(source) not in (list, tuple):
        return found[0]._replace(valid=select(found[0].valid))
    if not all(hasattr(member, "dtype") for member in source):
        return None
    pairs = zip(source, nulls, strict=True)
    masks = [one.valid if one else (member == member) | True for member, one in pairs]
    return found[0]._replace(valid=select(masks))


def nulls_after(name: str, nulls: list[Nulls], result: Array, tag: Tag | None) -> Nulls | None:
    """Those of a computed result. Floats are null where they are NaN and an operand is null.

    A sum over nulls stays NaN, since an engine would leave a null out of its total. In other
    numbers the user's stand-in counts as its value, but nothing makes a time of it.
    """
    if tag and tag.is_exact and tag.unit and nulls:
        return _nulls_of_times(name, nulls, result, tag)
    alike = [one for one in nulls if one.valid.shape == result.shape]
    masks = [one.valid for one in alike if one.are_nan]
    if not masks or "float" not in str(result.dtype):
        return None
    is_number = result == result
    if any(_place_of(valid) != _place_of(is_number) for valid in masks):
        return None
    return Nulls(functools.reduce(operator.and_, masks) | is_number)


def _nulls_of_times(name: str, nulls: list[Nulls], result: Array, tag: Tag) -> Nulls | None:
    """Raises `ValueError` where what stands for a null would pass for a time, as for the least."""
    is_numpys = not is_integer(tag.dtype)
    if is_numpys and name not in _REDUCTIONS and all(one.null == NAT for one in nulls):
        return Nulls(~np.isnat(result), NAT)
    if name in _BY_ROW and all(one.valid.shape == result.shape for one in nulls):
        return Nulls(functools.reduce(operator.and_, (one.valid for one in nulls)), None)
    counts = np.asarray(result).view(np.int64) if is_numpys else result
    is_kept = name not in _BY_ROW  # Its values are some of the operands'.
    if is_kept and not any(one.null is None or (counts == one.null).any() for one in nulls):
        return None
    raise ValueError(
        f"a null of {tag.name!r} would count as a time. Leave such rows out, by "
        f"filter=pyarrow.dataset.field({tag.name!r}).is_valid()"
    )


def _place_of(array: Array) -> tuple[type, object]:
    return type(array), getattr(array, "device", None)
