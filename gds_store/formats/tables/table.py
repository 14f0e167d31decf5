"""Columns in memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gds_store.memory.allocators import Array


class Categories(list[Any]):
    """The strings that a column's codes stand for. An array of codes gives an array of them."""

    def __getitem__(self, index: Any) -> Any:
        if not getattr(index, "ndim", 0):
            return super().__getitem__(int(index) if hasattr(index, "ndim") else index)
        codes, word = np.array(index.tolist(), np.int64), super().__getitem__
        return np.fromiter(map(word, codes.flat), object, codes.size).reshape(codes.shape)


class Table(Mapping[str, Array]):
    """A mapping from names to columns, which are arrays of one length.

    Attributes:
        valid: For each column with nulls, an array that is false at them. The column is 0 there.
        categories: For each column of strings, the list that its int32 codes point into.
        types: Each column's pyarrow type, which tells the unit of a time that is held as integers.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        columns: dict[str, Array],
        valid: dict[str, Array],
        categories: dict[str, Categories],
        types: dict[str, Any],
    ) -> None:
        self._columns = columns
        self.valid, self.categories, self.types = valid, categories, types

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    @property
    def nbytes(self) -> int:
        """Of the columns and the masks."""
        return sum(array.nbytes for array in (*self._columns.values(), *self.valid.values()))

    def __repr__(self) -> str:
        rows = next((len(column) for column in self._columns.values()), 0)
        return f"<Table of {rows:,} rows: {', '.join(self)}>"


class Derived(dict[Any, Any]):
    """A function's dict, which remembers the columns that it took from a table as they were."""

    origin: Table


def derived(given: Any, result: Any) -> Any:
    """What a function made of `given`, such that `as_table` can tell nulls, strings and times."""
    if type(given) not in (Table, Derived) or type(result) is not dict:
        return result
    origin = carried(given if isinstance(given, Table) else given.origin, result)
    (result := Derived(result)).origin = origin
    return result


def as_table(value: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Any mapping that does not come from a table stays as it is."""
    if not isinstance(value, Derived):
        return value
    table = carried(value.origin, value)
    return table if table.types else value


def carried(given: Table, result: Mapping[Any, Any]) -> Table:
    """A column of `given` that is in `result` keeps its mask, its categories and its type."""
    sources = {id(column): name for name, column in given.items()}
    kept = {name: sources[id(it)] for name, it in result.items() if id(it) in sources}
    notes = (given.valid, given.categories, given.types)
    return Table(dict(result), *({n: of[s] for n, s in kept.items() if s in of} for of in notes))
