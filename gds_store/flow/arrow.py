"""A flow of tables or dicts, as Arrow's record batches."""

from __future__ import annotations

import atexit
import math
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sized
from contextlib import closing, suppress
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from gds_store.flow.contract import Operator
from gds_store.flow.executor import Executor
from gds_store.flow.offload.batch import plain
from gds_store.flow.operators import Filter, Shard, Skip
from gds_store.flow.sources.feed import Source
from gds_store.formats.tables.table import Table, as_table
from gds_store.memory.allocators import NUMPY, brought
from gds_store.runtime.workers import Scope

_QUIET_SECONDS, _EXIT_SECONDS = 0.2, 5.0


def reader_of(source: Source, steps: tuple[Operator, ...]) -> Any:
    """The first item is drawn now, for the schema."""
    items = Executor(source, steps, "the Arrow stream", False, None).values()
    try:
        first = _batch(next(items))
    except StopIteration:
        first = _batch(_empty_item(source, steps))
    except BaseException:
        items.close()
        raise
    schema, ahead = first.schema, [first]

    def batches() -> Iterator[Any]:
        with closing(items):
            yield ahead.pop()
            for batch in map(_batch, items):
                yield batch if batch.schema == schema else _fitted(batch, schema)

    return pa.RecordBatchReader.from_batches(schema, _Drawn(batches()))


class _Drawn(Iterator[Any]):
    """An engine's threads go on drawing after its query has ended.

    One that is in Python when the interpreter ends aborts the process or hangs it. So at exit the
    streams fail, which stops those threads, and the exit waits until they have been quiet.
    """

    live: ClassVar[weakref.WeakSet[_Drawn]] = weakref.WeakSet()
    quiet_at = 0.0

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches, self.scope, self.is_busy = batches, Scope(), False
        self.live.add(self)
        # Anew, so as to come before the handlers of the run, which has begun.
        atexit.unregister(_end_streams)
        atexit.register(_end_streams)

    def __next__(self) -> Any:
        self.is_busy = True
        try:
            self.scope.check()
            return self.scope.run(self._batches.__next__)
        finally:
            if threading.get_ident() != threading.main_thread().ident:
                _Drawn.quiet_at = time.monotonic() + _QUIET_SECONDS
            self.is_busy = False


def _end_streams() -> None:
    streams, limit = [*_Drawn.live], time.monotonic() + _EXIT_SECONDS
    for stream in streams:
        stream.scope.cancelled = True
    while (now := time.monotonic()) < limit and (
        any(stream.is_busy for stream in streams) or now < _Drawn.quiet_at
    ):
        time.sleep(0.01)


def _fitted(batch: Any, schema: Any) -> Any:
    """Types may only widen: pyarrow would also cast 7 to True, and round to a smaller float."""
    if sorted(batch.schema.names) != sorted(schema.names):
        raise ValueError(f"an item has {batch.schema.names}, after {schema.names}")
    for first in schema:
        field, common = batch.schema.field(first.name), None
        with suppress(pa.ArrowException):
            both = [pa.schema([first]), pa.schema([field])]
            common = pa.unify_schemas(both, promote_options="permissive").field(0).type
        if common != first.type:
            raise TypeError(
                f"an item's {field.name!r} is {field.type}, and the first item made it {first.type}"
            )
    return batch.select(schema.names).cast(schema)


def _empty_item(source: Source, steps: tuple[Operator, ...]) -> object:
    """Where nothing passes a filter, a query must still find its columns."""
    if not all(isinstance(step, Shard | Skip | Filter) for step in steps):
        return {}
    with closing(source.open()) as feed:
        return feed.sample() or {}


def _batch(item: object) -> Any:
    if not isinstance(item, Mapping):
        raise TypeError(
            f"an Arrow stream needs items that are tables or dicts, not {type(item).__name__}"
        )
    item = as_table(item)
    table = item if isinstance(item, Table) else Table(dict(item), {}, {}, {})
    columns = {name: _column(table, name) for name in table}
    if any(map(_is_scalar, table.values())):  # It is one row, whose arrays are lists.
        for name in [name for name in table if not _is_scalar(table[name])]:
            columns[name] = pa.LargeListArray.from_arrays([0, len(columns[name])], columns[name])
    return pa.record_batch(columns)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not getattr(value, "ndim", isinstance(value, Sized))


def _host(array: Any) -> Any:
    return brought(NUMPY, plain(array))


def _column(table: Table, name: str) -> Any:
    if hasattr(values := table[name], "__arrow_c_stream__"):  # a Series of pandas or Polars
        return pa.chunked_array(values).combine_chunks()
    if isinstance(values, np.str_ | np.bytes_ | np.ma.MaskedArray) or not hasattr(values, "dtype"):
        return pa.array([values] if _is_scalar(values) else values)
    values = np.atleast_1d(values) if isinstance(values, np.generic) else values
    if not (isinstance(values, np.ndarray) and values.dtype.kind in "OUS"):
        values = np.atleast_1d(_host(values))
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if values.dtype.type.__module__ == "ml_dtypes":
            values = values.astype(np.float32)
    nulls = ~_host(table.valid[name]) if name in table.valid else None
    kind = table.types.get(name)
    if name in table.categories:
        used, codes = np.unique(values, return_inverse=True)
        words = (
            [*map(table.categories[name].__getitem__, used.tolist())]
            if table.categories[name]
            else []
        )
        return pa.array(words, kind).take(pa.array(codes, mask=nulls))
    if values.ndim == 1:
        if kind and pa.types.is_temporal(kind):
            counts = values.view(np.int64) if values.dtype.kind in "mM" else values
            return pa.array(counts.astype(f"i{kind.byte_width}"), mask=nulls).view(kind)
        return pa.array(values, mask=nulls)
    array = pa.array(values.reshape(math.prod(values.shape)))
    for axis in reversed(range(1, values.ndim)):
        mask = pa.array(nulls) if axis == 1 and nulls is not None else None
        array = pa.FixedSizeListArray.from_arrays(array, values.shape[axis], mask=mask)
    return array
