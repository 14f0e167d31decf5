"""The table: columns in memory, by name."""

from __future__ import annotations

from collections.abc import Iterator, KeysView, Mapping
from typing import Any, TypeAlias

import numpy as np

from gds_store.formats.tables.column import Column, Rows, on_host
from gds_store.formats.tables.meanings import Nulls, Tag
from gds_store.formats.tables.tags import column_of, tagged, untagged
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
        self.taken: dict[str, Array] = {}
        self.valid = {name: c.valid for name, c in columns.items() if c.valid is not None}
        self.types = {name: c.kind for name, c in columns.items() if c.kind is not None}
        self.categories = {
            name: c.leaf.categories for name, c in columns.items() if c.leaf.categories is not None
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.typed_columns,)

    def __getitem__(self, name: str) -> Array:
        if name not in self.taken:
            self.taken.setdefault(name, self._shown(name, self.typed_columns[name]))
        return self.taken[name]

    def __setitem__(self, name: str, value: object) -> None:
        raise TypeError(f"a table cannot be changed; table.assign({name}=...) gives a new one")

    def __array__(self, *args: object, **options: object) -> None:
        """Without it, pandas would make a frame of the columns' names."""
        raise TypeError("a table is no array; for pandas, use pyarrow.table(table).to_pandas()")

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

    def assign(self, /, **arrays: Any) -> Table:
        """A table with these columns added or replaced. The rest stay as they are."""
        own = {id(array): self.typed_columns[name] for name, array in self.taken.items()}
        added = {name: own.get(id(array)) or column_of(array) for name, array in arrays.items()}
        return self._table_of(self.typed_columns | added)

    def take(self, rows: Any) -> Table:
        """A table of some rows. Types, masks and categories go along.

        Args:
            rows: A mask with an item for each row, the rows' numbers, or a slice.

        Raises:
            IndexError: The mask has another length, or a number is out of range.
        """
        if isinstance(rows, slice):
            rows = range(self._length())[rows]
        is_array = hasattr(rows, "dtype") and not hasattr(rows, "to_numpy")  # That is a Series.
        index = on_host(untagged(rows)) if is_array else np.asarray(rows)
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
        array, tag = column.array(name), None
        # map_gpu gives single values as Python's, which can have no tag.
        if isinstance(array, int) and (column.is_encoded or column.doubt):
            array = np.int64(array) if column.categories is None else np.int32(array)
        elif column.valid is False:
            array = np.asarray(array)
        if column.is_encoded or column.doubt:
            kind, categories = column.leaf.kind, column.leaf.categories
            tag = Tag(column.doubt or name, kind, categories, array.dtype, not column.doubt)
        return tagged(array, tag, _nulls(column.leaf, array))


def _nulls(column: Column, array: Array) -> Nulls | None:
    """The code of None needs no mask."""
    if column.valid is None or column.valid is True:
        return None
    is_coded = column.categories is not None and column.null is not None
    if is_coded and column.categories[column.null] is None:
        return None
    valid = np.False_ if column.valid is False else column.valid.reshape(array.shape)
    return Nulls(valid, column.null)


AnyMapping: TypeAlias = Mapping[Any, Any] | Table
