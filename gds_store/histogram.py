"""Quantiles of latencies, in memory that does not grow with their number."""

from __future__ import annotations

import math
from collections import Counter

_BINS_PER_DOUBLING = 16
_SHORTEST_SECONDS = 1e-9


class Histogram:
    """Counts of latencies in buckets, from which quantiles are estimated."""

    def __init__(self) -> None:
        self._bins: Counter[int] = Counter()

    def __len__(self) -> int:
        return self._bins.total()

    def add(self, seconds: float, count: int = 1) -> None:
        self._bins[round(math.log2(max(seconds, _SHORTEST_SECONDS)) * _BINS_PER_DOUBLING)] += count

    def quantile(self, share: float) -> float:
        """Within 3%. It must not be empty."""
        left = share * len(self)
        for level in sorted(self._bins):
            if (left := left - self._bins[level]) <= 0:
                break
        return 2 ** (level / _BINS_PER_DOUBLING)
