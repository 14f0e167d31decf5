"""Statistics of a file of float32 values, which may be far larger than memory.

python examples/file_statistics.py PATH_OR_URL
"""

import sys
from typing import Any

import numpy as np

import gds_store as gs

Summary = tuple[float, ...]


def summarise(chunks: Any) -> Any:
    """A row of five numbers for each chunk of a batch. It serves NumPy and CuPy alike."""
    values = chunks.view(np.float32)
    rows = np.empty_like(values, np.float64, shape=(len(values), 5))
    rows[:, 0] = values.shape[1]
    rows[:, 1], rows[:, 2] = values.min(axis=1), values.max(axis=1)
    rows[:, 3] = values.mean(axis=1, dtype=np.float64)
    rows[:, 4] = values.var(axis=1, dtype=np.float64)
    return rows


def merge(total: Summary, row: Any) -> Summary:
    """Pools means and variances, as a sum of squares would lose the digits that matter."""
    count, low, high, mean, variance = total
    more, other_low, other_high, other_mean, other_variance = row.tolist()
    weight, gap = more / (count + more), other_mean - mean
    variance += weight * (other_variance - variance + (1 - weight) * gap**2)
    return count + more, min(low, other_low), max(high, other_high), mean + weight * gap, variance


if len(sys.argv) != 2:
    sys.exit(__doc__)
flow = gs.Flow.from_chunks(sys.argv[1], record_bytes=4).map_gpu(summarise)
nothing: Summary = (0, np.inf, -np.inf, 0, 0)
count, low, high, mean, variance = flow.fold(nothing, merge, progress=True, on_report=print)
print(
    f"{count:,.0f} values from {low:.4f} to {high:.4f}, "
    f"mean {mean:.4f}, deviation {variance**0.5:.4f}"
)
