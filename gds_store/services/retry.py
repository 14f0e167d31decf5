"""The pauses between the attempts at one request."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from gds_store import system
from gds_store.runtime.workers import check_cancelled

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 10.0
# The Hugging Face Hub counts requests over five minutes.
_LONGEST_ASKED_SECONDS = 300.0


def pause_after(fault: BaseException, failures: int, attempts: int) -> float | None:
    """The seconds until the next attempt, after so many failed; None if there is to be none."""
    passes = isinstance(fault, ConnectionError | TimeoutError)
    asked: float = getattr(fault, "retry_after_seconds", 0)
    if not passes or getattr(fault, "retried", False):
        return None
    if failures >= attempts or asked > _LONGEST_ASKED_SECONDS:
        return None
    # S3 says SlowDown for some seconds while it scales, and five attempts should outlast that.
    growth = 4.0 if getattr(fault, "overloaded", False) and not asked else 2.0
    pause = min(_FIRST_PAUSE_SECONDS * growth ** min(failures - 1, 32), _LONGEST_PAUSE_SECONDS)
    return float(asked + pause * (1 + system.random_fraction()) / 2)


def repeat(request: Callable[[], T], attempts: int) -> T:
    """Until it works, or fails for a reason that will not pass."""
    failures = 0
    while True:
        try:
            return request()
        except (ConnectionError, TimeoutError) as fault:
            failures += 1
            if (seconds := pause_after(fault, failures, attempts)) is None:
                raise
        _sleep(seconds)


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.05))
        check_cancelled()
