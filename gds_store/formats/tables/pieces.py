"""Some rows of a table, between their file and their arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gds_store.formats.tables.categories import Categories
from gds_store.formats.tables.forms import lengths_of, lists_of, nulls_of
from gds_store.store.handle import Handle


class InFile(NamedTuple):
    """Rows of a column that lie in a file as they will in an array. At nulls it holds anything."""

    file: Handle
    offset: int
    rows: int
    row_bytes: int
    valid: np.ndarray[Any, Any] | None = None

    def slice(self, first: int, rows: int) -> InFile:
        valid = None if self.valid is None else self.valid[first : first + rows]
        return self._replace(offset=self.offset + first * self.row_bytes, rows=rows, valid=valid)

    def items(self, width: int) -> InFile:
        """Those of its lists."""
        valid = None if self.valid is None else self.valid.repeat(width)
        return InFile(self.file, self.offset, self.rows * width, self.row_bytes // width, valid)


class Piece(NamedTuple):
    """Some rows of a table.

    Each of its columns is `InFile`, or a chunked array that is `simplified` if it has a form.
    """

    rows: int
    columns: dict[str, Any]

    def slice(self, first: int, rows: int) -> Piece:
        return Piece(rows, {name: c.slice(first, rows) for name, c in self.columns.items()})


class Encoder:
    """The encoder of one column's strings as codes. Give it the pieces in order."""

    def __init__(self, categories: Categories, null: str | bytes | None, name: str) -> None:
        self.categories, self._null, self._name = categories, null, name
        self._fixed = categories.as_bytes() if categories.is_fixed else None
        self._dictionary: Any = None  # the latest, which the next batch often has too
        self._dictionary_codes: Any = None

    def encode(self, column: Any) -> Any:
        return pa.chunked_array([self._encoded(chunk) for chunk in column.chunks])

    def null_code(self) -> int:
        return self.categories.code_for(self._null)

    def _encoded(self, array: Any) -> Any:
        if pa.types.is_large_list(array.type):
            if array.null_count:
                self.null_code()  # A null row may become a row of nulls.
            return lists_of(self._encoded(array.flatten()), lengths_of(array), nulls_of(array))
        if pa.types.is_dictionary(array.type):
            if self._dictionary is None or not array.dictionary.equals(self._dictionary):
                self._dictionary = array.dictionary
                self._dictionary_codes = self._codes(array.dictionary)
                if self.categories.is_ordered and self._fixed is None:
                    steps = np.diff(self._dictionary_codes.drop_null())
                    self.categories.is_order_lost |= bool((steps < 0).any())
            codes = self._dictionary_codes.take(array.indices)
        else:
            codes = self._codes(array)
        if codes.null_count and self._fixed is not None:
            others = array.filter(codes.is_null()).cast(pa.large_binary()).drop_null()
            if len(others):
                word = others[0].as_py().decode(errors="replace")
                raise ValueError(f"column {self._name!r} has {word!r}, which its categories lack")
        if codes.null_count:
            self.null_code()  # Now, so that it is the same in each run.
        return codes

    def _codes(self, words: Any) -> Any:
        if self._fixed is not None:
            return pc.index_in(words, self._fixed, skip_nulls=True)
        if (nulls := nulls_of(words)) is None:
            return pa.array(self.categories.encode(words))
        codes = np.zeros(len(words), np.int32)
        codes[~nulls] = self.categories.encode(words.drop_null())
        return pa.array(codes, mask=nulls)
