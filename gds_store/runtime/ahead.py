"""Bounded work ahead of a consumer, on threads, with the results in order."""

from __future__ import annotations

import atexit
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Generic, Protocol, TypeVar

from gds_store.errors import FlowError
from gds_store.runtime.pool import Task, ThreadPool
from gds_store.runtime.workers import Scope, and_finally

T = TypeVar("T")
R = TypeVar("R")

_JOBS_PER_THREAD = 4


class Caller(Protocol):
    """The GPU and the streams that the work is to use."""

    def adopted(self) -> AbstractContextManager[None]: ...
    def hand_over(self) -> None: ...


class Ahead(Generic[T, R]):
    """A queue of calls of `work`, on its own threads, so an idle consumer holds up no others.

    Iterate over `results` once; or else `put` and `take` by hand, and then `close` it.

    Args:
        weigh: How many bytes an argument's job holds until its result is taken.
        least: So many jobs may be under way whatever they weigh. More must fit in `limit_bytes`.

    Attributes:
        seconds: The time spent in `work`, on the results that were taken.
    """

    def __init__(
        self,
        work: Callable[[T], R],
        weigh: Callable[[T], int],
        caller: Caller,
        *,
        threads: int,
        least: int = 1,
        limit_bytes: int = 0,
    ) -> None:
        self._work, self._weigh, self._caller = work, weigh, caller
        self._least, self._limit_bytes = least, limit_bytes
        self._scope, self._pool = Scope(), ThreadPool("gds-flow", threads)
        self._jobs: deque[tuple[Task[tuple[R, float]], int]] = deque()
        # One thread may put while another takes, so each counts by itself.
        self._put_bytes = self._taken_bytes = self._last_bytes = 0
        self.seconds = 0.0
        _running.add(self)

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def held_bytes(self) -> int:
        return self._put_bytes - self._taken_bytes

    def put(self, argument: T) -> None:
        self._caller.hand_over()
        self._last_bytes = self._weigh(argument)
        self._put_bytes += self._last_bytes
        task = self._pool.run(Task(partial(self._do, argument)))
        self._jobs.append((task, self._last_bytes))

    def take(self) -> R:
        """The result of the oldest job, or its error."""
        refuse_forked(self._pool)
        self._scope.check()
        self._jobs[0][0].done.wait()
        task, nbytes = self._jobs.popleft()
        self._taken_bytes += nbytes
        result, seconds = task.result()
        self.seconds += seconds
        return result

    def close(self) -> None:
        """Cancel the jobs, and wait until none is running. It bears repeating."""
        self._cancel()
        self._pool.close()
        self._jobs.clear()

    def results(self, arguments: Iterable[T]) -> Generator[R, None, None]:
        """The arguments are drawn on this thread. An error comes after the results before it."""
        remaining: Iterator[T] | None = iter(arguments)
        failure = None
        try:
            while True:
                try:
                    while remaining is not None and self._has_room():
                        self.put(next(remaining))
                except StopIteration:
                    remaining = None
                except Exception as error:
                    remaining, failure = None, error
                self._scope.check()
                if not self._jobs:
                    break
                yield self.take()
                refuse_forked(self._pool)
            if failure:
                raise failure
        finally:
            failure = None
            and_finally(self._cancel, self.close)

    def prompt_results(
        self, arguments: Generator[T, None, None], timeout_seconds: float | None
    ) -> Generator[R, None, None]:
        """As `results`, but a thread draws the arguments, so a quiet source holds no result back.

        At the end that thread gets `timeout_seconds` to come out of the source, and closes it.
        """
        drawn: SimpleQueue[bool] = SimpleQueue()  # True for each job, and then False
        room: SimpleQueue[None] = SimpleQueue()

        def draw() -> None:
            with closing(arguments):
                for argument in arguments:
                    self._scope.check()
                    self.put(argument)
                    del argument
                    drawn.put(True)
                    while not self._has_room():
                        room.get()
                        self._scope.check()

        def end() -> None:
            self._cancel()
            room.put(None)
            self.close()
            if not self._pool.owns_this_thread:
                drawer.close(timeout_seconds)

        drawer, drawing = ThreadPool("gds-flow"), Task(partial(self._scope.run, draw))
        drawing.done.then(partial(drawn.put, False))
        try:
            if not drawer.try_start(drawing.run):
                yield from self.results(arguments)
                return
            while drawn.get():
                result = [self.take()]
                if room.empty():
                    room.put(None)
                yield result.pop()
                refuse_forked(self._pool)
            drawing.result()
        finally:
            and_finally(self._cancel, end)

    def _has_room(self) -> bool:
        # The next job is taken to weigh as much as the last.
        fits, count = self.held_bytes + self._last_bytes <= self._limit_bytes, len(self._jobs)
        return count < self._least or (fits and count < _JOBS_PER_THREAD * self._pool.most)

    def _do(self, argument: T) -> tuple[R, float]:
        started = perf_counter()
        with self._caller.adopted():
            try:
                result = self._scope.run(partial(self._work, argument))
            finally:  # Until this stream is done with it, the argument's memory must not be reused.
                self._caller.hand_over()
        return result, perf_counter() - started

    def _cancel(self) -> None:
        self._scope.cancelled = True


def refuse_forked(pool: ThreadPool) -> None:
    """Call it before waiting for the threads of a run, of which a forked child has none."""
    if not pool.process.is_current:
        fix = 'Iterate anew in the child, or start that with "spawn".'
        raise FlowError("a run that began before a fork cannot go on in the child", fix=fix)


_running: weakref.WeakSet[Ahead[Any, Any]] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon that is inside CUDA or cuFile when the interpreter ends can abort the process."""
    for ahead in list(_running):
        ahead.close()
