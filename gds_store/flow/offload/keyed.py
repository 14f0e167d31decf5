"""Mappings of arrays, as the tuples that batches and processors work with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gds_store.formats.tables.table import Table, as_table, carried


class Keys(NamedTuple):
    """What a mapping is, apart from its arrays. After those of the `names` come the masks.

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
    keys: Keys


def keyed(keys: Keys | None, members: Iterable[Any]) -> tuple[Any, ...]:
    if keys is None:
        return tuple(members)
    (result := Keyed(members)).keys = keys
    return result


def keys_of(value: object) -> Keys | None:
    return value.keys if isinstance(value, Keyed) else None


def flattened(value: Mapping[Any, Any]) -> tuple[Any, ...]:
    if not isinstance(value := as_table(value), Table):
        return keyed(Keys(tuple(value)), value.values())
    keys = Keys(tuple(value), tuple(value.valid), value.categories, value.types)
    return keyed(keys, (*value.values(), *value.valid.values()))


def call(function: Any, keys: Keys | None, arguments: list[Any]) -> Any:
    """A column of a table that it returns as it is keeps its mask, its categories and its type."""
    given = keys and keys.mapping(arguments)
    result = function(*arguments) if given is None else function(given)
    if not isinstance(result, Mapping):
        return result
    if isinstance(given, Table) and not isinstance(result, Table):
        result = carried(given, result)
    return flattened(result)
