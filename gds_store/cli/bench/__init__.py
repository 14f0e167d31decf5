"""`gds-store bench`: each route that the machine has, against the plain way."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gds_store.cli.bench import compare, table
from gds_store.cli.bench.cases import SMALLEST_BYTES
from gds_store.cli.bench.plot import check_plot, draw
from gds_store.cli.bench.report import Report
from gds_store.cli.bench.run import Run
from gds_store.cli.locations import is_remote, local_path
from gds_store.cli.options import Options, merged
from gds_store.cli.sizes import GIB, parse_size
from gds_store.cli.terminal import put_lines
from gds_store.errors import Operation
from gds_store.services import urls

_LOG_EVERY_SECONDS = 5


def bench(
    path: Annotated[
        str, typer.Argument(help="A directory, a file or a URL on the storage to test.")
    ] = ".",
    max_size: Annotated[
        int,
        typer.Option(
            parser=parse_size, metavar="BYTES", show_default="1G", help="The largest transfer."
        ),
    ] = GIB,
    seconds: Annotated[float, typer.Option(help="How long it may take.")] = 45,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw a .png, .svg or .pdf.")
    ] = None,
    options: Options = None,
    saved: Annotated[
        tuple[Path, Path] | None,
        typer.Option("--compare", metavar="A.json B.json", help="Show two saved reports instead."),
    ] = None,
) -> None:
    """Say whether GDS is worth it, by timing each route in a scratch file in or beside PATH."""
    console = Console(highlight=False)
    console.width = min(console.width, table.WIDTH) if console.is_terminal else table.WIDTH
    if saved:
        if plot or options or path != ".":
            raise typer.BadParameter("it takes no PATH, --plot or -o", param_hint="--compare")
        a, b = map(Report.read, saved)
        if as_json:
            _put_json(compare.as_json(a, b))
        else:
            compare.show(a, b, console)
        return
    if not max_size or max_size % SMALLEST_BYTES:
        raise typer.BadParameter("it must be 4K or a multiple of that", param_hint="--max-size")
    if not 0 < seconds < float("inf"):
        raise typer.BadParameter("it must be a number above 0", param_hint="--seconds")
    real = None if is_remote(path) else _real_path(path)
    if plot:
        check_plot(plot)
        if real and plot.exists() and plot.samefile(real):
            raise typer.BadParameter("it would overwrite PATH", param_hint="--plot")

    with (
        Operation("bench", urls.label(path)),
        _progress(seconds) as announce,
        Run(max_size, seconds, announce) as run,
    ):
        if real:
            report = run.local(real if real.is_dir() else real.parent)
        else:
            report = run.remote(path, merged(options))
    if as_json:
        _put_json(report.as_json())
    else:
        table.show(report, console)
    if plot:
        draw(report, plot)


def _put_json(value: object) -> None:
    put_lines(json.dumps(value, indent=2).splitlines())


def _real_path(argument: str) -> Path:
    with Operation("bench", argument):
        return Path(os.path.realpath(local_path(argument), strict=True))


@contextmanager
def _progress(seconds: float) -> Iterator[Callable[[str], None]]:
    """Gives a function that takes the name of a new step, or "" while a step goes on.

    A terminal gets a bar, and a log a line now and then. No thread draws it, as the CPU time of
    that would be charged to the contenders.
    """
    console, started = Console(stderr=True, highlight=False), monotonic()
    columns = BarColumn(), TextColumn("{task.completed:.0f} s  {task.description}")
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    task, due = bar.add_task("", total=seconds), 0.0

    def announce(step: str) -> None:
        nonlocal due
        elapsed = monotonic() - started
        bar.update(task, description=step or None, completed=elapsed, refresh=True)
        if not console.is_interactive and elapsed >= due:
            console.print(f"{elapsed:3.0f} of {seconds:g} s: {bar.tasks[0].description}")
            due = elapsed + _LOG_EVERY_SECONDS

    if console.is_interactive:
        bar.start()
    try:
        yield announce
    finally:
        bar.live.stop()
