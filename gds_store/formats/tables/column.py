"""One column of a table in memory: its arrays, and what they mean."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from gds_store.memory.allocators import NUMPY, Array, allocator, brought
from gds_store.memory.arrays import device_of, framework_of, plain

NAT = np.iinfo(np.int64).min  # NumPy's "not a time", as an integer
_TIMES = ("date", "time", "duration")  # how the names of such types begin
Indices = np.ndarray[Any, np.dtype[np.int64]]


@dataclass(frozen=True, slots=True, eq=False)
class Column:
    """A column. It has `values`, or is a list of `items`, or has no array form and a `refusal`.

    Inside `map_gpu` each array has one more axis in front, for the tables of a batch.

    Attributes:
        kind: Its pyarrow type. None if a function has computed it.
        values: Numbers, codes or counts of time. Of a computed column, anything.
        valid: False at the rows that are null. None if there are none.
        null: What `values` holds at nulls. None if nothing stands for them, and they are 0.
        categories: What codes stand for.
        times: The dtype as which NumPy is to show the values, which are int64.
        has_least_time: One that is no null is the least int64, which NumPy shows as NaT too.
        items: The items of all lists. Each list has `width`, unless `offsets` says where each is.
        rows: How many lists there are.
        arrow: A pyarrow array on the host, for a column without an array form.
        build: For lists in `arrow`: makes columns of their items, and an array of their offsets.
        refusal: What to say of it, after its name, when it is indexed.
        doubt: The column of codes or times that a function has computed these integers from.
        lost_nulls: These floats have the name of a column with nulls, but not its mask.
        made: By the read, by a function from arrays, or by a function as a Python value.
    """

    kind: Any = None
    values: Any = None
    valid: Array | None = None
    null: Any = None
    categories: Any = None
    times: np.dtype[Any] | None = None
    has_least_time: bool = False
    items: Column | None = None
    offsets: Array | None = None
    width: int = 0
    rows: int = 0
    arrow: Any = None
    build: Callable[[Any], tuple[dict[str, Column], Array]] | None = None
    refusal: str | None = None
    doubt: str | None = None
    lost_nulls: bool = False
    made: Literal["read", "computed", "constant"] = "read"

    @property
    def leaf(self) -> Column:
        """The innermost items."""
        return self.items.leaf if self.items else self

    @property
    def is_encoded(self) -> bool:
        """Whether its integers are codes or times."""
        leaf = self.leaf
        return leaf.categories is not None or str(leaf.kind).startswith(_TIMES)

    @property
    def is_ragged(self) -> bool:
        """Whether its lists, or those within them, have several lengths."""
        return self.offsets is not None or bool(self.items and self.items.is_ragged)

    @property
    def is_nan_at_nulls(self) -> bool:
        return isinstance(self.null, float) and math.isnan(self.null)

    @property
    def length(self) -> int:
        """Its rows, outside a batch."""
        if self.items:
            return self.rows
        if self.refusal:
            return 0 if self.arrow is None else len(self.arrow)
        return len(self.values) if getattr(self.values, "ndim", 0) else 1

    def arrays(self) -> list[Array]:
        """In the order in which `map` visits them."""
        own = [array for array in (self.values, self.valid, self.offsets) if array is not None]
        return own + self.items.arrays() if self.items else own

    def map(self, change: Callable[[Array], Array]) -> Column:
        """The same column with each array changed."""
        values, valid, offsets = (
            None if array is None else change(array)
            for array in (self.values, self.valid, self.offsets)
        )
        items = self.items and self.items.map(change)
        return replace(self, values=values, valid=valid, offsets=offsets, items=items)

    def signature(self) -> tuple[object, ...]:
        """It is equal for columns that may share a batch, if their arrays have equal layouts."""
        # Without their null rows, as `ragged` gives them, two such columns differ in length.
        is_alone = self.items and self.valid is not None
        return (
            (self.kind, repr(self.null), self.width, self.rows, self.doubt),
            (self.times, self.has_least_time, self.lost_nulls, self.made),
            (id(self.categories), id(self.arrow), id(self.valid) if is_alone else None),
            (self.valid is None, self.offsets is None, self.items and self.items.signature()),
        )

    def array(self, name: str) -> Array:
        """What indexing the table gives."""
        if self.refusal:
            raise TypeError(f"column {name!r} {self.refusal}")
        if self.items:
            if self.offsets is not None:
                cause = f"column {name!r} has lists of several lengths"
                raise ValueError(f"{cause}. Use values, offsets = table.ragged({name!r})")
            if not self.width and self.valid is not None:
                raise ValueError(
                    f"column {name!r} has nulls here, and no list that shows how long their rows "
                    f"are. Use table.ragged({name!r}), or leave them out by "
                    f"filter=pyarrow.dataset.field({name!r}).is_valid()"
                )
            items, axis = self.items.array(name), self.leaf.values.ndim - 1
            before, after = items.shape[:axis], items.shape[axis + 1 :]
            return items.reshape(*before, self.rows, self.width, *after)
        values = self.values
        if self.times is not None and isinstance(values, np.ndarray | np.integer | int):
            return np.asarray(values).view(self.times)[()]
        # Only NumPy has NaT, and map_gpu may have taken its times to a GPU.
        is_bare_nat = self.times is not None and self.null == NAT
        if self.valid is not None and ((self.null is None and self.made == "read") or is_bare_nat):
            raise ValueError(
                f"column {name!r} has nulls, which an array of its type cannot hold. Say what "
                f"is to stand for them, as by nulls={{{name!r}: 0}} in read_table or from_table"
            )
        return values

    def ragged(self) -> tuple[Column, Array]:
        """The items of a list column, and its offsets. A null is an empty list."""
        assert self.items
        if self.offsets is not None:
            return self.items, self.offsets
        first, *_ = self.arrays()
        batch = tuple(self.leaf.values.shape[:-1])
        if self.valid is None:
            offsets = np.arange(self.rows + 1) * self.width
            return self.items, indices_like(first, np.tile(offsets, (*batch, 1)))
        if batch:  # It is of one table, by `signature`.
            items, offsets = self.map(lambda array: array[0]).ragged()
            return items.map(lambda array: array[None]), offsets[None]
        lengths = on_host(self.valid) * self.width
        places = _runs(np.arange(self.rows) * self.width, lengths)
        return self.items.take(Rows(places)), indices_like(first, offsets_of(lengths))

    def take(self, rows: Rows) -> Column:
        """Those rows. It has a mask only if one of them is null."""
        if self.refusal and self.arrow is None:
            return self
        if self.refusal:
            return replace(self, arrow=take_arrow(self.arrow, rows.places))
        valid = None if self.valid is None else rows.of(self.valid)
        if valid is not None and on_host(valid).all():
            valid = None
        if not self.items:
            return replace(self, values=rows.of(self.values), valid=valid)
        width, offsets = self.width, None
        if self.offsets is None:
            starts, lengths = rows.places * width, np.full(len(rows.places), width)
        else:
            bounds = on_host(self.offsets).astype(np.int64)
            starts, lengths = bounds[rows.places], np.diff(bounds)[rows.places]
            width = int(lengths.max(initial=0))
            if (lengths != width).any():
                offsets = indices_like(self.offsets, offsets_of(lengths))
        items = self.items.take(Rows(_runs(starts, lengths)))
        return replace(
            self, valid=valid, items=items, offsets=offsets, width=width, rows=len(lengths)
        )


class Rows:
    """The numbers of some rows. They are copied to a device once, for all of its arrays."""

    def __init__(self, places: Indices) -> None:
        self.places = places
        self._copies: dict[tuple[str, str | None], Array] = {}

    def of(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return array[self.places]
        if (where := (device_of(array), framework_of(array))) not in self._copies:
            self._copies[where] = indices_like(array, self.places)
        if gpu := allocator(*where).gpu:
            with gpu.current():
                return array[self._copies[where]]
        return array[self._copies[where]]


def offsets_of(lengths: np.ndarray[Any, Any]) -> Indices:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def index_dtype(framework: str | None, indices: Indices) -> type[np.integer[Any]]:
    """JAX has no int64 by default."""
    return np.int32 if framework == "jax" and indices.max(initial=0) < 1 << 31 else np.int64


def indices_like(array: Array, indices: Indices) -> Array:
    """The indices on the array's device, and in its library."""
    framework = framework_of(array)
    narrowed = indices.astype(index_dtype(framework, indices), copy=False)
    return brought(allocator(device_of(array), framework), narrowed)


def on_host(array: Array) -> np.ndarray[Any, Any]:
    found: np.ndarray[Any, Any] = brought(NUMPY, plain(array))
    return found


def _runs(starts: Indices, lengths: Indices) -> Indices:
    """The numbers of so many items from each start."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def take_arrow(array: Any, rows: Indices) -> Any:
    """Some rows of a chunked array of any type."""
    import pyarrow as pa

    try:
        return array.take(rows)
    except pa.ArrowNotImplementedError:  # It has views or runs within it, but can be sliced.
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1) if len(rows) else []
        chunks = [chunk for run in runs for chunk in array.slice(run[0], len(run)).chunks]
        return pa.chunked_array(chunks, array.type)
