"""The progress bar."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from time import monotonic

from rich import progress
from rich.console import Console

from gds_store.flow.contract import Item

_REDRAW_SECONDS = 0.1


class Bar:
    """A progress bar on standard error, which counts the items that pass until it is closed."""

    def __init__(self, name: str, total: int | None) -> None:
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

    def __call__(self, items: Iterator[Item]) -> Generator[Item, None, None]:
        self._display.start()
        due = 0.0
        for item in items:
            self._count += 1
            if (now := monotonic()) >= due:
                due = now + _REDRAW_SECONDS
                self._draw()
            yield item

    def close(self) -> None:
        self._draw()
        self._display.stop()

    def _draw(self) -> None:
        self._display.update(self._task, completed=self._count, refresh=True)
