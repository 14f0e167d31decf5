"""A race against the modelled bucket, whose times are scaled back from its slowed clock."""

from __future__ import annotations

import importlib.util
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from bench.bucket import Bucket, most_in_flight, round_trips
from bench.harness import OURS, SHRINK, Contenders
from gds_store.cli.bench.timing import take_turns, timed

# A turn takes seconds, and the model's pace leaves little spread.
TURNS = max(3 // SHRINK, 1)
COSTS = "  CPU s  requests  at once  in a row"


class Run(NamedTuple):
    """A turn's times, and what the bucket saw of it. The CPUs' seconds are never scaled."""

    seconds: float
    cpu_seconds: float
    requests: float
    in_flight: float
    round_trips: float

    @classmethod
    def of(cls, seconds: float, cpu_seconds: float, bucket: Bucket) -> Run:
        """It takes the bucket's log."""
        log = bucket.take_log()
        return cls(seconds, cpu_seconds, len(log), most_in_flight(log), round_trips(log))

    @classmethod
    def median(cls, runs: Iterable[Run]) -> Run:
        return cls(*map(statistics.median, zip(*runs, strict=True)))

    def costs(self) -> str:
        """The cells under `COSTS`."""
        counts = f"{self.requests:10.0f}{self.in_flight:9.0f}{self.round_trips:10.0f}"
        return f"{self.cpu_seconds:7.2f}{counts}"


def run(bucket: Bucket, work: Callable[[], Any], check: Callable[[Any], bool]) -> Run:
    bucket.take_log()
    sample, produced = timed([work])
    found = Run.of(sample.seconds / bucket.model.slowdown, sample.cpu_seconds, bucket)
    if not check(produced.pop(0)):
        raise SystemExit("wrong bytes")
    return found


def race(
    title: str,
    bucket: Bucket,
    contenders: Contenders,
    check: Callable[[Any], bool],
    rate: Callable[[float], str],
    *,
    turns: int = TURNS,
) -> dict[str, Run]:
    """Print and return the medians. The first turn is shown too, as many programs have no other."""
    print(f"\n{title} (modelled, time slowed {bucket.model.slowdown:g}x)", flush=True)
    players = {name: partial(run, bucket, work, check) for name, work in contenders.items()}
    played = take_turns(players, range(turns))
    medians = {name: Run.median(runs) for name, runs in played.items()}
    best = min((found.seconds for name, found in medians.items() if name != OURS), default=None)
    print(f"  {'':38}{'median':>11}{'first':>11}{COSTS}")
    for name, found in sorted(medians.items(), key=lambda item: item[1]):
        line = f"  {name:38}{rate(found.seconds):>11}{rate(played[name][0].seconds):>11}"
        line += found.costs()
        print(
            f"{line}   {best / found.seconds:.2f}x" if best and name == OURS else line, flush=True
        )
    return medians


def gigabits(nbytes: int) -> Callable[[float], str]:
    return lambda seconds: f"{8 * nbytes / seconds / 1e9:.3g} Gb/s"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f} ms"


def installed(module: str) -> bool:
    if not (found := importlib.util.find_spec(module)):
        print(f"{module} is absent; bench/requirements.txt lists the peers")
    return bool(found)
