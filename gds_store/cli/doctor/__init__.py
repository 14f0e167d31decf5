"""`gds-store doctor`: whether a path gets true GDS on this machine, and what would fix it."""

from __future__ import annotations

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from gds_store.cli.doctor.contents import Finding, examine_contents, rows
from gds_store.cli.doctor.report import Report, examine, examine_remote
from gds_store.cli.doctor.trial import Proof, prove_dma
from gds_store.cli.locations import is_remote, local_path
from gds_store.cli.options import Options, merged
from gds_store.cli.terminal import printable, topic_grid

__all__ = ["Proof", "doctor", "prove_dma"]

_COLOURS = {True: "green", False: "red", None: "yellow"}


class Decode(StrEnum):
    AUTO = "auto"
    HOST = "host"
    GPU = "gpu"


def doctor(
    path: Annotated[
        str,
        typer.Argument(
            help="A file, a folder of Zarr or of a model, any other directory, or a URL."
        ),
    ] = ".",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    decode: Annotated[
        Decode, typer.Option(help="Judge a file's chunks as for this `decode` of open_array.")
    ] = Decode.AUTO,
    options: Options = None,
) -> None:
    """Show the route that PATH gets, what keeps it from GDS, and what of it goes undecoded."""
    # PATH is no `Path`, which Typer would look up with no time limit.
    with Console(stderr=True).status("Examining the machine"):
        if is_remote(path):
            report = examine_remote(path, merged(options))
        else:
            report = examine(Path(local_path(path)))
        contents = examine_contents(path, merged(options), decode.value, _has_gpu(report))
    if as_json:
        found = report.as_json() | {"contents": contents and contents.as_json()}
        print(json.dumps(found, indent=2))
    else:
        show(report, Console(), contents)


def _has_gpu(report: Report) -> bool:
    return report.route in ("cufile", "bounce")


def show(report: Report, console: Console, contents: Finding | None = None) -> None:
    """Print a report for people."""

    def plain(text: str, style: str = "") -> Text:
        # Text is never read as markup. A name may hold bytes that the terminal cannot show.
        shown = printable(text).encode(console.encoding, "backslashreplace")
        return Text(shown.decode(console.encoding), style)

    table = topic_grid()
    for topic, finding in {"path": report.path, **report.findings}.items():
        table.add_row(topic, plain(finding))
    table.add_row()
    table.add_row("route", plain(report.route or "unknown", "bold") + plain(f": {report.reason}"))
    dma = report.dma
    table.add_row("DMA", plain(dma.word, _COLOURS[dma.verdict]) + plain(f". {dma.sentence}"))
    if contents:
        table.add_row()
        for topic, text in rows(contents, _has_gpu(report)):
            table.add_row(topic, plain(text))
    console.print(table)

    if not report.obstacles:
        console.print("\nNo obstacle to GDS was found.", style="green")
    for title, items in {"Obstacles to GDS": report.obstacles, "Advice": report.advice}.items():
        if items:
            table = topic_grid()
            for number, (cause, fix) in enumerate(items, start=1):
                table.add_row(f"{number}.", plain(cause, "yellow"))
                table.add_row("", plain(fix))
            console.print(f"\n{title}", table, style="none", sep="\n")
