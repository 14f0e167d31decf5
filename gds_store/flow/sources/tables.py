"""`from_table`."""

from __future__ import annotations

import hashlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from gds_store.errors import Operation
from gds_store.flow.contract import QUEUE_BYTES, Item, StageReport
from gds_store.flow.sources.stored import Recorded
from gds_store.formats.arrays.destinations import Maker
from gds_store.formats.tables.builder import Builder, coders_for
from gds_store.formats.tables.parquet import ParquetFile
from gds_store.formats.tables.scan import Piece, Scan, Unit
from gds_store.formats.tables.table import Table
from gds_store.memory.caller import Caller
from gds_store.runtime.ahead import Ahead
from gds_store.runtime.workers import check_cancelled, io_depth
from gds_store.store import Store

_Draft = tuple[int, list[Piece]]  # an item's number, and its rows on the host or in their files


class TableFeed(Recorded):
    """Threads decode units. Their rows are cut into items in order, which other threads upload."""

    def __init__(
        self, store: Store, pattern: str, prefix: str, columns: Any, filter: Any, rows: int
    ) -> None:
        super().__init__(store)
        with Operation("from_table", None):
            self._scan = Scan(self.store, pattern, prefix, columns, filter, self.device != "cpu")
        self._name, self._rows, self._coders = prefix + pattern, rows, coders_for(self._scan)
        self._filter = str(filter)
        self.count = -(-self._scan.rows // rows) if filter is None else None
        self.version = hashlib.sha256(ascii(self._scan.version).encode()).digest()

    def identity(self) -> object:
        return self.version, self._rows, self._filter

    def label(self, number: int) -> str:
        return f"rows from {number * self._rows} of {self._name!r}"

    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        row_bytes = sum(form.row_bytes for form in self._scan.forms.values())
        limits = {"threads": io_depth(), "least": 2, "limit_bytes": QUEUE_BYTES // 2}
        decoding = Ahead[Unit, tuple[Unit, list[Piece]]](
            lambda u: (u, self._scan.read(u)), lambda u: u.nbytes, caller, **limits
        )
        building = Ahead(self._build, lambda _: self._rows * row_bytes, caller, **limits)
        numbers = range(1 << 62 if self.count is None else self.count)[share]
        units = (u for u in self._scan.units if self.count is None or self._is_wanted(u, numbers))
        try:
            with closing(decoding.results(units)) as decoded:
                yield from building.results(self._drafts(decoded, numbers))
        finally:
            self.reading_seconds += decoding.seconds + building.seconds

    def sample(self) -> Table:
        return self._build((0, []))[0]  # type: ignore[no-any-return]

    def report(self, name: str, items: int, awaited_seconds: float) -> StageReport:
        report = super().report(name, items, awaited_seconds)
        if self.device == "cpu" and any(isinstance(u.file, ParquetFile) for u in self._scan.units):
            return replace(report, note=f"{report.note}; Parquet is decoded on the host")
        return report

    def _is_wanted(self, unit: Unit, numbers: range) -> bool:
        first, last = (row // self._rows for row in (unit.first, unit.first + sum(unit.counts) - 1))
        later = numbers[max(-(-(first - numbers.start) // numbers.step), 0) :]
        return bool(later) and later[0] <= last

    def _drafts(
        self, decoded: Iterable[tuple[Unit, list[Piece]]], numbers: range
    ) -> Iterator[_Draft]:
        row, draft = 0, list[Piece]()
        for unit, pieces in decoded:
            row = row if self.count is None else unit.first
            for piece in pieces:
                check_cancelled()
                for name, coder in self._coders.items():
                    piece.columns[name] = coder.recode(piece.columns[name])
                start, end = row, row + piece.rows
                while row < end:
                    number, done = divmod(row, self._rows)
                    count = min(self._rows - done, end - row)
                    if number in numbers:
                        draft.append(piece.cut(row - start, count))
                        if done + count == self._rows:
                            yield number, draft
                            draft = []
                    row += count
        if draft:
            yield (row - 1) // self._rows, draft

    def _build(self, draft: _Draft) -> Item:
        number, pieces = draft
        maker, first = Maker(self.device, self.framework), 0
        builder = Builder(self._scan, sum(piece.rows for piece in pieces), maker)
        for rows, columns in pieces:
            for name, column in columns.items():
                builder.put(first, name, column)
            first += rows
        return builder.finish(self._coders), number
