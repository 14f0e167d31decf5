"""The schedules by which `map_gpu` shares batches among processors. All keep the results' order."""

from __future__ import annotations

import collections.abc as _abc
import dataclasses as _dataclasses

from gds_store import checks as _checks

__all__ = ["Feedback", "Predictive", "Static", "WorkStealing"]


@_dataclasses.dataclass(frozen=True)
class Static:
    """A fixed split of the items, as near as whole batches allow.

    Args:
        shares: Weights, such as `{"cuda:0": 3, "cpu": 1}`, or a list with one for each processor
            in the order of `devices`. A processor that is left out gets nothing.
    """

    shares: _abc.Mapping[str, float] | _abc.Sequence[float] = _dataclasses.field(hash=False)

    def __post_init__(self) -> None:
        shares = self.shares
        if isinstance(shares, str | bytes) or not isinstance(shares, _abc.Iterable):
            raise TypeError(f"shares must be a dict or a list of weights, not {shares!r}")
        shares = dict(shares) if isinstance(shares, _abc.Mapping) else tuple(shares)
        weights = shares.values() if isinstance(shares, dict) else shares
        if not sum(_checks.amount("a share", weight) for weight in weights):
            raise ValueError("at least one share must be more than 0")
        object.__setattr__(self, "shares", shares)


@_dataclasses.dataclass(frozen=True)
class WorkStealing:
    """A schedule in which batches queue at the quickest processor, and others steal from it.

    It leaves a batch alone that, at its recent pace, it would finish later than the victim.
    """


@_dataclasses.dataclass(frozen=True)
class Predictive:
    """A schedule by earliest finish, from measured costs of launch, copy and compute.

    Bytes that are in a processor's memory already, and results that stay there, cost no copy.
    """


@_dataclasses.dataclass(frozen=True)
class Feedback:
    """A schedule by earliest finish, from a moving average of each processor's rate."""
