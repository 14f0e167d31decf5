"""The threads that run the calls which do not wait."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from gds_store.workers import MAX_THREADS

T = TypeVar("T")

log = logging.getLogger("gds_store")


def start(work: Callable[[], T]) -> Future[T]:
    """The interpreter does not exit before it is done. A failure is logged too."""

    def run() -> T:
        try:
            return work()
        except Exception as error:
            log.error("a call with wait=False failed: %s", error)
            raise

    return _executor(os.getpid()).submit(run)


@functools.cache
def _executor(pid: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, hence `pid`."""
    return ThreadPoolExecutor(MAX_THREADS, "gds-background")
