"""The record batches of an Arrow IPC file, and where their columns lie in it.

pyarrow does not tell where. But it reads without copying, so it is given a batch's header before a
body of untouched zeros, and the addresses of the arrays that it makes are their offsets.
"""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gds_store.errors import FormatError
from gds_store.formats.arrays.catalog import Entry
from gds_store.formats.headers import Stored
from gds_store.formats.tables.columns import Column, Form, leaves
from gds_store.formats.tables.fetched import Fetched, Held, fetch
from gds_store.memory import host
from gds_store.store.handle import Handle

_ON_HOST = "strings, booleans, and compressed or filtered columns are decoded on the host"
MAX_EXPANSION = 1 << 16  # of a compressed batch; zstd cannot pass it
_END = b"\xff" * 4 + bytes(4)  # of a stream
_NO_COLUMNS = pa.schema([])


class _Batch(NamedTuple):
    offset: int
    nbytes: int
    header: host.Bytes


class IpcFile:
    def __init__(self, file: Handle, tail: Held) -> None:
        self.file = file
        self.schema = _open(Fetched(file, tail)).schema
        # Only the footer, whose length stands before the last six bytes; later the dictionaries.
        ((start, data),) = tail
        skip = max(len(data) - 10 - int.from_bytes(data[-10:-6].tobytes(), "little"), 0)
        self._held = [(start + skip, data[skip:].copy())]
        self._batches: list[_Batch] = []

    def groups(self, names: list[str], filter: Any, schema: Any) -> list[tuple[int, int, int]]:
        """The number, the rows and the bytes of each batch."""
        guess = 512 + 128 * len(self.schema)
        reader, ranges = _open(finder := _Finder(self.file, self._held, guess)), []
        finder.has_dictionaries = "dictionary<" in self.schema.to_string(truncate_metadata=True)
        finder.is_searching = True
        for number in range(reader.num_record_batches):
            try:
                reader.get_batch(number)
            except _Found as found:
                ranges.append(found.args)
        self._held = finder.held
        heads = Fetched(self.file, fetch(self.file, [(at, min(n, guess)) for at, n in ranges]))
        self._batches, share, groups = [], len(names) / max(len(self.schema), 1), []
        for number, (offset, asked) in enumerate(ranges):
            message, nbytes = _message(self.file, offset, header := _header(heads, offset, asked))
            self._batches.append(_Batch(offset, nbytes, header))
            rows = pa.ipc.read_record_batch(message, _NO_COLUMNS).num_rows
            if not 0 <= rows <= 8 * MAX_EXPANSION * nbytes:
                raise FormatError(f"a batch of {nbytes} bytes claims {rows} rows")
            groups.append((number, rows, max(int(nbytes * share), 4 * rows * len(names))))
        return groups

    def read(
        self, numbers: list[int], names: list[str], direct: dict[str, Form], on_gpu: bool
    ) -> list[dict[str, Any]]:
        """For each batch by name, a pyarrow array, or for those of `direct` perhaps a `Column`."""
        found = self._in_file(numbers, direct) if direct else [{} for _ in numbers]
        if rest := [name for name in names if any(name not in columns for columns in found)]:
            batches = self._decoded(numbers, rest, on_gpu)
            for columns, batch in zip(found, batches, strict=True):
                columns.update({name: batch.column(name) for name in rest})
        return found

    def _in_file(self, numbers: list[int], direct: dict[str, Form]) -> list[dict[str, Any]]:
        """Those columns whose items lie in the file as they would in an array."""
        reader = _open(source := self._hollow(numbers))
        source.is_hollow = True
        found: list[dict[str, Any]] = [{} for _ in numbers]
        bitmaps: list[tuple[dict[str, Any], str, int, int]] = []
        for columns, number in zip(found, numbers, strict=True):
            try:
                batch = reader.get_batch(number)
            except (pa.ArrowException, OSError):  # It is compressed, or the real read will tell.
                continue
            for name, form in direct.items():
                array, rows = batch.column(name), batch.num_rows
                items = leaves(array)
                offset = source.offset_of(items.buffers()[1], rows * form.row_bytes)
                if offset is None or len(array) != rows or (form.inner and items.null_count):
                    continue
                if array.null_count:
                    if (bitmap := source.offset_of(array.buffers()[0], -(-rows // 8))) is None:
                        continue
                    bitmaps.append((columns, name, bitmap, rows))
                stored = Stored(offset, form.plain, (rows, *form.inner))
                columns[name] = Column(Entry(self.file, stored))
        bits = Fetched(self.file, fetch(self.file, [(at, -(-n // 8)) for *_, at, n in bitmaps]))
        for columns, name, at, rows in bitmaps:
            valid = np.unpackbits(bits.known(at)[: -(-rows // 8)], count=rows, bitorder="little")
            columns[name] = columns[name]._replace(valid=valid.view(bool))
        return found

    def _decoded(self, numbers: list[int], names: list[str], on_gpu: bool) -> list[Any]:
        """A dry run tells which bytes pyarrow wants, so that they come in one batch."""
        fields = sorted(map(self.schema.get_field_index, names))
        reader = _open(source := self._hollow(numbers), fields)
        source.is_hollow = True
        for number in numbers:
            with suppress(pa.ArrowException, OSError):
                reader.get_batch(number)
        held = [*source.held, *fetch(self.file, source.asked, _ON_HOST if on_gpu else None)]
        held.sort(key=lambda pair: (pair[0], len(pair[1])))
        reader = _open(Fetched(self.file, held), fields)
        return [_checked(reader.get_batch(number)) for number in numbers]

    def _hollow(self, numbers: list[int]) -> _Hollow:
        headers = [(self._batches[n].offset, self._batches[n].header) for n in numbers]
        return _Hollow(self.file, sorted([*self._held, *headers], key=lambda pair: pair[0]))


class IpcStream:
    """The form without a footer, which can only be read from its start. It is held whole."""

    def __init__(self, file: Handle, tail: Held) -> None:
        self.file = file
        self.schema = pa.ipc.open_stream(Fetched(file, [])).schema
        if tail[0][1][-len(_END) :].tobytes() != _END:
            cause = "the Arrow stream has no end mark, so its last batches may be missing"
            raise FormatError(cause, fix="Copy it again, or have its writer close the stream.")

    def groups(self, names: list[str], filter: Any, schema: Any) -> list[tuple[int, int, int]]:
        batches = pa.ipc.open_stream(Fetched(self.file, []))
        return [(0, sum(batch.num_rows for batch in batches), self.file.size)]

    def read(
        self, numbers: list[int], names: list[str], direct: Any, on_gpu: bool
    ) -> list[dict[str, Any]]:
        why = "an Arrow stream is decoded on the host" if on_gpu else None
        ((_, data),) = fetch(self.file, [(0, self.file.size)], why)
        table = _checked(pa.ipc.open_stream(pa.py_buffer(data)).read_all().select(names))
        return [dict(zip(names, table.unify_dictionaries().columns, strict=True))]


def _open(source: Fetched, fields: list[int] | None = None) -> Any:
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    return pa.ipc.open_file(source, options=options)


def _checked(batch: Any) -> Any:
    """The reader takes lengths and offsets on trust."""
    batch.validate(full=True)
    return batch


def _header(source: Fetched, offset: int, nbytes: int) -> host.Bytes:
    """A message begins with its header's length, since Arrow 0.15 after four bytes of ones."""
    source.seek(offset)
    first, second = np.frombuffer(source.read(8).tobytes().ljust(8), "<i4").tolist()
    source.seek(offset)
    return source.read(min(max(8 + second if first == -1 else 4 + first, 0), nbytes)).copy()  # type: ignore[no-any-return]


def _message(file: Handle, offset: int, header: host.Bytes) -> tuple[Any, int]:
    """With a body of zeros, and its whole size. Before 24, pyarrow asks for a body separately."""
    (source := _Hollow(file, [(offset, header)])).is_hollow = True
    source.seek(offset)
    message = pa.ipc.read_message(source)
    return message, source.tell() - offset


def _hollow(header: host.Bytes, nbytes: int) -> host.Bytes:
    message = np.frombuffer(mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE), np.uint8)
    message[: len(header)] = header
    return message[:nbytes]


class _Found(Exception):
    """Stops pyarrow at the read of a batch, and has its range."""


class _Finder(Fetched):
    """It holds the dictionaries, which pyarrow reads before the first batch."""

    def __init__(self, file: Handle, held: Held, guess: int) -> None:
        super().__init__(file, held)
        self._guess, self.is_searching, self.has_dictionaries = guess, False, False
        self._dictionary = range(0)  # the bytes of the latest

    def read_buffer(self, nbytes: int) -> Any:
        offset = self.tell()
        is_header = nbytes and offset not in self._dictionary[1:]
        if self.is_searching and self.has_dictionaries and is_header:
            head = Fetched(self.file, fetch(self.file, [(offset, min(nbytes, self._guess))]))
            message, size = _message(self.file, offset, _header(head, offset, nbytes))
            self._dictionary = range(offset, offset + size)
            self.has_dictionaries = message.type == "dictionary"
        if self.is_searching and not self.has_dictionaries:
            raise _Found(offset, nbytes)
        data = super().read_buffer(nbytes)
        if len(self.known(offset)) < len(data):
            self.held = sorted([*self.held, (offset, data)], key=lambda p: (p[0], len(p[1])))
        return data


class _Hollow(Fetched):
    """Once it `is_hollow`, it notes what is missing, and gives zeros after what it has of that."""

    def __init__(self, file: Handle, held: Held) -> None:
        super().__init__(file, held)
        self.is_hollow, self.asked = False, list[tuple[int, int]]()
        self._given = 0, host.empty(0)

    def read_buffer(self, nbytes: int) -> Any:
        self._given = self.tell(), (data := super().read_buffer(nbytes))
        return data

    def missing(self, offset: int, nbytes: int) -> host.Bytes:
        if not self.is_hollow:
            return super().missing(offset, nbytes)
        self.asked.append((offset, nbytes))
        return _hollow(self.known(offset), nbytes)

    def offset_of(self, buffer: Any, nbytes: int) -> int | None:
        """Where it lies in the file, if it is so long and is part of what was read last."""
        offset, data = self._given
        if buffer is None or buffer.size < nbytes:
            return None
        within: int = buffer.address - data.ctypes.data
        return offset + within if 0 <= within <= len(data) - nbytes else None
