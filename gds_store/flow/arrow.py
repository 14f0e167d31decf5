"""A flow of tables or dicts, as Arrow's record batches."""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, ClassVar

import pyarrow as pa

from gds_store.errors import FlowError
from gds_store.flow.contract import Operator
from gds_store.flow.executor import Executor
from gds_store.flow.operators import Filter, Shard, Skip
from gds_store.flow.sources.feed import Source
from gds_store.flow.sources.iterables import Opener
from gds_store.formats.tables.derived import columns_of
from gds_store.formats.tables.export import to_arrow
from gds_store.formats.tables.table import Table
from gds_store.runtime.workers import Scope

_QUIET_SECONDS, _EXIT_SECONDS = 0.2, 5.0


def reader_of(source: Source, steps: tuple[Operator, ...]) -> Any:
    """The first item is drawn now, for the schema."""
    items = Executor(source, steps, "the Arrow stream", False, None).values()
    try:
        first = _table(next(items))
    except StopIteration:
        first = _without_rows(source, steps)
    except BaseException:
        items.close()
        raise
    schema, ahead = first.schema, [first]

    def batches() -> Iterator[Any]:
        with closing(items):
            yield from ahead.pop().to_batches()
            for table in map(_table, items):
                fitted = table if table.schema == schema else _fitted(table, schema)
                yield from fitted.to_batches()

    return pa.RecordBatchReader.from_batches(schema, _Drawn(batches()))


class _Drawn(Iterator[Any]):
    """A flow's items, as a query engine's threads draw them.

    An engine's threads go on drawing after its query has ended.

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


def _fitted(table: Any, schema: Any) -> Any:
    """Types may only widen: pyarrow would also cast 7 to True, and round to a smaller float."""
    if sorted(table.schema.names) != sorted(schema.names):
        raise ValueError(f"an item has {table.schema.names}, after {schema.names}")
    for first in schema:
        field, common = table.schema.field(first.name), None
        with suppress(pa.ArrowException):
            both = [pa.schema([first]), pa.schema([field])]
            common = pa.unify_schemas(both, promote_options="permissive").field(0).type
        if common != first.type:
            raise TypeError(
                f"an item's {field.name!r} is {field.type}, and the first item made it {first.type}"
            )
    return table.select(schema.names).cast(schema)


def _without_rows(source: Source, steps: tuple[Operator, ...]) -> Any:
    """Where nothing passes a filter, a query must still find its columns.

    The functions show them, on a table without rows. One that needs rows leaves them unknown.
    """
    with closing(source.open()) as feed:
        sample = feed.sample()
    if sample is not None:
        steps = tuple(step for step in steps if not isinstance(step, Shard | Skip | Filter))
        samples = Source(source.name, Opener([sample]))
        run = Executor(samples, steps, "the Arrow stream", False, None)
        with suppress(FlowError), closing(run.values()) as items:
            for item in items:
                return _table(item).slice(0, 0)
    return pa.table({})


def _table(item: object) -> Any:
    if isinstance(item, Mapping | Table):
        return to_arrow(columns_of(item))
    if hasattr(item, "__arrow_c_stream__"):  # of pyarrow, Polars or pandas
        return pa.table(item)
    raise TypeError(
        f"an Arrow stream needs items that are tables or dicts, not {type(item).__name__}"
    )
