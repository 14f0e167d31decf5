"""Mappings of arrays, as the tuples that batches and processors work with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gds_store.formats.tables.table import Table, as_table, carried


class Keys(NamedTuple):
    """The keys of a mapping, and a table's metadata. The masks follow the arrays of the `names`.

    Attributes:
        categories: None unless it is a `Table`.
    """

    names: tuple[Any, ...]
    masked: tuple[str, ...] = ()
    categories: dict[str, Any] | None = None
    types: dict[str, Any] | None = None

    def mapping(self, members: Iterable[Any]) -> Mapping[Any, Any]:
        members = iter(members)
        columns = dict(zip(self.names, members, strict=False))
        if self.categories is None or self.types is None:
            return columns
        valid = dict(zip(self.masked, members, strict=True))
        return Table(columns, valid, self.categories, self.types)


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


def flattened(value: Mapping[Any, Any]) -> tuple[Any, ...]:
    value = as_table(value)
    if not isinstance(value, Table):
        return keyed(Keys(tuple(value)), value.values())
    keys = Keys(tuple(value), tuple(value.valid), value.categories, value.types)
    return keyed(keys, (*value.values(), *value.valid.values()))


def call(function: Any, keys: Keys | None, arguments: list[Any]) -> Any:
    """Call a kernel's function, with one mapping if there are `keys`.

    A column of a table that it returns as it is keeps its mask, its categories and its type.
    """
    given = keys and keys.mapping(arguments)
    result = function(*arguments) if given is None else function(given)
    if not isinstance(result, Mapping):
        return result
    if isinstance(given, Table) and not isinstance(result, Table):
        result = carried(given, result)
    return flattened(result)
