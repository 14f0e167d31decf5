"""The two ways to read a local file: through the page cache, and past it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gds_store.memory import host
from gds_store.ranges import Batch, Int64s, Span
from gds_store.services.access import CHUNK_BYTES, Source
from gds_store.services.fs import batch as batches
from gds_store.services.fs import syscalls
from gds_store.services.fs.page_cache import PageCache
from gds_store.services.fs.syscalls import read_exactly
from gds_store.system import PAGE_BYTES

# Up to this size one staged read is quicker than a direct one with two more for its ragged ends.
_STAGED_WHOLE_BYTES = 512 << 10


class Buffered(Source):
    # With many cores, smaller calls leave the workers queuing for the GIL.
    chunk_bytes = 4 * CHUNK_BYTES

    def __init__(self, fd: int, size: int, note: str, workers: int = 1, aio: bool = False) -> None:
        self.note = note
        self.workers = workers
        self._fd = fd
        self._size = size
        self._aio = aio

    def read(self, offset: int, views: Sequence[memoryview]) -> None:
        read_exactly(self._fd, views, offset, sum(map(len, views)))

    def read_batch(self, batch: Batch, out: memoryview) -> None:
        batches.read(self._fd, batch.offsets, batch.sizes, out, end=self._size, by_aio=self._aio)


class Direct(Buffered):
    """O_DIRECT, which wants offsets, sizes and addresses in whole pages.

    It turns into its base class if the file system refuses. Given a `cache`, which it then
    owns, it takes from there each long piece that is cached.
    """

    chunk_bytes = CHUNK_BYTES

    def __init__(
        self,
        fd: int,
        size: int,
        note: str,
        workers: int,
        aio: bool,
        staging_bytes: int,
        cache: PageCache | None,
    ) -> None:
        super().__init__(fd, size, note, workers, aio)
        self._staging_bytes = staging_bytes
        self._cache = cache
        self._direct_fd = -1
        try:
            self._direct_fd = syscalls.reopen_direct(fd, os.O_RDONLY)
            self.uncached = True
        except OSError as error:
            self.note = syscalls.refusal_note(error)

    def release(self) -> None:
        if self._cache:
            self._cache.close()
        if self._direct_fd >= 0:
            syscalls.close(self._direct_fd)

    def read(self, offset: int, views: Sequence[memoryview]) -> None:
        span = Span(offset, sum(map(len, views)))
        if self.uncached and not (self._cache and self._cache.holds_all(span)):
            try:
                return self._read_direct(span, views)
            except OSError as error:
                self._give_up(error)
        return super().read(offset, views)

    def read_batch(self, batch: Batch, out: memoryview) -> None:
        if self.uncached:
            try:
                return self._read_batch_direct(batch.offsets, batch.sizes, out)
            except OSError as error:
                self._give_up(error)
        return super().read_batch(batch, out)

    def _give_up(self, error: OSError) -> None:
        if not syscalls.is_refusal(error):
            raise error
        self.uncached, self.note = False, syscalls.refusal_note(error)

    def _read_direct(self, span: Span, views: Sequence[memoryview]) -> None:
        head = -span.offset % PAGE_BYTES
        tail = (span.offset + span.nbytes) % PAGE_BYTES
        in_step = len(views) == 1 and (host.address_of(views[0]) + head) % PAGE_BYTES == 0
        if not in_step or ((head or tail) and span.nbytes <= _STAGED_WHOLE_BYTES):
            return self._read_staged(span, views)
        view, end = views[0], span.nbytes - tail
        if head:
            self._read_staged(Span(span.offset, head), [view[:head]])
        read_exactly(self._direct_fd, [view[head:end]], span.offset + head, end - head)
        if tail:
            self._read_staged(Span(span.offset + end, tail), [view[end:]])
        return None

    def _read_staged(self, span: Span, views: Sequence[memoryview]) -> None:
        skip = span.offset % PAGE_BYTES
        needed = skip + span.nbytes

        def read(stage: memoryview) -> None:
            pages = stage[: needed + -needed % PAGE_BYTES]
            read_exactly(self._direct_fd, [pages], span.offset - skip, needed)
            host.scatter(pages[skip:], views)

        syscalls.staged(self._staging_bytes, read)

    def _read_batch_direct(self, offsets: Int64s, sizes: Int64s, out: memoryview) -> None:
        if not ((offsets | sizes | host.address_of(out)) % PAGE_BYTES).any():
            return self._read_pages(offsets, sizes, out)
        pages = _pages_around(offsets, sizes)
        if pages.sizes.sum() > syscalls.STAGE_BYTES:
            half = len(offsets) // 2
            middle = int(sizes[:half].sum())
            self._read_batch_direct(offsets[:half], sizes[:half], out[:middle])
            return self._read_batch_direct(offsets[half:], sizes[half:], out[middle:])

        def read(stage: memoryview) -> None:
            self._read_pages(pages.offsets, pages.sizes, stage)
            _pick(stage, pages.positions, sizes, out)

        return syscalls.staged(self._staging_bytes, read)

    def _read_pages(self, offsets: Int64s, sizes: Int64s, out: memoryview) -> None:
        batches.read(self._direct_fd, offsets, sizes, out, end=self._size, by_aio=self._aio)


class _Pages(NamedTuple):
    offsets: Int64s
    sizes: Int64s
    positions: Int64s  # of the original ranges, once these are packed


def _pages_around(offsets: Int64s, sizes: Int64s) -> _Pages:
    """Runs of whole pages that cover the ranges, with no page twice."""
    order = np.argsort(offsets)
    starts = offsets[order] & -PAGE_BYTES
    reach = np.maximum.accumulate((offsets + sizes + PAGE_BYTES - 1)[order] & -PAGE_BYTES)
    opens_run = np.append(True, starts[1:] >= reach[:-1])
    run_offsets = starts[opens_run]
    run_sizes = reach[np.roll(opens_run, -1)] - run_offsets
    shifts = np.cumsum(run_sizes) - run_sizes - run_offsets
    positions = np.empty_like(offsets)
    positions[order] = offsets[order] + shifts[np.cumsum(opens_run) - 1]
    return _Pages(run_offsets, run_sizes, positions)


def _pick(source: memoryview, positions: Int64s, sizes: Int64s, out: memoryview) -> None:
    """Pack ranges of `source` in `out`."""
    end = 0
    for position, size in zip(positions.tolist(), sizes.tolist(), strict=True):
        out[end : end + size] = source[position : position + size]
        end += size
