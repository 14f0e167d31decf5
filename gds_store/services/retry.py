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


def repeat(request: Callable[[], T], attempts: int) -> T:
    """Until it works, or fails for a reason that will not pass."""
    pause = _FIRST_PAUSE_SECONDS
    for _ in range(attempts - 1):
        try:
            return request()
        except (ConnectionError, TimeoutError) as fault:
            if getattr(fault, "retried", False):
                raise
            if (asked := getattr(fault, "retry_after_seconds", 0)) > _LONGEST_ASKED_SECONDS:
                raise
        _sleep(asked + pause * (1 + system.random_fraction()) / 2)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return request()


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.05))
        check_cancelled()
