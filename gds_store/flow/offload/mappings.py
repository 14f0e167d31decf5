"""Mappings of arrays, as the tuples that batches and processors work with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gds_store.formats.tables.column import Column
from gds_store.formats.tables.derived import Argument, Derived, as_dict, columns_of
from gds_store.formats.tables.table import AnyMapping, Table
from gds_store.formats.tables.tags import untagged


class Keys(NamedTuple):
    """What a mapping is, apart from its arrays.

    Attributes:
        columns: If it is a table or comes from one, its columns with a mark in place of each array.
        is_dict: It only comes from a table.
        signature: It is equal for mappings that may share a batch, if their arrays can be stacked.
    """

    names: tuple[Any, ...]
    columns: tuple[Column, ...] | None = None
    is_dict: bool = False
    signature: object = None

    def mapping(self, members: Iterable[Any]) -> AnyMapping:
        """An item."""
        if self.columns is None:
            return dict(zip(self.names, members, strict=True))
        return (as_dict if self.is_dict else Table)(self._filled(members))

    def argument(self, members: Iterable[Any]) -> AnyMapping:
        """A batch, as a function gets it."""
        if self.columns is None or self.is_dict:
            return self.mapping(members)
        return Argument(self._filled(members), is_batch=True)

    def _filled(self, members: Iterable[Any]) -> dict[str, Column]:
        arrays = iter(members)
        columns = (column.map(lambda _: next(arrays)) for column in self.columns or ())
        return dict(zip(self.names, columns, strict=True))


class Keyed(tuple[Any, ...]):
    """The arrays of a mapping, as a tuple that remembers their `Keys`."""

    keys: Keys


def keyed(keys: Keys | None, members: Iterable[Any]) -> tuple[Any, ...]:
    if keys is None:
        return tuple(members)
    result = Keyed(members)
    result.keys = keys
    return result


def keys_of(value: object) -> Keys | None:
    return value.keys if isinstance(value, Keyed) else None


def flattened(value: AnyMapping) -> Keyed:
    if not isinstance(value, Table | Derived):
        result = Keyed(value.values())
        result.keys = Keys(tuple(value))
        return result
    columns = columns_of(value).values()
    result = Keyed(array for column in columns for array in column.arrays())
    marks = tuple(column.map(lambda _: True) for column in columns)
    signature = [column.signature() for column in columns]
    result.keys = Keys(tuple(value), marks, isinstance(value, Derived), signature)
    return result


def call(function: Any, keys: Keys | None, arguments: list[Any]) -> Any:
    """A column of a table that it returns as it is keeps its mask, its categories and its type."""
    given = keys and keys.argument(arguments)
    result = function(*arguments) if given is None else function(given)
    if not isinstance(result, Mapping | Table):
        return untagged(result)
    if isinstance(given, Argument | Derived) and not isinstance(result, Table):
        result = Derived(result, given.origin)
    return flattened(Table(columns_of(result)) if isinstance(given, Table) else result)
