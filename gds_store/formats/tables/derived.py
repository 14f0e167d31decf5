"""Tables in a flow's functions, and which of the columns that those return are a table's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gds_store.formats.tables.column import Column
from gds_store.formats.tables.meanings import is_integer
from gds_store.formats.tables.table import AnyMapping, Table
from gds_store.formats.tables.tags import column_of, nulls_in, tag_of
from gds_store.memory.allocators import Array


class Origin(NamedTuple):
    """The table that a function was given.

    Attributes:
        columns: By the id of each array that it took: that array, and its column.
        encoded: The dtypes of the columns of codes and times, by name.
        nullable: The dimensions of the columns in which NaN stands for some nulls, by name.
    """

    columns: dict[int, tuple[Array, Column]]
    encoded: dict[str, Any]
    nullable: dict[str, int]

    def add(self, other: Origin) -> None:
        for ours, theirs in zip(self, other, strict=True):
            ours.update(theirs)  # type: ignore[attr-defined]


class Argument(Table):
    """A table as a function gets it. It notes the arrays that it gives out."""

    def __init__(
        self, columns: dict[str, Column], *, is_batch: bool = False, origin: Origin | None = None
    ) -> None:
        super().__init__(columns)
        self._is_batch = is_batch
        encoded = {name: c.leaf.values for name, c in columns.items() if c.is_encoded}
        dtypes = {name: getattr(values, "dtype", None) for name, values in encoded.items()}
        nullable = {
            name: _dimensions(c)
            for name, c in columns.items()
            if c.leaf.valid is not None and c.leaf.is_nan_at_nulls
        }
        self.origin = origin or Origin({}, dtypes, nullable)

    def __repr__(self) -> str:
        return f"<Batch of tables: {', '.join(self)}>" if self._is_batch else super().__repr__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        self._require_single("An Arrow stream")
        return super().__arrow_c_stream__(requested_schema)

    def assign(self, /, **arrays: Any) -> Table:
        return self._table_of(columns_of(self) | columns_of(Derived(arrays, self.origin)))

    def take(self, rows: Any) -> Table:
        self._require_single("take")
        return super().take(rows)

    def _table_of(self, columns: dict[str, Column]) -> Table:
        return Argument(columns, is_batch=self._is_batch, origin=self.origin)

    def _items_on_host(self, name: str) -> tuple[Table, Array]:
        self._require_single(f"The ragged form of {name!r}")
        return super()._items_on_host(name)

    def _shown(self, name: str, column: Column) -> Array:
        array = super()._shown(name, column)
        self.origin.columns[id(array)] = array, column
        return array

    def _require_single(self, use: str) -> None:
        if self._is_batch:
            raise ValueError(f"{use} needs one table, and map_gpu has a batch of them; use map")


def _dimensions(column: Column) -> int:
    return 1 + _dimensions(column.items) if column.items else getattr(column.values, "ndim", 0)


class Derived(dict[Any, Any]):
    """A function's dict, which remembers the columns that it took from a table."""

    def __init__(self, members: Mapping[Any, Any], origin: Origin) -> None:
        super().__init__(members)
        kept = (id(value) for value in self.values() if id(value) in origin.columns)
        self.origin = origin._replace(columns={key: origin.columns[key] for key in kept})

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dict, (columns_of(self),)


def as_dict(columns: dict[str, Column]) -> Derived:
    table = Argument(columns)
    return Derived(dict(table), table.origin)


def _has_tables(item: Any) -> bool:
    """Whether it is a table, comes from one, or is a list of such, as `batch` makes."""
    return type(item[0] if type(item) is list and item else item) in (Table, Argument, Derived)


def argument(item: Any) -> Any:
    """An item as a flow's function is to get it."""
    if type(item) is list and _has_tables(item):
        return [*map(argument, item)]
    return Argument(item.typed_columns) if type(item) is Table else item


def derived(given: Any, result: Any) -> Any:
    """What a function made of its `argument`, such that `columns_of` can tell what it means."""
    if type(result) is Argument:
        return Table(columns_of(result))
    if type(result) is not dict or not _has_tables(given):
        return result
    if type(given) is not list:
        return Derived(result, given.origin)
    origin = Origin({}, {}, {})
    for member in given:
        if type(member) in (Argument, Derived):
            origin.add(member.origin)
    return Derived(result, origin)


def apply(function: Callable[[Any], Any], item: Any) -> Any:
    """Call a flow's function on one item."""
    if type(item) not in (Table, Derived, list) or not _has_tables(item):
        return function(item)
    given = argument(item)
    kept = [*given] if type(given) is list else given  # The function may empty its list.
    return derived(kept, function(given))


def columns_of(item: AnyMapping) -> dict[str, Column]:
    origin = item.origin if isinstance(item, Argument | Derived) else None
    if isinstance(item, Table):  # A function may have changed in place what it has taken.
        taken = item.taken.items() if origin else ()
        return item.typed_columns | {name: _column(name, array, origin) for name, array in taken}
    return {name: _column(name, value, origin) for name, value in item.items()}


def _column(name: str, value: Any, origin: Origin | None) -> Column:
    tag, nulls = tag_of(value), nulls_in(value)
    valid, null = nulls or (None, None)
    if origin and id(value) in origin.columns and (not tag or tag.is_exact):
        column = origin.columns[id(value)][1]
        # A change in place may have filled nulls, or brought in another column's.
        if tag and tag.kind != column.leaf.kind:
            return column_of(value)
        if not nulls or column.items or (column.valid is False and not valid):
            return column
        made = "computed" if null is None and column.null is not None else column.made
        return replace(column, valid=valid, null=null, made=made)
    column, dtype = column_of(value), getattr(value, "dtype", None)
    if not origin or nulls or tag:
        return column
    # No tag passes through JAX, `cupy.concatenate`, or a user's own kernel.
    if is_integer(dtype) and str(origin.encoded.get(name)) == str(dtype):
        return Column(values=value, doubt=name)
    if "float" in str(dtype) and origin.nullable.get(name) == value.ndim:
        return replace(column, lost_nulls=True)
    return replace(column, made="constant") if dtype is None else column


def refuse_bare(value: object) -> None:
    """For files that hold only numbers.

    Raises:
        TypeError: It is, or is a mapping that has, a table's codes or times. Or it is a table
            whose masks alone show its nulls.
    """
    for name, column in value.typed_columns.items() if isinstance(value, Table) else ():
        leaf = column.leaf
        has_stand_in = leaf.null is not None and not leaf.is_nan_at_nulls
        if leaf.valid is not None and has_stand_in and not column.is_encoded:
            raise TypeError(
                f"column {name!r} has nulls, which this file would have as {leaf.null}. If that "
                "is meant, give dict(table). Otherwise write Parquet or Arrow through pyarrow"
            )
    if tag := tag_of(value):
        names = [tag.name]
    elif isinstance(value, Table | Mapping):
        if not isinstance(value, Table | Argument | Derived):  # It may be a model's many tensors.
            value = {name: array for name, array in value.items() if tag_of(array)}
        names = [name for name, c in columns_of(value).items() if c.is_encoded or c.doubt]
    else:
        return
    if names:
        raise TypeError(
            f"column {names[0]!r} holds codes of strings, or times, which this file would have as "
            "bare integers. Write Parquet or Arrow through pyarrow, or cast it with astype"
        )
