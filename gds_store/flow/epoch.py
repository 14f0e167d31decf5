"""An epoch of a flow, divided among the ranks of a training job and the workers of each."""

from __future__ import annotations

import hashlib
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gds_store.flow.contract import Operator
from gds_store.flow.executor import Executor
from gds_store.flow.operators import Batch, Shard, Skip, counted, divided, skipping
from gds_store.flow.sources.feed import Feed, Source

Even = Literal["repeat", "drop"] | None
# The part of its quota that a share of whole shards may lack. Other shares are cut by as much.
_MOST_LACKING = 0.05


class Consumer(NamedTuple):
    """One worker of one rank. Ranks come first, so that their shares differ by one item at most."""

    rank: int
    ranks: int
    worker: int = 0
    workers: int = 1

    @property
    def share(self) -> tuple[int, int]:
        return self.worker * self.ranks + self.rank, self.ranks * self.workers


@dataclass
class Position:
    """A consumer's position in an epoch.

    Attributes:
        items: How many it has given.
        fingerprint: Of the items that were counted, once the source has been opened.
    """

    items: int = 0
    fingerprint: str | None = None


class EpochPlan(NamedTuple):
    """A flow in the order of one epoch, and the rule by which the ranks get equally many items."""

    source: Source
    operators: tuple[Operator, ...]
    even: Even
    steps: int | None

    @property
    def is_counted(self) -> bool:
        return self.source.is_counted and counted(self.operators, 0) is not None

    def check(self, ranks: int) -> None:
        """Raises `ValueError` if so many ranks would lose items, or wait for each other."""
        for step in self.operators:
            if isinstance(step, Shard) and step.count > 1 and ranks % step.count == 0:
                raise ValueError(
                    f"this flow has {step.name}, and {ranks} ranks would divide it again and leave "
                    "items out. Take the shard away, or give ranks=None."
                )
        if ranks > 1 and self.even and self.steps is None and not self.is_counted:
            raise ValueError(
                f"{ranks} ranks must take equally many steps, but the number of this flow's items "
                "cannot be known ahead, as with from_tar or after a filter. Give steps=, each "
                "rank's items for an epoch; or even=None, if the ranks do not wait for each other."
            )

    def total(self) -> int | None:
        """How many items the source has. This opens it."""
        if not self.is_counted:
            return None
        with closing(self.source.on_host().with_seed(None).open()) as feed:
            return feed.total(slice(None))

    def length(self, consumer: Consumer, total: int | None) -> int | None:
        """How many items a consumer gives, where the source has `total`."""
        if self.steps is not None:
            return len(range(consumer.worker, self.steps, consumer.workers))
        if total is None:
            return None
        if self.even:  # No rank has more than the first, or fewer than the last.
            consumer = consumer._replace(rank=0 if self.even == "repeat" else consumer.ranks - 1)
        return counted(divided(self.operators, *consumer.share), total)

    def items(self, consumer: Consumer, position: Position) -> Generator[Any, None, None]:
        """A consumer's items from `position` on, which moves with them.

        A share that is too short goes on as if the flow began again after its end.
        """
        index, count = consumer.share
        lap = lap_start = empty_laps = 0
        while True:
            with closing(self.source.open()) as feed:
                if self._expect_quotas(feed) and count > 1:
                    self._refuse_old(position)
                self._recognize(feed, position)
                total = feed.total(slice(None)) if self.is_counted else None
                is_bound = self.steps is not None or (self.even and consumer.ranks > 1)
                wanted = self.length(consumer, total) if is_bound else None
                if wanted is not None and position.items >= wanted:
                    return
                shift = lap * (self._before_division(total) or 1)
                share = divided(self.operators, (index - shift) % count, count)
                skipped = position.items - lap_start
                steps = skipping(share, skipped)
                run = Executor(_opened(self.source, feed), steps, "the loop", False, None)
                with closing(run.values()) as items:
                    for item in items:
                        position.items += 1
                        yield item
                        if position.items == wanted:
                            return
            if wanted is None:
                return
            length = position.items - lap_start
            if length == skipped > 0:  # It resumed at the end of this lap, or beyond.
                length = self._lap_length(share, total)
            if feed.is_divided_roughly and counted(self.operators, 0) is not None and not lap:
                self._check_lack(consumer, length, wanted)
            empty_laps = 0 if length else empty_laps + 1
            if self.even != "repeat" or empty_laps > count:
                fix = "" if self.even == "repeat" else '. Give fewer steps, or even="repeat".'
                raise ValueError(
                    f"rank {consumer.rank} has too few items for steps={self.steps}: its worker "
                    f"{consumer.worker} has {position.items} of {wanted}{fix}"
                )
            lap, lap_start = lap + 1, lap_start + length

    def _expect_quotas(self, feed: Feed) -> bool:
        return self.steps is not None and feed.expect_quotas()

    def _refuse_old(self, position: Position) -> None:
        if position.items and position.fingerprint is None:
            raise ValueError(
                f"this state is of release 0.2, and steps= divides {self.source.name} in another "
                "way. Finish the epoch with even=None and no steps, or begin one without the state."
            )

    def _check_lack(self, consumer: Consumer, length: int, wanted: int) -> None:
        if wanted - length > 1 + _MOST_LACKING * wanted:
            raise ValueError(
                f"the shards of worker {consumer.worker} of rank {consumer.rank} have {length} "
                f"items, and steps={self.steps} asks it for {wanted}, while other workers' items "
                "may be left out. Give fewer steps, or pack equally many samples into each shard."
            )

    def _lap_length(self, share: tuple[Operator, ...], total: int | None) -> int:
        if total is not None:
            return counted(share, total) or 0
        with closing(self.source.open()) as feed:
            self._expect_quotas(feed)
            run = Executor(_opened(self.source, feed), share, "the loop", False, None)
            return run.drain(lambda items, _: sum(1 for _ in items))

    def _before_division(self, total: int | None) -> int | None:
        """How many items there are at the point where the flow is divided."""
        steps = divided(self.operators, 0, 2)
        at = next(n for n, step in enumerate(steps) if isinstance(step, Shard) and step.any_order)
        return None if total is None else counted(steps[:at], total)

    def _recognize(self, feed: Feed, position: Position) -> None:
        # A function's name may change without changing any item's place.
        steps = [
            step.name if isinstance(step, Shard | Skip | Batch) else step.name.partition("(")[0]
            for step in self.operators
            if not step.keeps_count
        ]
        if self.steps is not None and not self.is_counted:
            steps.append("quota")  # It changes the shares, and how far trainers read ahead.
        source = self.source.name, self.source.order, self.source.seed, feed.identity()
        fingerprint = hashlib.sha256(ascii((source, steps)).encode()).hexdigest()[:32]
        if position.fingerprint not in (None, fingerprint):
            raise ValueError(
                f"this place in the epoch is one of other data: the files of {self.source.name}, "
                "its seed, the steps that count its items, or the use of steps= have changed, so "
                "items would be lost and repeated. Go on with the same data, or begin an epoch "
                "without the state."
            )
        position.fingerprint = fingerprint


def _opened(source: Source, feed: Feed) -> Source:
    return source._replace(open=lambda: feed)
