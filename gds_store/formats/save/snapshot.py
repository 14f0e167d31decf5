"""One host copy of a file's contents, after which the caller may change its arrays."""

from __future__ import annotations

from collections.abc import Sequence

from gds_store.formats.save.parts import SavedPart, part_of, runs, size_of
from gds_store.memory import host
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy
from gds_store.memory.regions import host_memory


def snapshot(parts: Sequence[SavedPart]) -> list[SavedPart]:
    """The file as one array. It begins on a page, so O_DIRECT writes it with no further copy."""
    image = host.empty(size_of(parts))
    rest = image.data
    for run in runs(parts):
        memory = borrow(run, writable=False)
        copy(memory, host_memory(rest[: memory.nbytes]))
        rest = rest[memory.nbytes :]
    return [part_of(image)]
