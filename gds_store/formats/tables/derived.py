"""Tables in a flow's functions, and which of the columns that those return are a table's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gds_store.formats.tables.column import NAT, Column
from gds_store.formats.tables.table import AnyMapping, Table
from gds_store.formats.tables.tags import Nulls, Tag, is_integer, tag_of, tagged, untagged, valid_of
from gds_store.memory.allocators import Array


class Origin(NamedTuple):
    """The table that a function was given.

    Attributes:
        columns: By the id of each array that it took: that array, and its column.
        encoded: The dtypes of the columns of codes and times, by name.
    """

    columns: dict[int, tuple[Array, Column]]
    encoded: dict[str, Any]


class Argument(Table):
    """A table as a function gets it. It tags the arrays that it gives out, and notes them."""

    def __init__(
        self, columns: dict[str, Column], *, is_batch: bool = False, origin: Origin | None = None
    ) -> None:
        super().__init__(columns)
        self._is_batch = is_batch
        encoded = {name: c.leaf.values for name, c in columns.items() if c.is_encoded}
        dtypes = {name: getattr(values, "dtype", None) for name, values in encoded.items()}
        self.origin = origin or Origin({}, dtypes)

    def __repr__(self) -> str:
        return f"<Batch of tables: {', '.join(self)}>" if self._is_batch else super().__repr__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        self._require_single("An Arrow stream")
        return super().__arrow_c_stream__(requested_schema)

    def take(self, rows: Any) -> Table:
        self._require_single("take")
        return super().take(rows)

    def _table_of(self, columns: dict[str, Column]) -> Table:
        return Argument(columns, is_batch=self._is_batch, origin=self.origin)

    def _items_on_host(self, name: str) -> tuple[Table, Array]:
        self._require_single(f"The ragged form of {name!r}")
        return super()._items_on_host(name)

    def _shown(self, name: str, column: Column) -> Array:
        array, leaf = column.array(name), column.leaf
        if (column.is_encoded or column.doubt) and hasattr(array, "dtype"):
            tag = Tag(column.doubt or name, leaf.kind, leaf.categories, array.dtype)
            array = tagged(array, tag._replace(is_exact=not column.doubt))
        elif leaf.valid is not None and leaf.is_nan_at_nulls and hasattr(array, "shape"):
            array = tagged(array, Nulls(leaf.valid.reshape(array.shape)))
        self.origin.columns[id(array)] = array, column
        return array

    def _require_single(self, use: str) -> None:
        if self._is_batch:
            raise ValueError(f"{use} needs one table, and map_gpu has a batch of them; use map")


class Derived(dict[Any, Any]):
    """A function's dict, which remembers the columns that it took from a table."""

    def __init__(self, members: Mapping[Any, Any], origin: Origin) -> None:
        super().__init__(members)
        kept = (id(value) for value in self.values() if id(value) in origin.columns)
        self.origin = Origin({key: origin.columns[key] for key in kept}, origin.encoded)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dict, (columns_of(self),)


def as_dict(columns: dict[str, Column]) -> Derived:
    table = Argument(columns)
    return Derived(dict(table), table.origin)


def argument(item: Any) -> Any:
    """An item as a flow's function is to get it."""
    return Argument(item.typed_columns) if type(item) is Table else item


def derived(given: Any, result: Any) -> Any:
    """What a function made of its `argument`, such that `columns_of` can tell what it means."""
    if type(given) not in (Argument, Derived):
        return result
    if type(result) is Argument:
        return Table(result.typed_columns)
    return Derived(result, given.origin) if type(result) is dict else result


def apply(function: Callable[[Any], Any], item: Any) -> Any:
    """Call a flow's function on one item."""
    if type(item) not in (Table, Derived):
        return function(item)
    return derived(given := argument(item), function(given))


def columns_of(item: AnyMapping) -> dict[str, Column]:
    if isinstance(item, Table):
        return item.typed_columns
    origin = item.origin if isinstance(item, Derived) else None
    return {name: _column(name, value, origin) for name, value in item.items()}


def _column(name: str, value: Any, origin: Origin | None) -> Column:
    tag, valid = tag_of(value), valid_of(value)
    if origin and id(value) in origin.columns and (not tag or tag.is_exact):
        column = origin.columns[id(value)][1]
        # Arithmetic in place may have brought in another column's nulls.
        return column if valid is None or column.items else replace(column, valid=valid)
    value, dtype = untagged(value), getattr(value, "dtype", None)
    if tag and tag.is_exact:
        if isinstance(dtype, np.dtype) and dtype.kind in "mM":
            valid = ~np.isnat(value)
            counts, valid = value.view(np.int64), None if valid.all() else valid
            return Column(tag.kind, counts, valid, null=NAT, times=dtype)
        return Column(tag.kind, value, categories=tag.categories)
    if is_integer(dtype) and tag:
        return Column(values=value, doubt=tag.name)
    # No tag passes through JAX, or through a user's own kernel.
    if is_integer(dtype) and origin and str(origin.encoded.get(name)) == str(dtype):
        return Column(values=value, doubt=name)
    return Column(values=value, valid=valid, null=None if valid is None else math.nan)


def refuse_bare(value: object) -> None:
    """For files that hold only numbers.

    Raises:
        TypeError: It is, or is a mapping that has, a table's codes or times.
    """
    if tag := tag_of(value):
        names = [tag.name]
    elif isinstance(value, Table | Mapping):
        names = [name for name, c in columns_of(value).items() if c.is_encoded or c.doubt]
    else:
        return
    if names:
        raise TypeError(
            f"column {names[0]!r} holds codes of strings, or times, which this file would have as "
            "bare integers. Write Parquet or Arrow through pyarrow, or cast it with astype"
        )
