"""The array form of Arrow's types, and stretches of columns on their way into arrays."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gds_store.formats.arrays.catalog import Entry
from gds_store.formats.tables.table import Categories

CODE = np.dtype(np.int32)
_is = pa.types


class Form(NamedTuple):
    """How a column is held.

    Attributes:
        plain: Its items as they lie in Arrow's memory; bool for bits, and `CODE` for strings.
        rich: NumPy's own dtype for them, which for times no other library has.
        inner: The shape of one row.
    """

    plain: np.dtype[Any]
    rich: np.dtype[Any]
    inner: tuple[int, ...] = ()
    is_coded: bool = False

    @property
    def row_bytes(self) -> int:
        return math.prod(self.inner) * self.plain.itemsize


def is_text(kind: Any) -> bool:
    tests = (_is.is_string, _is.is_large_string, _is.is_string_view, _is.is_binary)
    more = (_is.is_large_binary, _is.is_binary_view, _is.is_fixed_size_binary)
    return any(test(kind) for test in (*tests, *more))


def form_of(kind: Any) -> Form | None:
    if _is.is_dictionary(kind):
        return form_of(kind.value_type)
    if is_text(kind):
        return Form(CODE, CODE, is_coded=True)
    if isinstance(kind, pa.FixedShapeTensorType) and kind.permutation in (
        None,
        sorted(kind.permutation or ()),
    ):
        return (form := form_of(kind.storage_type)) and form._replace(inner=tuple(kind.shape))
    if _is.is_fixed_size_list(kind):
        form = None if _is.is_dictionary(kind.value_type) else form_of(kind.value_type)
        return (
            form._replace(inner=(kind.list_size, *form.inner))
            if form and not form.is_coded
            else None
        )
    if _is.is_boolean(kind) or _is.is_integer(kind) or _is.is_floating(kind):
        return Form(dtype := np.dtype(kind.to_pandas_dtype()), dtype)
    if _is.is_temporal(kind) and not _is.is_interval(kind):
        letter = "M" if _is.is_timestamp(kind) or _is.is_date(kind) else "m"
        unit = "D" if _is.is_date32(kind) else "ms" if _is.is_date64(kind) else kind.unit
        return Form(np.dtype(f"i{kind.byte_width}"), np.dtype(f"{letter}8[{unit}]"))
    return None


class Column(NamedTuple):
    """Some rows of a column.

    Attributes:
        values: A NumPy array of the plain dtype, or where such a one lies in a file. At nulls an
            array is 0, and a file anything.
        words: What the values are codes into, until they point into the table's categories.
    """

    values: Any
    valid: np.ndarray[Any, Any] | None = None
    words: Any = None

    def rows(self, first: int, count: int) -> Column:
        valid = None if self.valid is None else self.valid[first : first + count]
        if not isinstance(self.values, Entry):
            return Column(self.values[first : first + count], valid, self.words)
        stored = self.values.stored
        offset = stored.offset + first * (stored.nbytes // stored.shape[0])
        part = stored._replace(offset=offset, shape=(count, *stored.shape[1:]))
        return Column(self.values._replace(stored=part), valid)


def column_of(array: Any, name: str, form: Form) -> Column:
    """Of a pyarrow array, with no copy if it has no nulls."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if form.is_coded:
        return _coded(array)
    if _is.is_dictionary(array.type):
        array = array.dictionary_decode()
    rows, valid = len(array), _valid(array)
    array = leaves(array)
    if form.inner and array.null_count:
        present = _valid(array).reshape(rows, -1)
        if not (present if valid is None else present[valid]).all():
            raise TypeError(f"column {name!r} has nulls within its lists, which have no array form")
    if form.plain.kind == "b":
        values = array.fill_null(False).to_numpy(zero_copy_only=False)
    elif len(array):
        start = array.offset * form.plain.itemsize
        values = np.frombuffer(array.buffers()[1], form.plain, len(array), start)
    else:
        values = np.empty(0, form.plain)
    values = values.reshape(rows, *form.inner)
    if valid is not None:
        (values := values.copy())[~valid] = 0
    return Column(values, valid)


def leaves(array: Any) -> Any:
    """The items of all its lists, those of null lists too."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    while _is.is_fixed_size_list(array.type):
        size = array.type.list_size
        array = array.values.slice(array.offset * size, len(array) * size)
    return array


def _valid(array: Any) -> Any:
    return array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None


def _coded(array: Any) -> Column:
    if _is.is_dictionary(array.type) and array.dictionary.null_count:
        array = array.dictionary_decode()
    if not _is.is_dictionary(array.type):
        array = pc.dictionary_encode(array)
    codes = array.indices.fill_null(0).to_numpy()
    return Column(codes, _valid(array.indices), array.dictionary)


class Coder:
    """Gives each string of a column one code for good, in the order in which they come."""

    def __init__(self) -> None:
        self.categories = Categories()
        self._codes: dict[Any, int] = {}
        self._last: tuple[Any, Any] = None, None  # words, and their codes

    def recode(self, column: Column) -> Column:
        if self._last[0] is None or not column.words.equals(self._last[0]):
            known, words = len(self._codes), column.words.to_pylist()
            codes = [self._codes.setdefault(word, len(self._codes)) for word in words]
            new = {code: word for code, word in zip(codes, words, strict=True) if code >= known}
            self.categories.extend(new.values())
            self._last = column.words, np.array(codes or [0], CODE)
        values = self._last[1][column.values]
        if column.valid is not None:
            values[~column.valid] = 0
        return Column(values, column.valid)
