"""The row groups of a Parquet file, which pyarrow decodes from bytes that we have fetched."""

from __future__ import annotations

import functools
import itertools
import math
import mmap
import operator
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from gds_store import system
from gds_store.errors import FormatError, Unsupported
from gds_store.formats.tables.file import Group, Held, TableFile, fetch
from gds_store.formats.tables.filters import Filter
from gds_store.formats.tables.forms import Form, decoded_type
from gds_store.runtime.workers import for_each
from gds_store.store.handle import Handle
from gds_store.store.raw_file import RawFile

_MOST_FLOATS = 4  # of a filter that is to rule groups out, as each doubles the work
_STRINGS = pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.string_view()
_LENGTH_BYTES = 4  # of each string that is not a code


class ParquetFile(TableFile):
    """A Parquet file.

    Spark's and Hive's INT96 times are read as microseconds, unless `use_nanoseconds` is called.

    They often reach the year 9999, which wraps round in pyarrow's own choice of nanoseconds.
    """

    def __init__(self, handle: Handle, tail: Held) -> None:
        self.handle = handle
        source = RawFile(handle, ahead=0, held=tail)
        opened = pq.ParquetFile(source, pre_buffer=False, coerce_int96_timestamp_unit="us")
        self._metadata, self.schema = opened.metadata, opened.schema_arrow
        self._nanoseconds: set[str] = set()

    def groups(self, names: list[str], filter: Filter | None) -> list[Group]:
        self._check(names)
        leaves, found = self._leaves_of(names), []
        for number in self._allowed(filter) if filter else range(self._metadata.num_row_groups):
            group = self._metadata.row_group(number)
            chunks, rows = [*map(group.column, leaves)], group.num_rows
            if rows < 0 or any(chunk.num_values < rows for chunk in chunks):
                raise FormatError(f"a row group claims {rows} rows, which its columns do not have")
            nbytes = sum(max(c.total_uncompressed_size, 8 * c.num_values) for c in chunks)
            found.append(Group(number, rows, nbytes))
        return found

    def read(
        self, numbers: list[int], names: list[str], direct: dict[str, Form], to_gpu: bool
    ) -> list[dict[str, Any]]:
        handle = self.handle.via_host("Parquet is decoded on the host", to_gpu=to_gpu)
        source = self._fetch(handle, numbers, names)
        found: list[dict[str, Any]] = [{} for _ in numbers]

        def decode(some: list[str]) -> None:
            coarse = self._decode(source, numbers, some, "us")
            times = [name for name in some if name in self.int96]
            fine = self._decode(source, numbers, times, "ns") if times else coarse
            for columns, arrays, finer in zip(found, coarse, fine, strict=True):
                columns.update(arrays)
                columns.update({n: self._exact(n, arrays[n], finer[n]) for n in times})

        # Each reader costs as much as the file has columns, so there are few.
        count = min(len(names), 2 * system.cores())
        shares = [names[first::count] for first in range(count)]
        for_each(decode, shares, min(count, system.cores()))
        return found

    def exact_units(self, times: list[str]) -> dict[str, str | None]:
        """For each of these fields of INT96 times, the unit that holds its first rows, if any."""
        if not times:
            return {}
        if not (numbers := [group.number for group in self.groups(times, None) if group.rows][:1]):
            return {}
        source = self._fetch(self.handle, numbers, times)
        (coarse,), (fine,) = (self._decode(source, numbers, times, unit) for unit in ("us", "ns"))
        return {name: _exact_unit(coarse[name], fine[name]) for name in times}

    def use_nanoseconds(self, names: list[str]) -> None:
        self._nanoseconds.update(names)
        if names:
            fine = self._reader(RawFile(self.handle), "ns").schema_arrow
            pairs = zip(self.schema, fine, strict=True)
            self.schema = pa.schema(b if a.name in self._nanoseconds else a for a, b in pairs)

    def _exact(self, name: str, coarse: Any, fine: Any) -> Any:
        is_fine = name in self._nanoseconds
        if _is_in_range(coarse, fine) if is_fine else not _is_finer(coarse, fine):
            return fine if is_fine else coarse
        unit = "nanoseconds" if is_fine else "microseconds"
        cause = f"INT96 times of {name!r} do not fit in {unit}, as those of its first rows did"
        raise Unsupported(cause, fix="Leave it out of columns, or store it as INT64.")

    def _fetch(self, handle: Handle, numbers: list[int], names: list[str]) -> RawFile:
        ranges, leaves = [], self._leaves_of(names)
        for group in map(self._metadata.row_group, numbers):
            for chunk in map(group.column, leaves):
                start = min(chunk.dictionary_page_offset or handle.size, chunk.data_page_offset)
                ranges.append((start, chunk.total_compressed_size))
        return RawFile(handle, held=fetch(handle, ranges))

    def _decode(
        self, source: RawFile, numbers: list[int], names: list[str], unit: str
    ) -> list[dict[str, Any]]:
        coded = self._leaves_of(name for name in names if self._is_mostly_codes(name, numbers))
        own = RawFile(source.handle, ahead=0, held=source.held)  # Each thread has its position.
        reader, leaves, found = self._reader(own, unit, coded).reader, self._leaves_of(names), []
        for number in numbers:
            table = reader.read_row_group(number, leaves, use_threads=False)
            for column in table.columns:
                if "dictionary<" in str(column.type):
                    column.validate(full=True)  # The reader takes the codes on trust.
            found.append(dict(zip(table.column_names, table.columns, strict=True)))
        return found

    def _reader(self, source: RawFile, unit: str, coded: list[int] | None = None) -> Any:
        return pq.ParquetFile(
            source,
            metadata=self._metadata,
            read_dictionary=coded or None,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=unit,
        )

    def _is_mostly_codes(self, name: str, numbers: list[int]) -> bool:
        """Whether to have pyarrow keep a column's dictionary.

        It would hash any other strings slowly, and cannot do so for those in delta encodings.
        """
        if self.schema.field(name).type not in _STRINGS:
            return False
        (leaf,) = self._leaves[name]
        return all(
            chunk.total_uncompressed_size < _LENGTH_BYTES * chunk.num_values
            and not any("DELTA" in encoding for encoding in chunk.encodings)
            for chunk in (self._metadata.row_group(number).column(leaf) for number in numbers)
        )

    def _check(self, names: list[str]) -> None:
        """pyarrow's `column` aborts the process on a damaged footer, where its reader raises.

        So the reader goes first, for no rows of a blank file.
        """
        blank = mmap.mmap(-1, self.handle.size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        opened = pq.ParquetFile(pa.py_buffer(blank), metadata=self._metadata, pre_buffer=True)
        count = self._metadata.num_row_groups
        numbers = [number for number in range(count) if self._metadata.row_group(number).num_rows]
        if names and numbers:
            next(opened.reader.iter_batches(0, numbers, self._leaves_of(names), False), None)

    def _allowed(self, filter: Filter) -> list[int]:
        """The groups that pyarrow's reading of the statistics keeps, and those it drops wrongly."""
        every = [*range(self._metadata.num_row_groups)]
        fields = [field for field in filter.schema if field.name in self._leaves]
        floats = [field for field in fields if pa.types.is_floating(field.type)]
        if not fields or len(floats) > _MOST_FLOATS or not all(map(self._can_prune, fields)):
            return every
        # Statistics leave NaN out, so a group also stays if a NaN in it could pass.
        cases = [
            (ds.scalar(True), ds.field(field.name) == pa.scalar(math.nan, field.type))
            for field in floats
        ]
        self._metadata.write_metadata_file(sink := pa.BufferOutputStream())
        footer, numbers = sink.getvalue(), set[int]()
        for facts in itertools.product(*cases):
            known = functools.reduce(operator.and_, facts, ds.scalar(True))
            fragment = ds.ParquetFileFormat().make_fragment(footer, partition_expression=known)
            try:
                kept = fragment.subset(filter.expression, schema=filter.schema)
            except pa.ArrowException:  # The rows themselves will tell whether the filter fails.
                return every
            numbers.update(group.id for group in kept.row_groups)
        leaves = self._leaves_of(field.name for field in floats)
        return [number for number in every if number in numbers or self._is_zeros(number, leaves)]

    def _can_prune(self, field: Any) -> bool:
        """Only plain columns that have the filter's own type are held to a full scan by tests."""
        kind = field.type
        is_plain = not kind.num_fields and not isinstance(kind, pa.BaseExtensionType)
        is_same = decoded_type(self.schema.field(field.name).type) == kind
        return is_plain and is_same and kind != pa.float16() and field.name not in self.int96

    def _is_zeros(self, number: int, leaves: list[int]) -> bool:
        """pyarrow takes a group of zeros for one of -0.0, which `isin` tells from 0.0."""
        group = self._metadata.row_group(number)
        if not group.num_rows:
            return False
        statistics = (group.column(leaf).statistics for leaf in leaves)
        return any(s is not None and s.has_min_max and s.min == s.max == 0 for s in statistics)

    @functools.cached_property
    def int96(self) -> set[str]:
        """The fields that have INT96 times."""
        column = self._metadata.schema.column
        return {
            name
            for name, leaves in self._leaves.items()
            if any(column(leaf).physical_type == "INT96" for leaf in leaves)
        }

    def _leaves_of(self, names: Iterable[str]) -> list[int]:
        return [leaf for name in names for leaf in self._leaves[name]]

    @functools.cached_property
    def _leaves(self) -> dict[str, range]:
        """Parquet's own columns of each field. Their paths would not tell "a.b" from a's b."""
        ends = itertools.accumulate((_leaf_count(field.type) for field in self.schema), initial=0)
        ranges = itertools.starmap(range, itertools.pairwise(ends))
        return dict(zip(self.schema.names, ranges, strict=True))


def _exact_unit(microseconds: Any, nanoseconds: Any) -> str | None:
    if not _is_finer(microseconds, nanoseconds):
        return "us"
    return "ns" if _is_in_range(microseconds, nanoseconds) else None


def _is_finer(microseconds: Any, nanoseconds: Any) -> bool:
    """Out of their range both sides wrap round alike."""
    return not nanoseconds.equals(microseconds.cast(nanoseconds.type, safe=False))


def _is_in_range(microseconds: Any, nanoseconds: Any) -> bool:
    try:
        microseconds.cast(nanoseconds.type)
    except pa.ArrowInvalid:
        return False
    return True


def _leaf_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(i).type) for i in range(kind.num_fields)) or 1
