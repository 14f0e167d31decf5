"""The report as a picture: each route against the plain way, and then the reads by their size."""

from __future__ import annotations

import importlib
import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import typer

from gds_store import StoreError
from gds_store.cli.bench.cases import Case, Work
from gds_store.cli.bench.report import Report, Result
from gds_store.cli.sizes import format_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_LOOKS = {
    "plain": ("#999999", "plain NumPy and CuPy"),
    "bounce": ("#0072b2", "gds_store without GDS"),
    "cufile": ("#009e73", "gds_store with GDS"),
    "auto": ("#56b4e9", "gds_store, its own choice"),
    "kvikio": ("#cc79a7", "KvikIO"),
    "host": ("#e69f00", "gds_store into host memory"),
}
_BAR_LABEL: dict[str, Any] = {
    "textcoords": "offset points",
    "ha": "center",
    "fontsize": 8,
    "bbox": {"facecolor": "white", "edgecolor": "none", "pad": 1},
}
_DETAILS = {
    "gb_per_second": ("GB/s (higher is better)", 1),
    "p50_seconds": ("Milliseconds per read (lower is better)", 1e3),
    "cpu_seconds_per_gb": ("CPU seconds per GB (lower is better)", 1),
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
    from matplotlib.figure import Figure

    rows = {case: row for case, row in report.by_case().items() if case.threads == 1}
    reads = {c: row for c, row in rows.items() if c.work in (Work.COLD, Work.REMOTE_READ)}
    figure = Figure(figsize=(12, 9), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(2, 1), squeeze=False).flat
    machine = "GPU: {GPU}; CPU: {CPU}; {storage}".format(**report.machine)
    top.suptitle(machine, parse_math=False, fontweight="bold")
    bars = top.subplots()
    bars.set_title(textwrap.fill(report.verdict, 135), loc="left", fontsize=10, parse_math=False)
    _draw_bars(bars, report, rows)
    for axes, (name, (label, scale)) in zip(bottom.subplots(1, 3), _DETAILS.items(), strict=True):
        _draw_lines(axes, reads, name, scale)
        axes.set_title(label, fontsize=10)
    figure.savefig(file)


def _draw_bars(axes: Axes, report: Report, rows: dict[Case, dict[str, Result]]) -> None:
    """The largest case of each kind of work."""
    largest = {case.work: (case, row) for case, row in rows.items() if "plain" in row}
    on_gpu = "bounce" in report.contenders
    names = [name for name in report.contenders if not (on_gpu and name == "host")]
    width = 0.8 / len(names)
    for column, name in enumerate(names):
        ratios = {
            place + (column + 0.5) * width - 0.4: [
                value / row["plain"].gb_per_second.median for value in row[name].gb_per_second
            ]
            for place, (_, row) in enumerate(largest.values())
            if name in row
        }
        median, low, high = np.reshape(list(ratios.values()), (-1, 3)).T
        colour, label = _LOOKS[name]
        if name == "plain" and not on_gpu:
            label = "plain NumPy"
        elif name == "cufile" and not (report.dma and report.dma.verdict):
            label = "cuFile, GDS not proved"
        axes.bar(
            list(ratios),
            median,
            width,
            yerr=(median - low, high - median),
            color=colour,
            label=label,
        )
        # At the foot: above its error bar a number would seem to be that of the bar's end.
        for place, value in zip(ratios, median, strict=True):
            axes.annotate(f"{value:.1f}", (place, 0), (0, 4), **_BAR_LABEL)
    labels = [f"{textwrap.fill(case.work, 22)}\n{case.shape}" for case, _ in largest.values()]
    axes.set_xticks(range(len(labels)), labels)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_ylabel("Times as fast as the plain way (higher is better)")
    axes.margins(y=0.15)
    axes.legend(loc="upper center", ncols=len(names), frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_lines(axes: Axes, rows: dict[Case, dict[str, Result]], figure: str, scale: float) -> None:
    for name, (colour, _) in _LOOKS.items():
        own = {c.size_bytes: getattr(row[name], figure) for c, row in rows.items() if name in row}
        if own and (name != "host" or not any("bounce" in row for row in rows.values())):
            median, low, high = np.array(list(own.values())).T * scale
            axes.errorbar(
                list(own), median, (median - low, high - median), color=colour, marker="."
            )
    sizes = [case.size_bytes for case in rows]
    if sizes:
        axes.set(xscale="log", yscale="linear" if figure == "gb_per_second" else "log")
        axes.set_xlabel(f"Size of a {next(iter(rows)).work}")
    # A label too near the last one would run into it.
    sizes = [size for size in sizes[:-1] if size * 8 <= sizes[-1]] + sizes[-1:]
    axes.set_xticks(sizes, map(format_size, sizes), fontsize=8)
    axes.minorticks_off()
    if axes.get_yscale() == "log":
        axes.locator_params("y", subs=(1, 3))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
