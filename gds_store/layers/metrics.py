"""The layer that counts the calls to a service, with their bytes and their latency."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple, TypeVar

from gds_store.histogram import Histogram
from gds_store.layers.layer import Call, Layer, Layered
from gds_store.runtime.process import fork_safe_lock
from gds_store.services.contract import Service

T = TypeVar("T")

# One for all instances, so that they pickle, and a fork can wait for it.
_lock = fork_safe_lock()


class Totals(NamedTuple):
    """The calls of one operation so far.

    Attributes:
        calls: All of them, the failed ones too.
        errors: Those that raised.
        nbytes: The bytes of those that did not.
        seconds: The sum of their latencies. Concurrent calls each count in full.
        p50_seconds: The median latency, within 5%.
        p99_seconds: The 99th percentile, within 5%.
    """

    calls: int
    errors: int
    nbytes: int
    seconds: float
    p50_seconds: float
    p99_seconds: float


class _Tally:
    def __init__(self) -> None:
        self.errors = self.nbytes = 0
        self.seconds = 0.0
        self.latencies = Histogram()


class Metrics(Layer):
    """Counts, bytes and latency by operation. A pickled copy goes on counting by itself.

    Args:
        on_call: For exporters. Called after each call, on its thread, with the `Call`, its
            seconds, and its exception or None.
    """

    def __init__(
        self, *, on_call: Callable[[Call, float, BaseException | None], object] | None = None
    ) -> None:
        if on_call is not None and not callable(on_call):
            raise TypeError(f"on_call must be callable, not {type(on_call).__name__}")
        self._on_call = on_call
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)

    def __call__(self, service: Service) -> Service:
        only_counts = type(self).around is Metrics.around  # A subclass may guard, too.
        return Layered(service, self, passes_batches=only_counts, record=self._record)

    def snapshot(self) -> dict[str, Totals]:
        """The totals by operation, for those that have been called."""
        with _lock:
            return {
                operation: Totals(
                    len(t.latencies),
                    t.errors,
                    t.nbytes,
                    t.seconds,
                    *map(t.latencies.quantile, (0.5, 0.99)),
                )
                for operation, t in self._tallies.items()
            }

    def around(self, call: Call, proceed: Callable[[], T]) -> T:
        started = perf_counter()
        try:
            result = proceed()
        except BaseException as error:
            self._record(call, perf_counter() - started, error)
            raise
        self._record(call, perf_counter() - started)
        return result

    def _record(self, call: Call, seconds: float, error: BaseException | None = None) -> None:
        with _lock:
            tally = self._tallies[call.operation]
            tally.latencies.add(seconds)
            tally.seconds += seconds
            tally.errors += error is not None
            tally.nbytes += call.nbytes if error is None else 0
        if self._on_call is not None:
            self._on_call(call, seconds, error)
