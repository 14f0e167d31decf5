"""The commands' output: lines, errors and progress bars. A file's name is only ever text."""

from __future__ import annotations

import codecs
import io
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gds_store.errors import StoreError

if TYPE_CHECKING:  # Rich is slow to import, and a script's commands show nothing by it.
    from rich.table import Table

_STDOUT = 1
_QUIET_SECONDS = 0.5


def printable(text: str) -> str:
    """The text with control characters, and bytes that are not UTF-8, as backslash escapes."""
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def _escape(character: str) -> str:
    undecoded = "\udc80" <= character <= "\udcff"
    return f"\\x{ord(character) & 0xFF:02x}" if undecoded else ascii(character)[1:-1]


def escape_unencodable() -> None:
    """From now on a character that the terminal's encoding lacks does not end the command."""

    def spell(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        character = error.object[error.start]
        return "~" if character == "±" else _escape(character), error.start + 1

    codecs.register_error("gds-store", spell)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="gds-store")


def put_bytes(data: bytes | memoryview) -> None:
    """Write to stdout with no buffer, so that a closed pipe or a full disk shows here."""
    view = memoryview(data)
    while view:
        view = view[os.write(_STDOUT, view) :]


def put_lines(lines: Iterable[str]) -> None:
    """A terminal gets the lines escaped. A program gets the exact bytes of the names in them."""
    shown = map(printable, lines) if os.isatty(_STDOUT) else lines
    put_bytes(os.fsencode("".join(f"{line}\n" for line in shown)))


def print_error(problem: BaseException | str) -> None:
    """Print one line on stderr."""
    if isinstance(problem, StoreError):
        parts = [problem.path, ". ".join(filter(None, (problem.cause, problem.fix)))]
    elif isinstance(problem, OSError):
        parts = [problem.filename and str(problem.filename), problem.strerror or str(problem)]
    else:
        parts = [str(problem) or type(problem).__name__]
    sys.stderr.write(printable(": ".join(filter(None, ["gds-store", *parts]))) + "\n")


def topic_grid() -> Table:
    """An empty table with a column of topics, and one of texts that fold."""
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    return grid


class Failures:
    """A block whose `StoreError` is printed, so that the command can go on to its next path."""

    def __init__(self) -> None:
        self.exit_code = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, StoreError):
            return False
        print_error(error)
        self.exit_code = 1
        return True


@contextmanager
def progress_bar(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts bytes. The bar shows on a terminal, once the work is long."""
    if not (total_bytes and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, soft_wrap=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
    )
    task, due = bar.add_task("", total=total_bytes), time.monotonic() + _QUIET_SECONDS

    def advance(nbytes: int) -> None:
        bar.advance(task, nbytes)
        if console.is_interactive and time.monotonic() > due:
            bar.start()

    try:
        yield advance
    finally:
        bar.live.stop()
