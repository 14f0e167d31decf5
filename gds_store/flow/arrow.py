"""A flow of tables or dicts, as Arrow's record batches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from gds_store.flow.contract import Operator
from gds_store.flow.offload.batch import brought, plain
from gds_store.flow.operators import Filter, Shard, Skip
from gds_store.flow.running import Running
from gds_store.flow.sources.feed import Source
from gds_store.formats.tables.table import Table
from gds_store.memory.allocators import NUMPY


def reader_of(source: Source, steps: tuple[Operator, ...]) -> Any:
    """The first item is drawn now, for the schema."""
    items = Running(source, steps, "the Arrow stream", False, None).values()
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
                if sorted(batch.schema.names) != sorted(schema.names):
                    raise ValueError(f"an item has {batch.schema.names}, after {schema.names}")
                yield batch if batch.schema == schema else batch.select(schema.names).cast(schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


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
    table = item if isinstance(item, Table) else Table(dict(item), {}, {}, {})
    is_row = all(map(_is_scalar, table.values()))
    return pa.record_batch(
        {n: pa.array([v]) if is_row else _column(table, n) for n, v in table.items()}
    )


def _is_scalar(value: object) -> bool:
    return value is None or np.isscalar(value)


def _host(array: Any) -> Any:
    return brought(NUMPY, plain(array))


def _column(table: Table, name: str) -> Any:
    if not hasattr(values := table[name], "dtype"):
        return pa.array(values)
    if not (isinstance(values, np.ndarray) and values.dtype.kind in "OUS"):
        values = np.atleast_1d(_host(values))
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
