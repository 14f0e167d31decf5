"""The layer that repeats the calls that failed for a reason that may pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from gds_store import checks
from gds_store.layers.layer import Call, Layer, Layered
from gds_store.services.contract import Service
from gds_store.services.retry import repeat

T = TypeVar("T")

# Each may have taken effect although it failed, and would not mean the same a second time.
_UNREPEATABLE = ("write", "commit", "rename")


class Retry(Layer):
    """A layer that retries broken connections, timeouts, 5xx and 429, with backoff and jitter.

    A read goes on where it broke, and an upload at the part. Remote stores have one of these
    unless they are given another.

    Args:
        attempts: How often a request is made at most; 1 for no retry.
        timeout_seconds: How long a request may make no progress.
    """

    def __init__(self, *, attempts: int = 5, timeout_seconds: float = 20.0) -> None:
        checks.positive("attempts", attempts)
        if not 0 < timeout_seconds < math.inf:
            raise ValueError(f"timeout_seconds must be positive and finite, not {timeout_seconds}")
        self._attempts = attempts
        self._timeout_seconds = timeout_seconds

    def __repr__(self) -> str:
        return f"Retry(attempts={self._attempts}, timeout_seconds={self._timeout_seconds})"

    def __call__(self, service: Service) -> Service:
        limited = service.limited(self._attempts, self._timeout_seconds)
        # What fails in a batch is read again by itself. A subclass may guard more than we do.
        return Layered(limited, self, passes_batches=type(self).around is Retry.around)

    def around(self, call: Call, proceed: Callable[[], T]) -> T:
        return repeat(proceed, 1 if call.operation in _UNREPEATABLE else self._attempts)
