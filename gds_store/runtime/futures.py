"""Futures for the calls that do not wait, and the threads that run them."""

from __future__ import annotations

import concurrent.futures
import importlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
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
    can be had, the caller does it all now.

    Args:
        remote: It may wait for a network, and so must not take a thread from local work.
        label: What the log calls it if it fails. None is for callers that always ask.
        pool: Threads for it, other than those that the process shares.
    """
    future = Future[T](places)
    pool = pool or _state().pools[remote, bool(future.turn.places)]
    call = _Call(work, future, [fence for fence in fences if not fence.has_passed()], pool, label)
    and_finally(call.begin, call.cancel_unless_begun)
    return future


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
    """A queued call. If cancelled it drops its work at once, but still passes through its turn."""

    def __init__(
        self,
        work: Callable[[], T],
        future: Future[T],
        fences: Sequence[Fence],
        pool: ThreadPool,
        label: str | None,
    ) -> None:
        # Whoever takes the job out settles the future: a thread, or else the cancellation.
        self._job = {0: (work, future)}
        self._turn, self._fences, self._pool, self._label = future.turn, fences, pool, label
        self._passed, self._ended, self._once = Latch(), Latch(), threading.Lock()
        self._failure: Exception | None = None
        self._has_begun = False
        future.add_done_callback(self._withdraw)

    def begin(self) -> None:
        state = _state()
        state.unfinished.add(self._ended)
        pools = [self._pool, state.watchers] if self._fences else [self._pool]
        if state.is_exiting or not all(pool.has_thread() for pool in pools):
            self.wait_for_fences()
            self._settle(partial(order.run, self._turn.places))
            self._end()
        else:
            self._turn.join()
            if self._fences:
                state.watch(frozenset(fence.stream for fence in self._fences), self)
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

    def wait_for_fences(self) -> None:
        try:
            for fence in self._fences:
                fence.wait()
        except Exception as error:
            self._failure = error
        self._fences = ()
        self._passed.set()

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
        if self._once.acquire(blocking=False):
            and_finally(partial(self._settle, self._turn.run), self._end)

    def _settle(self, run: Callable[[Callable[[], T]], Any]) -> None:
        work, future = self._job.pop(0, (None, None))
        if not (work and future and future.set_running_or_notify_cancel()):
            return
        try:
            if self._failure:
                raise self._failure
            settle = partial(future.set_result, run(work))
        except BaseException as error:
            if self._label:
                log.error("%s failed: %s", self._label, error)
            settle = partial(future.set_exception, error)
        del work, future  # The buffers are the caller's again.
        self._turn.leave()  # A callback of the future may write to the same place.
        settle()
        del settle  # An error's traceback holds this frame.

    def _end(self) -> None:
        self._turn.leave()
        _state().unfinished.discard(self._ended)
        self._ended.set()


class _State:
    """One process's threads for futures.

    Attributes:
        pools: By whether the work is remote, and whether it has a turn. Other work may wait for a
            turn, and so must not take the last thread that could do it.
    """

    def __init__(self) -> None:
        kinds = [(remote, ordered) for remote in (False, True) for ordered in (False, True)]
        self.pools = {kind: ThreadPool("gds-background", MAX_THREADS) for kind in kinds}
        self.watchers = ThreadPool("gds-background", MAX_THREADS)
        self.unfinished: set[Latch] = set()
        self.is_exiting = False
        self._lines: dict[Hashable, deque[_Call[Any]]] = {}
        self._lock = threading.RLock()

    def watch(self, streams: Hashable, call: _Call[Any]) -> None:
        """Calls that wait for the same streams stand in one line, and a thread watches its head."""
        with self._lock:
            if streams not in self._lines:
                self.watchers.start(partial(self._watch, streams))
            self._lines.setdefault(streams, deque()).append(call)

    def _watch(self, streams: Hashable) -> None:
        while True:
            with self._lock:
                if not self._lines.get(streams):
                    self._lines.pop(streams, None)
                    return
                call = self._lines[streams].popleft()
            call.wait_for_fences()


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
