"""The benchmark's schedule: five turns of each case that fits, then more for the verdict's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic

from gds_store import GdsUnavailable
from gds_store.cli.bench.cases import SMALLEST_BYTES, Case, Work
from gds_store.cli.bench.contenders import Contender, PeerFailed
from gds_store.cli.bench.report import Omission, Result, summarise
from gds_store.cli.bench.rounds import Rounds
from gds_store.cli.bench.scratch import StaysCached
from gds_store.cli.bench.timing import LEAST_TURNS, Sample, take_turns
from gds_store.cli.sizes import MIB

NO_TIME = "there was no time for five samples; raise --seconds"

_ROUND_SECONDS = 0.03
_MOST_PER_ROUND = 128
_MOST_ROUND_BYTES = 256 * MIB
_MOST_TURNS = 25


class _Series:
    """One contender's rounds of one case. A round is a sample: so many calls, timed together."""

    def __init__(self, rounds: Rounds, contender: Contender, case: Case) -> None:
        self.contender, self.case = contender, case
        self.samples: list[Sample] = []
        self.failure = self.route = ""
        self.round_seconds = self.call_seconds = 0.0  # with preparing and checking
        self._rounds = rounds
        self._calls = case.threads

    def warm_up(self) -> None:
        """A round that warms up, and shows how many calls make one."""
        self.run_round()
        work, size_bytes, threads, batch = self.case
        if self.samples and batch == 1:
            # A round beside the kernel lasts as long as the kernel, however few reads it has.
            quickest = min(self.samples[0].latencies)
            pace = quickest if work is Work.BESIDE_KERNEL else max(quickest, self.call_seconds / 4)
            room = min(self._rounds.file_bytes, _MOST_ROUND_BYTES) // size_bytes
            self._calls = max(threads, min(int(_ROUND_SECONDS / pace), _MOST_PER_ROUND, room))
            self.round_seconds += pace * (self._calls - threads)
        self.samples.clear()

    def run_round(self) -> None:
        started = monotonic()
        try:
            if not self.failure:
                sample = self._rounds.run(self.contender, self.case, self._calls)
                if sample.latencies:
                    self.samples.append(sample)
                self.route = self.contender.route
        except GdsUnavailable as refusal:
            self.failure = refusal.cause
        except (StaysCached, PeerFailed) as refusal:
            self.failure = str(refusal)
        self.round_seconds = monotonic() - started
        self.call_seconds = self.round_seconds / self._calls


class Schedule:
    """The turns that fit before `deadline`, by `time.monotonic`. The smallest cases always run."""

    def __init__(self, rounds: Rounds, deadline: float, announce: Callable[[str], None]) -> None:
        self._rounds = rounds
        self._deadline = deadline
        self._announce = announce
        self._begun: dict[Case, list[_Series]] = {}

    def run(
        self, cases: list[Case], contenders: list[Contender]
    ) -> tuple[list[Result], list[Omission]]:
        """The results, and what has none. The cases come in the order of their importance."""
        omissions = [Omission(str(c), NO_TIME) for c in cases if not self._begin(c, contenders)]
        decisive = [c for c in self._begun if c.work in (Work.COLD, Work.REMOTE_READ)]
        for turn in range(LEAST_TURNS, _MOST_TURNS):
            for case in decisive or self._begun:
                if self._fits(_seconds(self._begun[case]) * 1.5):
                    self._announce(f"{case}, more samples")
                    self._take_turns(self._begun[case], range(turn, turn + 1))

        results = []
        for case, all_series in self._begun.items():
            for series in all_series:
                name = series.contender.name
                if len(series.samples) >= LEAST_TURNS and not series.failure:
                    results.append(summarise(name, case, series.samples, series.route))
                else:
                    why = series.failure or "the kernel ended before a read began"
                    omissions.append(Omission(f"{case} by {name}", why))
        return results, omissions

    def _begin(self, case: Case, contenders: list[Contender]) -> bool:
        optional = case.flight_bytes > SMALLEST_BYTES
        if optional and not self._fits(self._forecast(case) * (1 + LEAST_TURNS)):
            return False
        self._announce(str(case))
        all_series = [_Series(self._rounds, contender, case) for contender in contenders]
        for series in all_series:
            if optional and not self._fits(series.round_seconds):
                return False
            series.warm_up()
        if optional and not self._fits(_seconds(all_series) * LEAST_TURNS):
            return False
        self._take_turns(all_series, range(LEAST_TURNS))
        self._begun[case] = all_series
        return True

    def _take_turns(self, all_series: list[_Series], turns: range) -> None:
        def run_round(series: _Series) -> None:
            series.run_round()
            self._announce("")

        take_turns(
            {series.contender.name: partial(run_round, series) for series in all_series}, turns
        )

    def _fits(self, seconds: float) -> bool:
        return monotonic() + seconds < self._deadline

    def _forecast(self, case: Case) -> float:
        """The seconds of a turn, at the best pace so far of the same work, or else of any."""
        paces = {
            other: sum(series.call_seconds for series in all_series)
            / other.size_bytes
            / other.batch
            for other, all_series in self._begun.items()
        }
        alike = [pace for other, pace in paces.items() if other.work is case.work]
        return min(alike or paces.values(), default=0) * case.flight_bytes


def _seconds(all_series: list[_Series]) -> float:
    return sum(series.round_seconds for series in all_series)
