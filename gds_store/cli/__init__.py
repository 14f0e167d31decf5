"""The `gds-store` command."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from gds_store import StoreError, __version__
from gds_store.cli.doctor import doctor
from gds_store.cli.terminal import complain

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(doctor)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gds-store {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Read and write any storage straight into GPU memory."""


def main() -> None:
    try:
        app(prog_name="gds-store")
    except StoreError as error:
        complain(error)
        sys.exit(1)
