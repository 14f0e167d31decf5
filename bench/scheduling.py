"""What `map_gpu` costs for each item, and how near its decisions come to the best possible.

`overhead` is real work. The others are a model: processors that sleep for a known time stand in
for GPUs, and everything else (threads, batching, scheduling, ordering) is the real thing.
"""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import gds_store as gs
from bench import harness
from gds_store.flow.offload.batch import Batch, empty
from gds_store.flow.offload.processor import Outcome, Processor, Timings
from gds_store.flow.report import Report

# The seconds for a batch of so many items, begun so long after the first batch.
Cost = Callable[[int, float], float]

DYNAMIC = (gs.schedule.WorkStealing(), gs.schedule.Predictive(), gs.schedule.Feedback())


def double(batch: Any, *others: Any) -> Any:
    return batch * 2


class Modelled(Processor):
    """Works on one batch at a time. It sleeps until a deadline, so oversleeping does not add up."""

    depth = 2

    def __init__(self, name: str, cost: Cost) -> None:
        self.name, self._cost = name, cost
        self._lock = threading.Lock()
        self._began = self._free = 0.0

    def run(self, batch: Batch) -> Outcome:
        with self._lock:
            start = max(self._free, time.perf_counter())
            self._began = self._began or start
            seconds = self._cost(len(batch), start - self._began)
            end = self._free = start + seconds
        batch.columns[0].stack_into(values := empty(batch.columns[0].stacked))
        time.sleep(max(end - time.perf_counter(), 0))
        return Outcome(double(values), Timings(computing_seconds=seconds))


class ModelledPool:
    def __init__(self, costs: Sequence[Cost]) -> None:
        self._costs = costs

    def __gds_processors__(self, kernel: gs.Kernel) -> list[Processor]:
        return [Modelled(f"model {index}", cost) for index, cost in enumerate(self._costs)]


def modelled(costs: Sequence[Cost], count: int, **options: Any) -> Report:
    flow = gs.Flow.from_iter(range(count))
    reports: list[Report] = []
    doubled = flow.map_gpu(double, devices=[], pool=ModelledPool(costs), **options)
    if doubled.collect(on_report=reports.append) != list(range(0, 2 * count, 2)):
        raise SystemExit("wrong results")
    return reports[0]


def overhead(folder: Path) -> None:
    """The whole time is counted as ours, the kernel's and the list's too."""
    count = 500_000
    rows = list(np.arange(count * 16, dtype=np.float32).reshape(count, 16))
    cases: dict[str, Sequence[Any]] = {
        "integers": range(count),
        "floats": [float(n) for n in range(count)],
        "arrays of 16 float32": rows,
        "pairs of floats": [(float(n), 1.0) for n in range(count)],
        "an array and an integer": [(row, n) for n, row in enumerate(rows)],
    }
    print(f"\nfrom_iter, map_gpu and collect of {count:,} items, on the CPU; the target is 2 µs")
    for name, items in cases.items():
        expected = np.array([item[0] if isinstance(item, tuple) else item for item in items]) * 2
        flow = gs.Flow.from_iter(items).map_gpu(double, devices=["cpu"])
        result = harness.measure(
            flow.collect,
            lambda results, expected=expected: np.array_equal(results, expected),  # type: ignore[misc]
            lambda: None,
            runs=3,
        )
        seconds, cpu_seconds = (value / count * 1e6 for value in result)
        print(f"  {name:24}{seconds:6.2f} µs an item {cpu_seconds:6.2f} µs of CPU", flush=True)


def schedulers(folder: Path) -> None:
    """Each processor takes so many units for a batch, and then so many from half of the work on."""
    unit_seconds, items, best_seconds = 2e-3, 10, 2.0
    cases = {
        "two alike": [(1, 1), (1, 1)],
        "1 : 3": [(1, 1), (3, 3)],
        "1 : 2 : 4 : 8": [(1, 1), (2, 2), (4, 4), (8, 8)],
        "1 : 50": [(1, 1), (50, 50)],
        "two alike, one slows fourfold": [(1, 4), (1, 1)],
        "1 : 2, the first slows fourfold": [(1, 4), (2, 2)],
    }
    print("\nA MODEL: time over that of the best split (target 1.10) and best processor (1.05)")
    print(f"  {'':34}" + "".join(f"{type(schedule).__name__:>16}" for schedule in DYNAMIC))
    for name, units in cases.items():
        early, late = (sum(1 / (unit_seconds * pair[half]) for pair in units) for half in (0, 1))
        batches = round(best_seconds * 2 / (1 / early + 1 / late))
        turn = batches / 2 / early
        alone = min(
            turn + (batches - turn / (a * unit_seconds)) * b * unit_seconds for a, b in units
        )
        costs = [
            _changing(a * unit_seconds / items, b * unit_seconds / items, turn) for a, b in units
        ]
        line = f"  {name:34}"
        for schedule in DYNAMIC:
            options = {"schedule": schedule, "batching": gs.batching.Fixed(items)}
            seconds = modelled(costs, batches * items, **options).seconds
            line += f"{seconds / best_seconds:10.2f}{seconds / alone:6.2f}"
        print(line, flush=True)


def _changing(before: float, after: float, turn: float) -> Cost:
    return lambda items, now: items * (before if now < turn else after)


def adaptive(folder: Path) -> None:
    """A fixed size counts only if it meets the latency target, which is the default."""
    target, count = gs.batching.Adaptive().latency_seconds, 400_000
    cases: dict[str, Cost] = {
        "0.2 ms a launch, 10 µs an item": lambda n, now: 2e-4 + n * 1e-5,
        "5 ms a launch, 10 µs an item": lambda n, now: 5e-3 + n * 1e-5,
        "a cache that holds 512 items": lambda n, now: 5e-4 + n * (1e-5 if n <= 512 else 2e-5),
    }
    print(f"\nA MODEL: Adaptive's time over the best fixed size's (target 1.10), within {target} s")
    for name, cost in cases.items():
        paces = {}
        for size in (128, 256, 512, 1024, 1448, 2048, 2896, 4096):
            report = modelled([cost], 20 * size, batching=gs.batching.Fixed(size))
            if (report.stages[1].latency_p50_seconds or 0) <= target:
                paces[size] = report.seconds / report.items
        best = min(paces, key=paces.__getitem__)
        fixed = modelled([cost], count, batching=gs.batching.Fixed(best))
        report = modelled([cost], count)
        stage = report.stages[1]
        usual = statistics.median(n for n, times in stage.batch_sizes.items() for _ in range(times))
        print(
            f"  {name:34}{report.seconds / fixed.seconds:6.2f}   size {usual:.0f} against {best},"
            f" latency p50 {stage.latency_p50_seconds:.3f}, p99 {stage.latency_p99_seconds:.3f} s",
            flush=True,
        )


if __name__ == "__main__":
    harness.main(overhead, schedulers, adaptive)
