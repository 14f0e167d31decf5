"""Models of how long a processor is occupied by a batch, learnt from the batches before."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from gds_store.flow.offload.processor import Timings

# Until a copy has been seen: about what PCIe gives from pageable memory.
_GUESSED_SECONDS_PER_BYTE = 1e-10
# Batches must differ in size by this fraction to tell a launch's cost from the work's.
_TELLING_SPREAD = 0.2


class Load(NamedTuple):
    """A batch, as one processor would meet it."""

    nbytes: int
    moved_bytes: int


class Model(Protocol):
    def seconds(self, load: Load) -> float: ...

    def learn(self, load: Load, seconds: float, timings: Timings, keep: float) -> None:
        """Take in a batch that occupied it for `seconds`, and `keep` a fraction of the past."""


class Rate:
    """A moving average of bytes a second, in which each batch counts by its size."""

    def __init__(self) -> None:
        self._nbytes = self._seconds = 0.0

    def seconds(self, load: Load) -> float:
        return load.nbytes * self._seconds / self._nbytes

    def learn(self, load: Load, seconds: float, timings: Timings, keep: float) -> None:
        self._nbytes = self._nbytes * keep + load.nbytes
        self._seconds = self._seconds * keep + seconds


class Stages:
    """A launch, work for each byte and a copy for each byte moved, less what overlaps of them."""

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

        if (variance := square - size * size) > (_TELLING_SPREAD * size) ** 2:
            self.launch_seconds = work - size * (product - size * work) / variance
        self.launch_seconds = min(max(self.launch_seconds, 0.0), work)
        self.seconds_per_byte = (work - self.launch_seconds) / size
        if load.moved_bytes:
            self.seconds_per_moved_byte = copying / moved
        self._overlap = seconds / staged
