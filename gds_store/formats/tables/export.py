"""Columns as Arrow's arrays again, with their types and nulls."""

from __future__ import annotations

import math
from collections.abc import Sized
from typing import Any

import numpy as np
import pyarrow as pa

from gds_store.formats.tables import decimals
from gds_store.formats.tables.column import NAT, Column, on_host
from gds_store.formats.tables.forms import lists_of, nulls_of

_Mask = np.ndarray[Any, Any] | None
_KEEPERS = "To choose or join rows, use table.take or numpy.concatenate, also on a GPU"


def to_arrow(columns: dict[str, Column]) -> Any:
    """A pyarrow table.

    Beside a table's own columns a single value goes for each row. Beside other arrays it makes the
    item one row, in which those are lists.
    """
    arrays = {name: _array(name, column) for name, column in columns.items()}
    singles = [name for name, column in columns.items() if _is_single(column)]
    others = [name for name in columns if name not in singles] if singles else []
    if whole := [name for name in others if _is_read(columns[name])]:
        first = np.zeros(len(arrays[whole[0]]), np.int64)
        return _table(arrays | {name: arrays[name].take(first) for name in singles}, columns)
    if others and (constants := [name for name in singles if columns[name].made == "constant"]):
        raise TypeError(
            f"{constants[0]!r} is one value and {others[0]!r} has many, which may mean one row or "
            "many. For many, use table.assign or repeat the value. For one, give [value] and "
            "array[None]"
        )
    for name in others:
        items = pa.chunked_array([arrays[name]] if columns[name].arrow is None else arrays[name])
        arrays[name] = lists_of(items.combine_chunks(), np.array([len(items)]), None)
    return _table(arrays, columns)


def _table(arrays: dict[str, Any], columns: dict[str, Column]) -> Any:
    table = pa.table(arrays)
    for index, column in enumerate(columns.values()):
        if metadata := getattr(column.categories, "metadata", None):
            table = table.set_column(
                index, table.field(index).with_metadata(metadata), table[index]
            )
    return table


def _is_read(column: Column) -> bool:
    return column.kind is not None and column.made == "read"


def _is_single(column: Column) -> bool:
    if column.items or column.refusal:
        return False
    value = column.values
    return isinstance(value, str | bytes) or not getattr(value, "ndim", isinstance(value, Sized))


def _array(name: str, column: Column) -> Any:
    if column.refusal:
        if column.arrow is None:
            raise TypeError(f"column {name!r} {column.refusal}")
        return column.arrow
    if column.doubt:
        raise TypeError(
            f"column {name!r} was computed from the codes or times of {column.doubt!r}, and would "
            "reach Arrow as bare integers. If numbers are meant, cast it with astype and give it a "
            f"name of its own. {_KEEPERS}"
        )
    if column.items:
        return _lists(name, column)
    values = column.values
    if hasattr(values, "__arrow_c_stream__"):  # a Series of pandas or Polars
        return pa.chunked_array(values).combine_chunks()
    is_object = isinstance(values, np.str_ | np.bytes_ | np.ma.MaskedArray)
    if column.kind is None and (is_object or not hasattr(values, "dtype")):
        is_null = column.valid is False  # of a single number from map_gpu
        return pa.array([values] if _is_single(column) else values, from_pandas=is_null)
    values = _in_numpy(values)
    flat = values.reshape(math.prod(values.shape))
    if column.lost_nulls and np.isnan(flat).any():
        raise TypeError(
            f"column {name!r} had nulls, which can no longer be told from NaN. If NaN is meant, "
            f"give it a name of its own. {_KEEPERS}"
        )
    array = _values(name, column, flat, _nulls(column, flat))
    for axis in reversed(range(1, values.ndim)):
        array = _fixed_lists(array, math.prod(values.shape[:axis]), values.shape[axis], None)
    return array


def _in_numpy(values: Any) -> np.ndarray[Any, Any]:
    values = np.atleast_1d(values) if np.isscalar(values) else values
    if isinstance(values, np.ndarray) and values.dtype.kind in "OUS":
        return values
    found = np.atleast_1d(on_host(values))
    if found.dtype.kind == "m" and np.datetime_data(found.dtype)[0] in ("W", "D", "h", "m"):
        return found.astype("m8[s]")  # Arrow has no longer unit.
    if found.dtype.type.__module__ == "ml_dtypes":
        return found.astype(np.float32)
    return found.astype(found.dtype.newbyteorder("="), copy=False)


def _nulls(column: Column, values: np.ndarray[Any, Any]) -> _Mask:
    """A null that was overwritten in place is none any more."""
    nulls = None
    if column.valid is not None:
        nulls = ~_in_numpy(column.valid).reshape(values.shape)
        if column.null is not None:
            nulls &= np.isnan(values) if column.is_nan_at_nulls else values == column.null
    if column.times is not None and not column.has_least_time:
        nulls = (values == NAT) | (False if nulls is None else nulls)
    return nulls


def _values(name: str, column: Column, values: np.ndarray[Any, Any], nulls: _Mask) -> Any:
    kind = column.kind
    categories = column.categories
    if categories is not None and categories.is_order_lost:
        cause = f"the files order the categories of {name!r} in different ways"
        raise ValueError(f"{cause}. Give their order in categories=")
    try:
        if categories is not None:
            decode = categories.as_ordered if categories.is_ordered else categories.decode
            return decode(values, nulls)
        if kind is None:
            return pa.array(values, mask=nulls)
        if pa.types.is_null(kind) and (not len(values) or (nulls is not None and nulls.all())):
            return pa.nulls(len(values))
        if pa.types.is_decimal(kind):
            return decimals.to_decimals(values, nulls, kind)
        if pa.types.is_temporal(kind):
            return pa.array(values, mask=nulls).cast(f"int{kind.bit_width}").view(kind)
        return pa.array(values, mask=nulls)
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        cause = f"column {name!r} has values that do not fit its type, {kind} ({error})"
        raise ValueError(f"{cause}. If you changed it in place, return a copy instead") from None


def _lists(name: str, column: Column) -> Any:
    assert column.items
    kind, rows, width = column.kind, column.rows, column.width
    items = _array(name, column.items)
    nulls = None if column.valid is None else ~on_host(column.valid)
    if column.offsets is not None:
        lengths = np.diff(on_host(column.offsets)).astype(np.int64)
    else:
        lengths = np.full(rows, width)
        if nulls is not None and width:  # Unless it was overwritten, a null row is all nulls.
            blanks = nulls_of(items)
            nulls &= False if blanks is None else blanks.reshape(rows, width).all(axis=1)
    if isinstance(kind, pa.FixedShapeTensorType):
        for _ in kind.shape[1:]:
            items = items.values
        return kind.wrap_array(_fixed_lists(items, rows, math.prod(kind.shape), nulls))
    if pa.types.is_fixed_size_list(kind):
        return _fixed_lists(items, rows, width, nulls)
    if nulls is not None and column.offsets is None:
        items, lengths = items.filter(np.repeat(~nulls, width)), lengths * ~nulls
    lists = lists_of(items, lengths, nulls)
    return lists.cast(pa.list_(items.type)) if pa.types.is_list(kind) else lists


def _fixed_lists(items: Any, rows: int, width: int, nulls: _Mask) -> Any:
    bits = None if nulls is None else pa.array(~nulls).buffers()[1]
    return pa.Array.from_buffers(pa.list_(items.type, width), rows, [bits], children=[items])
