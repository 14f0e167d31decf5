"""One operator's part in one run, and the meter on what it hands on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator
from time import perf_counter

from gds_store.errors import FlowError
from gds_store.flow.contract import QUEUE_BYTES, Item, StageReport
from gds_store.flow.sources.feed import Feed
from gds_store.memory.caller import Caller


class Stage:
    """The `Run` that one operator is given."""

    queue_bytes = QUEUE_BYTES

    def __init__(self, name: str, feed: Feed, caller: Caller) -> None:
        self.device = feed.device
        self.framework = feed.framework
        self.stays_on_thread = feed.stays_on_thread
        self.caller = caller
        self.report: Callable[[], StageReport] = lambda: StageReport(name, 0)
        self._feed = feed

    def source_of(self, number: int) -> str:
        return self._feed.label(number)

    def reports(self, report: Callable[[], StageReport]) -> None:
        self.report = report


class Meter:
    """A count of the items that pass, and of how long their consumer waited for them."""

    def __init__(self, seconds: float) -> None:
        self.items = 0
        self.seconds = seconds
        self.thread: int | None = None

    def __call__(self, items: Iterator[Item]) -> Generator[Item, None, None]:
        self.thread = threading.get_ident()
        count, seconds = 0, self.seconds
        asked: float | None = perf_counter()
        try:
            for item in items:
                seconds += perf_counter() - asked  # type: ignore[operator]
                count += 1
                asked = None
                yield item
                asked = perf_counter()
        finally:
            self.items = count
            self.seconds = seconds + (0 if asked is None else perf_counter() - asked)


def item_error(name: str, source: str, error: Exception) -> FlowError:
    """The error for a user's function that raised, to be raised from its own."""
    detail = f": {error}" if str(error) else ""
    return FlowError(f"{name} failed on {source} with {type(error).__name__}{detail}")


def name_of(verb: str, function: object) -> str:
    """Such as "map(decode)". Raises `TypeError` for what cannot be called."""
    if not callable(function):
        raise TypeError(f"{verb} takes a function, not {type(function).__name__}")
    inner = getattr(function, "func", function)  # of a partial
    return f"{verb}({getattr(inner, '__name__', type(inner).__name__)})"
