"""The report for people, with the contenders side by side in at most 100 columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gds_store.cli.bench.cases import Work
from gds_store.cli.bench.report import P99_SAMPLES, Report, Result
from gds_store.cli.sizes import format_size
from gds_store.cli.terminal import printable, topic_grid

WIDTH = 100

_VERDICTS = {True: "proved", False: "disproved", None: "unknown"}
_SHAPE = f"{'size':>9} {'threads':>7}"

# One case's results, by contender.
_Row = dict[str, Result]


def show(report: Report, console: Console) -> None:
    names = list(report.contenders)
    facts = report.machine | report.contenders
    if report.dma:
        facts["DMA"] = f"{_VERDICTS[report.dma.verdict]}. {report.dma.sentence}"
    console.print(_grid(facts.items()))

    titles = ("Bandwidth, GB/s", "CPU seconds per GB")
    heads = ["".join(f"{title:>{9 * len(names) + 4}}" for title in titles)]
    heads.append(("    " + "".join(f"{name:>9}" for name in names)) * 2)
    _print_table(console, report, heads, lambda row: _throughput(row, names))

    heads = ["".join(f"{name + ' latency':>20}" for name in names)]
    heads.append(f"{'p50':>8}{'p99':>7}{'n':>5}" * len(names))
    _print_table(console, report, heads, lambda row: _latencies(row, names))
    console.print(f"\nn is the number of samples; a p99 needs {P99_SAMPLES}. All were verified.")

    reasons: dict[str, list[str]] = {}
    for what, why in report.not_run:
        reasons.setdefault(why, []).append(what)
    for why, whats in reasons.items():
        console.print()
        console.print(_grid([("not run", "; ".join(whats)), ("because", why)]))


def _grid(rows: Iterable[tuple[str, str]]) -> Table:
    grid = topic_grid()
    for topic, text in rows:
        grid.add_row(topic, Text(printable(text)))
    return grid


def _print_table(
    console: Console, report: Report, heads: list[str], cells: Callable[[_Row], Iterator[Text]]
) -> None:
    lines = [Text(), Text(" " * len(_SHAPE) + heads[0], "bold"), Text(_SHAPE + heads[1], "bold")]
    for work in Work:
        rows: dict[tuple[int, int], _Row] = {}
        for result in report.results:
            if result.work is work:
                rows.setdefault((result.size_bytes, result.threads), {})[result.contender] = result
        if rows:
            lines.append(Text(work, "cyan"))
        for (size_bytes, threads), row in sorted(rows.items()):
            lines.append(Text.assemble(f"{format_size(size_bytes):>9} {threads:>7}", *cells(row)))
    console.print(*lines, sep="\n", soft_wrap=True)


def _throughput(row: _Row, names: list[str]) -> Iterator[Text]:
    for figure in ("gb_per_second", "cpu_seconds_per_gb"):
        yield Text("    ")
        for name in names:
            yield Text(f"{_number(getattr(row[name], figure)) if name in row else '-':>9}")


def _latencies(row: _Row, names: list[str]) -> Iterator[Text]:
    for name in names:
        if result := row.get(name):
            yield Text(f"{_duration(result.p50_seconds):>8}{_duration(result.p99_seconds):>7}")
            yield Text(f"{result.samples:>5}", "dim")
        else:
            yield Text(f"{'-':>8}{'-':>7}{0:>5}")


def _number(value: float) -> str:
    """About three digits, and never an exponent."""
    return f"{value:.{sum(value < limit for limit in (99.95, 9.995, 0.9995, 0.01))}f}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1e6, "us") if seconds < 999e-6 else (1e3, "ms") if seconds < 0.999 else (1, "s")
    return f"{seconds * scale:.{int(seconds * scale < 9.95)}f}{unit}"
