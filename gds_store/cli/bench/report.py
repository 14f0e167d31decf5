"""The benchmark's report, as plain values and as JSON."""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gds_store import FormatError
from gds_store.cli.bench.cases import Case, Work
from gds_store.cli.bench.timing import Figure, Sample
from gds_store.cli.doctor import Proof
from gds_store.errors import Operation

# With fewer, the 99th percentile is just the slowest call.
P99_SAMPLES = 100

_FIGURES = ("gb_per_second", "p50_seconds", "cpu_seconds_per_gb")


class Result(NamedTuple):
    """One contender's figures for one case. A GB is 10**9 bytes.

    Attributes:
        samples: The calls that were timed, in all the turns.
        route: The one that a store took.
    """

    contender: str
    case: Case
    samples: int
    turns: int
    gb_per_second: Figure
    p50_seconds: Figure
    cpu_seconds_per_gb: Figure
    p99_seconds: float | None = None
    route: str | None = None

    def as_json(self) -> dict[str, Any]:
        fields = self._asdict()
        figures = {name: fields[name] for name in _FIGURES}
        return {
            "contender": self.contender,
            **fields.pop("case")._asdict(),
            **fields,
            **{name: figure.median for name, figure in figures.items()},
            "spread": {name: figure[1:] for name, figure in figures.items()},
        }

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Result:
        """The first release saved no spread, batch or turns."""
        shape = int(row["size_bytes"]), int(row["threads"]), int(row.get("batch", 1))
        speed, p50, cpu = (
            Figure(*map(float, (row[name], *row.get("spread", {}).get(name, [row[name]] * 2))))
            for name in _FIGURES
        )
        counts = int(row["samples"]), int(row.get("turns", 0))
        return cls(str(row["contender"]), Case(Work(row["work"]), *shape), *counts, speed, p50, cpu)


class Omission(NamedTuple):
    """Something that was not measured."""

    what: str
    why: str


class Report(NamedTuple):
    """The results of one run of the benchmark, and the machine that gave them.

    Attributes:
        contenders: A description of each, by its name.
        dma: None where cuFile did not run.
        link_gb_per_second: Of a copy from pinned memory to the GPU.
        load: The share of the CPUs' time that other processes took meanwhile.
    """

    machine: dict[str, str]
    contenders: dict[str, str]
    dma: Proof | None
    results: list[Result]
    not_run: list[Omission]
    link_gb_per_second: Figure | None = None
    load: float = 0.0
    verdict: str = ""

    def by_case(self) -> dict[Case, dict[str, Result]]:
        """By kind of work, and then by size."""
        rows: dict[Case, dict[str, Result]] = {}
        for result in self.results:
            rows.setdefault(result.case, {})[result.contender] = result
        order = sorted(rows, key=lambda c: (list(Work).index(c.work), c.threads, c.size_bytes))
        return {case: rows[case] for case in order}

    def as_json(self) -> dict[str, Any]:
        link = self.link_gb_per_second
        return self._asdict() | {
            "dma": self.dma and self.dma._asdict(),
            "results": [result.as_json() for result in self.results],
            "not_run": [omission._asdict() for omission in self.not_run],
            "link_gb_per_second": link and link._asdict(),
        }

    @classmethod
    def read(cls, file: Path) -> Report:
        """As much of a saved report as a comparison needs."""
        with Operation("compare", file):
            try:
                saved = json.loads(file.read_bytes())
                machine = {str(topic): str(text) for topic, text in saved["machine"].items()}
                results = [Result.from_json(row) for row in saved["results"]]
                return cls(machine, {}, None, results, [], verdict=str(saved.get("verdict", "")))
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
                cause = f"it is no report of gds-store bench ({type(error).__name__}: {error})"
                raise FormatError(cause, fix="Save one with --json >FILE.") from error


def summarise(contender: str, case: Case, turns: list[Sample], route: str = "") -> Result:
    def gigabytes(turn: Sample) -> float:
        return len(turn.latencies) * case.size_bytes * case.batch / 1e9

    latencies = [seconds for turn in turns for seconds in turn.latencies]
    return Result(
        contender,
        case,
        samples=len(latencies),
        turns=len(turns),
        gb_per_second=Figure.of(gigabytes(turn) / turn.seconds for turn in turns),
        p50_seconds=Figure.of(statistics.median(turn.latencies) for turn in turns),
        cpu_seconds_per_gb=Figure.of(turn.cpu_seconds / gigabytes(turn) for turn in turns),
        p99_seconds=float(np.percentile(latencies, 99)) if len(latencies) >= P99_SAMPLES else None,
        route=route or None,
    )
