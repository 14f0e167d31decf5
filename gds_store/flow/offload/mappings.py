"""Mappings of arrays, as the tuples that batches and processors work with.

A table's tagged arrays, alone or in a tuple, travel as a mapping too, and so keep their meaning.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gds_store.formats.tables.column import Column
from gds_store.formats.tables.derived import Argument, Derived, Origin, as_dict, columns_of
from gds_store.formats.tables.table import AnyMapping, Table
from gds_store.formats.tables.tags import is_tagged, untagged


class Keys(NamedTuple):
    """What a mapping is, apart from its arrays.

    Attributes:
        columns: If it is a table or comes from one, its columns with a mark in place of each array.
        form: What the user's functions take it for.
        signature: It is equal for mappings that may share a batch, if their arrays can be stacked.
    """

    names: tuple[Any, ...]
    columns: tuple[Column, ...] | None = None
    form: Literal["table", "dict", "tuple", "array"] = "dict"
    signature: object = None

    def mapping(self, members: Iterable[Any]) -> Any:
        """An item."""
        if self.columns is None:
            return dict(zip(self.names, members, strict=True))
        if self.form == "table":
            return Table(self._filled(members))
        found = as_dict(self._filled(members))
        if self.form == "dict":
            return found
        return tuple(found.values()) if self.form == "tuple" else found[0]

    def arguments(self, members: Iterable[Any]) -> tuple[Any, ...]:
        """A batch, as a function gets it."""
        if self.form == "table":
            return (Argument(self._filled(members), is_batch=True),)
        item = self.mapping(members)
        return item if self.form == "tuple" else (item,)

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


def needs_keys(value: object) -> bool:
    """Whether it is to be `flattened`."""
    if isinstance(value, tuple):
        return any(map(is_tagged, value))
    return isinstance(value, Mapping | Table) or is_tagged(value)


def flattened(value: Any) -> Keyed:
    if isinstance(value, Table | Derived):
        return _with_columns(value, "table" if isinstance(value, Table) else "dict")
    if isinstance(value, tuple):
        return _with_columns(dict(enumerate(value)), "tuple")
    if not isinstance(value, Mapping):
        return _with_columns({0: value}, "array")
    if any(map(is_tagged, value.values())):
        return _with_columns(value, "dict")
    result = Keyed(value.values())
    result.keys = Keys(tuple(value))
    return result


def _with_columns(value: AnyMapping, form: Any) -> Keyed:
    columns = columns_of(value).values()
    result = Keyed(array for column in columns for array in column.arrays())
    marks = tuple(column.map(lambda _: True) for column in columns)
    signature = [column.signature() for column in columns]
    result.keys = Keys(tuple(value), marks, form, signature)
    return result


def call(function: Any, keys: Keys | None, arguments: Sequence[Any]) -> Any:
    """A column of a table that it returns as it is keeps its mask, its categories and its type."""
    if keys:
        arguments = keys.arguments(arguments)
    result = function(*arguments)
    if not needs_keys(result):
        return untagged(result)
    if keys and keys.columns is not None and isinstance(result, Mapping):
        given = arguments[0]
        origin = given.origin if isinstance(given, Argument | Derived) else Origin({}, {}, {})
        result = Derived(result, origin)
        if keys.form == "table":
            result = Table(columns_of(result))
    return flattened(result)
