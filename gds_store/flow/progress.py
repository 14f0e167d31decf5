"""The progress bar."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from time import monotonic

from rich import progress
from rich.console import Console

from gds_store.flow.contract import Item

_REDRAW_SECONDS = 0.1


class Bar:
    """Shows on standard error how many items have passed, until `stack` is closed."""

    def __init__(self, name: str, total: int | None, stack: ExitStack) -> None:
        # It is drawn as items pass, so it needs no thread, and leaves `sys.stdout` alone.
        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._display.add_task(name, total=total)
        self._count = 0
        stack.enter_context(self._display)
        stack.callback(self._draw)

    def __call__(self, items: Iterator[Item]) -> Generator[Item, None, None]:
        due = 0.0
        for item in items:
            self._count += 1
            if (now := monotonic()) >= due:
                due = now + _REDRAW_SECONDS
                self._draw()
            yield item

    def _draw(self) -> None:
        self._display.update(self._task, completed=self._count, refresh=True)
