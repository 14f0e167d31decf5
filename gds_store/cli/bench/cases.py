"""The benchmark's cases: the kinds of work, their sizes, and their order."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from gds_store.cli.sizes import KIB, MIB, format_size

SMALLEST_BYTES = 4 * KIB
MOST_THREADS = 16


class Work(StrEnum):
    """A kind of transfer that is timed."""

    COLD = "cold read"
    CACHED = "cached read"
    RANGES = "cold scattered ranges"
    FILES = "cold small files"
    WRITE = "synced write"
    BESIDE_KERNEL = "cached read while a kernel runs"
    REMOTE_READ = "read"
    REMOTE_WRITE = "write"


COLD_WORKS = {Work.COLD, Work.RANGES, Work.FILES}
REMOTE_WORKS = {Work.REMOTE_READ, Work.REMOTE_WRITE}
LOCAL_WORKS = set(Work) - REMOTE_WORKS


class Case(NamedTuple):
    """Calls that `threads` callers make at once. Each moves `batch` pieces of `size_bytes`."""

    work: Work
    size_bytes: int
    threads: int = 1
    batch: int = 1

    @property
    def flight_bytes(self) -> int:
        return self.size_bytes * self.threads * self.batch

    @property
    def shape(self) -> str:
        batch = f"{self.batch} x " if self.batch > 1 else ""
        threads = f" on {self.threads} threads" if self.threads > 1 else ""
        return f"{batch}{format_size(self.size_bytes)}{threads}"

    def __str__(self) -> str:
        return f"{self.work}, {self.shape}"


def plan_cases(works: set[Work], largest_bytes: int, file_bytes: int) -> list[Case]:
    """The cases that there is room for, those first that a verdict needs most."""

    def each(kinds: Iterable[Work], *sizes: int) -> list[Case]:
        return [Case(work, min(size, largest_bytes)) for size in sizes for work in kinds]

    reads, writes = (Work.COLD, Work.REMOTE_READ), (Work.WRITE, Work.REMOTE_WRITE)
    cases = [
        *each((*reads, Work.CACHED, *writes, Work.BESIDE_KERNEL), SMALLEST_BYTES),
        *each(reads, 64 * KIB, MIB, 16 * MIB, 128 * MIB),
        *each([Work.CACHED], MIB, 128 * MIB),
        Case(Work.RANGES, SMALLEST_BYTES, batch=256),
        Case(Work.FILES, min(128 * KIB, largest_bytes), batch=64),
        *each(writes, 16 * MIB),
        *(Case(work, min(MIB, largest_bytes), MOST_THREADS) for work in reads),
        *each([Work.BESIDE_KERNEL], 16 * MIB),
        *each(reads, largest_bytes),
    ]
    return [c for c in dict.fromkeys(cases) if c.work in works and c.flight_bytes <= file_bytes]


def file_bytes_for(largest_bytes: int) -> int:
    """The size of a scratch file in which small transfers lie well apart."""
    return max(largest_bytes, min(256 * largest_bytes, 256 * MIB))
