"""`read_table`, which reads a whole table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from gds_store.errors import Operation
from gds_store.formats.arrays.destinations import ArrayFactory
from gds_store.formats.tables.query import Query
from gds_store.formats.tables.table import Table
from gds_store.runtime.workers import check_cancelled, for_each, io_depth
from gds_store.store.patterns import Locations, Patterns


def read_table(
    url: Locations,
    *,
    columns: Iterable[str] | None = None,
    filter: Any = None,
    nulls: Any = None,
    categories: Mapping[str, Iterable[str | bytes | None]] | None = None,
    device: str | None = None,
    framework: Literal["torch", "jax"] | None = None,
) -> Table:
    """Read columns of Parquet or Arrow IPC as arrays. It needs the extra `arrow`.

    Args:
        url: A file, a glob, a folder, which may have Hive partitions, or a list of such.
        columns: By default all. No others are read, but for those of the filter. A struct's
            fields are named "s.a", and "s" means all of them.
        filter: A pyarrow expression, such as `pyarrow.compute.field("year") > 2020`. Partitions
            and row groups that it rules out are not read.
        nulls: A value to stand for nulls in each column that can hold it, or a dict of one for
            each column. By default a null is NaN in floats, NaT in NumPy's times, and the category
            None in strings, and any other column with nulls raises when it is indexed.
        categories: For columns of strings, all that they may hold, in the order of their codes.
            By default the codes follow the data, so other files or filters give others.
        device, framework: As for `load`.

    Raises:
        KeyError: There is no such column.
        FormatError: A file is damaged, or is no table.
    """
    query = Query.checked(columns, filter, nulls, categories)
    from gds_store.formats.tables.builder import Builder
    from gds_store.formats.tables.pieces import Piece
    from gds_store.formats.tables.scan import Scan

    patterns = Patterns.of(url)
    settings = patterns.homes[0].store.settings
    factory = ArrayFactory(
        settings.device if device is None else device, framework or settings.framework
    )
    with Operation("read_table", None):
        scan = Scan(patterns, query, factory.on_gpu)
        units, encoders = scan.units, scan.encoders
        most_bytes = max((unit.nbytes for unit in units), default=1) or 1
        fitting = max(settings.tuning.staging_bytes // most_bytes, 2)
        workers = min(len(units), settings.tuning.threads or io_depth(), fitting)
        # What has to wait: for the count of rows that pass, or for the strings before it.
        waiting: list[list[Piece]] = [[] for _ in units]
        early = Builder(scan, scan.rows, factory) if filter is None else None

        def read(number: int) -> None:
            first, waiting[number] = units[number].first, scan.read(units[number])
            if early:
                for rows, found in waiting[number]:
                    for name in found.keys() - encoders.keys():
                        early.put(first, name, found.pop(name))
                    first += rows

        for_each(read, range(len(units)), workers)
        pieces = [piece for some in waiting for piece in some]
        builder, first = early or Builder(scan, sum(piece.rows for piece in pieces), factory), 0
        for rows, found in pieces:
            check_cancelled()
            while found:
                name, column = found.popitem()
                encoder = encoders.get(name)
                builder.put(first, name, encoder.encode(column) if encoder else column)
            first += rows
        return builder.finish()
