"""The source of `from_table`: a table in parts of so many rows."""

from __future__ import annotations

import hashlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from gds_store.errors import Operation
from gds_store.flow.contract import QUEUE_BYTES, Item
from gds_store.flow.sources.stored import Recorded
from gds_store.formats.arrays.destinations import ArrayFactory
from gds_store.formats.tables.builder import Builder
from gds_store.formats.tables.pieces import Piece
from gds_store.formats.tables.query import Query
from gds_store.formats.tables.scan import Scan, Unit
from gds_store.formats.tables.table import Table
from gds_store.memory.caller import Caller
from gds_store.runtime.ahead import Ahead
from gds_store.runtime.workers import check_cancelled, io_depth
from gds_store.store.patterns import Home, Patterns

_Draft = tuple[int, list[Piece]]  # an item's number, and its rows on the host or in their files


class TableFeed(Recorded):
    """Threads decode units. Their rows are cut into items in order, which other threads upload."""

    def __init__(self, patterns: Patterns, query: Query, rows: int) -> None:
        super().__init__(patterns.homes[0].store)
        homes = tuple(Home(self.also(store), prefix) for store, prefix in patterns.homes)
        with Operation("from_table", None):
            self._scan = scan = Scan(replace(patterns, homes=homes), query, self.device != "cpu")
        self._name, self._rows, self._filter = patterns.name, rows, str(query.filter)
        self._fixed = query.categories
        self.count = -(-scan.rows // rows) if query.filter is None else None
        layout = [
            (unit.found.path, unit.file.handle.size, [group.number for group in unit.groups])
            for unit in scan.units
        ]
        self.version = hashlib.sha256(ascii(layout).encode()).digest()

    def identity(self) -> object:
        return self.version, self._rows, self._filter, *sorted(self._fixed.items())

    def label(self, number: int) -> str:
        return f"rows from {number * self._rows} of {self._name}"

    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        numbers = range(1 << 62 if self.count is None else self.count)[share]
        end = (numbers[-1] + 1) * self._rows if numbers else 0
        # A code depends on all strings before it, so those of other shares are encoded too.
        strings = [name for name, e in self._scan.encoders.items() if not e.categories.is_fixed]

        def is_wanted(unit: Unit) -> bool:
            return self.count is None or self._is_wanted(unit, numbers)

        row_bytes = sum(unit.nbytes for unit in self._scan.units) // max(self._scan.rows, 1)
        limits = {"threads": io_depth(), "least": 2, "limit_bytes": QUEUE_BYTES // 2}
        decoding = Ahead[Unit, tuple[Unit, list[Piece]]](
            lambda u: (u, self._scan.read(u, None if is_wanted(u) else strings)),
            lambda u: u.nbytes,
            caller,
            **limits,
        )
        building = Ahead(self._build, lambda _: self._rows * row_bytes, caller, **limits)
        units = (u for u in self._scan.units if is_wanted(u) or (strings and u.first < end))
        try:
            with closing(decoding.results(units)) as decoded:
                yield from building.results(self._drafts(decoded, numbers))
        finally:
            self.reading_seconds += decoding.seconds + building.seconds

    def sample(self) -> Table:
        return self._build((0, []))[0]  # type: ignore[no-any-return]

    def _is_wanted(self, unit: Unit, numbers: range) -> bool:
        first, last = (row // self._rows for row in (unit.first, unit.first + unit.rows - 1))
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
                for name, encoder in self._scan.encoders.items():
                    if name in piece.columns:
                        piece.columns[name] = encoder.encode(piece.columns[name])
                start, end = row, row + piece.rows
                while row < end:
                    number, done = divmod(row, self._rows)
                    count = min(self._rows - done, end - row)
                    if number in numbers:
                        draft.append(piece.slice(row - start, count))
                        if done + count == self._rows:
                            yield number, draft
                            draft = []
                    row += count
        if draft:
            yield (row - 1) // self._rows, draft

    def _build(self, draft: _Draft) -> Item:
        number, pieces = draft
        factory, first = ArrayFactory(self.device, self.framework), 0
        builder = Builder(self._scan, sum(piece.rows for piece in pieces), factory)
        for rows, columns in pieces:
            for name, column in columns.items():
                builder.put(first, name, column)
            first += rows
        return builder.finish(), number
