"""What a read of a table has to fetch and decode, in units that threads can take."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.dataset as ds

from gds_store.errors import FormatError, GdsUnavailable
from gds_store.formats.headers import listed
from gds_store.formats.tables import files
from gds_store.formats.tables.columns import Column, Form, column_of, form_of, is_text
from gds_store.formats.tables.fetched import translating
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store import Store

_UNIT_BYTES = 4 << 20  # Smaller groups of a file are fetched together.


class Unit(NamedTuple):
    """Row groups or record batches of one file. `first` counts the rows of all units before."""

    file: files.File
    partition: dict[str, str | None]
    groups: list[int]
    counts: list[int]
    first: int
    nbytes: int


class Piece(NamedTuple):
    """The rows of one group that pass the filter."""

    rows: int
    columns: dict[str, Column]

    def cut(self, first: int, count: int) -> Piece:
        return Piece(count, {name: c.rows(first, count) for name, c in self.columns.items()})


class Scan:
    """It reads the footers of the files that the filter does not rule out.

    Attributes:
        rows: Those of the units, before the filter.
    """

    def __init__(
        self,
        store: Store,
        pattern: str,
        prefix: str,
        columns: list[str] | None,
        filter: Any,
        on_gpu: bool,
    ) -> None:
        if not isinstance(filter, ds.Expression | None):
            raise TypeError(f"filter must be a pyarrow expression, not {type(filter).__name__}")
        self.filter, self._store, self._on_gpu = filter, store, on_gpu
        self._columns = columns
        self._opened: dict[str, files.File] = {}
        found = files.find(store, pattern, prefix)
        self._partitions = files.partition_schema(found)
        kept = self._allowed(found)
        self._schema = self._schema_of(kept or found[:1])
        if len(kept) < len(found) and not (
            set(columns or ()) <= set(self._schema.names) and _binds(filter, self._schema)
        ):
            self._schema = self._schema_of(found)  # Only files that are ruled out may have it.
        names = self._schema.names if columns is None else columns
        if absent := [name for name in names if name not in self._schema.names]:
            raise KeyError(f"the table lacks {listed(absent)}; it has {listed(self._schema.names)}")
        self.types = {name: self._schema.field(name).type for name in names}
        self.forms: dict[str, Form] = {n: f for n, t in self.types.items() if (f := form_of(t))}
        if odd := [f"{name!r} is {t}" for name, t in self.types.items() if name not in self.forms]:
            cause = f"column {', '.join(odd[:5])}, which has no array form"
            raise TypeError(f"{cause}. Name the others in columns=[...]")
        self._names = list(dict.fromkeys([*names, *self._filtered_by()]))
        self.units, self.rows = self._units(kept)
        self.version = [
            (unit.file.file.path, unit.file.file.size, unit.groups) for unit in self.units
        ]

    def read(self, unit: Unit) -> list[Piece]:
        file, own = unit.file, unit.file.schema
        names = [name for name in self._names if name in own.names]
        direct = (
            {}
            if self.filter is not None
            else {n: self.forms[n] for n in names if self._lies_plain(n, own)}
        )
        with translating(file.file):
            groups = file.read(unit.groups, names, direct, self._on_gpu)
            if self._on_gpu and self._store.settings.gds == "require":
                decoded = {n for g in groups for n, c in g.items() if not isinstance(c, Column)}
                if decoded:
                    cause = f"{listed(sorted(decoded))} must be decoded on the host, not by cuFile"
                    raise GdsUnavailable(cause, fix='Use gds="auto".')
            return [self._piece(unit, *pair) for pair in zip(unit.counts, groups, strict=True)]

    def _lies_plain(self, name: str, own: Any) -> bool:
        kind, form = own.field(name).type, self.forms[name]
        is_encoded = form.is_coded or form.plain.kind == "b" or pa.types.is_dictionary(kind)
        return kind == self.types[name] and not is_encoded

    def _piece(self, unit: Unit, rows: int, found: dict[str, Any]) -> Piece:
        for name in self._names:
            kind, array = self._schema.field(name).type, found.get(name)
            if array is None:  # A file may also lack a column that others have.
                text = unit.partition.get(name)
                found[name] = (
                    pa.repeat(files.value_of(text, kind), rows)
                    if text is not None
                    else pa.nulls(rows, kind)
                )
            elif not isinstance(array, Column):
                if len(array) != rows:
                    raise FormatError(f"column {name!r} has {len(array)} rows, and needs {rows}")
                is_coded = pa.types.is_dictionary(array.type) and is_text(array.type.value_type)
                if is_coded and name not in self._filters:
                    kind = pa.dictionary(pa.int32(), kind)
                if array.type != kind:
                    found[name] = _cast(array, name, kind)
        if self.filter is not None:
            # Columns that are only the filter's may be of types that pyarrow cannot filter.
            table = pa.table(found)
            mask = ds.dataset(table).to_table({"passes": self.filter}, use_threads=False).column(0)
            passed = table.select([*self.forms]).filter(mask)
            rows, found = passed.num_rows, {name: passed[name] for name in self.forms}
        return Piece(
            rows,
            {
                name: array
                if isinstance(array := found[name], Column)
                else column_of(array, name, form)
                for name, form in self.forms.items()
            },
        )

    def _allowed(self, found: list[files.Found]) -> list[files.Found]:
        if self.filter is None or not len(self._partitions):
            return found
        with suppress(pa.ArrowException):  # It speaks of other columns too.
            return files.allowed(found, self._partitions, self.filter)
        schema = self._schema_of(found[:1])
        return files.allowed(found, schema, self.filter) if _binds(self.filter, schema) else found

    def _schema_of(self, found: list[files.Found]) -> Any:
        def open_one(one: files.Found) -> None:
            self._opened[one.path] = files.open_file(self._store, one)

        self._each(open_one, [one for one in found if one.path not in self._opened])
        paths = {}
        for one in found:
            with translating((file := self._opened[one.path]).file):
                paths[pa.schema(map(_usable, file.schema))] = one.path
        schemas, first, text = [], dict[str, Any](), str(self.filter)
        for schema, path in paths.items():
            if twice := [n for n in schema.names if schema.get_field_index(n) < 0]:
                raise FormatError(f"it has two columns named {twice[0]!r}", path=path)
            # Columns that nobody reads need not agree.
            used = self._columns or schema.names
            fields = (
                f if f.name in used or f.name in text else first.setdefault(f.name, f)
                for f in schema
            )
            schemas.append(pa.schema(fields))
        try:
            schema = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise FormatError(f"the files' columns do not agree ({error})") from error
        return pa.schema([*schema, *(f for f in self._partitions if f.name not in schema.names)])

    def _filtered_by(self) -> list[str]:
        """pyarrow does not list an expression's columns. They are those that it must have."""
        self._filters: list[str] = []
        if self.filter is not None:
            schema, text = self._schema, str(self.filter)
            try:
                _filtered(schema.empty_table(), self.filter)
            except (pa.ArrowException, TypeError) as error:
                words = str(error).splitlines()[0]
                raise ValueError(f"the filter does not fit the table: {words}") from error
            named = [name for name in schema.names if name in text]
            if not _binds(self.filter, pa.schema(map(schema.field, named))):
                raise ValueError("the filter must give its columns by name, and not by position")
            self._filters = [
                name
                for name in named
                if not _binds(self.filter, schema.remove(schema.get_field_index(name)))
            ]
        return self._filters

    def _units(self, found: list[files.Found]) -> tuple[list[Unit], int]:
        groups: dict[str, list[tuple[int, int, int]]] = {}

        def survey(one: files.Found) -> None:
            file = self._opened[one.path]
            names = [name for name in self._names if name in file.schema.names]
            with translating(file.file):
                groups[one.path] = file.groups(names, self.filter, self._schema)

        self._each(survey, found)
        units, total = list[Unit](), 0
        for one in found:
            file = self._opened[one.path]
            for number, rows, nbytes in (group for group in groups[one.path] if group[1]):
                if not units or units[-1].file is not file or units[-1].nbytes >= _UNIT_BYTES:
                    units.append(Unit(file, one.partition, [], [], total, 0))
                units[-1].groups.append(number)
                units[-1].counts.append(rows)
                units[-1], total = (
                    units[-1]._replace(nbytes=units[-1].nbytes + nbytes),
                    total + rows,
                )
        return units, total

    def _each(self, task: Any, items: Iterable[files.Found]) -> None:
        for_each(task, items := list(items), min(len(items), io_depth()))


def _usable(field: Any) -> tuple[str, Any]:
    """Polars writes strings as views, which few of pyarrow's functions take."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    kind = field.type
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return field.name, plain.get(kind, kind) if is_text(kind) else kind


def _cast(array: Any, name: str, kind: Any) -> Any:
    if pa.types.is_dictionary(array.type) and is_text(kind):
        array = array.cast(pa.dictionary(pa.int32(), kind))
    try:
        return array.cast(kind)
    except pa.ArrowException as error:
        cause = f"column {name!r} is {array.type} here, and does not fit other files' {kind}"
        raise FormatError(f"{cause} ({error})") from error


def _filtered(table: Any, filter: Any) -> Any:
    return ds.dataset(table).to_table(filter=filter, use_threads=False)


def _binds(filter: Any, schema: Any) -> bool:
    try:
        _filtered(schema.empty_table(), filter)
    except (pa.ArrowException, TypeError):
        return False
    return True
