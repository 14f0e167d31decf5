"""An open local file, and the choice between reading it through the page cache and past it."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress

from gds_store import system
from gds_store.errors import Changed, IsADirectory, Unsupported
from gds_store.ranges import Batch, Ranges, Span, count
from gds_store.services.access import Source, Tuning
from gds_store.services.contract import Reader
from gds_store.services.fs import batch, syscalls
from gds_store.services.fs.page_cache import PageCache
from gds_store.services.fs.sources import Buffered, Direct
from gds_store.workers import io_depth

# Up to here, asking the kernel what is cached costs more than a wrong guess.
_SMALL_BYTES = 1 << 20
_FEW_RANGES = 4
# Longer ranges are limited by copying, which takes more threads than AIO has.
_AIO_RANGE_BYTES = 64 << 10
# Two writes this close together may leave the same times: with the kernel's clock, and where a
# file system keeps whole seconds or pairs of them.
_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.02


class FileReader(Reader):
    """Holds the descriptor, so a file that replaces this one does not show."""

    _fd = -1

    def __init__(self, path: str) -> None:
        # Without O_NONBLOCK, opening a FIFO would wait for a writer.
        self._fd = fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                require_regular(status)
            if not status.st_size and os.pread(fd, 1, 0) and not os.fstat(fd).st_size:
                raise Unsupported("the file does not know its size, like those in /proc")
        except BaseException:
            self.close()
            raise
        self.size = status.st_size
        self.status = status

    def descriptor(self) -> int:
        return self._fd

    def verify(self) -> None:
        status = os.fstat(self._fd)
        if status.st_size != self.size or status.st_mtime_ns != self.status.st_mtime_ns:
            raise Changed("the file was modified in place while it was open for reading")

    def version_tag(self) -> str | None:
        """The file's times, once the clock has moved on so that any write would change them."""
        stamp = self.status.st_ctime_ns
        tick = _TICK_SECONDS if stamp % 10**9 else _COARSE_TICK_SECONDS
        if (early := tick - (time.time_ns() - stamp) / 1e9) > _TICK_SECONDS:
            return None
        if early > 0:
            time.sleep(early)
        # A write sets the times before the bytes. On ext4 this waits for one that is under way.
        with suppress(AttributeError, OSError):
            os.lseek(self._fd, 0, os.SEEK_DATA)
        now = os.fstat(self._fd)
        if (now.st_ctime_ns, now.st_size) != (stamp, self.size):
            return None
        return f"{now.st_ino}-{now.st_mtime_ns}-{stamp}"

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        syscalls.close(fd)

    def __del__(self) -> None:
        if self._fd >= 0:  # Ctrl-C came between the opening and its `try`.
            self.close()

    def plan(self, ranges: Ranges, tuning: Tuning, *, rehearsal: bool = False) -> Source:
        if tuning.page_cache == "bypass":
            return self._direct(ranges, tuning, 'page_cache="bypass"', None)
        if ranges.nbytes <= _SMALL_BYTES and (
            isinstance(ranges, Span) or count(ranges) <= _FEW_RANGES
        ):
            return Buffered(self._fd, self.size, "buffered I/O, as the read is small")
        cache = PageCache(self._fd, self.size)
        try:
            if cache.holds_all(ranges):
                source = self._buffered(ranges, tuning, "the bytes are cached", cached=True)
            elif tuning.page_cache == "use":
                source = self._buffered(ranges, tuning, 'page_cache="use"', cached=False)
            elif cache.wanted_before(ranges, leave_mark=not rehearsal) and cache.has_room():
                source = self._buffered(ranges, tuning, "the bytes are read often", cached=False)
            else:
                return self._direct(ranges, tuning, "the bytes are not cached", cache)
        except BaseException:
            cache.close()
            raise
        cache.close()
        return source

    def _buffered(self, ranges: Ranges, tuning: Tuning, why: str, *, cached: bool) -> Source:
        # AIO waits for each miss in turn, so misses go to threads.
        aio = cached and _suits_aio(ranges)
        if cached:
            workers = system.cores()
        elif isinstance(ranges, Span):  # Readahead does the work; threads contend for the cache.
            workers = max(4, system.cores() // 4)
        else:
            workers = io_depth()
        workers = tuning.threads or (min(workers, batch.MAX_CONTEXTS) if aio else workers)
        source = Buffered(self._fd, self.size, f"buffered I/O, as {why}", workers, aio)
        source.busy = cached
        return source

    def _direct(self, ranges: Ranges, tuning: Tuning, why: str, cache: PageCache | None) -> Source:
        aio = _suits_aio(ranges)
        workers = batch.MAX_CONTEXTS if aio else io_depth()
        workers, note = tuning.threads or workers, f"O_DIRECT, as {why}"
        return Direct(self._fd, self.size, note, workers, aio, tuning.staging_bytes, cache)


def _suits_aio(ranges: Ranges) -> bool:
    short = isinstance(ranges, Batch) and ranges.nbytes < count(ranges) * _AIO_RANGE_BYTES
    return short and batch.available()


def require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectory("it is a directory")
    if not stat.S_ISREG(status.st_mode):
        raise Unsupported("it is a pipe, a socket or a device, not a regular file")
