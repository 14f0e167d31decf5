"""What a source is to a run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from functools import partial
from typing import NamedTuple

from gds_store.flow.contract import Item, StageReport
from gds_store.formats.lazy import LazyArray
from gds_store.memory.caller import Caller
from gds_store.store import Store


class Feed(ABC):
    """A source that is open for one run. A `share` is a slice of its items' numbers.

    Attributes:
        version: Runs that have the same give each number to the same item. It pickles small.
        count: How many items it has, if that is known for sure.
    """

    version: object = None
    count: int | None = None
    device: str | None = None
    framework: str | None = None
    stays_on_thread = False

    @abstractmethod
    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        """With `as_parts`, arrays may be left in storage, and can be read until `close`."""

    def total(self, share: slice) -> int | None:
        """How many items to expect, for a progress bar."""
        return None if self.count is None else len(range(self.count)[share])

    def divide(self, index: int, count: int) -> tuple[int, int]:
        """Keep a share that is quicker to read than a shard. Returns the shard to take of it."""
        return index, count

    def sample(self) -> object:
        """An empty item, which shows what items are like even if there are none."""
        return None

    @abstractmethod
    def label(self, number: int) -> str:
        """Names an item, without secrets."""

    @abstractmethod
    def report(self, name: str, items: int, awaited_seconds: float) -> StageReport: ...

    def close(self) -> None:  # noqa: B027
        """Let go of what it holds."""


class Source(NamedTuple):
    """`open` is called on the thread that runs the flow, and pickles."""

    name: str
    open: Callable[[], Feed]

    def on_host(self) -> Source:
        """The same items in host memory."""

        def moved(value: object) -> object:
            if isinstance(value, LazyArray):
                return value._on("cpu", value._framework)
            return value.variant(device="cpu") if isinstance(value, Store) else value

        if not isinstance(self.open, partial):
            return self
        return self._replace(open=partial(self.open.func, *map(moved, self.open.args)))
