"""The batching policies at work: how many items the next batch gets, and how long it waits."""

from __future__ import annotations

import sys
from typing import TypeAlias

from gds_store.flow.batching import Adaptive, Fixed, Single, Timed

Batching: TypeAlias = Single | Fixed | Timed | Adaptive

# By here a batch's own costs vanish beside Python's for its items.
MAX_ITEMS = 1 << 15
_BATCHES_PER_QUEUE = 8
_KEEP = 0.7
_AIM = 0.95  # of the latency target
_AS_GOOD = 0.97
_TRIAL_EVERY = 16


class Sizer:
    """A size that never changes.

    Attributes:
        seconds: How long after its first item a batch goes, full or not. None is for ever.
    """

    def __init__(self, items: int | None, nbytes: int | None, seconds: float | None) -> None:
        self._items = items or sys.maxsize
        self._nbytes = nbytes or sys.maxsize
        self.seconds = seconds

    def items(self, item_bytes: int) -> int:
        """The size of the next batch."""
        return self._fitting(self._nbytes, item_bytes)

    def observe(self, nbytes: int, processor: str, seconds: float, latency: float | None) -> None:
        """A batch occupied a processor for `seconds`, and its first item waited for `latency`."""

    def _fitting(self, nbytes: int, item_bytes: int) -> int:
        return int(max(1, min(self._items, nbytes // max(item_bytes, 1))))


class Tuner(Sizer):
    """`Adaptive`. Sizes are rungs, powers of two in bytes, up to a ceiling that latency sets.

    It climbs to the ceiling once, as a GPU may be the slower on every rung but the last. Then it
    keeps to the rung with the best rate, and now and then tries the one above or below.
    """

    def __init__(self, latency_seconds: float, max_bytes: int) -> None:
        super().__init__(MAX_ITEMS, max_bytes, latency_seconds / 2)
        self._target = latency_seconds
        self._ceiling = 1.0
        self._paces: dict[int, dict[str, float]] = {}  # seconds a byte, by rung and processor
        self._latencies: dict[int, float] = {}
        self._made = 0

    def items(self, item_bytes: int) -> int:
        most = self._fitting(min(int(self._ceiling), self._nbytes), item_bytes)
        top = _rung(most * max(item_bytes, 1))
        paces = {rung: min(by.values()) for rung, by in self._paces.items() if rung <= top}
        rung = max(paces, default=top - 1 if self._paces else -1) + 1
        if rung > top:
            best = min(paces.values())
            rung = max(rung for rung, pace in paces.items() if pace * _AS_GOOD <= best)
            self._made += 1
            if not self._made % _TRIAL_EVERY:
                rung += 1 if self._made % (2 * _TRIAL_EVERY) else -1
        return min(most, self._fitting(1 << max(rung, 0), item_bytes))

    def observe(self, nbytes: int, processor: str, seconds: float, latency: float | None) -> None:
        rung, pace = _rung(nbytes), seconds / nbytes
        paces = self._paces.setdefault(rung, {})
        paces[processor] = _blend(paces.get(processor, pace), pace)
        if latency is None:
            return
        self._latencies[rung] = _blend(self._latencies.get(rung, latency), latency)
        # To chase a target that no size meets would end at the size of the worst throughput.
        least = min(self._latencies.values())
        target = self._target if least < _AIM * self._target else 2 * least
        fitting = nbytes * _AIM * target / latency
        if latency > target:
            self._ceiling = max(min(self._ceiling, fitting), self._ceiling / 2, 1.0)
        elif fitting > self._ceiling:
            self._ceiling = min((self._ceiling + fitting) / 2, self._nbytes)


def sizer(batching: Batching, queue_bytes: int) -> Sizer:
    if isinstance(batching, Adaptive):
        return Tuner(batching.latency_seconds, queue_bytes // _BATCHES_PER_QUEUE)
    if isinstance(batching, Timed):
        return Sizer(batching.items, None, batching.seconds)
    if isinstance(batching, Fixed):
        return Sizer(batching.items, batching.nbytes, None)
    return Sizer(1, None, None)


def _rung(nbytes: int) -> int:
    return (nbytes - 1).bit_length()


def _blend(old: float, new: float) -> float:
    return old * _KEEP + new * (1 - _KEEP)
