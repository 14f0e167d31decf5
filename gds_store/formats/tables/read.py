"""Reads a whole table."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, Literal

from gds_store.errors import Operation
from gds_store.extras import need
from gds_store.formats.arrays.destinations import Maker
from gds_store.formats.tables.table import Table
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store import globs
from gds_store.store.locations import Location, naming


def read_table(
    url: Location,
    *,
    columns: Iterable[str] | None = None,
    filter: Any = None,
    device: str | None = None,
    framework: Literal["torch", "jax"] | None = None,
) -> Table:
    """Read columns of Parquet or Arrow IPC as arrays. It needs the extra `arrow`.

    Args:
        url: A file, a glob, or a folder, which may have Hive partitions.
        columns: By default all. No others are read, but for those of the filter.
        filter: A pyarrow expression, such as `pyarrow.compute.field("year") > 2020`. Partitions
            and row groups that it rules out are not read.
        device, framework: As for `load`.

    Raises:
        KeyError: There is no such column.
        TypeError: A column's type has no array form.
        FormatError: A file is damaged, or is no table.
    """
    names = checked_columns(columns)
    from gds_store.formats.tables.builder import Builder, coders_for
    from gds_store.formats.tables.scan import Piece, Scan

    store, pattern, prefix = globs.locate_pattern(url)
    settings = store.settings
    maker = Maker(settings.device if device is None else device, framework or settings.framework)
    with naming(url), Operation("read_table", None):
        scan = Scan(store, pattern, prefix, names, filter, maker.on_gpu)
        units, coders = scan.units, coders_for(scan)
        most_bytes = max((unit.nbytes for unit in units), default=1) or 1
        fitting = max(settings.tuning.staging_bytes // most_bytes, 2)
        workers = min(len(units), settings.tuning.threads or io_depth(), fitting)
        # What has to wait: for the count of rows that pass, or for the strings before it.
        waiting: list[list[Piece]] = [[] for _ in units]
        builder = Builder(scan, scan.rows, maker) if filter is None else None

        def read(number: int) -> None:
            first = units[number].first
            for rows, found in scan.read(units[number]):
                for name in [name for name in found if name not in coders] if builder else ():
                    builder.put(first, name, found.pop(name))  # type: ignore[union-attr]
                waiting[number].append(Piece(rows, found))
                first += rows

        for_each(read, range(len(units)), workers)
        pieces = [piece for some in waiting for piece in some]
        builder = builder or Builder(scan, sum(piece.rows for piece in pieces), maker)
        starts = accumulate((piece.rows for piece in pieces), initial=0)
        for first, (_, found) in zip(starts, pieces, strict=False):
            for name in list(found):
                column = found.pop(name)
                builder.put(first, name, coders[name].recode(column) if name in coders else column)
        return builder.finish(coders)


def checked_columns(columns: Iterable[str] | None) -> list[str] | None:
    need("pyarrow", "reading tables", "arrow")
    if columns is None:
        return None
    names = [columns] if isinstance(columns, str) else list(columns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("columns must be names")
    if not names or len(set(names)) < len(names):
        raise ValueError("columns must name at least one, and each once")
    return names
