"""A race against the modelled bucket, whose times are scaled back from its slowed clock."""

from __future__ import annotations

import importlib.util
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from bench.bucket import Bucket, most_in_flight, round_trips
from bench.harness import OURS, SHRINK, Contenders
from gds_store.cli.bench.timing import take_turns, timed

# A turn takes seconds, and the model's pace leaves little spread.
TURNS = max(3 // SHRINK, 1)


class Run(NamedTuple):
    """`seconds` are scaled back, and those of the CPUs are real."""

    seconds: float
    cpu_seconds: float
    requests: float
    in_flight: float
    round_trips: float


def run(bucket: Bucket, work: Callable[[], Any], check: Callable[[Any], bool]) -> Run:
    bucket.take_log()
    sample, produced = timed([work])
    log = bucket.take_log()
    if not check(produced.pop(0)):
        raise SystemExit("wrong bytes")
    seconds = sample.seconds / bucket.model.slowdown
    return Run(seconds, sample.cpu_seconds, len(log), most_in_flight(log), round_trips(log))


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
    medians = {
        name: Run(*map(statistics.median, zip(*runs, strict=True))) for name, runs in played.items()
    }
    best = min((found.seconds for name, found in medians.items() if name != OURS), default=None)
    print(f"  {'':38}{'median':>11}{'first':>11}  CPU s  requests  at once  in a row")
    for name, found in sorted(medians.items(), key=lambda item: item[1]):
        line = f"  {name:38}{rate(found.seconds):>11}{rate(played[name][0].seconds):>11}"
        line += f"{found.cpu_seconds:7.2f}{found.requests:10.0f}{found.in_flight:9.0f}"
        line += f"{found.round_trips:10.0f}"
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
