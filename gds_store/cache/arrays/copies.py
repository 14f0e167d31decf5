"""Copies between blocks and arrays, which are made together and waited for once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gds_store.cache.tiers.memory import Block
from gds_store.memory import host, rings
from gds_store.memory.copies import copy, copy_parts
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import HostRegion, Memory
from gds_store.memory.rows import Buffer, Row, fences_of, pack

# Where the blocks are, where the rows are, and whether the blocks are to be filled.
_Way: TypeAlias = tuple[Gpu | None, Gpu | None, bool]


class Copies:
    """A batch of copies, which are made in no order. Nothing is in flight outside `finish`.

    Attributes:
        nbytes: How much is still to be copied.
    """

    __slots__ = ("_after", "_pairs", "_rows", "nbytes")

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._pairs: list[tuple[Memory, Memory]] = []
        self._rows: dict[_Way, list[tuple[Any, Row]]] = {}
        self._after: list[Callable[[], object]] = []
        self.nbytes = 0

    def add(self, block: Block, buffer: Buffer, *, fill: bool = False) -> None:
        """Copy from the block, or `fill` it. One view on the host is copied at once."""
        if isinstance(buffer, Row):
            self._rows.setdefault((block.gpu, buffer.gpu, fill), []).append((block.view, buffer))
        elif not block.gpu and (view := _host_view(buffer)) is not None:
            return host.copy(block.view, view) if fill else host.copy(view, block.view)
        else:
            self._pairs.append((buffer, block.memory()) if fill else (block.memory(), buffer))
        self.nbytes += buffer.nbytes
        return None

    def then(self, work: Callable[[], object]) -> None:
        """Call `work` once all the copies so far have been made."""
        if self._pairs or self._rows:
            self._after.append(work)
        else:
            work()

    def finish(self) -> None:
        pairs, rows, after = self._pairs, self._rows, self._after
        if not (pairs or rows):
            return
        self._reset()
        if pairs:
            sources, targets = zip(*pairs, strict=True)
            copy(_joined(sources), _joined(targets))
        for way, some in rows.items():
            _copy_rows(way, some)
        for work in after:
            work()


def _copy_rows(way: _Way, pairs: list[tuple[Any, Row]]) -> None:
    (gpu, rows_gpu, fill), (blocks, rows) = way, map(list, zip(*pairs, strict=True))
    views, parts, _ = pack(rows)
    if fill:
        copy_parts(views, rows_gpu, parts[:, [1, 0, 2]].copy(), blocks, gpu, rings.staging_bytes())
    else:
        copy_parts(blocks, gpu, parts, views, rows_gpu, rings.staging_bytes())


def _host_view(memory: Memory) -> memoryview | None:
    region = memory.regions[0]
    is_one = len(memory.regions) == len(region.views) == 1 and not memory.fences
    return region.views[0] if is_one and isinstance(region, HostRegion) else None


def _joined(memories: Sequence[Memory]) -> Memory:
    """Each keeps its regions, so that `copy` can tell the small from the pinned."""
    return Memory([region for memory in memories for region in memory.regions], fences_of(memories))
