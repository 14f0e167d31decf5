"""The columns of a table whose files need not have the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from gds_store.errors import FormatError
from gds_store.formats.headers import listed
from gds_store.formats.tables.forms import decoded_type, flat_fields, form_of


class Schema:
    """The files' common schema. Types are unified on demand, as unread columns need not agree.

    A field is what a file has at its top. It gives one column, or as a struct one for each of its.

    Attributes:
        fields: The field of each column, by the column's name.
        ambiguous: Names that a file has twice, of fields and of columns.
        metadata: That of each field, or None if the files differ in it.
    """

    def __init__(self) -> None:
        self.fields: dict[str, str] = {}
        self.metadata: dict[str, Any] = {}
        self.ambiguous: set[str] = set()
        self._column_types: dict[str, list[Any]] = {}
        self._field_types: dict[str, list[Any]] = {}
        self._first_files: dict[tuple[str, str], str] = {}  # by a name and its type
        self._latest: Any = None

    @property
    def field_names(self) -> list[str]:
        return list(self._field_types)

    def select(self, names: list[str] | None, keys: Mapping[str, object]) -> list[str]:
        """The columns that these names mean, among the files' and the partitions' `keys`."""
        members: dict[str, list[str]] = {}  # of each struct
        for column, field in self.fields.items():
            struct = column
            while len(struct := struct.rpartition(".")[0]) >= max(len(field), 1):
                members.setdefault(struct, []).append(column)
        # A file may have a column of nothing but nulls where others have a struct.
        hollow = {name for name in members if self._column_types.get(name) == [pa.null()]}
        places = {field: place for place, field in enumerate(self._field_types)}
        own = sorted(self.fields, key=lambda column: places[self.fields[column]])
        every = dict.fromkeys(column for column in (*own, *keys) if column not in hollow)
        if names is None:
            return list(every)
        if absent := [name for name in names if name not in every and name not in members]:
            raise KeyError(f"the table lacks {listed(absent)}; it has {listed(list(every))}")
        chosen = (column for name in names for column in (name, *members.get(name, ())))
        return [column for column in dict.fromkeys(chosen) if column in every]

    def column_type(self, name: str) -> Any:
        return (
            pa.null() if name in self.ambiguous else self._unified(name, self._column_types[name])
        )

    def is_ordered(self, name: str) -> bool:
        """Whether the files have it as ordered categories."""
        kinds = [kind for kind in self._column_types.get(name, ()) if kind != pa.null()]
        return bool(kinds) and all(pa.types.is_dictionary(kind) and kind.ordered for kind in kinds)

    def field_type(self, name: str) -> Any:
        return self._unified(name, self._field_types[name])

    def add(self, schema: Any, file: str) -> None:
        """Take in a file's pyarrow schema."""
        if self._latest is not None and schema.equals(self._latest, check_metadata=True):
            return
        self._latest = schema
        field_counts, column_counts = Counter(schema.names), Counter[str]()
        for field in schema:
            if self.metadata.setdefault(field.name, field.metadata) != field.metadata:
                self.metadata[field.name] = None
            self._note(self._field_types, field.name, field.type, file)
            for name, kind in flat_fields(field.name, field.type):
                self._note(self._column_types, name, kind, file)
                column_counts[name] += 1
                is_in_another_field = self.fields.setdefault(name, field.name) != field.name
                if is_in_another_field or field_counts[field.name] > 1 or column_counts[name] > 1:
                    self.ambiguous.add(name)
            if field_counts[field.name] > 1:
                self.ambiguous.add(field.name)

    def _note(self, types: dict[str, list[Any]], name: str, kind: Any, file: str) -> None:
        if kind not in (known := types.setdefault(name, [])):
            known.append(kind)
            self._first_files[name, str(kind)] = file

    def _unified(self, name: str, own: list[Any]) -> Any:
        kinds = [plain if form_of(plain := decoded_type(kind)) else kind for kind in own]
        if len(kinds) == 1:
            return kinds[0]
        try:
            schemas = [pa.schema({name: kind}) for kind in kinds]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException as error:
            where = ", ".join(f"{kind} in {self._first_files[name, str(kind)]!r}" for kind in own)
            raise FormatError(f"the files' columns do not agree: {name!r} is {where}") from error
