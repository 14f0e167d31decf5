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
from gds_store.formats.tables.file import Group, Held, TableFile, fetch
from gds_store.formats.tables.filters import Filter
from gds_store.formats.tables.forms import Form
from gds_store.formats.tables.pieces import InFile
from gds_store.memory import host
from gds_store.memory.allocators import Allocator, Array
from gds_store.memory.regions import Memory
from gds_store.store.handle import Handle
from gds_store.store.raw_file import RawFile

_ON_HOST = "of an Arrow file, all but plain numbers and times is decoded on the host"
MAX_EXPANSION = 1 << 16  # of a compressed batch; zstd cannot pass it
# Since Arrow 0.15 each message begins with this.
_MARKER = b"\xff" * 4
_MOST_SCHEMA_BYTES = 64 << 20  # of a stream without it
_MOST_FREE_ROWS = 1 << 31  # Nulls and runs take no bytes.
_NO_COLUMNS = pa.schema([])


class _Batch(NamedTuple):
    offset: int
    nbytes: int
    header: host.Bytes


class IpcFile(TableFile):
    """An Arrow IPC file with a footer, whose record batches can be read in any order."""

    def __init__(self, handle: Handle, tail: Held) -> None:
        self.handle = handle
        self.schema = _open(_file(handle, tail)).schema
        # Only the footer, whose length stands before the last six bytes; later the dictionaries.
        ((start, data),) = tail
        skip = max(len(data) - 10 - int.from_bytes(data[-10:-6].tobytes(), "little"), 0)
        self._held = [(start + skip, data[skip:].copy())]
        self._batches: list[_Batch] = []

    def groups(self, names: list[str], filter: Filter | None) -> list[Group]:
        handle, guess, ranges = self.handle, 512 + 128 * len(self.schema), []
        reader = _open(finder := _Finder(handle, self._held, guess))
        finder.has_dictionaries = any(_has_dictionary(field.type) for field in self.schema)
        finder.is_searching = True
        for number in range(reader.num_record_batches):
            try:
                reader.get_batch(number)
            except _Found as found:
                ranges.append(found.args)
        self._held = finder.held
        heads = _file(handle, fetch(handle, [(at, min(n, guess)) for at, n in ranges]))
        batches, share, groups = [], len(names) / max(len(self.schema), 1), []
        for number, (offset, asked) in enumerate(ranges):
            message, nbytes = _message(handle, offset, header := _header(heads, offset, asked))
            batches.append(_Batch(offset, nbytes, header))
            rows = pa.ipc.read_record_batch(message, _NO_COLUMNS).num_rows
            if not 0 <= rows <= max(8 * MAX_EXPANSION * nbytes, _MOST_FREE_ROWS):
                raise FormatError(f"a batch of {nbytes} bytes claims {rows} rows")
            groups.append(Group(number, rows, max(int(nbytes * share), 4 * rows * len(names))))
        self._batches = batches
        return groups

    def read(
        self, numbers: list[int], names: list[str], direct: dict[str, Form], to_gpu: bool
    ) -> list[dict[str, Any]]:
        found = self._in_file(numbers, direct) if direct else [{} for _ in numbers]
        if rest := [name for name in names if any(name not in columns for columns in found)]:
            handle = self.handle.via_host(_ON_HOST, to_gpu=to_gpu)
            for columns, batch in zip(found, self._decoded(handle, numbers, rest), strict=True):
                columns.update(_checked(pa.Table.from_batches([batch])))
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
                items = _innermost(array)
                if items is None or len(array) != rows:
                    continue
                row_bytes = (form.row_items or 0) * form.dtype.itemsize
                offset = source.offset_of(items.buffers()[1], rows * row_bytes)
                if offset is None or len(items) < rows * (form.row_items or 0):
                    continue
                if array.null_count:
                    if (bitmap := source.offset_of(array.buffers()[0], -(-rows // 8))) is None:
                        continue
                    bitmaps.append((columns, name, bitmap, rows))
                columns[name] = InFile(self.handle, offset, rows, row_bytes)
        bits = _file(self.handle, fetch(self.handle, [(at, -(-n // 8)) for *_, at, n in bitmaps]))
        for columns, name, at, rows in bitmaps:
            valid = np.unpackbits(bits.known(at)[: -(-rows // 8)], count=rows, bitorder="little")
            columns[name] = columns[name]._replace(valid=valid.view(bool))
        return found

    def _decoded(self, handle: Handle, numbers: list[int], names: list[str]) -> list[Any]:
        """A dry run tells which bytes pyarrow wants, so that they come in one transfer."""
        fields = sorted(map(self.schema.get_field_index, names))
        if self._batches[numbers[0]].header[:4].tobytes() != _MARKER:
            fields = []  # All: pyarrow 18 cannot choose fields in a file of Arrow 0.14.
        reader = _open(source := self._hollow(numbers), fields)
        source.is_hollow = True
        for number in numbers:
            with suppress(pa.ArrowException, OSError):
                reader.get_batch(number)
        reader = _open(_file(handle, [*source.held, *fetch(handle, source.asked)]), fields)
        return [reader.get_batch(number).select(names) for number in numbers]

    def _hollow(self, numbers: list[int]) -> _Hollow:
        headers = [(self._batches[n].offset, self._batches[n].header) for n in numbers]
        return _Hollow(self.handle, [*self._held, *headers])


class IpcStream(TableFile):
    """The form without a footer, which can only be read from its start. It is held whole."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.schema = pa.ipc.open_stream(RawFile(handle)).schema

    def groups(self, names: list[str], filter: Filter | None) -> list[Group]:
        source = _Stream(self.handle)
        rows = sum(batch.num_rows for batch in pa.ipc.open_stream(source))
        if source.has_run_out:
            cause = "the Arrow stream has no end mark, so its last batches may be missing"
            raise FormatError(cause, fix="Copy it again, or have its writer close the stream.")
        return [Group(0, rows, self.handle.size)]

    def read(
        self, numbers: list[int], names: list[str], direct: dict[str, Form], to_gpu: bool
    ) -> list[dict[str, Any]]:
        handle = self.handle.via_host("an Arrow stream is decoded on the host", to_gpu=to_gpu)
        ((_, data),) = fetch(handle, [(0, handle.size)])
        return [_checked(pa.ipc.open_stream(pa.py_buffer(data)).read_all().select(names))]


def is_stream(handle: Handle, head: bytes) -> bool:
    """Before Arrow 0.15 a stream began with a bare length, so only pyarrow can tell."""
    if head.startswith(_MARKER):
        return True
    if not 0 < int.from_bytes(head[:4], "little") < min(handle.size, _MOST_SCHEMA_BYTES):
        return False
    try:
        pa.ipc.open_stream(file := RawFile(handle))
    except (pa.ArrowException, OSError):
        if file.failure:
            raise
        return False
    return True


def _file(handle: Handle, held: Held) -> RawFile:
    return RawFile(handle, ahead=0, held=_longest_last(held))


def _longest_last(held: Held) -> Held:
    """Of ranges with one offset, a file looks at the last."""
    return sorted(held, key=lambda pair: (pair[0], len(pair[1])))


def _open(source: RawFile, fields: list[int] | None = None) -> Any:
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    return pa.ipc.open_file(source, options=options)


def _checked(table: Any) -> dict[str, Any]:
    """The columns by name. The reader takes lengths, offsets and codes on trust."""
    table.validate()
    for column in table.columns:
        if _has_offsets(column.type):
            column.validate(full=True)
    return dict(zip(table.column_names, table.columns, strict=True))


def _has_offsets(kind: Any) -> bool:
    """Numbers have none. A full check would refuse those that older writers left out of range."""
    return not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind))


def _has_dictionary(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, inner))


def _innermost(array: Any) -> Any:
    """The items of its lists of a fixed size, or None if there are nulls within those."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    while pa.types.is_fixed_size_list(array.type):
        if (array := array.values).null_count:
            return None
    return array


def _header(source: RawFile, offset: int, nbytes: int) -> host.Bytes:
    """A message begins with its header's length, which may follow the marker."""
    source.seek(offset)
    first, second = np.frombuffer(source.read(8).ljust(8), "<i4").tolist()
    source.seek(offset)
    return source.read_buffer(min(max(8 + second if first == -1 else 4 + first, 0), nbytes)).copy()


def _message(handle: Handle, offset: int, header: host.Bytes) -> tuple[Any, int]:
    """With a body of zeros, and its whole size. Before 24, pyarrow asks for a body separately."""
    (source := _Hollow(handle, [(offset, header)])).is_hollow = True
    source.seek(offset)
    message = pa.ipc.read_message(source)
    return message, source.tell() - offset


class _Stream(RawFile):
    """A file that notes running out, which pyarrow would take for the end of the stream."""

    has_run_out = False

    def read(self, nbytes: int | None = -1, /) -> bytes:
        self.has_run_out |= bool(nbytes) and self.tell() >= self.size
        return super().read(nbytes)

    def read_buffer(self, nbytes: int) -> host.Bytes:
        self.has_run_out |= bool(nbytes) and self.tell() >= self.size
        return super().read_buffer(nbytes)


class _Found(Exception):
    """An exception that stops pyarrow at the read of a batch, and has its range."""


class _Finder(RawFile):
    """A file that finds where batches lie. It holds the dictionaries, which pyarrow reads first."""

    def __init__(self, handle: Handle, held: Held, guess: int) -> None:
        super().__init__(handle, ahead=0, held=held)
        self._guess, self.is_searching, self.has_dictionaries = guess, False, False
        self._dictionary = range(0)  # the bytes of the latest

    def read_buffer(self, nbytes: int) -> host.Bytes:
        handle, offset = self.handle, self.tell()
        is_header = nbytes and offset not in self._dictionary[1:]
        if self.is_searching and self.has_dictionaries and is_header:
            head = _file(handle, fetch(handle, [(offset, min(nbytes, self._guess))]))
            message, size = _message(handle, offset, _header(head, offset, nbytes))
            self._dictionary = range(offset, offset + size)
            self.has_dictionaries = message.type == "dictionary"
        if self.is_searching and not self.has_dictionaries and nbytes:
            raise _Found(offset, nbytes)
        data = super().read_buffer(nbytes)
        if len(self.known(offset)) < len(data):
            self.held = _longest_last([*self.held, (offset, data)])
        return data


class _Hollow(RawFile):
    """A file that, once it `is_hollow`, notes the bytes that it lacks and gives zeros for them."""

    def __init__(self, handle: Handle, held: Held) -> None:
        super().__init__(handle, ahead=0, held=_longest_last(held))
        self.is_hollow, self.asked = False, list[tuple[int, int]]()
        self._given = 0, host.empty(0)

    def read_at(self, offset: int, nbytes: int, target: Allocator | Memory | None) -> Array:
        known = self.known(offset)[:nbytes]
        if not self.is_hollow or (len(known) == nbytes and target is not None):
            return super().read_at(offset, nbytes, target)
        data = known
        if len(known) < nbytes:
            self.asked.append((offset, nbytes))
            data = np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8)
            data[: len(known)] = known
        self._given = offset, data
        return data

    def offset_of(self, buffer: Any, nbytes: int) -> int | None:
        """Where it lies in the file, if it is so long and is part of what was read last."""
        offset, data = self._given
        if buffer is None or buffer.size < nbytes:
            return None
        within: int = buffer.address - data.ctypes.data
        return offset + within if 0 <= within <= len(data) - nbytes else None
