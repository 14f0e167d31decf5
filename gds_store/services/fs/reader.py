"""An open local file, and the choice between reading it through the page cache and past it."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from gds_store import core, system
from gds_store.core import Access
from gds_store.errors import Changed
from gds_store.memory import host
from gds_store.ranges import Ranges
from gds_store.runtime.workers import io_depth
from gds_store.services.contract import Reader
from gds_store.services.fs import leases, page_cache
from gds_store.services.metadata import Version
from gds_store.transfer.plans import Extent, InFile, Plan, Plans, Request, Tuning

# Up to here, asking the kernel what is cached costs more than a wrong guess.
SMALL_BYTES = 1 << 20
SMALL_HOW = "buffered I/O, as the read is small"
_FEW_RANGES = 4
# Readahead needs a long run to get going.
_FILLING_PIECE_BYTES = 16 << 20
# Longer ranges are limited by copying, which takes more threads than AIO has.
_AIO_RANGE_BYTES = 64 << 10
# Two writes this close together may leave the same times: with the kernel's clock, and where a
# file system keeps whole seconds or pairs of them.
_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.02
# How the version of a file that may grow begins.
GROWING = "inode "


class FileReader(Reader):
    """A reader of one version of a file. It holds the descriptor, so no replacement shows."""

    def __init__(self, file: core.File) -> None:
        self.file = file
        self.size = file.size
        self._unsynced = False

    def verify(self) -> None:
        self.file.verify()

    def version_tag(self) -> str | None:
        """The file's times, once the clock has moved on so that any write would change them."""
        stamp = self.file.changed_ns
        if (early := tick_seconds(stamp) - (time.time_ns() - stamp) / 1e9) > _TICK_SECONDS:
            return None
        if early > 0:
            time.sleep(early)
        # A write sets the times before the bytes. On ext4 this waits for one that is under way.
        with suppress(AttributeError, OSError):
            os.lseek(self.file.fd, 0, os.SEEK_DATA)
        now = os.fstat(self.file.fd)
        if (now.st_ctime_ns, now.st_size) != (stamp, self.size):
            return None
        return f"{now.st_ino}-{now.st_mtime_ns}-{stamp}"

    def version(self, keep: bool = False) -> Version:
        version = super().version()
        # Nothing is ever written back there, so a mapping's writes need not change the times.
        if keep and leases.is_in_memory(self.file.fd):
            return version._replace(strong=False)
        self._unsynced |= keep and version.strong
        return version

    def close(self) -> None:
        self.file.close()

    def read_short(self, offset: int, nbytes: int) -> host.Bytes | None:
        data = host.empty(nbytes)
        found = os.preadv(self.file.fd, [data.data], offset)
        self.verify()
        return data if found == nbytes else None

    def locate(self, request: Request) -> Plans:
        yield locate(self.file, request.ranges, request.tuning)

    def plans(self, request: Request) -> Plans:
        if self._unsynced:
            # These bytes will be kept under the tag. A write through a mapping changes the times
            # only if its page is clean.
            with suppress(OSError):
                os.fdatasync(self.file.fd)
            self._unsynced = False
        yield plan(self.file, request.ranges, request.tuning)


class GrowingReader(FileReader):
    """A reader of a growing file. An append does not count as a change."""

    def verify(self) -> None:
        if os.fstat(self.file.fd).st_size < self.size:
            raise Changed("the file was cut while it was read")

    def catch_up(self) -> None:
        self.file.refresh()
        self.size = self.file.size

    def version_tag(self) -> str:
        return f"{GROWING}{self.file.inode}"


def tick_seconds(changed_ns: int) -> float:
    """For how long after this time of a file's another write may leave it as it is."""
    return _TICK_SECONDS if changed_ns % 10**9 else _COARSE_TICK_SECONDS


def locate(file: core.File, ranges: Ranges, tuning: Tuning) -> Plan:
    """How the ranges would be read now."""
    if tuning.page_cache == "bypass":
        return _direct(InFile(file, Access.DIRECT), ranges, tuning, 'page_cache="bypass"')
    if max(ranges.nbytes, tuning.batch_bytes) <= SMALL_BYTES and len(ranges.parts) <= _FEW_RANGES:
        return Plan([Extent(InFile(file), ranges, SMALL_HOW)], tuning.threads or system.cores())
    if file.holds_all(ranges.parts):
        extent = Extent(InFile(file, cached=True), ranges, "buffered I/O, as the bytes are cached")
        return Plan([extent], tuning.threads or system.cores())
    if tuning.page_cache == "use":
        return _filling(file, ranges, tuning, 'page_cache="use"')
    if page_cache.is_marked(file, ranges) and page_cache.has_room(file):
        return _filling(file, ranges, tuning, "the bytes are read often")
    place = InFile(file, Access.DIRECT_UNLESS_CACHED)
    return _direct(place, ranges, tuning, "the bytes are not cached")


def plan(file: core.File, ranges: Ranges, tuning: Tuning) -> Plan:
    """As `locate`, for a read that is about to happen, which later readers then know of."""
    found = locate(file, ranges, tuning)
    by_choice = tuning.page_cache == "auto" and found.extents[0].is_direct
    if by_choice and page_cache.mark(file, ranges) and page_cache.has_room(file):
        return _filling(file, ranges, tuning, "the bytes are read often")
    return found


def _filling(file: core.File, ranges: Ranges, tuning: Tuning, why: str) -> Plan:
    # For one range readahead does the work, and threads contend for the cache.
    workers = max(4, system.cores() // 4) if len(ranges.parts) == 1 else io_depth()
    extent = Extent(InFile(file), ranges, f"buffered I/O, as {why}")
    return Plan([extent], tuning.threads or workers, _FILLING_PIECE_BYTES)


def _direct(place: InFile, ranges: Ranges, tuning: Tuning, why: str) -> Plan:
    short = len(ranges.parts) > _FEW_RANGES and ranges.nbytes < len(ranges.parts) * _AIO_RANGE_BYTES
    workers = tuning.threads or (short and core.aio_workers()) or io_depth()
    return Plan([Extent(place, ranges, f"O_DIRECT, as {why}")], workers)
