"""The report on a run: what each stage did, and which was the bottleneck."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

from gds_store.flow.contract import Item, StageReport

_ACTIVITIES = ("reading", "copying", "computing")
# An input that is being waited for this much of the time has nothing to spare.
_SATURATED = 0.9


@dataclass(frozen=True)
class Report:
    """The report on one run of a flow. `str()` gives it as a table.

    Attributes:
        items: How many came out.
        seconds: From the start of the run to its end.
        stages: The source, each operator, and last whatever took the items.
    """

    items: int
    seconds: float
    stages: tuple[StageReport, ...]

    @property
    def bottleneck(self) -> StageReport:
        """The stage that held up the flow the longest."""
        return max(self.stages, key=lambda stage: stage.held_up)

    def __str__(self) -> str:
        stage, count = self.bottleneck, "1 item" if self.items == 1 else f"{self.items:,} items"
        verdict = f"The bottleneck is {stage.name}"
        if any(busy := _times(stage)[:-1]):
            verdict += f", {_ACTIVITIES[busy.index(max(busy))]}"
        rows: list[Sequence[str]] = [("stage", "items", *_ACTIVITIES, "waiting", "held up")]
        for stage in self.stages:
            times = (_duration(seconds) if seconds else "-" for seconds in _times(stage))
            rows.append((stage.name, f"{stage.items:,}", *times, f"{stage.held_up:.0%}"))
        return "\n".join(
            [
                f"{count} in {_duration(self.seconds)}. {verdict}.",
                *_table(rows),
                *(f"{stage.name}: {line}" for stage in self.stages for line in _details(stage)),
            ]
        )


class Meter:
    """A count of the items that pass, and of how long their consumer waited for them."""

    def __init__(self, seconds: float) -> None:
        self.items = 0
        self.seconds = seconds
        self.thread: int | None = None

    def __call__(self, items: Iterator[Item]) -> Generator[Item, None, None]:
        self.thread = threading.get_ident()
        count, seconds = 0, self.seconds
        asked: float | None = perf_counter()
        try:
            for item in items:
                seconds += perf_counter() - asked  # type: ignore[operator]
                count += 1
                asked = None
                yield item
                asked = perf_counter()
        finally:
            self.items = count
            self.seconds = seconds + (0 if asked is None else perf_counter() - asked)


def delays(waits: Sequence[float], overlapped: Sequence[bool]) -> list[float]:
    """Divide a run's time among its stages.

    Args:
        waits: For each stage, how long its results were waited for; for the last, the whole run.
        overlapped: Whether the stage drew its input on a thread of its own, while it worked.
    """
    shares, left = [], waits[-1]
    for stage in reversed(range(len(waits))):
        upstream = min(waits[stage - 1], left) if stage else 0.0
        if overlapped[stage] and upstream < _SATURATED * left:
            upstream = 0.0
        shares.append(left - upstream)
        left = upstream
    return shares[::-1]


def _times(stage: StageReport) -> tuple[float, ...]:
    return (
        stage.reading_seconds,
        stage.copying_seconds,
        stage.computing_seconds,
        stage.waiting_seconds,
    )


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])


def _details(stage: StageReport) -> Iterator[str]:
    if sizes := stage.batch_sizes:
        low, high = min(sizes), max(sizes)
        usual = max(sizes, key=lambda size: size * sizes[size])
        span = f"{low:,}" if low == high else f"{low:,} to {high:,}, mostly {usual:,}"
        yield f"batches of {span} ({sum(sizes.values()):,} in all)"
    if stage.shares:
        yield ", ".join(f"{share:.0%} on {name}" for name, share in stage.shares.items())
    if stage.latency_p50_seconds is not None and stage.latency_p99_seconds is not None:
        p50, p99 = _duration(stage.latency_p50_seconds), _duration(stage.latency_p99_seconds)
        yield f"latency {p50} (p50), {p99} (p99)"
    if stage.note:
        yield stage.note


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"
