"""State that belongs to one process, and all that happens at a fork.

A forked child has its parent's memory and descriptors, but none of its other threads. So a lock
may be held for ever, a queue has no worker, and a connection is still the parent's.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class per_process(Generic[T]):
    """A value for each process. Calling it gives this one's, which `make` makes at first.

    A forked child makes its own, and so does a pickled copy. The child never uses or drops its
    parent's value. Threads that race may each call `make`, but all get the same value.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return per_process, (self._make,)

    def __call__(self) -> T:
        pid = os.getpid()
        if pid in self._values:
            return self._values[pid]
        return self._values.setdefault(pid, self._make())


class Process:
    """The process in which this object was made."""

    def __init__(self) -> None:
        self.pid = os.getpid()

    @property
    def is_current(self) -> bool:
        """False in a forked child, and in any other process that got a pickled copy."""
        return self.pid == os.getpid()


def fork_safe_lock() -> threading.RLock:
    """A reentrant lock that a fork waits for, so that no child finds its data half changed.

    It is never freed, so make one for a module and not for each object.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def before_fork(hook: Callable[[], object]) -> None:
    """Call `hook` in the parent before each fork."""
    os.register_at_fork(before=hook)


def after_fork(hook: Callable[[], object]) -> None:
    """Call `hook` in each forked child, for state that it must change rather than make anew."""
    os.register_at_fork(after_in_child=hook)
