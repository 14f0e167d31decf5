"""The one harness for timing: a clock, turns, and the spread of a figure."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter, process_time
from typing import NamedTuple, TypeVar

from gds_store.runtime.pool import Task, ThreadPool

T = TypeVar("T")

# With so many, the median lies between the least and the greatest in 15 runs of 16.
LEAST_TURNS = 5
_DOUBT = 1 / 16


class Sample(NamedTuple):
    """The seconds of each call, of all from first start to last end, and of the CPUs."""

    latencies: list[float]
    seconds: float
    cpu_seconds: float


class Figure(NamedTuple):
    """A median, and the range in which the true one lies in 15 runs of 16."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Figure:
        ordered = sorted(values)
        count, trimmed = len(ordered), 0
        while 2 * sum(math.comb(count, k) for k in range(trimmed + 2)) <= _DOUBT * 2**count:
            trimmed += 1
        return cls(statistics.median(ordered), ordered[trimmed], ordered[-1 - trimmed])

    @property
    def spread(self) -> float:
        """Half of the range, as a share of the median."""
        return (self.high - self.low) / 2 / self.median if self.median else 0.0

    def over(self, other: Figure) -> Figure:
        """The ratio, with the range that both allow."""
        pairs = (self.median, other.median), (self.low, other.high), (self.high, other.low)
        return Figure(*(above / below if below else math.inf for above, below in pairs))


def timed(
    calls: Iterable[Callable[[], T]],
    helpers: tuple[ThreadPool, int] | None = None,
    may_begin: Callable[[], bool] = lambda: True,
) -> tuple[Sample, dict[int, T]]:
    """Make the calls in order, for as long as they may begin, here and on so many other threads.

    Gives their results by index.
    """
    queue = list(enumerate(calls))
    pending = iter(queue)
    spans: list[tuple[float, float]] = []
    results: dict[int, T] = {}

    def work() -> None:
        for index, call in pending:
            if not may_begin():
                return
            started = perf_counter()
            results[index] = call()
            spans.append((started, perf_counter()))

    cpu_started, others = process_time(), []
    try:
        if helpers:
            others += [helpers[0].run(Task(work)) for _ in range(helpers[1])]
        work()
        cpu_seconds = process_time() - cpu_started
    finally:
        queue.clear()
        for other in others:
            other.done.wait()
    if others:
        cpu_seconds = process_time() - cpu_started
    for other in others:
        other.result()
    seconds = max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0.0
    return Sample([end - start for start, end in spans], seconds, cpu_seconds), results


def take_turns(contenders: Mapping[str, Callable[[], T]], turns: range) -> dict[str, list[T]]:
    """Run each contender once in each turn, so that drift hits all. The order rotates."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for turn in turns if names else ():
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(contenders[name]())
    return results
