"""The interface of a source, and of the feed that it opens for each run."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from functools import partial
from typing import NamedTuple

from gds_store.flow.contract import Item, StageReport
from gds_store.formats.lazy import LazyArray
from gds_store.memory.caller import Caller
from gds_store.store import Store
from gds_store.store.patterns import Patterns


class Feed(ABC):
    """A source that is open for one run. A `share` is a slice of its items' numbers.

    Attributes:
        version: Runs that have the same give each number to the same item. It pickles small.
        count: How many items it has, if that is known for sure.
        is_divided_roughly: `divide` kept a share that may be more than one item off the others.
    """

    version: object = None
    count: int | None = None
    device: str | None = None
    framework: str | None = None
    stays_on_thread = False
    is_divided_roughly = False

    @abstractmethod
    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        """With `as_parts`, arrays may be left in storage, and can be read until `close`."""

    def total(self, share: slice) -> int | None:
        """How many items to expect, for a progress bar."""
        return None if self.count is None else len(range(self.count)[share])

    def identity(self) -> object:
        """Plain values that tell its items and their order from others'.

        Unlike `version`, they are the same for a copy of the data in another place.
        """
        return self.version

    def divide(self, index: int, count: int) -> tuple[int, int]:
        """Keep a share that is quicker to read than a shard. Returns the shard to take of it."""
        return index, count

    def expect_quotas(self) -> bool:
        """Shares will be cut to one length. Returns whether `divide` then makes other shares."""
        return False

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
    """A flow's source: its name, and a function that opens a feed.

    Attributes:
        open: Called on the thread that runs the flow, and pickles. If the source is shuffled,
            this is a partial with the keyword `seed`.
        is_counted: Its feeds know their `total`.
        order: The version of its order of items. It rises when a release changes that order.
    """

    name: str
    open: Callable[[], Feed]
    is_counted: bool = True
    order: int = 1

    @property
    def seed(self) -> int | None:
        return self.open.keywords.get("seed") if isinstance(self.open, partial) else None

    def in_epoch(self, epoch: int) -> Source:
        """Shuffled anew, if it is shuffled at all. Epoch 0 has the seed's own order."""
        if self.seed is None or not epoch:
            return self
        salt = hashlib.blake2b(f"{self.seed} {epoch}".encode(), digest_size=8)
        return self.with_seed(int.from_bytes(salt.digest()))

    def with_seed(self, seed: int | None) -> Source:
        """Another order for a shuffled source. Any other stays as it is."""
        opener: Callable[..., Feed] = self.open
        return self if self.seed is None else self._replace(open=partial(opener, seed=seed))

    def on_host(self) -> Source:
        """The same items in host memory."""

        def moved(value: object) -> object:
            if isinstance(value, LazyArray):
                return value.source.on("cpu", value.source.framework)
            if isinstance(value, Patterns):
                return value.on_host()
            return value.variant(device="cpu") if isinstance(value, Store) else value

        if not isinstance(opener := self.open, partial):
            return self
        return self._replace(open=partial(opener.func, *map(moved, opener.args), **opener.keywords))
