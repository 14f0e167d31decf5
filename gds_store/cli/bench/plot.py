"""The report as a picture: each figure against the size of a transfer."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from gds_store import StoreError
from gds_store.cli.bench.cases import Work
from gds_store.cli.bench.report import Report, Result
from gds_store.cli.sizes import format_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_COLOURS = {"plain": "tab:gray", "bounce": "tab:blue", "cufile": "tab:green", "host": "tab:orange"}
_ROWS = {
    "GB/s": {"gb_per_second": "o-"},
    "seconds: p50, and p99 dotted": {"p50_seconds": "o-", "p99_seconds": "^:"},
    "CPU seconds per GB": {"cpu_seconds_per_gb": "o-"},
}


def check_plot(file: Path) -> None:
    """Raise now what would keep the plot from being drawn after the measuring."""
    if file.suffix.lower() not in _SUFFIXES:
        message = f"{file} must end in one of {', '.join(_SUFFIXES)}"
        raise typer.BadParameter(message, param_hint="--plot")
    if not file.parent.is_dir():
        raise StoreError("its directory does not exist", path=str(file))
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise StoreError("it cannot be written", path=str(file))
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        fix = 'Run `pip install ".[plot]"` in a clone of gds_store.'
        raise StoreError("--plot needs Matplotlib", fix=fix) from error


def draw(report: Report, file: Path) -> None:
    """Draw the cases that have one thread."""
    from matplotlib.figure import Figure

    results = [result for result in report.results if result.threads == 1]
    works = [work for work in Work if any(result.work is work for result in results)]
    figure = Figure(figsize=(1 + 4 * len(works), 9), layout="constrained")
    grid = figure.subplots(len(_ROWS), len(works), sharex=True, sharey="row", squeeze=False)
    for row, (label, styles) in zip(grid, _ROWS.items(), strict=True):
        row[0].set_ylabel(label)
        for axes, work in zip(row, works, strict=True):
            _draw_panel(axes, [result for result in results if result.work is work], styles)
    sizes = sorted({result.size_bytes for result in results})
    for top, bottom, work in zip(grid[0], grid[-1], works, strict=True):
        top.set_title(work)
        bottom.set_xticks(sizes, map(format_size, sizes), rotation=30)
        bottom.set_xticks([], minor=True)
    lines, names = grid[0][0].get_legend_handles_labels()
    labels = [f"{name}: {report.contenders[name]}" for name in names]
    figure.legend(lines, labels, loc="outside lower center", ncols=2, frameon=False)
    machine = report.machine
    title = f"GPU: {machine['GPU']}; CPU: {machine['CPU']}; {machine['storage']}"
    figure.suptitle(f"{title}\n{report.dma.sentence}" if report.dma else title, parse_math=False)
    figure.savefig(file)


def _draw_panel(axes: Axes, results: list[Result], styles: dict[str, str]) -> None:
    for name, colour in _COLOURS.items():
        for figure, style in styles.items():
            own = [result for result in results if result.contender == name]
            if points := [(r.size_bytes, getattr(r, figure)) for r in own if getattr(r, figure)]:
                axes.loglog(*zip(*points, strict=True), style, color=colour, label=name, ms=4)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
