"""The builder, which puts pieces together as a table on its device."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import ArrayFactory, Destination
from gds_store.formats.arrays.index import part_of
from gds_store.formats.arrays.read import Read, carry_out
from gds_store.formats.headers import Stored
from gds_store.formats.tables import decimals
from gds_store.formats.tables.categories import Categories
from gds_store.formats.tables.column import NAT, Column, Indices, index_dtype, offsets_of
from gds_store.formats.tables.forms import (
    Form,
    decoded_type,
    flat_arrays,
    form_of,
    is_list,
    lengths_of,
    lists_of,
    nulls_of,
    simplified,
    values_of,
)
from gds_store.formats.tables.nulls import stand_ins
from gds_store.formats.tables.pieces import Encoder, InFile
from gds_store.formats.tables.scan import Scan
from gds_store.formats.tables.table import Table
from gds_store.memory.allocators import Array
from gds_store.memory.borrow import borrow

# Null rows among lists of one length take as much room as the others. They may make the column
# this many times as large, beyond so many items.
_MOST_PADDING, _FREE_ITEMS = 16, 1 << 20
_TO_ARROW = "pyarrow.table(table) has it as it is"


class Builder:
    """A table being filled. Make it on the thread whose streams are meant; any may `put`."""

    def __init__(self, scan: Scan, rows: int, factory: ArrayFactory) -> None:
        self._reads: list[Read] = []
        self._columns: dict[str, _Building] = {}
        place = factory.device, factory.framework
        for name, form in scan.forms.items():
            null, encoder = scan.nulls.get(name), scan.encoders.get(name)
            context = _Context(name, factory, null, encoder, self._reads)
            if form:
                self._columns[name] = _building(form, rows, context)
            else:
                build = partial(_ragged, name, scan.null_for_all, *place)
                self._columns[name] = _Formless(scan.types[name], scan.refusals.get(name), build)

    def put(self, first: int, name: str, column: Any) -> None:
        """A column of a piece, from row `first` on. Its strings must have been encoded."""
        building = self._columns[name]
        # An old pyarrow has no class for the chunks of some types, such as intervals.
        if isinstance(column, InFile) or isinstance(building, _Formless):
            building.put(first, column)
        else:
            _put_all(building, first, column.chunks)

    def finish(self) -> Table:
        carry_out(self._reads)
        return Table({name: column.finish() for name, column in self._columns.items()})


class _Context(NamedTuple):
    """One column's context. `null` is the user's stand-in, and `reads` are those left to do."""

    name: str
    factory: ArrayFactory
    null: Any
    encoder: Encoder | None
    reads: list[Read]

    def upload(self, values: np.ndarray[Any, Any]) -> Array:
        kind = self.factory.kind(Stored(0, values.dtype, ()))
        (dest := self.factory.empty(kind, values.shape)).put(values)
        return self.factory.finish(dest, kind, values.shape)

    def upload_offsets(self, lengths: Indices) -> Array:
        offsets = offsets_of(lengths)
        return self.upload(offsets.astype(index_dtype(self.factory.framework, offsets), copy=False))


class _Building(ABC):
    @abstractmethod
    def put(self, first: int, rows: Any) -> None:
        """A pyarrow array, or `InFile`."""

    @abstractmethod
    def finish(self) -> Column: ...


def _building(form: Form, rows: int, context: _Context) -> _Building:
    if pa.types.is_decimal(form.leaf.kind):
        return _Decimals(form, rows, context)
    return _building_of_numbers(form, rows, context)


def _building_of_numbers(form: Form, rows: int, context: _Context) -> _Building:
    if not form.items:
        return _Values(form, rows, context)
    if form.width is None:
        return _Lists(form, rows, context)
    return _EvenLists(form, rows, form.width, context)


class _Mask:
    """A column's validity mask, which takes memory only once there is a null."""

    def __init__(self, rows: int) -> None:
        self.valid: np.ndarray[Any, Any] | None = None
        self._rows, self._lock = rows, threading.Lock()

    def put(self, first: int, rows: Any) -> np.ndarray[Any, Any] | None:
        """Returns the nulls among these rows, if there are any."""
        if isinstance(rows, InFile):
            nulls = None if rows.valid is None else ~rows.valid
        else:
            nulls = nulls_of(rows)
        if nulls is None or not nulls.any():
            return None
        with self._lock:
            if self.valid is None:
                self.valid = np.ones(self._rows, bool)
        self.valid[first : first + len(nulls)] = ~nulls
        return nulls

    def finish(self, context: _Context) -> Array | None:
        return None if self.valid is None else context.upload(self.valid)


class _Values(_Building):
    def __init__(self, form: Form, rows: int, context: _Context) -> None:
        self._form, self._rows, self._context, self._mask = form, rows, context, _Mask(rows)
        self._times = form.times if context.factory.is_numpy else None
        self._has_raw_nulls = False
        stored = Stored(0, form.dtype if self._times is None else np.dtype(np.int64), (rows,))
        try:
            self._kind = context.factory.kind(stored)
        except (TypeError, ValueError) as error:
            raise type(error)(f"column {context.name!r}: {error}") from None
        self._place = context.factory.empty_for(stored, self._kind)
        borrow(self._place.flat, writable=True).wait()

    def put(self, first: int, rows: Any) -> None:
        nulls, dtype = self._mask.put(first, rows), self._form.dtype
        if not (count := rows.rows if isinstance(rows, InFile) else len(rows)):
            return
        dest = self._place
        if count < self._rows:
            dest = part_of(dest, [self._rows], 0, first, count)
        if isinstance(rows, InFile):
            entry = ArrayEntry(rows.file, Stored(rows.offset, dtype, (count,)))
            self._context.reads.append(Read(entry, None, dest))
            if nulls is not None:
                self._has_raw_nulls = True
            return
        values = values_of(rows, dtype)
        if nulls is not None:
            values = np.where(nulls, dest.dtype.type(self._null() or 0), values)
        dest.put(values)

    def finish(self) -> Column:
        valid = self._mask.finish(self._context)
        null = None if valid is None else self._null()
        if self._has_raw_nulls:
            _fill_nulls(self._place, valid, null or 0)
        values = self._context.factory.finish(self._place, self._kind, (self._rows,))
        encoder = self._context.encoder
        categories = encoder.categories if encoder else None
        has_least_time = self._times is not None and self._has_least_time(values)
        return Column(self._form.kind, values, valid, null, categories, self._times, has_least_time)

    def _has_least_time(self, times: np.ndarray[Any, Any]) -> bool:
        valid = True if self._mask.valid is None else self._mask.valid
        return bool(times.min(initial=0) == NAT and ((times == NAT) & valid).any())

    def _null(self) -> Any:
        """What stands for them, or None."""
        if self._context.encoder:
            return self._context.encoder.null_code()
        if self._context.null is not None:
            return self._context.null
        if self._times is not None:
            return NAT
        is_float = self._form.dtype.kind == "f" and not pa.types.is_null(self._form.kind)
        return math.nan if is_float else None


class _EvenLists(_Building):
    """Lists of one length. A null list has as many null items."""

    def __init__(self, form: Form, rows: int, width: int, context: _Context) -> None:
        assert form.items
        self._column = Column(form.kind, width=width, rows=rows)
        self._items = _building_of_numbers(form.items, rows * width, context)
        self._context, self._mask = context, _Mask(rows)

    def put(self, first: int, rows: Any) -> None:
        nulls, width = self._mask.put(first, rows), self._column.width
        if isinstance(rows, InFile):
            items = rows.items(width)
        elif nulls is None:
            items = rows.flatten()
        else:
            blanks = nulls.repeat(width)
            items = rows.flatten().take(pa.array((~blanks).cumsum() - 1, mask=blanks))
        self._items.put(first * width, items)

    def finish(self) -> Column:
        valid = self._mask.finish(self._context)
        return replace(self._column, valid=valid, items=self._items.finish())


class _Collecting(_Building):
    """A column whose layout depends on all of its rows, which wait on the host."""

    def __init__(self, form: Form, rows: int, context: _Context) -> None:
        self._form, self._rows, self._context = form, rows, context
        self._arrays: list[tuple[int, Any]] = []

    def put(self, first: int, rows: Any) -> None:
        self._arrays.append((first, rows))

    def _in_order(self) -> list[Any]:
        arrays, self._arrays = sorted(self._arrays, key=lambda pair: pair[0]), []
        return [array for _, array in arrays]


class _Lists(_Collecting):
    def finish(self) -> Column:
        form, rows, context, arrays = self._form, self._rows, self._context, self._in_order()
        assert form.items
        lengths = np.concatenate([np.empty(0, np.int64), *map(lengths_of, arrays)])
        width, total = int(lengths.max(initial=0)), int(lengths.sum())
        is_even = total == width * (rows - sum(array.null_count for array in arrays))
        if is_even and rows * width <= _MOST_PADDING * total + _FREE_ITEMS:
            return _built(_EvenLists(form, rows, width, context), arrays)
        mask, first = _Mask(rows), 0
        for array in arrays:
            mask.put(first, array)
            first += len(array)
        items = _building_of_numbers(form.items, total, context)
        return Column(
            form.kind,
            valid=mask.finish(context),
            items=_built(items, [array.flatten() for array in arrays]),
            offsets=context.upload_offsets(lengths),
            rows=rows,
        )


class _Decimals(_Collecting):
    def finish(self) -> Column:
        form, arrays = self._form, self._in_order()
        floats = [_as_floats(array) for array in arrays]
        if all(array is not None for array in floats):
            return _built(_building_of_numbers(form, self._rows, self._context), floats)
        refusal = f"is {form.kind}, and float64 would lose a digit of it. {_TO_ARROW}"
        return Column(form.kind, arrow=pa.chunked_array(arrays), refusal=refusal)


class _Formless(_Building):
    """A column without an array form, which stays in Arrow's. Its rows come as chunked arrays."""

    def __init__(self, kind: Any, refusal: str | None, build: Any) -> None:
        self._kind, self._refusal, self._build = kind, refusal, build
        self._arrays: list[tuple[int, Any]] = []

    def put(self, first: int, rows: Any) -> None:
        self._arrays.append((first, rows))

    def finish(self) -> Column:
        if self._refusal:
            return Column(refusal=self._refusal)
        parts = [pa.table({"": part}) for _, part in sorted(self._arrays, key=lambda pair: pair[0])]
        arrow = pa.concat_tables(parts)[0] if parts else pa.chunked_array([], self._kind)
        if not is_list(self._kind):
            refusal = f"is {self._kind}, which has no array form. {_TO_ARROW}"
            return Column(self._kind, arrow=arrow, refusal=refusal)
        refusal = f"is {self._kind}, which has no array form. table.ragged gives its items"
        return Column(self._kind, arrow=arrow, build=self._build, refusal=refusal)


def _ragged(
    name: str, nulls: Any, device: str, framework: str | None, lists: Any
) -> tuple[dict[str, Column], Array]:
    """The items of a chunked array of lists, as columns with codes of their own; and offsets."""
    context = _Context(name, ArrayFactory(device, framework), None, None, [])
    items = pa.chunked_array([chunk.flatten() for chunk in lists.chunks], lists.type.value_type)
    columns: dict[str, Column] = {}
    for field, array in flat_arrays(name, items):
        if field in columns:
            raise TypeError(f"column {name!r} has several fields named {field!r}. {_TO_ARROW}")
        if not (form := form_of(decoded_type(array.type))):
            build = partial(_ragged, field, nulls, device, framework)
            columns[field] = _built(_Formless(array.type, None, build), [array])
            continue
        null = stand_ins(nulls, {field: form}).get(field)
        encoder = Encoder(Categories(form.leaf.kind), null, field) if form.is_text else None
        chunks = [simplified(chunk, form, field) for chunk in array.chunks]
        if encoder and chunks:
            chunks = encoder.encode(pa.chunked_array(chunks)).chunks
        own = context._replace(name=field, null=null, encoder=encoder)
        columns[field] = _built(_building(form, len(array), own), chunks)
    return columns, context.upload_offsets(lengths_of(lists))


def _put_all(column: _Building, first: int, arrays: list[Any]) -> None:
    for array in arrays:
        column.put(first, array)
        first += len(array)


def _built(column: _Building, arrays: list[Any]) -> Column:
    _put_all(column, 0, arrays)
    return column.finish()


def _as_floats(array: Any) -> Any:
    """As `decimals.to_floats`, also within lists."""
    if not pa.types.is_large_list(array.type):
        return decimals.to_floats(array)
    items = _as_floats(array.flatten())
    return None if items is None else lists_of(items, lengths_of(array), nulls_of(array))


def _fill_nulls(dest: Destination, valid: Array, null: Any) -> None:
    (values,) = borrow(dest.flat, writable=True).regions
    (mask := borrow(valid, writable=False)).wait()
    views: list[Any] = [values.views[0], mask.regions[0].views[0]]
    if not (gpu := values.gpu):
        np.asarray(views[0]).view(dest.dtype)[~np.asarray(views[1]).view(bool)] = null
        return
    cupy = gpu.cuda.cupy
    with gpu.current():
        items, flags = cupy.asarray(views[0]).view(dest.dtype), cupy.asarray(views[1]).view(bool)
        cupy.copyto(items, dest.dtype.type(null), where=~flags)
        cupy.cuda.get_current_stream().synchronize()
