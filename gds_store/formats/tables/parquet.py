"""The row groups of a Parquet file."""

from __future__ import annotations

import functools
import itertools
import math
import mmap
import operator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from gds_store import system
from gds_store.errors import Unsupported
from gds_store.formats.tables.columns import is_text
from gds_store.formats.tables.fetched import Fetched, Held, fetch
from gds_store.runtime.workers import for_each
from gds_store.store.handle import Handle

# Spark's and Hive's times reach the year 9999, which wraps round in pyarrow's nanoseconds.
_INT96_UNIT = "us"
_MOST_FLOATS = 4  # of a filter that is to rule groups out, as each doubles the work


class ParquetFile:
    def __init__(self, file: Handle, tail: Held) -> None:
        self.file = file
        opened = pq.ParquetFile(
            Fetched(file, tail), pre_buffer=False, coerce_int96_timestamp_unit=_INT96_UNIT
        )
        self._metadata, self.schema = opened.metadata, opened.schema_arrow

    def groups(self, names: list[str], filter: Any, schema: Any) -> list[tuple[int, int, int]]:
        """The number, the rows and the bytes of each whose statistics allow the filter."""
        self._check(names)
        numbers: Any = range(self._metadata.num_row_groups)
        if filter is not None:
            numbers = self._allowed([n for n in names if n in str(filter)], filter, schema)
        found = []
        for number in numbers:
            group = self._metadata.row_group(number)
            chunks = [group.column(leaf) for name in names for leaf in self._leaves[name]]
            nbytes = sum(max(c.total_uncompressed_size, 8 * c.num_values) for c in chunks)
            found.append((number, group.num_rows, nbytes))
        return found

    def read(
        self, numbers: list[int], names: list[str], direct: Any, on_gpu: bool
    ) -> list[dict[str, Any]]:
        """For each group, a pyarrow array by each name. Nothing can be left in the file."""
        ranges = []
        for group in map(self._metadata.row_group, numbers):
            for chunk in (group.column(leaf) for name in names for leaf in self._leaves[name]):
                start = min(chunk.dictionary_page_offset or self.file.size, chunk.data_page_offset)
                ranges.append((start, chunk.total_compressed_size))
        held = fetch(self.file, ranges, "Parquet is decoded on the host" if on_gpu else None)
        found: list[dict[str, Any]] = [{} for _ in numbers]

        def decode(name: str, unit: str = _INT96_UNIT) -> list[Any]:
            leaves, is_coded = self._leaves[name], is_text(self.schema.field(name).type)
            reader = pq.ParquetFile(
                Fetched(self.file, held),
                metadata=self._metadata,
                read_dictionary=leaves if is_coded else None,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=unit,
            ).reader
            return [reader.read_row_group(n, leaves, use_threads=False).column(0) for n in numbers]

        def fill(name: str) -> None:
            arrays = decode(name)
            for columns, array in zip(found, arrays, strict=True):
                if pa.types.is_dictionary(array.type):
                    array.validate(full=True)  # The reader takes the codes on trust.
                columns[name] = array
            is_time = pa.types.is_timestamp(self.schema.field(name).type)
            is_int96 = is_time and self._physical_types(name) == {"INT96"}
            if is_int96 and any(map(_is_finer, decode(name, "ns"), arrays)):
                cause = f"the INT96 times of {name!r} have nanoseconds, which would be lost"
                raise Unsupported(cause, fix="Leave it out of columns, or store it as INT64.")

        for_each(fill, names, min(len(names), system.cores()))
        return found

    def _check(self, names: list[str]) -> None:
        """pyarrow's `column` aborts the process on a damaged footer, where its reader raises.

        So the reader goes first, for no rows of a blank file.
        """
        blank = mmap.mmap(-1, self.file.size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        reader = pq.ParquetFile(
            pa.py_buffer(blank), metadata=self._metadata, pre_buffer=True
        ).reader
        leaves = [leaf for name in names for leaf in self._leaves[name]]
        if leaves and self._metadata.num_rows:
            next(reader.iter_batches(0, range(self._metadata.num_row_groups), leaves, False), None)

    def _allowed(self, names: list[str], filter: Any, schema: Any) -> list[int]:
        """Statistics leave NaN out, so a group also stays if a NaN in it could pass."""
        floats = [name for name in names if self._physical_types(name) & {"FLOAT", "DOUBLE"}]
        kinds = [schema.field(name).type for name in floats]
        if len(floats) > _MOST_FLOATS or not all(map(pa.types.is_floating, kinds)):
            return [*range(self._metadata.num_row_groups)]
        cases = [
            (ds.scalar(True), ds.field(name) == pa.scalar(math.nan, kind))
            for name, kind in zip(floats, kinds, strict=True)
        ]
        self._metadata.write_metadata_file(sink := pa.BufferOutputStream())
        footer, numbers = sink.getvalue(), set[int]()
        for facts in itertools.product(*cases):
            known = functools.reduce(operator.and_, facts, ds.scalar(True))
            fragment = ds.ParquetFileFormat().make_fragment(footer, partition_expression=known)
            numbers.update(group.id for group in fragment.subset(filter, schema=schema).row_groups)
        return sorted(numbers)

    def _physical_types(self, name: str) -> set[str]:
        return {self._metadata.schema.column(leaf).physical_type for leaf in self._leaves[name]}

    @functools.cached_property
    def _leaves(self) -> dict[str, list[int]]:
        """Parquet's own columns of each of ours. Their paths would not tell "a.b" from a's b."""
        counts = [_leaf_count(field.type) for field in self.schema]
        starts = itertools.accumulate(counts, initial=0)
        return {
            n: [*range(s, s + c)]
            for n, s, c in zip(self.schema.names, starts, counts, strict=False)
        }


def _is_finer(nanoseconds: Any, microseconds: Any) -> bool:
    """Out of their range both sides wrap round alike."""
    whole = pc.multiply(microseconds.cast(pa.int64()), 1000)
    return not nanoseconds.cast(pa.int64()).equals(whole)


def _leaf_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(i).type) for i in range(kind.num_fields)) or 1
