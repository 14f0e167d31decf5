"""What the benchmark found, as plain values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gds_store.cli.bench.cases import Case, Work
from gds_store.cli.bench.rounds import Round
from gds_store.cli.doctor import Proof

# With fewer, the 99th percentile is just the slowest sample.
P99_SAMPLES = 100


class Result(NamedTuple):
    """One contender's figures for one case. A GB is 10**9 bytes."""

    contender: str
    work: Work
    size_bytes: int
    threads: int
    samples: int
    gb_per_second: float
    p50_seconds: float
    p99_seconds: float | None
    cpu_seconds_per_gb: float

    @property
    def case(self) -> Case:
        return Case(self.work, self.size_bytes, self.threads)


class Omission(NamedTuple):
    """Something that was not measured."""

    what: str
    why: str


class Report(NamedTuple):
    """`contenders` describes each by its name. `dma` is None where cuFile did not run."""

    machine: dict[str, str]
    contenders: dict[str, str]
    dma: Proof | None
    results: list[Result]
    not_run: list[Omission]

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "dma": self.dma and self.dma._asdict(),
            "results": [result._asdict() for result in self.results],
            "not_run": [omission._asdict() for omission in self.not_run],
        }


def summarise(contender: str, case: Case, rounds: list[Round]) -> Result:
    latencies = [seconds for each in rounds for seconds in each.latencies]
    gigabytes = len(latencies) * case.size_bytes / 1e9
    p50, p99 = np.percentile(latencies, [50, 99]).tolist()
    return Result(
        contender,
        *case,
        samples=len(latencies),
        gb_per_second=gigabytes / sum(each.seconds for each in rounds),
        p50_seconds=p50,
        p99_seconds=p99 if len(latencies) >= P99_SAMPLES else None,
        cpu_seconds_per_gb=sum(each.cpu_seconds for each in rounds) / gigabytes,
    )
