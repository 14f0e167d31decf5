"""Works ahead of a consumer, on threads, and gives the results in order."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Generic, TypeVar

from gds_store.flow.threads import Threads
from gds_store.memory.caller import Caller
from gds_store.runtime.workers import Scope, and_finally

T = TypeVar("T")
R = TypeVar("R")

_JOBS_PER_THREAD = 4


class _Job:
    __slots__ = ("done", "error", "nbytes", "seconds", "value")

    def __init__(self, value: Any, nbytes: int) -> None:
        self.value = value  # first the argument, and then the result
        self.nbytes, self.seconds = nbytes, 0.0
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()


class Ahead(Generic[T, R]):
    """Calls `work` on up to `threads` threads, which last as long as one `results`.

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
        least: int,
        limit_bytes: int,
    ) -> None:
        self._work = work
        self._weigh = weigh
        self._caller = caller
        self._max_threads = threads
        self._least = least
        self._limit_bytes = limit_bytes
        self._scope = Scope()
        self._lock = threading.RLock()
        self._threads = Threads(threads)
        self._jobs: deque[_Job] = deque()
        self._held_bytes = 0
        self.seconds = 0.0

    def results(self, arguments: Iterable[T]) -> Generator[R, None, None]:
        """The arguments are drawn on this thread. An error comes after the results before it."""
        remaining: Iterator[T] | None = iter(arguments)
        failure = None
        _running.add(self)
        try:
            while True:
                try:
                    while remaining is not None and self._has_room():
                        self._submit(next(remaining))
                except StopIteration:
                    remaining = None
                except Exception as error:
                    remaining, failure = None, error
                self._scope.check()
                if not self._jobs:
                    break
                yield self._take()
                self._threads.check()
            if failure:
                raise failure
        finally:
            failure = None
            and_finally(self._stop, self._join)

    def prompt_results(
        self, arguments: Generator[T, None, None], patience: float | None
    ) -> Generator[R, None, None]:
        """As `results`, but a thread draws the arguments, so a quiet source holds no result back.

        At the end that thread gets `patience` seconds to come out of the source, and closes it.
        """
        drawn: SimpleQueue[BaseException | bool] = SimpleQueue()  # True for each job
        room: SimpleQueue[None] = SimpleQueue()

        def draw() -> None:
            with closing(arguments):
                for argument in arguments:
                    with self._lock:
                        self._scope.check()
                        self._submit(argument)
                    del argument
                    drawn.put(True)
                    while not self._has_room():
                        room.get()
                        self._scope.check()

        def serve() -> None:
            try:
                self._scope.run(draw)
                drawn.put(False)
            except BaseException as error:
                drawn.put(error)

        def end() -> None:
            self._stop()
            room.put(None)
            self._join()
            if not (self._threads.include_this_one or self._threads.left_behind):
                drawer.close(patience)

        drawer = Threads()
        _running.add(self)
        try:
            try:
                drawer.start(serve)
            except RuntimeError:  # At exit, or at the limit of processes.
                yield from self.results(arguments)
                return
            while (news := drawn.get()) is True:
                self._scope.check()
                result = [self._take()]
                if room.empty():
                    room.put(None)
                yield result.pop()
                self._threads.check()
            if news:
                raise news
        finally:
            news = False
            and_finally(self._stop, end)

    def _has_room(self) -> bool:
        with self._lock:
            if (count := len(self._jobs)) < self._least:
                return True
            # The next job is taken to weigh as much as the last.
            fits = self._held_bytes + self._jobs[-1].nbytes <= self._limit_bytes
            return fits and count < _JOBS_PER_THREAD * self._max_threads

    def _submit(self, argument: T) -> None:
        self._caller.hand_over()
        job = _Job(argument, self._weigh(argument))
        self._jobs.append(job)
        self._held_bytes += job.nbytes
        try:
            self._threads.start(partial(self._do, job))
        except RuntimeError:  # At exit, or at the limit of processes.
            self._do(job)

    def _take(self) -> R:
        (job := self._jobs[0]).done.acquire()
        with self._lock:
            self._jobs.popleft()
            self._held_bytes -= job.nbytes
            self.seconds += job.seconds
        try:
            if job.error:
                raise job.error
            return job.value  # type: ignore[no-any-return]
        finally:
            job.value = job.error = None

    def _do(self, job: _Job) -> None:
        # Until this thread's stream is done with it, the argument's memory must not be used again.
        argument, started = job.value, perf_counter()
        try:
            with self._caller.adopted():
                try:
                    job.value = self._scope.run(partial(self._work, argument))
                finally:
                    self._caller.hand_over()
                    del argument
        except BaseException as error:
            job.error = error
        job.seconds = perf_counter() - started
        job.done.release()

    def _stop(self) -> None:
        self._scope.cancelled = True

    def _join(self) -> None:
        self._stop()
        if self._threads.left_behind:
            return
        with self._lock:
            pass  # The thread that draws has started its last job.
        self._threads.close()
        self._jobs.clear()
        _running.discard(self)


_running: weakref.WeakSet[Ahead[Any, Any]] = weakref.WeakSet()


@atexit.register
def _join_all() -> None:
    """A daemon that is inside CUDA or cuFile when the interpreter ends can abort the process."""
    for ahead in list(_running):
        ahead._join()
