"""The batching policies of `map_gpu`. An item of another shape always starts a new batch."""

from __future__ import annotations

import dataclasses as _dataclasses

from gds_store import checks as _checks

__all__ = ["Adaptive", "Fixed", "Single", "Timed"]


@_dataclasses.dataclass(frozen=True)
class Single:
    """The policy that makes each item a batch."""


@_dataclasses.dataclass(frozen=True)
class Fixed:
    """Up to `items` items and up to `nbytes` bytes, but at least one item. It waits to be full."""

    items: int | None = None
    nbytes: int | None = None

    def __post_init__(self) -> None:
        if self.items is None and self.nbytes is None:
            raise TypeError("Fixed needs items, nbytes or both")
        if self.items is not None:
            _checks.count("items", self.items)
        if self.nbytes is not None:
            _checks.count("nbytes", self.nbytes)


@_dataclasses.dataclass(frozen=True)
class Timed:
    """`items` items, or those that there are `seconds` after the first, even if no more come."""

    items: int
    seconds: float

    def __post_init__(self) -> None:
        _checks.count("items", self.items)
        _checks.amount("seconds", self.seconds)


@_dataclasses.dataclass(frozen=True)
class Adaptive:
    """The size of the best throughput at which an item has its result within `latency_seconds`.

    The size is found by measuring, and follows changes. Where no size meets the target, it keeps
    within twice the least latency that there is.
    """

    latency_seconds: float = 0.1

    def __post_init__(self) -> None:
        if not _checks.amount("latency_seconds", self.latency_seconds):
            raise ValueError("latency_seconds must be more than 0")
