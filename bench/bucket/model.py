"""The model of a distant bucket: how long a request waits, and how fast its bytes move."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable
from typing import NamedTuple


class Model(NamedTuple):
    """The defaults are what AWS's guide to performance says of S3.

    Attributes:
        slowdown: Every wait is so many times as long, and every speed so many times as low. A few
            cores then stand for a machine that many times as large.
        wait_seconds: From the end of a request to the first byte of its answer.
        connection_rate: Bytes a second on one connection.
        link_rate: Bytes a second on all of them together.
        stall_share: The share of the GETs of objects that wait `stall_factor` times as long.
        seed: Chooses the GETs that stall, by the order in which they come.
    """

    slowdown: float = 8
    wait_seconds: float = 0.04
    connection_rate: float = 80e6
    link_rate: float = math.inf
    stall_share: float = 0
    stall_factor: float = 25
    seed: int = 0


class Network:
    """A model at work. It is told the time, and says when things are due."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._dice = random.Random(model.seed)
        self._link_free_at = 0.0
        # Connections take turns on a narrow link, and none may be left silent for long.
        self.step_bytes = 512 << 10 if model.link_rate / model.slowdown > 1e8 else 32 << 10

    def wait_seconds(self, may_stall: bool) -> float:
        model = self._model
        stalls = may_stall and self._dice.random() < model.stall_share
        return model.wait_seconds * model.slowdown * (model.stall_factor if stalls else 1)

    def due(self, nbytes: int, after: float) -> float:
        """When so many more bytes have crossed a connection whose last ones were due `after`."""
        model, slowed_bytes = self._model, nbytes * self._model.slowdown
        alone = after + slowed_bytes / model.connection_rate
        if math.isinf(model.link_rate):
            return alone
        self._link_free_at = max(self._link_free_at, after) + slowed_bytes / model.link_rate
        return max(alone, self._link_free_at)


class Exchange(NamedTuple):
    """A request that the bucket has seen.

    Attributes:
        target: The key and the query.
        range: The header, or "".
        status: 0 if the client left before there was an answer.
        nbytes: Of both bodies, as far as they were sent.
    """

    method: str
    target: str
    range: str
    status: int
    nbytes: int
    began: float
    ended: float


def round_trips(log: Iterable[Exchange]) -> int:
    """The length of the longest chain of requests in which each began after the last had ended."""
    count, reached = 0, -math.inf
    for exchange in sorted(log, key=lambda exchange: exchange.ended):
        if exchange.began >= reached:
            count, reached = count + 1, exchange.ended
    return count


def most_in_flight(log: Iterable[Exchange]) -> int:
    changes = sorted(change for e in log for change in ((e.began, 1), (e.ended, -1)))
    most = level = 0
    for _, change in changes:
        level += change
        most = max(most, level)
    return most
