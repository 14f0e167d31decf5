"""The batch sizers of `gs.batching`: how many items a batch gets, and how long it waits."""

from __future__ import annotations

import math
import sys
from typing import TypeAlias

from gds_store.flow.batching import Adaptive, Fixed, Single, Timed

Batching: TypeAlias = Single | Fixed | Timed | Adaptive

# By here a batch's own costs vanish beside Python's for its items.
MAX_ITEMS = 1 << 15
_BATCHES_PER_QUEUE = 8
# About what a batch costs outside its processor.
_DISPATCH_SECONDS = 1e-4
_DECAY = 0.7
_AIM = 0.9  # of the latency target
_AS_GOOD, _AS_GOOD_ON_CPU = 0.97, 0.9
# A batch that takes less is mostly overhead, so the climb skips a rung.
_SHORT_SECONDS = 2.5e-3
# Trials of a neighbouring size cost this fraction of the time, within these numbers of batches.
_TRIAL_COST, _TRIAL_EVERY, _TRIAL_AT_LAST = 0.01, 32, 256


class BatchSizer:
    """A batch size that never changes.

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
        """A batch took a processor `seconds`, and its first item waited for `latency`."""

    def _fitting(self, nbytes: int, item_bytes: int) -> int:
        return int(max(1, min(self._items, nbytes // max(item_bytes, 1))))


class AdaptiveSizer(BatchSizer):
    """The sizer of `Adaptive`. Its sizes are rungs: powers of two, up to a ceiling set by latency.

    With a GPU it climbs to the ceiling once, as that may be the slower on every rung but the last.
    Then it keeps to the rung with the best rate, and now and then tries the one above or below.
    """

    def __init__(self, latency_seconds: float, max_bytes: int) -> None:
        super().__init__(MAX_ITEMS, max_bytes, latency_seconds / 2)
        self._target = latency_seconds
        self._ceiling = 1.0
        self._paces: dict[int, dict[str, float]] = {}  # seconds a byte, by rung and processor
        self._latencies: dict[int, float] = {}
        self._late_bytes = math.inf  # the size that last missed the target
        self._item_bytes = 1
        self._climbed = 0
        self._on_cpu_alone = True
        self._untried = {1: 0, -1: _TRIAL_EVERY // 2}  # batches since a step up, and one down

    def items(self, item_bytes: int) -> int:
        self._item_bytes = max(item_bytes, 1)
        most = self._fitting(min(int(self._ceiling), self._nbytes), item_bytes)
        top = _rung(most * self._item_bytes)
        paces = {rung: min(by.values()) for rung, by in self._paces.items() if rung <= top}
        rung = self._choose(paces, top) if paces else top
        return min(most, self._fitting(1 << max(rung, 0), item_bytes))

    def _choose(self, paces: dict[int, float], top: int) -> int:
        least, highest = min(paces.values()), max(paces)
        if self._on_cpu_alone:  # Larger batches leave its caches, and leave cores idle at the end.
            best = min(rung for rung, pace in paces.items() if pace * _AS_GOOD_ON_CPU <= least)
        else:
            best = max(rung for rung, pace in paces.items() if pace * _AS_GOOD <= least)
        # Once larger has proved worse, one batch is enough for each further rung.
        onward = highest >= self._climbed and not self._on_cpu_alone
        if highest < top and (highest == best or onward):
            steep = paces[highest] * (1 << highest) < _SHORT_SECONDS
            self._climbed = min(highest + (2 if steep else 1), top)
            return self._climbed
        return best + self._step(best, paces)

    def _step(self, rung: int, paces: dict[int, float]) -> int:
        """Whether to try a neighbour. The worse it was, the more seldom."""
        for step in self._untried:
            self._untried[step] += 1
            regret = (paces.get(rung + step, paces[rung]) / paces[rung] - 1) * 2.0**step
            if self._untried[step] >= min(max(regret / _TRIAL_COST, _TRIAL_EVERY), _TRIAL_AT_LAST):
                self._untried[step] = 0
                return step
        return 0

    def observe(self, nbytes: int, processor: str, seconds: float, latency: float | None) -> None:
        rung, pace = _rung(nbytes), (seconds + _DISPATCH_SECONDS) / nbytes
        paces = self._paces.setdefault(rung, {})
        self._on_cpu_alone &= processor == "cpu"
        # Chance only ever makes a batch slower, so bad news is believed more slowly.
        known = paces.get(processor, pace)
        paces[processor] = _blend(min(known, 1.5 * pace), min(pace, 1.5 * known))
        if latency is not None:
            usual = self._latencies[rung] = _blend(self._latencies.get(rung, latency), latency)
            # A batch that follows a small one is early by luck.
            at_least = max(min(usual, _AIM * self._target), _DISPATCH_SECONDS)
            self._move_ceiling(nbytes, max(latency, at_least))

    def _move_ceiling(self, nbytes: int, latency: float) -> None:
        # To chase a target that no size meets would end at the size of the worst throughput.
        least = min(self._latencies.values())
        target = self._target if least < _AIM * self._target else 2 * least
        fitting = nbytes * _AIM * target / latency
        if latency > target:
            self._late_bytes = nbytes
            self._ceiling = max(min(self._ceiling, fitting), self._ceiling / 2, 1.0)
            return
        if fitting > self._ceiling:
            near = fitting < 2 * self._ceiling
            self._ceiling = _blend(self._ceiling, fitting) if near else fitting / 2
        elif fitting < nbytes <= self._ceiling < 2 * nbytes:
            self._ceiling = _blend(self._ceiling, fitting)
        # Of a few items, a fraction more is none more.
        if fitting > nbytes and (one_more := nbytes + self._item_bytes) < self._late_bytes:
            self._ceiling = max(self._ceiling, one_more)
        self._ceiling = min(self._ceiling, self._nbytes)


def sizer(batching: Batching, queue_bytes: int) -> BatchSizer:
    if isinstance(batching, Adaptive):
        return AdaptiveSizer(batching.latency_seconds, queue_bytes // _BATCHES_PER_QUEUE)
    if isinstance(batching, Timed):
        return BatchSizer(batching.items, None, batching.seconds)
    if isinstance(batching, Fixed):
        return BatchSizer(batching.items, batching.nbytes, None)
    return BatchSizer(1, None, None)


def _rung(nbytes: int) -> int:
    return (nbytes - 1).bit_length()


def _blend(old: float, new: float) -> float:
    return old * _DECAY + new * (1 - _DECAY)
