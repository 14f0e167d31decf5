"""The scan of a table: what must be fetched and decoded, in units that threads can take."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from gds_store.errors import FormatError
from gds_store.formats.headers import listed
from gds_store.formats.tables import discovery, filters
from gds_store.formats.tables.categories import Categories
from gds_store.formats.tables.column import take_arrow
from gds_store.formats.tables.discovery import Found
from gds_store.formats.tables.file import Group, TableFile, translating
from gds_store.formats.tables.filters import Filter, Misfit
from gds_store.formats.tables.forms import Form, cast, flat_arrays, form_of, simplified
from gds_store.formats.tables.nulls import stand_ins
from gds_store.formats.tables.parquet import ParquetFile
from gds_store.formats.tables.pieces import Encoder, InFile, Piece
from gds_store.formats.tables.query import Query
from gds_store.formats.tables.schemas import Schema
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store.patterns import Patterns

_UNIT_BYTES = 4 << 20  # Smaller groups of a file are fetched together.
_AMBIGUOUS = "is in doubt, as a file has several columns of that name"
_INEXACT = (
    "has INT96 times with both nanoseconds and years beyond 1677 to 2262, which no unit holds"
)


class Unit(NamedTuple):
    """Row groups or record batches of one file. `first` counts the rows of all units before."""

    found: Found
    file: TableFile
    groups: list[Group]
    first: int
    rows: int = 0
    nbytes: int = 0


class Scan:
    """The plan of a table's read, from the footers of the files that the filter leaves.

    Attributes:
        types, forms: Of each chosen column. The form is None for one that has no array form.
        refusals: Why some columns are not read at all.
        nulls: What the user has stand for a column's nulls.
        null_for_all: The user's one value for all columns, if there is one.
        encoders: For the columns of strings.
        rows: Those of the units, before the filter.
    """

    def __init__(self, patterns: Patterns, query: Query, on_gpu: bool) -> None:
        filters.check(query.filter)
        self._query, self._on_gpu = query, on_gpu
        self._opened: dict[tuple[object, str], TableFile] = {}
        self._int96_units: dict[str, str | None] = {}
        found = discovery.find(patterns)
        self._keys = discovery.key_types(found)
        kept = self._allowed(found)
        try:
            self._resolve(kept or found[:1])
        except (KeyError, Misfit):
            try:
                self._resolve(found)  # Only files that are ruled out may have the column.
            except Misfit as error:
                raise ValueError(*error.args) from None
        self.null_for_all = None if isinstance(query.nulls, dict) else query.nulls
        self.units = self._units(kept)
        self.rows = sum(unit.rows for unit in self.units)
        self.encoders = self._encoders()

    def read(self, unit: Unit, only: Collection[str] | None = None) -> list[Piece]:
        """For each of its groups in which any pass the filter, those rows.

        Args:
            only: The columns to read, if not all. There must be no filter.
        """
        numbers, names = [group.number for group in unit.groups], self._fields_in(unit.file)
        if only is not None:
            fields = {self._field_of.get(name) for name in only}
            names = [name for name in names if name in fields]
        with translating(unit.found.name):
            found = unit.file.read(numbers, names, self._direct(unit.file, names), self._on_gpu)
            pairs = zip(unit.groups, found, strict=True)
            pieces = [self._piece(unit, *pair, only or self.types) for pair in pairs]
        return [piece for piece in pieces if piece.rows]

    def _encoders(self) -> dict[str, Encoder]:
        """Columns that are given one list share their categories, so their codes compare."""
        encoders, shared = {}, dict[object, Categories]()
        for name, form in self.forms.items():
            if not (form and form.is_text):
                continue
            kind = form.leaf.kind
            categories: Categories | None
            if (words := self._query.categories.get(name)) is None:
                categories = Categories(kind, self.rows)
                categories.metadata = None if name in self.nulls else self._ordered.get(name)
            elif (categories := shared.get((str(kind), words))) is None:
                categories = shared[str(kind), words] = Categories.fixed(kind, words)
            categories.is_ordered |= name in self._ordered
            encoders[name] = Encoder(categories, self.nulls.get(name), name)
        return encoders

    def _allowed(self, found: list[Found]) -> list[Found]:
        if self._query.filter is None or not self._keys:
            return found
        for files in ([], found[:1]):  # No file is opened unless the filter has more than keys.
            with suppress(Misfit, pa.ArrowException):
                return discovery.allowed(found, self._bound(self._schema_of(files)))
        return found

    def _bound(self, schema: Schema) -> Filter:
        names = [name for name in schema.field_names if name not in schema.ambiguous]
        return filters.bind(self._query.filter, names, schema.field_type, self._keys)

    def _resolve(self, found: list[Found]) -> None:
        """Find the chosen columns and those of the filter."""
        schema = self._schema_of(found)
        inexact = {field for field, unit in self._int96_units.items() if unit is None}
        self.refusals = {
            name: _INEXACT for name, field in schema.fields.items() if field in inexact
        }
        self.refusals |= dict.fromkeys(schema.ambiguous, _AMBIGUOUS)
        self.types = {
            name: schema.column_type(name) if name in schema.fields else self._keys[name][0]
            for name in schema.select(self._query.columns, self._keys)
        }
        self.forms = {
            name: None if name in self.refusals else form_of(kind)
            for name, kind in self.types.items()
        }
        self.nulls = stand_ins(self._query.nulls, self.forms)
        texts = {name for name, form in self.forms.items() if form and form.is_text}
        if absent := [name for name in self._query.categories if name not in texts]:
            raise KeyError(f"categories names {listed(absent)}, but no such strings are read")
        self._field_of = schema.fields
        self._ordered = {
            name: schema.metadata.get(name) for name in texts if schema.is_ordered(name)
        }
        self.filter = None if self._query.filter is None else self._bound(schema)
        columns = (name for name in self.types if name not in self.refusals)
        fields = [schema.fields[name] for name in columns if name in schema.fields]
        self._fields = [*dict.fromkeys(fields + (self.filter.schema.names if self.filter else []))]

    def _schema_of(self, found: list[Found]) -> Schema:
        def open_one(one: Found) -> None:
            self._opened[one.home, one.path] = discovery.open_file(one)

        _each(open_one, [one for one in found if (one.home, one.path) not in self._opened])
        schema = Schema()
        for one in found:
            with translating(one.name):
                if isinstance(file := self._opened[one.home, one.path], ParquetFile):
                    self._choose_units(file)
                schema.add(file.schema, one.name)
        return schema

    def _choose_units(self, file: ParquetFile) -> None:
        """The first file that has a column of INT96 times decides their unit for all."""
        units = self._int96_units
        units |= file.exact_units([*filter(self._query.may_need, file.int96 - units.keys())])
        file.use_nanoseconds([name for name in file.int96 if units.get(name) == "ns"])

    def _units(self, found: list[Found]) -> list[Unit]:
        groups: dict[TableFile, list[Group]] = {}

        def survey(one: Found) -> None:
            names = self._fields_in(file := self._opened[one.home, one.path])
            # Statistics say nothing of a column whose value is the folder's.
            keys = (
                one.partition.keys() & names & set(self.filter.schema.names) if self.filter else ()
            )
            with translating(one.name):
                groups[file] = file.groups(names, None if keys else self.filter)
                # A count of rows that damage has made 0 must not drop the group.
                if empty := [group.number for group in groups[file] if not group.rows]:
                    for arrays in file.read(empty, names, {}, False):
                        _check_rows(arrays, 0)

        _each(survey, list({(one.home, one.path): one for one in found}.values()))
        units, total = list[Unit](), 0
        for one in found:
            file = self._opened[one.home, one.path]
            for group in (group for group in groups[file] if group.rows):
                if not units or units[-1].found is not one or units[-1].nbytes >= _UNIT_BYTES:
                    units.append(Unit(one, file, [], total))
                (unit := units[-1]).groups.append(group)
                total += group.rows
                units[-1] = unit._replace(
                    rows=total - unit.first, nbytes=unit.nbytes + group.nbytes
                )
        return units

    def _fields_in(self, file: TableFile) -> list[str]:
        own = set(file.schema.names)
        return [name for name in self._fields if name in own]

    def _direct(self, file: TableFile, names: list[str]) -> dict[str, Form]:
        """The columns that may go from the file to their arrays undecoded."""
        forms = {} if self.filter else {name: self.forms.get(name) for name in names}
        return {
            name: form
            for name, form in forms.items()
            if form and form.is_plain and file.schema.field(name).type == form.kind
        }

    def _piece(
        self, unit: Unit, group: Group, fields: dict[str, Any], names: Collection[str]
    ) -> Piece:
        _check_rows(fields, rows := group.rows)
        arrays: dict[str, Any] = {}
        for name, field in fields.items():
            arrays.update({name: field} if isinstance(field, InFile) else flat_arrays(name, field))

        def column(found: dict[str, Any], name: str, kind: Any, form: Form | None) -> Any:
            array = found.get(name)
            # As in pyarrow, a folder's name counts, even if the file has that column.
            if (value := discovery.key_of(unit.found, name, kind)) is not None:
                array = pa.chunked_array([pa.repeat(value, rows)])
            elif isinstance(array, InFile):
                return array
            elif array is None:  # The file lacks a column that others have.
                text = unit.found.partition.get(name)
                chunk = (
                    pa.nulls(rows, kind)
                    if text is None
                    else pa.repeat(discovery.value_of(text, kind), rows)
                )
                array = pa.chunked_array([chunk])
            if not form:
                return cast(array, kind, name)
            return pa.chunked_array([simplified(chunk, form, name) for chunk in array.chunks])

        columns = {
            name: column(arrays, name, self.types[name], self.forms[name])
            for name in names
            if name not in self.refusals
        }
        if not self.filter:
            return Piece(rows, columns)
        operands = {}
        for field in self.filter.schema:
            is_simple = not field.type.num_fields and not hasattr(field.type, "storage_type")
            # pyarrow's own cast of list views gives wrong offsets.
            has_views = "list_view<" in str(getattr(fields.get(field.name), "type", ""))
            form = form_of(field.type) if is_simple or has_views else None
            operand = column(fields, field.name, field.type, form)
            operands[field.name] = cast(operand, field.type, field.name)
        passing = self.filter.passing(rows, operands)
        if len(passing) < rows:
            columns = {name: take_arrow(array, passing) for name, array in columns.items()}
        return Piece(len(passing), columns)


def _check_rows(arrays: dict[str, Any], rows: int) -> None:
    for name, array in arrays.items():
        if not isinstance(array, InFile) and len(array) != rows:
            raise FormatError(f"column {name!r} has {len(array)} rows, and its group claims {rows}")


def _each(task: Callable[[Found], None], items: list[Found]) -> None:
    for_each(task, items, min(len(items), io_depth()))
