"""Shares the time out: first a round of every case that fits, then more rounds for all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from gds_store import GdsUnavailable
from gds_store.cli.bench.cases import SMALLEST_BYTES, Case, Work
from gds_store.cli.bench.contenders import Contender
from gds_store.cli.bench.report import Omission, Result, summarise
from gds_store.cli.bench.rounds import Round, Rounds
from gds_store.cli.bench.scratch import StaysCached
from gds_store.cli.sizes import MIB

NO_TIME = "there was no time for it; raise --seconds"

_ROUND_SECONDS = 0.05
_MOST_PER_ROUND = 256
_MOST_ROUND_BYTES = 256 * MIB
_ENOUGH_SAMPLES = 2000
# Beyond this, what a first run would warm up is warm from the cached read or the smaller sizes.
_ALWAYS_REHEARSED_BYTES = 128 * MIB


@dataclass
class _Series:
    """One contender's rounds of one case."""

    contender: Contender
    case: Case
    rounds: list[Round] = field(default_factory=list)
    seconds_each: float = _ROUND_SECONDS  # per transfer, with preparing and checking
    latency_seconds: float = _ROUND_SECONDS  # of the last round's quickest transfer
    extra_seconds: float = 0
    failure: str = ""

    @property
    def samples(self) -> int:
        return sum(len(each.latencies) for each in self.rounds)


class Schedule:
    """Measures until `deadline`, by `time.monotonic`. Only the smallest cases may overrun it."""

    def __init__(self, rounds: Rounds, deadline: float, announce: Callable[[str], None]) -> None:
        self._rounds = rounds
        self._deadline = deadline
        self._announce = announce
        self._series: list[_Series] = []

    def run(
        self, cases: list[Case], contenders: list[Contender]
    ) -> tuple[list[Result], list[Omission]]:
        """The results, and what has none. The cases come cheapest first."""
        omissions = []
        for case in cases:
            if case.flight_bytes > SMALLEST_BYTES and self._forecast(case) > self._left():
                omissions.append(Omission(str(case), NO_TIME))
                continue
            self._announce(str(case))
            for contender in contenders:
                self._begin(_Series(contender, case))

        # Work by work, or cached and cold reads would keep undoing each other's preparations.
        works = list(dict.fromkeys(case.work for case in cases))
        while works:
            sharing = [series for series in self._series if series.case.work in works]
            work = works.pop()
            own = [series for series in sharing if series.case.work is work]
            self._announce(f"{work}, more samples")
            self._extend(own, monotonic() + self._left() * len(own) / len(sharing))

        results = []
        for series in self._series:
            if series.samples and not series.failure:
                results.append(summarise(series.contender.name, series.case, series.rounds))
            else:
                why = series.failure or "the kernel ended before a read began"
                omissions.append(Omission(f"{series.case} by {series.contender.name}", why))
        return results, omissions

    def _left(self) -> float:
        return self._deadline - monotonic()

    def _forecast(self, case: Case) -> float:
        """The seconds for a first round by everyone, at the pace of the largest size so far."""
        seconds_per_byte = {
            series.contender.name: series.seconds_each / series.case.size_bytes
            for series in self._series
            if series.case.work is case.work and series.case.threads == 1 and not series.failure
        }
        return sum(seconds_per_byte.values()) * case.flight_bytes * (1 + _is_rehearsed(case))

    def _begin(self, series: _Series) -> None:
        self._series.append(series)
        if series.case.flight_bytes > SMALLEST_BYTES and self._left() < 0:
            series.failure = NO_TIME
            return
        if _is_rehearsed(series.case):
            self._play(series, series.case.threads)
            series.rounds.clear()
        if not series.failure:
            self._play(series, self._count(series))

    def _extend(self, everyone: list[_Series], deadline: float) -> None:
        """Give round after round to whoever has had the least time, so that drift hits all."""
        while wanting := [
            series
            for series in everyone
            if not series.failure and series.samples < _ENOUGH_SAMPLES
            if monotonic() + self._count(series) * series.seconds_each < deadline
        ]:
            series = min(wanting, key=lambda series: series.extra_seconds)
            series.extra_seconds += self._play(series, self._count(series))
            self._announce("")

    def _count(self, series: _Series) -> int:
        """Enough transfers to keep the threads busy, in a round that ends soon."""
        work, size_bytes, threads = series.case
        room_bytes = min(self._rounds.file_bytes, _MOST_ROUND_BYTES)
        # A round beside the kernel lasts as long as the kernel, however few reads it has.
        pace = series.latency_seconds if work is Work.BESIDE_KERNEL else series.seconds_each
        count = threads * max(1, round(_ROUND_SECONDS / pace / threads))
        return min(count, _MOST_PER_ROUND, max(1, room_bytes // size_bytes))

    def _play(self, series: _Series, count: int) -> float:
        started = monotonic()
        try:
            played = self._rounds.run(series.contender, series.case, count)
            series.rounds.append(played)
            series.latency_seconds = min(played.latencies, default=_ROUND_SECONDS)
        except GdsUnavailable as refusal:
            series.failure = refusal.cause
        except StaysCached as refusal:
            series.failure = str(refusal)
        seconds = monotonic() - started
        series.seconds_each = seconds / count
        return seconds


def _is_rehearsed(case: Case) -> bool:
    return case.size_bytes <= _ALWAYS_REHEARSED_BYTES or case.work is Work.CACHED
