"""The type of a batch's items: which items can be stacked, and how results become items again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from gds_store.flow.contract import UnreadPart
from gds_store.flow.offload.batch import STORAGE, Batch, Column, each, plain_layout
from gds_store.flow.offload.mappings import flattened, keys_of, needs_keys
from gds_store.formats.tables.table import Table
from gds_store.formats.tables.tags import is_tagged
from gds_store.memory import allocators
from gds_store.memory.allocators import Array, brought
from gds_store.memory.arrays import Layout, device_of, framework_of, layout_of, plain

_ARRAY = np.ndarray  # A look-up in NumPy's module is slow, as that has a `__getattr__`.
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def key_of(value: Any) -> object:
    """A key that is equal for items that can be stacked. This runs for every item."""
    kind = type(value)
    if kind is _ARRAY:
        return value.shape, value.dtype
    if kind in _NUMBERS:
        return kind
    if isinstance(value, tuple):
        key: list[object] = []
        for member in value:  # The two usual cases again, as a call would double their cost.
            if (kind := type(member)) is _ARRAY:
                key.append((member.shape, member.dtype))
            else:
                key.append(kind if kind in _NUMBERS else key_of(member))
        return key
    if isinstance(value, np.generic) and not is_tagged(value):
        return kind, value.dtype
    if isinstance(value, UnreadPart):
        return UnreadPart, value.layout, value.portable
    if isinstance(value, int | float | complex):
        return kind
    if needs_keys(value):
        members = flattened(value)
        return members.keys.names, members.keys.form, members.keys.signature, key_of(members)
    try:
        return kind, layout_of(value), device_of(value)
    except TypeError:
        cause = (
            f"items must be numbers or arrays, or tuples or mappings of them, not {kind.__name__}"
        )
        raise TypeError(cause) from None


class ItemSpec:
    """The structure, dtypes, shapes and device that all the items of a batch have.

    Make it on the thread whose streams are meant.

    Args:
        device: Where arrays are to come back, in `framework`. None is wherever the item is.

    Attributes:
        foreign: Its items must go through `adopt`.
    """

    def __init__(self, item: Any, device: str | None, framework: str | None) -> None:
        item = flattened(item) if needs_keys(item) else item
        self._is_tuple, self._keys = isinstance(item, tuple), keys_of(item)
        members = item if self._is_tuple else (item,)
        if not members or any(isinstance(member, tuple | Mapping | Table) for member in members):
            raise TypeError(
                "an item that is a tuple or mapping must hold numbers or arrays, and at least one"
            )
        self._fields = [_field(member) for member in members]
        self.item_bytes = sum(layout.nbytes for layout, _ in self._fields)
        self.foreign = bool(self._keys) or any(map(_is_foreign, members))

        arrays = [member for member in members if not _is_number(member)]
        if device is None and arrays:
            device, framework = device_of(arrays[0]), framework_of(arrays[0])
        self._home = device or "cpu"
        self._allocator = allocators.allocator(self._home, framework)
        self._numpy_numbers = isinstance(members[0], np.generic)
        # Otherwise a result without a shape is a number.
        self._gives_0d = bool(arrays) and not any(layout.shape for layout, _ in self._fields)

    def adopt(self, item: Any) -> Any:
        """The item in NumPy or CuPy, once no stream is working on it."""
        item = flattened(item) if self._keys else item
        return each(item, lambda member: plain(member) if _is_foreign(member) else member)

    def batch(self, items: list[Any]) -> Batch:
        if not self._is_tuple:
            return Batch([Column(items, *self._fields[0])], self._home)
        columns = [
            Column([*map(itemgetter(index), items)], *field)
            for index, field in enumerate(self._fields)
        ]
        return Batch(columns, self._home, self._keys)

    def to_destination(self, results: Any) -> Any:
        """A processor's results, in the memory and the framework that they are wanted in."""
        return each(results, self._to_destination)

    def _to_destination(self, result: Array) -> Array:
        return brought(allocators.NUMPY if self._is_numbers(result) else self._allocator, result)

    def items(self, results: Any) -> Iterable[Any]:
        """One for each row of the results that `to_destination` gave."""
        if isinstance(results, tuple):
            rows = zip(*map(self.items, results), strict=True)
            return map(keys.mapping, rows) if (keys := keys_of(results)) else rows
        if self._is_numbers(results):
            exact = self._numpy_numbers or results.dtype.kind in "mM"
            return results if exact else results.tolist()  # type: ignore[no-any-return]
        if isinstance(results, np.ndarray) and results.ndim == 1:
            return (results[index, ...] for index in range(len(results)))
        return results  # type: ignore[no-any-return]

    def _is_numbers(self, result: Array) -> bool:
        return result.ndim == 1 and not self._gives_0d


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.generic)


def _is_foreign(value: Any) -> bool:
    return not (type(value) is np.ndarray or isinstance(value, UnreadPart) or _is_number(value))


def _field(value: Any) -> tuple[Layout, str]:
    if isinstance(value, UnreadPart):
        return value.layout, STORAGE
    if _is_number(value) and not isinstance(value, np.generic):
        number = next(dtype for kind, dtype in _NUMBERS.items() if isinstance(value, kind))
        return Layout(np.dtype(number), ()), "cpu"
    return plain_layout(value), device_of(value)
