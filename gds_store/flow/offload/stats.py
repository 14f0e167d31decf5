"""The statistics that `map_gpu` reports, kept in memory that does not grow with the flow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from gds_store.flow.contract import StageReport
from gds_store.flow.offload.processor import Timings
from gds_store.histogram import Histogram

# Items are not timed one by one, but taken to arrive evenly: these stand for them.
_ARRIVALS = (0.0, 0.25, 0.5, 0.75, 1.0)


class RunStats:
    """The counts, timings and latencies of one run."""

    def __init__(self, name: str, processors: Iterable[str], notes: Iterable[str]) -> None:
        self._name = name
        self._items = Counter(dict.fromkeys(processors, 0))
        self._sizes: Counter[int] = Counter()
        self._latencies = Histogram()
        self._timings = Timings()
        self._notes = dict.fromkeys(notes)

    def note(self, sentence: str) -> None:
        """Add a sentence to the report, unless it is there."""
        self._notes[sentence] = None

    def add(
        self, processor: str, items: int, timings: Timings, longest: float, shortest: float
    ) -> None:
        """Count a finished batch, whose first and last items waited for so long."""
        self._items[processor] += items
        self._sizes[items] += 1
        self._timings = Timings(*(a + b for a, b in zip(self._timings, timings, strict=True)))
        for fraction in _ARRIVALS:
            self._latencies.add(longest + fraction * (shortest - longest), items)

    def report(self) -> StageReport:
        items = sum(self._items.values())
        return StageReport(
            self._name,
            items,
            *self._timings,
            batch_sizes=dict(sorted(self._sizes.items())),
            shares={name: count / items for name, count in self._items.items() if items},
            latency_p50_seconds=self._latency(0.5),
            latency_p99_seconds=self._latency(0.99),
            note="; ".join(self._notes),
        )

    def _latency(self, quantile: float) -> float | None:
        return self._latencies.quantile(quantile) if self._latencies else None
