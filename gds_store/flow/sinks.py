"""The sinks of a flow: each takes all its items, and gives one result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gds_store.errors import StoreError
from gds_store.flow import magic_bytes
from gds_store.flow.contract import Item, item_error, name_of
from gds_store.formats.tables.derived import refuse_bare
from gds_store.memory.arrays import contiguous
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy
from gds_store.memory.regions import Memory, host_memory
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
            raise item_error(name_of("fold", function), source_of(number), error) from error
    return total


def write(store: Store, path: str, items: Iterator[Item], source_of: Labels) -> int:
    head = b"" if magic_bytes.names_format(path) else None  # None once it needs no check
    with store.open(path, "wb") as file:
        for value, number in items:
            try:
                memory = borrow(list(_arrays(value)), writable=False)
                if head is not None:
                    head += _first_bytes(memory, magic_bytes.HEAD_BYTES - len(head))
                    if len(head) == magic_bytes.HEAD_BYTES:
                        magic_bytes.check_head(path, head)
                        head = None
                file.write(memory)
            except StoreError:
                raise
            except (TypeError, ValueError) as error:
                raise item_error("write", source_of(number), error) from error
        if head is not None:
            magic_bytes.check_head(path, head)
        return file.tell()


def _first_bytes(memory: Memory, most_bytes: int) -> bytearray:
    if found := bytearray(min(memory.nbytes, most_bytes)):
        copy(memory.window(0, len(found)), host_memory(memoryview(found)))
    return found


def _arrays(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple):
        for member in value:
            yield from _arrays(member)
    else:
        refuse_bare(value)
        yield contiguous(value)
