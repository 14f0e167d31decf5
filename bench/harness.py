"""Races contenders side by side, checks what each produced, and prints ratios to the best peer."""

from __future__ import annotations

import argparse
import os
import platform
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench import records
from gds_store.cli.bench.timing import LEAST_TURNS, Figure, take_turns, timed

MIB = 1 << 20
GIB = 1 << 30
OURS = "gds_store"
LIMIT = "limit"

# A rehearsal of the GPU report divides its sizes by this.
SHRINK = int(os.environ.get("BENCH_SHRINK") or 1)

Contenders = Mapping[str, Callable[[], Any]]


class Result(NamedTuple):
    """A contender's seconds, on the clock and of the CPUs."""

    seconds: Figure
    cpu: Figure

    @classmethod
    def of(cls, samples: Iterable[tuple[float, float]]) -> Result:
        return cls(*map(Figure.of, zip(*samples, strict=True)))


def shrunk(nbytes: int) -> int:
    return max(nbytes // SHRINK, 4096)


def race(
    title: str,
    contenders: Contenders,
    check: Callable[[Any], bool],
    rate: Callable[[float], str],
    *,
    prepare: Callable[[], object] = lambda: None,
    runs: int = LEAST_TURNS,
    rehearse_each_turn: bool = False,
    target: str | None = None,
) -> dict[str, Result]:
    """Names that begin with "gds_store" are ours, and get a ratio to the quickest of the rest.

    One that begins with "limit" is no peer, as it does only a part of the work. The `runs` are
    shared out over five turns. An unmeasured one comes first, as a first touch of memory is slow.
    A virtual machine takes freed memory back within seconds, so a large result needs one in each
    turn: `rehearse_each_turn`. Otherwise a contender inherits warm pages, or not, by its place.
    `target` is the name by which the GPU report's summary finds the race.
    """
    runs = max(runs // SHRINK, 1)

    def turn(work: Callable[[], Any]) -> tuple[float, float]:
        return measure(work, check, prepare, -(-runs // LEAST_TURNS), rehearse=rehearse_each_turn)

    print(f"\n{title}", flush=True)
    for work in () if rehearse_each_turn else contenders.values():
        measure(work, check, prepare, 1, rehearse=False)
    players = {name: partial(turn, work) for name, work in contenders.items()}
    played = take_turns(players, range(LEAST_TURNS))
    results = {name: Result.of(turns) for name, turns in played.items()}
    for name, result in results.items():
        record(target, name, result, rate)
    show(results, rate)
    return results


def record(target: str | None, name: str, result: Result, rate: Callable[[float], str]) -> None:
    if target:
        seconds = result.seconds.median
        figures = {"seconds": seconds, "cpu_seconds": result.cpu.median, "rate": rate(seconds)}
        records.add("result", target=target, name=name, spread=result.seconds.spread, **figures)


def show(results: Mapping[str, Result], rate: Callable[[float], str]) -> None:
    peers = [result for name, result in results.items() if not name.startswith((OURS, LIMIT))]
    best = min(peers, default=None)
    for name, (seconds, cpu) in sorted(results.items(), key=lambda item: item[1]):
        line = f"  {name:46}{rate(seconds.median):>14} ±{seconds.spread:<4.0%}"
        line += f"{cpu.median * 1e3:10.2f} ms of CPU"
        if best and name.startswith(OURS):
            line += f"   {best[0].over(seconds).median:.2f}x at {cpu.over(best[1]).median:.2f}x CPU"
        print(line, flush=True)


def measure(
    work: Callable[[], Any],
    check: Callable[[Any], bool],
    prepare: Callable[[], object],
    runs: int,
    *,
    rehearse: bool = True,
) -> tuple[float, float]:
    """The medians of the seconds and of the CPUs' seconds."""
    samples = []
    for _ in range(rehearse + runs):
        prepare()
        sample, produced = timed([work])
        if not check(produced.pop(0)):
            raise SystemExit("wrong bytes")
        samples.append(sample)
    _, seconds, cpu_seconds = zip(*samples[rehearse:], strict=True)
    return statistics.median(seconds), statistics.median(cpu_seconds)


@contextmanager
def busy() -> Iterator[None]:
    """Another thread spins in Python, as a training loop or a server does."""
    spinning = True

    def spin() -> None:
        while spinning:
            pass

    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        spinning = False
        thread.join()


def bandwidth(nbytes: int) -> Callable[[float], str]:
    return lambda seconds: f"{nbytes / seconds / 1e9:.2f} GB/s"


def thousands(count: int) -> Callable[[float], str]:
    return lambda seconds: f"{count / seconds / 1e3:.0f} k/s"


def latency(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs"


def noise(nbytes: int) -> NDArray[np.uint8]:
    return np.random.default_rng(nbytes).integers(0, 2**64, nbytes // 8, np.uint64).view(np.uint8)


def equal(produced: Any, expected: NDArray[np.uint8]) -> bool:
    """Whether a buffer, or a list of buffers, holds these bytes."""
    joined = b"".join(produced) if isinstance(produced, list) else produced
    return np.array_equal(np.frombuffer(joined, np.uint64), expected.reshape(-1).view(np.uint64))


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.close(fd)


def chill(path: Path) -> None:
    """Drop one file from the page cache."""
    sync(path)
    forget(path)


def forget(path: Path) -> None:
    """As `chill`, for a file that has been synced."""
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        buffer = bytearray(4 * MIB)
        while file.readinto(buffer):
            pass


def main(*benchmarks: Callable[[Path], None]) -> None:
    """Run those that the command line names, or all, each in a scratch folder."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(by_name)}")
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    options = parser.parse_args()
    if unknown := set(options.names) - set(by_name):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    print(f"{len(os.sched_getaffinity(0))} cores, Linux {platform.release()}, {platform.machine()}")
    for name in options.names or by_name:
        with tempfile.TemporaryDirectory(dir=options.folder, prefix=".bench-") as folder:
            by_name[name](Path(folder).absolute())
