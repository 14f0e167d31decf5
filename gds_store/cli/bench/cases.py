"""What is measured."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from gds_store.cli.sizes import GIB, KIB, MIB, format_size

SMALLEST_BYTES = 4 * KIB
MOST_THREADS = 16

_SIZES = (SMALLEST_BYTES, 64 * KIB, MIB, 16 * MIB, 128 * MIB, GIB)
_CONCURRENT = ((4 * KIB, 4), (4 * KIB, MOST_THREADS), (MIB, 4), (MIB, MOST_THREADS), (16 * MIB, 4))
_BESIDE_KERNEL_SIZES = (4 * KIB, MIB, 16 * MIB)


class Work(StrEnum):
    CACHED = "cached read"
    COLD = "cold read"
    WRITE = "synced write"
    BESIDE_KERNEL = "cached read while a kernel runs"
    REMOTE_READ = "read"
    REMOTE_WRITE = "write"


LOCAL_WORKS = [Work.CACHED, Work.COLD, Work.WRITE, Work.BESIDE_KERNEL]
REMOTE_WORKS = [Work.REMOTE_READ, Work.REMOTE_WRITE]


class Case(NamedTuple):
    """Transfers of `size_bytes` each, which `threads` callers make at once."""

    work: Work
    size_bytes: int
    threads: int = 1

    @property
    def flight_bytes(self) -> int:
        return self.size_bytes * self.threads

    def __str__(self) -> str:
        threads = f" on {self.threads} threads" if self.threads > 1 else ""
        return f"{self.work}, {format_size(self.size_bytes)}{threads}"


def plan_cases(works: list[Work], largest_bytes: int, file_bytes: int) -> list[Case]:
    """The cases that a file of this size has room for, the cheapest first."""
    sizes = {size for size in _SIZES if size < largest_bytes} | {largest_bytes}
    shapes = [*((size, 1) for size in sizes), *_CONCURRENT]
    cases = [
        Case(work, size, threads)
        for work in works
        for size, threads in shapes
        if size in sizes and size * threads <= file_bytes
        if work is not Work.BESIDE_KERNEL or (threads == 1 and size in _BESIDE_KERNEL_SIZES)
    ]
    return sorted(cases, key=lambda case: (case.flight_bytes, case.threads))


def file_bytes_for(largest_bytes: int) -> int:
    """The size of a scratch file in which small transfers lie well apart."""
    return max(largest_bytes, min(256 * largest_bytes, 256 * MIB))
