"""The table: columns in memory, by name."""

from __future__ import annotations

from collections.abc import Iterator, KeysView, Mapping
from typing import Any, TypeAlias

import numpy as np

from gds_store.formats.tables.column import Column, Rows, on_host
from gds_store.formats.tables.tags import untagged
from gds_store.memory.allocators import Array


# It is no `Mapping`, as Polars would then take its bare arrays, and not its Arrow stream.
class Table:
    """Columns by name, as in a dict that cannot be changed. They are arrays of one length.

    Indexing raises `ValueError` for a column whose nulls nothing stands for, or whose lists have
    several lengths, and `TypeError` for one that has no array form.

    Attributes:
        valid: For each column with nulls, an array that is false at them.
        categories: For each column of strings, the list that its int32 codes point into.
        types: Each column's pyarrow type, which tells the unit of a time that is held as integers.
    """

    def __init__(self, columns: dict[str, Column]) -> None:
        self.typed_columns = columns
        # A column is the same object each time, by which it is known when a function returns it.
        self._arrays: dict[str, Array] = {}
        self.valid = {name: c.valid for name, c in columns.items() if c.valid is not None}
        self.types = {name: c.kind for name, c in columns.items() if c.kind is not None}
        self.categories = {
            name: c.leaf.categories for name, c in columns.items() if c.leaf.categories is not None
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.typed_columns,)

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            self._arrays.setdefault(name, self._shown(name, self.typed_columns[name]))
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self.typed_columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.typed_columns)

    def __len__(self) -> int:
        return len(self.typed_columns)

    def __repr__(self) -> str:
        has_rows = any(column.kind is not None for column in self.typed_columns.values())
        rows = f" of {self._length():,} rows" if has_rows else ""
        return f"<Table{rows}: {', '.join(map(str, self))}>"

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The table with its types and nulls, for DuckDB, Polars and pyarrow."""
        from gds_store.formats.tables.export import to_arrow

        return to_arrow(self.typed_columns).__arrow_c_stream__(requested_schema)

    @property
    def nbytes(self) -> int:
        """Of the columns, with their masks and offsets."""
        held = (
            a for column in self.typed_columns.values() for a in (*column.arrays(), column.arrow)
        )
        return sum(getattr(array, "nbytes", 0) for array in held)

    def keys(self) -> KeysView[str]:
        """The columns' names."""
        return self.typed_columns.keys()

    def values(self) -> list[Array]:
        """The columns."""
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, Array]]:
        """Pairs of a name and its column."""
        return [(name, self[name]) for name in self]

    def get(self, name: str, default: Any = None) -> Array:
        """The column, if there is one of that name."""
        return self[name] if name in self.typed_columns else default

    def take(self, rows: Any) -> Table:
        """A table of some rows. Types, masks and categories go along.

        Args:
            rows: A mask with an item for each row, or the rows' numbers; of any array library.

        Raises:
            IndexError: The mask has another length, or a number is out of range.
        """
        index = on_host(untagged(rows)) if hasattr(rows, "dtype") else np.asarray(rows)
        if index.ndim != 1:
            raise IndexError(f"rows must have one dimension, not {index.ndim}")
        if not index.size and index.dtype != bool:
            index = index.astype(np.int64)
        chosen = Rows(np.arange(self._length())[index])
        return self._table_of({name: c.take(chosen) for name, c in self.typed_columns.items()})

    def ragged(self, name: str) -> tuple[Array, Array]:
        """A list column as `(values, offsets)`: row `i` is `values[offsets[i]:offsets[i + 1]]`.

        A null row is empty, and false in `valid[name]`. Where the items are structs, or lists of
        several lengths, `values` is a table of them: with the columns "name.a", or with `name`.
        """
        column = self.typed_columns[name]
        if column.build:
            return self._items_on_host(name)
        if column.refusal:
            raise TypeError(f"column {name!r} {column.refusal}")
        if not column.items:
            raise TypeError(f"column {name!r} holds no lists")
        items, offsets = column.ragged()
        values = self._table_of({name: items}) if items.is_ragged else self._shown(name, items)
        return values, offsets

    def _items_on_host(self, name: str) -> tuple[Table, Array]:
        column = self.typed_columns[name]
        assert column.build
        columns, offsets = column.build(column.arrow)
        return self._table_of(columns), offsets

    def _table_of(self, columns: dict[str, Column]) -> Table:
        return Table(columns)

    def _length(self) -> int:
        return max((column.length for column in self.typed_columns.values()), default=0)

    def _shown(self, name: str, column: Column) -> Array:
        return column.array(name)


AnyMapping: TypeAlias = Mapping[Any, Any] | Table
