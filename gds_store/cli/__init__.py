"""The `gds-store` command."""

from __future__ import annotations

import gc
import importlib
import re
import signal
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from gds_store import StoreError, __version__
from gds_store.cli.terminal import escape_unencodable, print_error
from gds_store.services import urls

# Click's UsageError, which Typer does not export, and whose module depends on Typer's version.
_UsageError: Any = typer.BadParameter.__base__

# The module of each command. Only that of the one that runs is imported.
_COMMANDS = {
    "doctor": "doctor",
    "bench": "bench",
    **dict.fromkeys(("ls", "stat", "cat"), "show"),
    "cp": "copy",
    "sync": "sync",
    "rm": "remove",
    "load": "load",
    "cache": "cache",
}


def make_app(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    for name in names:
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name]}")
        if hasattr(module, "app"):  # It has commands of its own.
            app.add_typer(module.app, name=name)
        else:
            app.command()(getattr(module, name))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gds-store {__version__}")
        raise typer.Exit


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
    words = sys.argv[1:] or ["--help"]
    app = make_app(words[:1] if words[0] in _COMMANDS else _COMMANDS)
    try:
        status = app(words, prog_name="gds-store", standalone_mode=False)
    except _UsageError as error:
        print_error(_without_secrets(error.format_message()))
        status = 2
    except (StoreError, OSError, MemoryError) as error:
        print_error(error)
        status = 1
    sys.exit(status)


def run() -> None:
    """`main`, as a process of its own."""
    # The imports make many objects and little garbage. Collections would take a fifth of the time
    # of a short command, half of that at the exit.
    gc.set_threshold(100_000)
    try:
        main()
    finally:
        gc.freeze()
