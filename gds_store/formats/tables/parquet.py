"""The row groups of a Parquet file."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from gds_store import system
from gds_store.formats.tables.columns import is_text
from gds_store.formats.tables.fetched import Fetched, Held, fetch
from gds_store.store.versions import OpenVersion
from gds_store.workers import for_each


class ParquetFile:
    def __init__(self, file: OpenVersion, tail: Held) -> None:
        self.file = file
        opened = pq.ParquetFile(Fetched(file, tail), pre_buffer=False)
        self._metadata, self.schema = opened.metadata, opened.schema_arrow

    def groups(self, names: list[str], filter: Any, schema: Any) -> list[tuple[int, int, int]]:
        """The number, the rows and the bytes of each whose statistics allow the filter."""
        numbers: Any = range(self._metadata.num_row_groups)
        if filter is not None:
            self._metadata.write_metadata_file(footer := pa.BufferOutputStream())
            fragment = ds.ParquetFileFormat().make_fragment(footer.getvalue())
            numbers = [group.id for group in fragment.subset(filter, schema=schema).row_groups]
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

        def decode(name: str) -> None:
            leaves, is_coded = self._leaves[name], is_text(self.schema.field(name).type)
            reader = pq.ParquetFile(
                Fetched(self.file, held),
                metadata=self._metadata,
                read_dictionary=leaves if is_coded else None,
                pre_buffer=False,
                page_checksum_verification=True,
            ).reader
            for columns, number in zip(found, numbers, strict=True):
                columns[name] = reader.read_row_group(number, leaves, use_threads=False).column(0)

        for_each(decode, names, min(len(names), system.cores()))
        return found

    @functools.cached_property
    def _leaves(self) -> dict[str, list[int]]:
        """Parquet's own columns of each of ours. Their paths would not tell "a.b" from a's b."""
        counts = [_leaf_count(field.type) for field in self.schema]
        starts = itertools.accumulate(counts, initial=0)
        return {
            n: [*range(s, s + c)]
            for n, s, c in zip(self.schema.names, starts, counts, strict=False)
        }


def _leaf_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(i).type) for i in range(kind.num_fields)) or 1
