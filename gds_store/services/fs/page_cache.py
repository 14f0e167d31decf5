"""The page cache: marks on the bytes that were read past it, and ways to load bytes into it."""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
from contextlib import suppress

from gds_store import core, system
from gds_store.ranges import Ranges, Span

_MADV_HUGEPAGE, _MADV_POPULATE_READ = 14, 22
_MAP_FAILED = ctypes.c_void_p(-1).value

# These calls are over before the GIL could change hands.
_libc = ctypes.PyDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def is_marked(file: core.File, ranges: Ranges) -> bool:
    """Whether any process has lately read these ranges past the cache.

    Such a reader leaves a mark: it has the page in their middle cached. The mark needs no file or
    lock, and goes away when memory is short or the file is dropped from the cache.
    """
    return file.can_look() and file.holds(_offset_at(ranges, 0.5))


def mark(file: core.File, ranges: Ranges) -> bool:
    """Leave the mark. Whether another reader came first, if only by a moment."""
    middle, before = _offset_at(ranges, 0.5), _blocks_fetched()
    if file.holds(middle):
        return True
    _fetch(file, middle)
    if _blocks_fetched() > before:
        return False
    # Another reader's fetch of the mark is under way, unless nothing is counted here at all.
    _fetch(file, _offset_at(ranges, system.random_fraction()))
    return _blocks_fetched() > before


def has_room(file: core.File) -> bool:
    """Whether the file would stay cached, and not just push out what others need."""
    return file.size <= system.spare_memory_bytes() // 2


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


def _fetch(file: core.File, offset: int) -> None:
    with suppress(OSError):
        os.posix_fadvise(file.fd, offset, 1, os.POSIX_FADV_WILLNEED)


def _offset_at(ranges: Ranges, fraction: float) -> int:
    # Not the edge of a range, whose page the read of a header beside it may have cached.
    _, offset, nbytes = ranges.parts[int(len(ranges.parts) * fraction)].tolist()
    return int(offset + nbytes * fraction)


def _blocks_fetched() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
