"""The array form of each of Arrow's types, and pyarrow's arrays brought into a few plain ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gds_store.errors import FormatError
from gds_store.formats.tables.column import Indices, offsets_of

CODE = np.dtype(np.int32)
_FLOAT = np.dtype(np.float64)
_is = pa.types
_TEXTS = {pa.string(), pa.large_string(), pa.binary(), pa.large_binary()}
# Polars writes strings as views, which few of pyarrow's functions take.
_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)


class Form(NamedTuple):
    """The form in which a column is held as arrays.

    Attributes:
        kind: Its pyarrow type.
        dtype: That of its values, or of those of its innermost lists.
        times: NumPy's own dtype for them, which no other library has.
        items: The form of its lists' items.
        width: The length of each list, if the type fixes that.
    """

    kind: Any
    dtype: np.dtype[Any]
    times: np.dtype[Any] | None = None
    items: Form | None = None
    width: int | None = None

    @property
    def leaf(self) -> Form:
        return self.items.leaf if self.items else self

    @property
    def is_text(self) -> bool:
        return is_text(self.leaf.kind)

    @property
    def row_items(self) -> int | None:
        """How many values a row has, if the type fixes that."""
        if not self.items:
            return 1
        inner = self.items.row_items
        return None if self.width is None or inner is None else self.width * inner

    @property
    def is_plain(self) -> bool:
        """Whether Arrow's memory holds its values as an array does."""
        kind = self.leaf.kind
        is_number = _is.is_integer(kind) or _is.is_floating(kind) or _is.is_temporal(kind)
        return is_number and bool(self.row_items)


def is_text(kind: Any) -> bool:
    """Strings and bytes, also as the storage of a UUID or the like."""
    if isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    return kind in _TEXTS or _is.is_fixed_size_binary(kind)


def is_list(kind: Any) -> bool:
    """A map is none, though pyarrow derives its class from that of lists."""
    return type(kind) in _LISTS or _is.is_fixed_size_list(kind)


def decoded_type(kind: Any) -> Any:
    """The type without its encodings: dictionaries, runs and views."""
    if _is.is_dictionary(kind) or _is.is_run_end_encoded(kind):
        return decoded_type(kind.value_type)
    if _is.is_fixed_size_list(kind):
        return pa.list_(decoded_type(kind.value_type), kind.list_size)
    if type(kind) in _LISTS:
        return (pa.list_ if _is.is_list(kind) else pa.large_list)(decoded_type(kind.value_type))
    return kind if isinstance(kind, pa.BaseExtensionType) else _VIEWS.get(kind, kind)


def form_of(kind: Any) -> Form | None:
    """Of a `decoded_type`. None if it has no array form."""
    if is_text(kind):
        return Form(kind, CODE)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensor_form(kind)
    if isinstance(kind, pa.BaseExtensionType):
        return None
    if is_list(kind):
        items = form_of(kind.value_type)
        return items and Form(kind, items.dtype, None, items, getattr(kind, "list_size", None))
    if _is.is_decimal(kind) or _is.is_null(kind):
        return Form(kind, _FLOAT)
    if _is.is_boolean(kind) or _is.is_integer(kind) or _is.is_floating(kind):
        return Form(kind, np.dtype(kind.to_pandas_dtype()))
    if _is.is_timestamp(kind) or _is.is_date(kind) or _is.is_time(kind) or _is.is_duration(kind):
        letter = "M" if _is.is_timestamp(kind) or _is.is_date(kind) else "m"
        unit = "D" if _is.is_date32(kind) else "ms" if _is.is_date64(kind) else kind.unit
        return Form(kind, np.dtype(f"i{kind.byte_width}"), np.dtype(f"{letter}8[{unit}]"))
    return None


def _tensor_form(kind: Any) -> Form | None:
    order = list(kind.permutation or ())
    if order != sorted(order) or not kind.shape or not math.prod(kind.shape):
        return None
    lists = kind.value_type
    for width in reversed(kind.shape):
        lists = pa.list_(lists, width)
    form = form_of(lists)
    return form and form._replace(kind=kind)


def flat_fields(name: str, kind: Any) -> Iterator[tuple[str, Any]]:
    """The names and types of the columns that a field gives: those of a struct's own fields."""
    if _is.is_struct(kind) and kind.num_fields:
        for field in kind:
            yield from flat_fields(f"{name}.{field.name}", field.type)
    else:
        yield name, kind


def flat_arrays(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """As `flat_fields`. The fields of a null struct are null."""
    if _is.is_struct(array.type) and array.type.num_fields:
        for field, member in zip(array.type, array.flatten(), strict=True):
            yield from flat_arrays(f"{name}.{field.name}", member)
    else:
        yield name, array


def simplified(array: Any, form: Form, name: str) -> Any:
    """Lists become large lists, whose nulls are empty, and values get the form's type.

    Strings become large bytes, or a dictionary of such.
    """
    if _is.is_null(array.type):
        return pa.nulls(len(array), _simple_type(form))
    if isinstance(array, pa.ExtensionArray):
        return simplified(array.storage, form, name)
    if _is.is_run_end_encoded(array.type):
        first, count = array.find_physical_offset(), array.find_physical_length()
        ends = np.minimum(array.run_ends.slice(first, count).to_numpy() - array.offset, len(array))
        runs = np.repeat(np.arange(first, first + count), np.diff(ends, prepend=0))
        return simplified(array.values, form, name).take(runs)
    if _is.is_dictionary(array.type):
        words = simplified(array.dictionary, form, name)
        if form.is_text and words.type == pa.large_binary():
            return pa.DictionaryArray.from_arrays(array.indices, words, safe=False)
        return words.take(array.indices)
    if form.items:
        return _simple_lists(array, form, name)
    if form.is_text:
        return cast(array, decoded_type(array.type), name).cast(pa.large_binary())
    return cast(array, form.kind, name)


def _simple_lists(array: Any, form: Form, name: str) -> Any:
    assert form.items
    lengths, items = lengths_of(array), array.flatten()
    if isinstance(form.kind, pa.FixedShapeTensorType):
        lengths = np.minimum(lengths, form.kind.shape[0])
        for width in reversed(form.kind.shape[1:]):
            items = pa.FixedSizeListArray.from_arrays(items, width)
    return lists_of(simplified(items, form.items, name), lengths, nulls_of(array))


def _simple_type(form: Form) -> Any:
    if form.items:
        return pa.large_list(_simple_type(form.items))
    return pa.large_binary() if form.is_text else form.kind


def cast(array: Any, kind: Any, name: str) -> Any:
    """One file's column, as the type that all files' have in common."""
    try:
        if _is.is_integer(array.type) and _is.is_decimal(kind):
            # pyarrow's own cast goes by the largest integer of the type, and not by the values.
            array = array.cast(pa.decimal128(20, 0))
        return array if array.type == kind else array.cast(kind)
    except pa.ArrowException as error:
        cause = f"column {name!r} is {array.type} here, and does not fit other files' {kind}"
        raise FormatError(f"{cause} ({error})") from error


def lists_of(items: Any, lengths: Indices, nulls: np.ndarray[Any, Any] | None) -> Any:
    mask = None if nulls is None else pa.array(nulls)
    return pa.LargeListArray.from_arrays(offsets_of(lengths), items, mask=mask)


def lengths_of(lists: Any) -> Indices:
    """0 for a null."""
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def nulls_of(array: Any) -> np.ndarray[Any, Any] | None:
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def values_of(array: Any, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Of numbers or times, with no copy. At nulls they may be anything."""
    if not len(array) or _is.is_null(array.type):
        return np.zeros(len(array), dtype)
    if _is.is_boolean(array.type):
        return np.asarray(array.fill_null(False).to_numpy(zero_copy_only=False))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
