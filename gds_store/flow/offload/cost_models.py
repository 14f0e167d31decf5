"""Models of how long a processor is occupied by a batch, learnt from the batches before."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from gds_store.flow.offload.processor import Timings

# Until a copy has been seen: about what PCIe gives from pageable memory.
_GUESSED_SECONDS_PER_BYTE = 1e-10
# Batches must differ in size by this fraction to tell a launch's cost from the work's.
_MIN_SPREAD = 0.2


class Load(NamedTuple):
    """The size of a batch, and how much must be copied for one processor to run it."""

    nbytes: int
    moved_bytes: int


class RateModel:
    """A moving average of bytes a second, in which each batch counts by its size."""

    def __init__(self) -> None:
        self._nbytes = self._seconds = 0.0

    def seconds(self, load: Load) -> float:
        return load.nbytes * self._seconds / self._nbytes

    def learn(self, load: Load, seconds: float, timings: Timings, keep: float) -> None:
        """Take in a batch that occupied it for `seconds`, and `keep` a fraction of the past."""
        self._nbytes = self._nbytes * keep + load.nbytes
        self._seconds = self._seconds * keep + seconds


class LinearModel:
    """A fit of launch time, time per byte and time per byte copied, less their overlap."""

    def __init__(self) -> None:
        self.launch_seconds = 0.0
        self.seconds_per_byte = 0.0
        self.seconds_per_moved_byte = _GUESSED_SECONDS_PER_BYTE
        self._overlap = 1.0
        self._sums = [0.0] * 9

    def seconds(self, load: Load) -> float:
        work = self.launch_seconds + load.nbytes * self.seconds_per_byte
        return (work + load.moved_bytes * self.seconds_per_moved_byte) * self._overlap

    def learn(self, load: Load, seconds: float, timings: Timings, keep: float) -> None:
        staged = sum(timings) or seconds
        copying = timings.copying_seconds if load.moved_bytes else 0.0
        x, y = load.nbytes, staged - copying
        sample = (1, x, y, x * x, x * y, load.moved_bytes, copying, seconds, staged)
        self._sums = [old * keep + new for old, new in zip(self._sums, sample, strict=True)]
        means = (total / self._sums[0] for total in self._sums[1:])
        size, work, square, product, moved, copying, seconds, staged = means

        if (variance := square - size * size) > (_MIN_SPREAD * size) ** 2:
            self.launch_seconds = work - size * (product - size * work) / variance
        self.launch_seconds = min(max(self.launch_seconds, 0.0), work)
        self.seconds_per_byte = (work - self.launch_seconds) / size
        if load.moved_bytes:
            self.seconds_per_moved_byte = copying / moved
        self._overlap = seconds / staged


CostModel: TypeAlias = RateModel | LinearModel
