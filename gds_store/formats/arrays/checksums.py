"""The check of the CRC-32 of a .npz member whose array has been read whole."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

from gds_store.errors import FormatError
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.memory import host
from gds_store.memory.copies import copy
from gds_store.memory.regions import Memory, host_memory
from gds_store.runtime.workers import check_cancelled

_BLOCK_BYTES = 1 << 20


def verify(entry: ArrayEntry, memory: Memory | None) -> None:
    """`memory` holds the bytes as the file does. Without one they are read again."""
    assert entry.stored.checksum
    found, expected = entry.stored.checksum
    for block in _blocks(entry, memory):
        found = zlib.crc32(block, found)
    if found != expected:
        cause = "a member's bytes do not match its CRC"
        raise FormatError(cause, fix="Download or copy it again.", path=entry.file.path)


def _blocks(entry: ArrayEntry, memory: Memory | None) -> Iterator[Any]:
    file, stored, _ = entry
    if memory is not None and not memory.gpu:
        yield memory.regions[0].views[0]
        return
    buffer = host.empty(min(stored.nbytes, _BLOCK_BYTES)).data
    for start in range(0, stored.nbytes, _BLOCK_BYTES):
        check_cancelled()
        block = buffer[: stored.nbytes - start]
        if memory is None:
            file.read_into(block, stored.offset + start)
        else:
            copy(memory.stretches([start], len(block)), host_memory(block))
        yield block
