"""The ends of a flow: each takes all its items, and gives one result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gds_store.errors import StoreError
from gds_store.flow.contract import Item
from gds_store.flow.stage import blame, name_of
from gds_store.memory.arrays import contiguous
from gds_store.store import Store

T = TypeVar("T")
Labels = Callable[[int], str]


def collect(items: Iterator[Item], source_of: Labels) -> list[Any]:
    return [value for value, _ in items]


def fold(total: T, function: Callable[[T, Any], T], items: Iterator[Item], source_of: Labels) -> T:
    for value, number in items:
        try:
            total = function(total, value)
        except Exception as error:
            raise blame(name_of("fold", function), source_of(number), error) from error
    return total


def write(store: Store, path: str, items: Iterator[Item], source_of: Labels) -> int:
    with store.open(path, "wb") as file:
        for value, number in items:
            try:
                file.write(list(_arrays(value)))
            except StoreError:
                raise
            except (TypeError, ValueError) as error:
                raise blame("write", source_of(number), error) from error
        return file.tell()


def _arrays(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple):
        for member in value:
            yield from _arrays(member)
    else:
        yield contiguous(value)
