"""The `gds-store` command."""

from __future__ import annotations

import re
import signal
import sys
from typing import Annotated, Any

import typer

from gds_store import StoreError, __version__
from gds_store.cli import bench, cache, copy, doctor, load, remove, show, sync
from gds_store.cli.terminal import escape_unencodable, print_error
from gds_store.services import urls

# Click's UsageError, which Typer does not export, and whose module depends on Typer's version.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_FILE_COMMANDS = show.ls, show.stat, show.cat, copy.cp, sync.sync, remove.rm
for _command in (doctor.doctor, bench.bench, *_FILE_COMMANDS, load.load):
    app.command()(_command)
app.add_typer(cache.app, name="cache")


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


def _without_secrets(message: str) -> str:
    """A usage error quotes the words that it cannot place, such as a URL or a KEY=VALUE."""
    for word in sorted(sys.argv[1:], key=len, reverse=True):
        shown = re.sub(r"^([\w.-]+=).+", r"\1...", urls.label(word), flags=re.DOTALL)
        message = message.replace(word, shown)
    return message


def main() -> None:
    """Exit with 0, 1 on failure, 2 on wrong usage, or 128 plus the number of a signal."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            # As an exception, so that unfinished files are removed on the way out.
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    escape_unencodable()
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="gds-store", standalone_mode=False)
    except _UsageError as error:
        print_error(_without_secrets(error.format_message()))
        status = 2
    except (StoreError, OSError, MemoryError) as error:
        print_error(error)
        status = 1
    sys.exit(status)
