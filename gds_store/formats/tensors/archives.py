"""Tensors that `torch.save` has written one after another, as in a distributed checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gds_store.errors import FormatError
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.headers import NAMELESS, Stored, pytorch, truncated, zips
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store.handle import Handle

_HEAD_BYTES = 1024  # An archive's pickle fits, and its data begins within.


class SavedTensors:
    """A finder of each archive's tensor. Those that begin alike lie alike, so few are parsed."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bytes], Stored] = {}
        self._head_sizes: set[int] = set()

    def find(
        self, file: Handle, spans: Sequence[tuple[int, int, bool]]
    ) -> list[ArrayEntry | bytes]:
        """For each offset and size, the entry of its tensor if the flag is set, else its bytes."""
        if (end := max(offset + size for offset, size, _ in spans)) > file.size:
            raise truncated("its data", end, file.size)
        sizes = [min(size, _HEAD_BYTES) if is_tensor else size for _, size, is_tensor in spans]
        found: list[Any] = [*map(bytes, file.read_list([offset for offset, *_ in spans], sizes))]

        def parse(number: int) -> None:
            offset, size, is_tensor = spans[number]
            if is_tensor:
                found[number] = self._entry(file, offset, size, found[number])

        for_each(parse, range(len(spans)), io_depth() if file.store.remote else 1)
        return found

    def _entry(self, file: Handle, offset: int, size: int, head: bytes) -> ArrayEntry:
        for skip in tuple(self._head_sizes):
            if stored := self._known.get((size, head[:skip])):
                return ArrayEntry(file, stored._replace(offset=offset + skip))
        if not head.startswith(b"PK"):
            raise FormatError(
                f"what lies at offset {offset} was not written by torch.save",
                fix="The file is damaged, or in the safetensors form, which gs.load reads.",
            )
        archive = zips.Archive(file, offset, size)
        header = pytorch.read_header(archive) if pytorch.holds_pickle(archive) else None
        if not header or NAMELESS not in header.tensors:
            raise FormatError(f"there is no tensor at offset {offset}")
        entry = ArrayEntry(file, header.tensors[NAMELESS], header.compressed.get(NAMELESS))
        skip = entry.stored.offset - offset
        if not entry.compressed and skip <= len(head) and b"/data.pkl" in head[:skip]:
            self._known[size, head[:skip]] = entry.stored
            self._head_sizes.add(skip)
        return entry
