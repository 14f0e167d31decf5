"""Futures for the calls that do not wait, and the threads that run them."""

from __future__ import annotations

import concurrent.futures
import importlib
import logging
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

from gds_store.errors import Unsupported
from gds_store.runtime import order
from gds_store.runtime.pool import Latch, ThreadPool
from gds_store.runtime.process import Process, per_process
from gds_store.runtime.workers import MAX_THREADS, and_finally

T = TypeVar("T")

log = logging.getLogger("gds_store")


class Fence(Protocol):
    """Earlier work on a GPU's stream."""

    @property
    def stream(self) -> Hashable: ...
    def has_passed(self) -> bool: ...
    def wait(self) -> None: ...


def submit(
    work: Callable[[], T],
    *,
    remote: bool = False,
    fences: Iterable[Fence] = (),
    places: Iterable[order.Place] = (),
    label: str | None = "a call with wait=False",
    pool: ThreadPool | None = None,
) -> Future[T]:
    """Run `work` once the fences have passed, and in its turn among the writes to `places`.

    Until then it takes no thread. The interpreter does not exit before it is done. If no thread
    can be had, or the caller is a signal handler that holds up the turn, it is all done now.

    Args:
        remote: It may wait for a network, and so must not take a thread from local work.
        label: What the log calls it if it fails. None is for callers that always ask.
        pool: Threads for it, other than those that the process shares.
    """
    state, future = _state(), Future[T](places)
    settlers = None
    if future.turn.places and not pool:
        pool, settlers = order.pools()[remote], state.settlers[remote]
    call = _Call(work, future, pool or state.pools[remote], settlers, label)
    if fences := [fence for fence in fences if not fence.has_passed()]:
        # Waits for the same streams take turns, so that they need one thread between them.
        streams = frozenset(fence.stream for fence in fences)
        watch = partial(_wait_for, fences)
        call.watch = submit(watch, places=[(streams,)], label=None, pool=state.watchers)
    and_finally(call.begin, call.cancel_unless_begun)
    return future


def _wait_for(fences: Iterable[Fence]) -> None:
    for fence in fences:
        fence.wait()


class _Condition(threading.Condition):
    """A condition whose `with` runs no Python code, so Ctrl-C cannot leave it locked."""

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))


class Future(concurrent.futures.Future[T]):
    """A future that bears Ctrl-C, and that raises in a forked child instead of waiting for ever.

    Attributes:
        turn: The scope of its work. Cancelling that stops work which has begun.
    """

    def __init__(self, places: Iterable[order.Place]) -> None:
        super().__init__()
        self._condition, self._process = _Condition(), Process()
        self.turn = order.Turn(places)
        self.turn.parent = None  # It outlives whatever its caller was doing.

    def result(self, timeout: float | None = None) -> T:
        self._check()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check()
        return super().exception(timeout)

    def _check(self) -> None:
        if not self._process.is_current and not self.done():
            fix = 'Wait for it before the fork, or start the process with "spawn".'
            raise Unsupported("the call was pending at a fork, and goes on in the parent", fix=fix)


class _Call(Generic[T]):
    """The work behind a future. If cancelled it lets go at once, but still passes through its turn.

    Attributes:
        watch: The wait for its fences.
    """

    watch: Future[None] | None = None

    def __init__(
        self,
        work: Callable[[], T],
        future: Future[T],
        pool: ThreadPool,
        settlers: ThreadPool | None,
        label: str | None,
    ) -> None:
        # Whoever takes the job out settles the future: a thread, or else the cancellation.
        self._job = {0: (work, future)}
        self._turn, self._pool, self._settlers, self._label = future.turn, pool, settlers, label
        self._passed, self._ended, self._once = Latch(), Latch(), threading.Lock()
        self._outcome: list[Callable[[], None]] = []
        self._has_begun = False
        future.add_done_callback(self._withdraw)

    def begin(self) -> None:
        _state().unfinished.add(self._ended)
        if _state().is_exiting or not self._pool.has_thread() or self._turn.interrupts():
            self._work(partial(order.run, self._turn.places))
            self._settle()
        else:
            self._turn.join()
            if self.watch:
                passed = self._passed  # A callback that held this call would make a cycle.
                self.watch.add_done_callback(lambda _: passed.set())
            else:
                self._passed.set()
            self._queue()
        self._has_begun = True

    def cancel_unless_begun(self) -> None:
        """After Ctrl-C in `begin`, nobody has the future."""
        if not self._has_begun:
            self._job.clear()
            self._passed.set()
            self._queue()

    def _withdraw(self, future: concurrent.futures.Future[T]) -> None:
        if self._job.pop(0, None):
            future.set_running_or_notify_cancel()
            self._passed.set()

    def _queue(self) -> None:
        def start() -> None:
            if not self._pool.try_start(self._serve):
                self._serve()

        order.when_all([*self._turn.earlier, self._passed], start)

    def _serve(self) -> None:
        if not self._once.acquire(blocking=False):
            return
        self._work(self._turn.run)
        self._turn.leave()
        # The future's callbacks may wait for later turns, and would each add a thread to the pool.
        is_full = self._pool.unfinished >= self._pool.most
        if not (is_full and self._settlers and self._settlers.try_start(self._settle)):
            self._settle()

    def _work(self, run: Callable[[Callable[[], T]], Any]) -> None:
        work, future = self._job.pop(0, (None, None))
        if not (work and future and future.set_running_or_notify_cancel()):
            return
        try:
            if self.watch:
                self.watch.result()
            self._outcome.append(partial(future.set_result, run(work)))
        except BaseException as error:
            if self._label:
                log.error("%s failed: %s", self._label, error)
            self._outcome.append(partial(future.set_exception, error))
        del work, future  # An error's traceback holds this frame.

    def _settle(self) -> None:
        try:
            if self._outcome:
                self._outcome.pop()()
        finally:
            _state().unfinished.discard(self._ended)
            self._ended.set()


class _State:
    """One process's threads for futures.

    Attributes:
        pools: For local work and for remote work that has no turn. It may wait for one, and so
            does not share their threads.
        settlers: Likewise two. They give the results of turns whose own pool is full.
    """

    def __init__(self) -> None:
        threads = partial(ThreadPool, "gds-background", MAX_THREADS)
        self.pools, self.settlers = (threads(), threads()), (threads(), threads())
        self.watchers = threads()
        self.unfinished: set[Latch] = set()
        self.is_exiting = False


_state = per_process(_State)


def _finish_all() -> None:
    _state().is_exiting = True
    for ended in tuple(_state().unfinished):
        ended.wait()


# `atexit` would be too late: the executors that foreign clients need shut down before it. They do
# so by this same hook, and what registers later runs earlier.
try:
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
except RuntimeError:  # It is exiting already.
    _finish_all()
