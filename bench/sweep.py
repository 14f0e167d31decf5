"""The bounce route's settings, swept for speed and CPU time, ending in the best for this machine.

It stops early enough to end within BENCH_SECONDS.
"""

from __future__ import annotations

import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gds_store as gs
from bench import harness, records
from bench.descent import Point, descend
from bench.device import holds, uploaded
from bench.harness import GIB, MIB, SHRINK, bandwidth, latency, noise, shrunk, thousands
from gds_store.cli.bench.timing import timed
from gds_store.memory import rings

CHOICES: dict[str, list[Any]] = {
    "piece_bytes": [MIB // 2, MIB, 2 * MIB, 4 * MIB, 8 * MIB, 16 * MIB],
    "workers": [4, 8, 12, 16, 32],
    "wait": ["spin", "sleep"],
    "lanes": [1, 2, 3, 4],
    "streams": [1, 2, 4, 8],
    "batch_from": [1, 2, 8, 32],
    "batch_copies": [0, 64, 256, 1024],
    # The store's own option, which bounds workers x lanes x piece_bytes.
    "staging_bytes": [64 * MIB, 128 * MIB, 256 * MIB, 512 * MIB],
}
# Halving the CPU time is worth 7% of speed.
CPU_WEIGHT = 0.1
PAGE = 4096

Timing = tuple[float, float]


class Workload(NamedTuple):
    """Work whose last result is checked, and how much it counts."""

    weight: float
    runs: int
    work: Callable[[], Any]
    check: Callable[[Any], bool]
    rate: Callable[[float], str]
    beside: Callable[[], AbstractContextManager[None]] = nullcontext

    def measure(self) -> Timing:
        """The median of the seconds, and the mean of the CPUs', after an unmeasured run."""
        with self.beside():
            self.work()
            sample, _ = timed([self._dropping] * (runs := max(self.runs // SHRINK, 1)))
            produced = self.work()
        if not self.check(produced):
            raise SystemExit("wrong bytes")
        return statistics.median(sample.latencies), sample.cpu_seconds / runs

    def _dropping(self) -> None:
        self.work()


@contextmanager
def repeating(work: Callable[[], object]) -> Iterator[None]:
    """Another thread does the work again and again."""
    began, done = threading.Event(), threading.Event()

    def repeat() -> None:
        try:
            while not done.is_set():
                work()
                began.set()
        finally:
            began.set()

    with ThreadPoolExecutor(1) as pool:
        repeated = pool.submit(repeat)
        try:
            began.wait()
            yield
        finally:
            done.set()
        repeated.result()


class Bench:
    """The data of the workloads, and their timings under any settings."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._data = folder, noise(shrunk(GIB))
        self._data.tofile(folder / "large")
        self._data[:PAGE].tofile(folder / "small")
        harness.sync(folder / "large")
        rows, count = self._data.reshape(-1, PAGE), 20_000 // SHRINK
        self._chosen = np.random.default_rng(0).choice(len(rows), count, replace=False)
        self._rows = rows[self._chosen]
        self._source = uploaded(self._data)
        self._pages = uploaded(np.zeros((count, 2, PAGE), np.uint8))
        self._cache = gs.TensorCache(host_bytes=2 * self._rows.nbytes + 64 * MIB)
        self._cache.put("pages", uploaded(self._rows))
        self.workloads = self._workloads(rings.STAGING_BYTES)

    def _workloads(self, staging_bytes: int) -> dict[str, Workload]:
        store = gs.Store(self._folder, device="cuda", gds="never", staging_bytes=staging_bytes)
        memory = gs.Store("memory://", device="cpu", staging_bytes=staging_bytes)
        data, each_row = self._data, thousands(len(self._rows))

        def large() -> Any:
            return store.read("large")

        def pages_hold_the_rows(_: object) -> bool:
            return holds(self._pages, np.stack([np.zeros_like(self._rows), self._rows], 1))

        small = Workload(
            1, 500, lambda: store.read("small"), lambda got: holds(got, data[:PAGE]), latency
        )
        return {
            "large read": Workload(4, 9, large, lambda got: holds(got, data), bandwidth(len(data))),
            "small read": small,
            "small beside large": small._replace(beside=lambda: repeating(large)),
            "scattered ranges": Workload(
                1,
                5,
                lambda: store.read_ranges("large", self._chosen * PAGE, PAGE),
                lambda got: holds(got, self._rows),
                each_row,
            ),
            "scattered pages": Workload(
                1,
                5,
                lambda: self._cache.get("pages", out=self._pages[:, 1]),
                pages_hold_the_rows,
                each_row,
            ),
            "to the host": Workload(
                2,
                3,
                lambda: memory.write("copy", self._source),
                lambda _: harness.equal(memory.read("copy"), data),
                bandwidth(len(data)),
            ),
        }

    def measure(self, point: Point) -> dict[str, Timing]:
        settings = rings.Settings(*(point[name] for name in rings.Settings._fields))
        with rings.using(settings):
            workloads = self._workloads(point["staging_bytes"])
            return {name: workload.measure() for name, workload in workloads.items()}

    def cost(self, point: Point) -> float:
        """The weighted mean of the logarithms of the times, which it prints."""
        try:
            timings = self.measure(point)
        except gs.DeviceError as error:
            print(f"{_words(point)}\n    failed: {error}", flush=True)
            return math.inf
        cells = (" at ".join(self.cells(name, timing)) for name, timing in timings.items())
        print(f"{_words(point)}\n    {' | '.join(cells)}", flush=True)
        total = sum(
            self.workloads[name].weight * math.log(seconds * max(cpu, 1e-6) ** CPU_WEIGHT)
            for name, (seconds, cpu) in timings.items()
        )
        return total / sum(workload.weight for workload in self.workloads.values())

    def cells(self, name: str, timing: Timing) -> list[str]:
        return [self.workloads[name].rate(timing[0]), f"{timing[1]:.3g} s"]


def _words(point: Point) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in point.items())


def sweep(folder: Path) -> None:
    # The rest is for starting, and for the last comparison.
    deadline = time.monotonic() + 0.8 * float(os.environ.get("BENCH_SECONDS", "600"))
    bench = Bench(folder)
    defaults = rings.DEFAULTS._asdict() | {"staging_bytes": rings.STAGING_BYTES}
    best, untried = defaults, dict.fromkeys(CHOICES)
    print(f"Each speed, at its seconds of CPU: {' | '.join(bench.workloads)}")
    for name, best in descend(defaults, CHOICES, bench.cost, lambda: time.monotonic() < deadline):
        untried.pop(name, None)
        print(f"So far {name}={best[name]!r} is best.\n", flush=True)
        records.add("settings", settings=_words(best), untried=list(untried), rows=[])

    # Measured anew, since the winner's own figures were picked for being good.
    before, after = bench.measure(defaults), bench.measure(best)
    rows = [[n, *bench.cells(n, before[n]), *bench.cells(n, after[n])] for n in bench.workloads]
    for row in [["", "defaults", "CPU", "best", "CPU"], *rows]:
        print(f"{row[0]:20}", *(f"{cell:>12}" for cell in row[1:]))
    print(f"The best settings: {_words(best)}")
    records.add("settings", settings=_words(best), untried=list(untried), rows=rows)


if __name__ == "__main__":
    harness.main(sweep)
