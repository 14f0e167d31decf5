"""Asks the kernel which pages of a file it has cached, and whether they were wanted before."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import resource
from contextlib import suppress

from gds_store import system
from gds_store.ranges import Ranges, Span, count

_MOST_SAMPLES = 16
_SAMPLED_BYTES = 1 << 20
# No page this far past the end can be cached, however large the file's last folio.
_BEYOND_BYTES = 1 << 30
_PROT_NONE = 0
_MADV_HUGEPAGE, _MADV_POPULATE_READ = 14, 22
_MAP_FAILED = ctypes.c_void_p(-1).value

# These calls are over before the GIL could change hands.
_libc = ctypes.PyDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


class PageCache:
    """The page cache's share of one open file.

    `mincore` has no side effect and sees through overlayfs, but calls every page cached unless
    the user owns the file or may write it. A read with RWF_NOWAIT then tells the truth.
    """

    def __init__(self, fd: int, size: int) -> None:
        self._fd = fd
        self._size = size
        self._length = size + _BEYOND_BYTES
        address = _libc.mmap(None, self._length, _PROT_NONE, mmap.MAP_SHARED, fd, 0)
        self._address: int | None = None if address == _MAP_FAILED else address
        if self._address and self.holds(self._length - 1):
            self.close()

    def close(self) -> None:
        if address := self._address:
            self._address = None
            _libc.munmap(address, self._length)

    def holds(self, offset: int) -> bool:
        """Whether the byte is cached. Where the kernel does not say, it is taken to be."""
        if self._address:
            state = ctypes.c_ubyte()
            page = self._address + offset - offset % mmap.PAGESIZE
            return bool(_libc.mincore(page, 1, ctypes.byref(state)) or state.value & 1)
        try:
            os.preadv(self._fd, [bytearray(1)], offset, getattr(os, "RWF_NOWAIT", 0))
        except OSError as error:
            return error.errno != errno.EAGAIN
        return True

    def holds_all(self, ranges: Ranges) -> bool:
        """Whether evenly spread samples of the ranges are all cached. A short read takes few."""
        samples = min(max(2, count(ranges), ranges.nbytes // _SAMPLED_BYTES), _MOST_SAMPLES)
        # A miss by RWF_NOWAIT fetches the page, so the next look must be at others.
        phase = system.random_fraction()
        return all(self.holds(_offset_at(ranges, (i + phase) / samples)) for i in range(samples))

    def wanted_before(self, ranges: Ranges, *, leave_mark: bool) -> bool:
        """Whether any process has lately read these ranges past the cache, or is doing so now.

        Such a reader leaves a mark: it has the page in their middle cached. The mark needs no
        file or lock, and goes away when memory is short or the file is dropped from the cache.
        """
        mark, before = _offset_at(ranges, 0.5), _blocks_fetched()
        if not leave_mark:
            return bool(self._address) and self.holds(mark)
        if self.holds(mark):
            return True
        self._fetch(mark)
        if _blocks_fetched() > before:
            return False
        # Another reader's fetch of the mark is under way, unless nothing is counted here at all.
        self._fetch(_offset_at(ranges, system.random_fraction()))
        return _blocks_fetched() > before

    def _fetch(self, offset: int) -> None:
        with suppress(AttributeError, OSError):
            os.posix_fadvise(self._fd, offset, 1, os.POSIX_FADV_WILLNEED)

    def has_room(self) -> bool:
        """Whether the file would stay cached, and not just push out what others need."""
        return self._size <= system.spare_memory_bytes() // 2


def load_as_huge_pages(fd: int, span: Span) -> None:
    """Have a span cached in large folios, which are quicker to copy from. It may do nothing.

    Readahead grows its folios slowly, so it leaves a short file in single pages.
    """
    start = span.offset - span.offset % mmap.PAGESIZE
    length = span.offset + span.nbytes - start
    address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, start)
    if address != _MAP_FAILED:
        try:
            with suppress(AttributeError, OSError):  # A single page, such as a mark, is in the way.
                os.posix_fadvise(fd, start, length, os.POSIX_FADV_DONTNEED)
            for advice in (_MADV_HUGEPAGE, _MADV_POPULATE_READ):
                system.libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)
        finally:
            _libc.munmap(address, length)


def _offset_at(ranges: Ranges, fraction: float) -> int:
    if isinstance(ranges, Span):
        return ranges.offset + int(ranges.nbytes * fraction)
    index, within = divmod(count(ranges) * fraction, 1)
    return int(ranges.offsets[int(index)]) + int(ranges.sizes[int(index)] * within)


def _blocks_fetched() -> int:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock
