"""A TensorCache of a million small blocks, beside itself at a tenth of that."""

from __future__ import annotations

import os
import random
import resource
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import gds_store as gs
from bench import harness
from bench.harness import GIB, SHRINK

SIZES = 100_000 // SHRINK, 1_000_000 // SHRINK
BATCH = 256
ROUNDS = 41

Figures = dict[str, float]


def block_of(number: int) -> bytes:
    return number.to_bytes(8) * 8


def grow(cache: gs.TensorCache, numbers: range) -> None:
    for first in range(0, len(numbers), 16 * BATCH):
        cache.put_many({str(n): block_of(n) for n in numbers[first : first + 16 * BATCH]})


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def look_ups(cache: gs.TensorCache, held: int) -> Figures:
    """The medians of batches of random keys."""
    dice = random.Random(held)

    def contains(keys: list[str]) -> bool:
        return all(cache.contains_many(keys))

    def misses(keys: list[str]) -> bool:
        return not any(cache.contains_many([f"{key}?" for key in keys]))

    def get(keys: list[str]) -> bool:
        found = [b"" if array is None else array.tobytes() for array in cache.get_many(keys)]
        return found == [block_of(int(key)) for key in keys]

    def pin(keys: list[str]) -> bool:
        with cache.pinned(keys) as there:
            return all(there)

    def median(work: Callable[[list[str]], bool]) -> float:
        samples = []
        for _ in range(ROUNDS):
            keys, start = list(map(str, dice.sample(range(held), BATCH))), time.perf_counter()
            if not work(keys):
                raise SystemExit("wrong bytes")
            samples.append(time.perf_counter() - start)
        return sorted(samples)[ROUNDS // 2] / BATCH * 1e6

    works = {"contains": contains, "contains, a miss": misses, "get": get, "pin and unpin": pin}
    return {f"{name}, µs a block": median(work) for name, work in works.items()}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def compare(title: str, cache: gs.TensorCache, more: Callable[[int], Figures]) -> None:
    columns, before, held = [], resident_bytes(), 0
    for size in SIZES:
        start = time.perf_counter()
        grow(cache, range(held, size))
        figures = {"put, µs a block": (time.perf_counter() - start) / (size - held) * 1e6}
        figures["memory, bytes a block"] = (resident_bytes() - before) / size
        columns.append(figures | look_ups(cache, held := size) | more(size))
    print(f"\n{title:40}{SIZES[0]:>12,}{SIZES[1]:>12,}   growth")
    for name in columns[0]:
        small, large = (figures[name] for figures in columns)
        print(f"  {name:38}{small:12.2f}{large:12.2f}   {large / (small or 1):.2f}x", flush=True)


def memory(folder: Path) -> None:
    with gs.TensorCache(host_bytes=4 * GIB) as cache:
        compare("Blocks in host memory", cache, lambda held: {})


def disk(folder: Path) -> None:
    index = folder / "index.sqlite"

    def open_and_put() -> None:
        with gs.TensorCache(disk=folder, disk_bytes=8 * GIB) as cache:
            cache.put("0", block_of(0))

    def openings(held: int) -> Figures:
        figures = {"index, bytes a block": index.stat().st_size / held}
        figures["open and put, ms"] = seconds(open_and_put) * 1e3
        with closing(sqlite3.connect(index)) as connection, connection:
            connection.execute("UPDATE totals SET boot = 'an earlier one'")
        return figures | {"the same after a reboot, cached, s": seconds(open_and_put)}

    space = os.statvfs(folder)
    if space.f_bavail * space.f_frsize < 5000 * SIZES[1] or 0 < space.f_favail < SIZES[1]:
        print(f"\nBlocks on disk: skipped, as the disk has no room for {SIZES[1]:,} files")
        return
    with gs.TensorCache(disk=folder, disk_bytes=8 * GIB) as cache:
        compare("Blocks on disk", cache, openings)


if __name__ == "__main__":
    harness.main(disk, memory)  # What the second frees would hide the memory of the first.
