"""Tensors that `torch.save` has written one after another, as in a distributed checkpoint."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from itertools import islice
from typing import TypeAlias

from gds_store.errors import FormatError
from gds_store.formats.arrays.entry import ArrayEntry
from gds_store.formats.headers import (
    NAMELESS,
    Stored,
    pytorch,
    quoted,
    safetensors,
    truncated,
    zips,
)
from gds_store.formats.headers.detection import format_of
from gds_store.memory.host import Bytes
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store import Store
from gds_store.store.handle import Handle
from gds_store.transfer.plans import GAP_BYTES

_HEAD_BYTES = 1024  # An archive's pickle fits, and its data begins within.
_END_BYTES = 2048  # So much of each end holds all that is needed to parse an archive.
_MOST_KEPT_BYTES = 128 << 20

# An offset, a size, and the name of the tensor that lies there, or None for another value.
Record: TypeAlias = tuple[int, int, str | None]


class SavedTensors:
    """A finder of each archive's tensor. Those that begin alike lie alike, so few are parsed.

    Args:
        may_keep: Short remote archives may be fetched whole, and then be read from memory.
    """

    def __init__(self, *, may_keep: bool = True) -> None:
        self._known: dict[tuple[int, bytes], Stored] = {}
        self._head_sizes: set[int] = set()
        self._room_bytes = _MOST_KEPT_BYTES if may_keep else 0
        self._lock = threading.Lock()

    def find(self, file: Handle, records: Sequence[Record]) -> list[ArrayEntry | bytes]:
        """For each record, the entry of its tensor, or else its bytes."""
        if (end := max(offset + size for offset, size, _ in records)) > file.size:
            raise truncated("its data", end, file.size)
        tensors = [record for record in records if record[2] is not None]
        kept = self._to_keep(file, tensors)
        # The last one of each size is likely to be parsed, for which both its ends are fetched.
        samples = {r[1]: r for r in tensors if r not in kept and file.store.remote}
        spans = []
        for record in records:
            offset, size, name = record
            is_whole = record in kept or name is None
            spans.append((offset, size if is_whole else min(size, _HEAD_BYTES)))
        for offset, size, _ in samples.values():
            nbytes = min(size, _END_BYTES)
            spans += [(offset, nbytes), (offset + size - nbytes, nbytes)]
        offsets, sizes = zip(*spans, strict=True)
        blocks = file.read_list(offsets, sizes)
        fetched = dict(zip(records, blocks, strict=False))
        found: dict[Record, ArrayEntry | bytes] = {
            record: bytes(data) for record, data in fetched.items() if record[2] is None
        }
        if tensors and bytes(fetched[tensors[0]][:4]) != b"PK\x03\x04":
            found |= _in_safetensors(file, tensors)
            return [found[record] for record in records]
        rest = zip(offsets[len(records) :], blocks[len(records) :], strict=True)
        ends = {record: list(islice(rest, 2)) for record in samples.values()}
        copy = _in_memory(file, [fetched[record] for record in kept]) if kept else file

        def parse(record: Record) -> None:
            offset, size, _ = record
            source, start = (copy, kept[record]) if record in kept else (file, offset)
            head = bytes(fetched[record][:_HEAD_BYTES])
            found[record] = self._entry(source, start, size, head, ends.get(record, ()))

        for record in (*kept, *ends):  # These need no request, and others may lie like them.
            parse(record)
        others = [record for record in fetched if record not in found]
        for_each(parse, others, min(len(others), io_depth()) if file.store.remote else 1)
        return [found[record] for record in records]

    def _to_keep(self, file: Handle, records: Sequence[Record]) -> dict[Record, int]:
        """The archives to fetch whole, each with its offset when they are put end to end.

        A request for the heads of short remote ones would bring all that lies between anyway.
        """
        kept: dict[Record, int] = {}
        position = 0
        with self._lock:
            for record in dict.fromkeys(records) if file.store.remote else ():
                size = record[1]
                if size <= min(GAP_BYTES + _HEAD_BYTES, self._room_bytes):
                    kept[record] = position
                    position += size
                    self._room_bytes -= size
        return kept

    def _entry(
        self, file: Handle, offset: int, size: int, head: bytes, held: Sequence[tuple[int, Bytes]]
    ) -> ArrayEntry:
        for skip in tuple(self._head_sizes):
            if stored := self._known.get((size, head[:skip])):
                return ArrayEntry(file, stored._replace(offset=offset + skip))
        if not head.startswith(b"PK"):
            raise _foreign(offset)
        archive = zips.Archive(file, offset, size, held)
        header = pytorch.read_header(archive) if pytorch.holds_pickle(archive) else None
        if not header or NAMELESS not in header.tensors:
            raise FormatError(f"there is no tensor at offset {offset}")
        entry = ArrayEntry(file, header.tensors[NAMELESS], header.compressed.get(NAMELESS))
        skip = entry.stored.offset - offset
        if not entry.compressed and skip <= len(head) and b"/data.pkl" in head[:skip]:
            self._known[size, head[:skip]] = entry.stored
            self._head_sizes.add(skip)
        return entry


def _in_safetensors(file: Handle, tensors: Sequence[Record]) -> dict[Record, ArrayEntry]:
    """In that form a file ends with safetensors, whose start is given for each of its tensors."""
    start = tensors[0][0]
    if format_of(file.read(start, _HEAD_BYTES)) != "safetensors":
        raise _foreign(start)
    header = safetensors.read_header(lambda at, n: file.read(start + at, n), file.size - start)
    found = {}
    for record in tensors:
        if not (stored := header.tensors.get(str(record[2]))) or stored.nbytes != record[1]:
            raise FormatError(f"it lacks the chunk of {quoted(record[2])} that the metadata has")
        found[record] = ArrayEntry(file, stored._replace(offset=start + stored.offset))
    return found


def _foreign(offset: int) -> FormatError:
    return FormatError(f"what lies at offset {offset} is neither torch.save's nor safetensors")


def _in_memory(file: Handle, blocks: list[Bytes]) -> Handle:
    """A file of these blocks. It reports no transfers, as their bytes have been reported."""
    store = Store("memory://", device="cpu")
    store.write(file.path, blocks)
    settings = file.store.settings._replace(on_transfer=None)
    return Handle(store.variant(**settings._asdict()), file.path)
