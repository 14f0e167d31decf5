"""The report for people, with the contenders side by side in at most 100 columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gds_store.cli.bench.cases import Case, Work
from gds_store.cli.bench.report import Report, Result
from gds_store.cli.bench.timing import Figure
from gds_store.cli.terminal import printable, topic_grid

WIDTH = 100

_LABEL, _CELL = 22, 13


def show(report: Report, console: Console) -> None:
    facts = report.machine | report.contenders
    if report.dma:
        facts["DMA"] = f"{report.dma.word}. {report.dma.sentence}"
    if link := report.link_gb_per_second:
        facts["link"] = f"{cell(link)} GB/s from pinned memory to the GPU"
    console.print(grid(facts.items()))

    def table(title: str, cases: Iterable[Case], text: Callable[[Result], str]) -> None:
        cells = {c: [text(rows[c][n]) if n in rows[c] else "-" for n in names] for c in cases}
        print_table(console, title, names, cells)

    names, rows = list(report.contenders), report.by_case()
    decisive = [c for c in rows if c.work in (Work.COLD, Work.REMOTE_READ) and c.threads == 1]
    ends = decisive[:1] + decisive[-1:]
    table("GB/s", rows, lambda result: cell(result.gb_per_second))
    table("Median latency", ends, lambda result: cell(result.p50_seconds, duration))
    table("CPU seconds per GB", ends, lambda result: cell(result.cpu_seconds_per_gb))
    console.print("\nEach is the median of five or more samples, taken in turns and verified.")
    console.print("± is half the width of the range that holds the true median in 15 runs of 16.")

    reasons: dict[str, list[str]] = {}
    for what, why in report.not_run:
        reasons.setdefault(why, []).append(what)
    for why, whats in reasons.items():
        console.print(grid([("not run", f"{'; '.join(whats)}: {why}")]))
    console.print("\nVerdict", style="bold")
    console.print(Text(report.verdict))


def grid(rows: Iterable[Sequence[str]]) -> Table:
    table = topic_grid()
    for row in rows:
        table.add_row(*(Text(printable(text)) for text in row))
    return table


def print_table(
    console: Console, title: str, heads: Sequence[str], rows: dict[Case, list[str]]
) -> None:
    def line(label: str, cells: Iterable[str], style: str = "") -> Text:
        return Text(f"{label:{_LABEL}}" + "".join(f"{c:>{_CELL}}" for c in cells), style)

    lines, work = [Text(), line(title, heads, "bold")], None
    for case, cells in rows.items():
        if case.work is not work:
            lines.append(Text(case.work, "cyan"))
        lines.append(line(f" {case.shape}", cells))
        work = case.work
    if rows:
        console.print(*lines, sep="\n", soft_wrap=True)


def number(value: float) -> str:
    """About three digits, and never an exponent."""
    decimals = sum(value < limit for limit in (99.95, 9.995, 0.9995, 0.01))
    return f"{value:.{decimals}f}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 999e-6 else (1e3, "ms") if seconds < 0.999 else (1, "s")
    return f"{seconds * scale:.{int(seconds * scale < 9.95)}f}{unit}"


def cell(figure: Figure, spell: Callable[[float], str] = number) -> str:
    return f"{spell(figure.median)} {f'±{figure.spread:.0%}':>4}"
