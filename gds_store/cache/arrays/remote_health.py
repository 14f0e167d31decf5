"""What keeps a failing remote tier from holding up its callers: time limits and pauses."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TypeVar

from gds_store.errors import TimedOut
from gds_store.runtime.pool import Latch, Task, ThreadPool
from gds_store.runtime.process import fork_safe_lock, per_process
from gds_store.runtime.workers import Cancelled, Scope, and_finally, check_cancelled

T = TypeVar("T")

log = logging.getLogger("gds_store")
# It guards the records of every remote tier, and is never held while bytes move.
lock = fork_safe_lock()

# Requests get this long, and more for each of them.
LIMIT_SECONDS = 3.0
_REQUEST_SECONDS = 0.005

FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
# A pause is so many times as long as the wait that ended in the failure.
_PAUSE_RATIO = 5

_THREADS_A_CALL = 128
# Not the threads of `for_each`, which local work needs.
_pool = per_process(partial(ThreadPool, "gds-remote", 2 * _THREADS_A_CALL))


class Breaker:
    """The failures of one kind of request, and the pause that follows them.

    Attributes:
        error: The cause of the latest failure, until a request succeeds.
    """

    def __init__(self, what: str) -> None:
        self.failures, self.error = 0, ""
        self._what, self._pause_seconds, self._until = what, 0.0, 0.0

    def admits(self) -> bool:
        """Whether to make a request. After a pause one caller tries, while the others stay away."""
        with lock:
            if monotonic() < self._until:
                return False
            if self.error:
                self._until = monotonic() + self._pause_seconds
            return True

    def succeeded(self) -> None:
        with lock:
            had_failed, self.error = self.error, ""
            self._pause_seconds = self._until = 0.0
        if had_failed:
            log.warning("%s work again", self._what)

    def failed(self, error: Exception, started: float, *, was_retry: bool) -> None:
        """Requests that fail together lengthen the pause once, by that which `was_retry`."""
        with lock:
            is_news = was_retry or not self.error
            self.failures += 1
            self.error = f"{type(error).__name__}: {error}"
            if is_news:
                wasted = _PAUSE_RATIO * (monotonic() - started)
                seconds = max(FIRST_PAUSE_SECONDS, 2 * self._pause_seconds, wasted)
                self._pause_seconds = min(seconds, _LONGEST_PAUSE_SECONDS)
            self._until = monotonic() + self._pause_seconds
            words = self._what, self._pause_seconds, self.error
        if is_news:
            log.warning("%s failed, and pause for %.0f s: %s", *words)


class Limit:
    """The time by which some requests must be done."""

    def __init__(self, requests: int = 1, *, seconds: float = 0) -> None:
        self._started = monotonic()
        self._seconds = (seconds or LIMIT_SECONDS) + requests * _REQUEST_SECONDS

    def extend(self, seconds: float) -> None:
        with lock:
            self._seconds += seconds

    def wait(self, done: Latch) -> None:
        while not done.wait(0.05):
            check_cancelled()
            if monotonic() > self._started + self._seconds:
                raise TimedOut(f"the storage did not finish within {self._seconds:.1f} s")


def each(work: Callable[[T], object], items: Sequence[T], limit: Limit) -> None:
    """Call `work` on each item, on other threads, and raise the first error at once.

    Work that outlasts the call is cancelled but not waited for, as a lost mount never returns.
    So it must touch no memory of the user's.
    """
    scope, steps, done = Scope(), iter(items), Latch()
    errors: list[Exception] = []
    left = len(items)

    def drain() -> None:
        nonlocal left
        try:
            for item in steps:
                scope.run(partial(work, item))
                with lock:
                    left -= 1
                    if not left:
                        done.set()
        except Cancelled:
            pass
        except Exception as error:
            errors.append(error)
            done.set()

    def run() -> None:
        for _ in range(min(len(items), _THREADS_A_CALL)):
            if not done.is_set:
                _pool().run(Task(drain))
        limit.wait(done)

    if items:
        and_finally(run, partial(setattr, scope, "cancelled", True))
    if errors:
        raise errors.pop(0)
