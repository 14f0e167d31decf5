"""What a source is to a run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import NamedTuple

from gds_store.flow.contract import Item, StageReport
from gds_store.memory.caller import Caller


class Feed(ABC):
    """A source that is open for one run. A `share` is a slice of its items' numbers.

    Attributes:
        version: Runs that have the same give each number to the same item. It pickles small.
    """

    version: object = None
    device: str | None = None
    framework: str | None = None
    stays_on_thread = False

    @abstractmethod
    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        """With `as_parts`, arrays may be left in storage, and can be read until `close`."""

    @abstractmethod
    def total(self, share: slice) -> int | None:
        """How many items there are, if that is known."""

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
