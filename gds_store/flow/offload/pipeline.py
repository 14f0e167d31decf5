"""The threads of one run of `map_gpu`: one draws items, one keeps time, and one runs each batch."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from gds_store.flow.contract import JOIN_TIMEOUT_SECONDS, Item, Run
from gds_store.flow.offload import failures
from gds_store.flow.offload.batch import Batch, members
from gds_store.flow.offload.batcher import Batcher
from gds_store.flow.offload.jobs import Job, PendingBatch, Worker
from gds_store.flow.offload.processor import ProcessorLost, Timings
from gds_store.flow.offload.scheduler import Scheduler
from gds_store.flow.offload.stats import RunStats
from gds_store.runtime.ahead import refuse_forked
from gds_store.runtime.pool import ThreadPool, start_thread
from gds_store.runtime.workers import Scope, and_finally, current_scopes


class Pipeline:
    """The threads, the lock and the output queue around a `Scheduler`, for one run."""

    def __init__(self, name: str, run: Run, scheduler: Scheduler, stats: RunStats) -> None:
        self._name, self._run = name, run
        self._scheduler, self._stats = scheduler, stats
        self._processors = [s.processor for s in scheduler.workers]
        self._scope = Scope()
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._batcher = Batcher(
            name, run, scheduler.sizer, self._lock, self._submit, self._await_room
        )
        # Batches in order, and then None for the end, or what ended the items.
        self._ready: SimpleQueue[PendingBatch | BaseException | None] = SimpleQueue()
        self._outcome: list[BaseException | None] = []
        self._input_thread, self._threads = ThreadPool("gds-flow"), ThreadPool("gds-flow")

    def results(self, items: Iterator[Item]) -> Generator[Item, None, None]:
        pending = None
        try:
            # A daemon that is inside CUDA when the interpreter ends can abort the process.
            atexit.register(self._close)
            self._input_thread.start(partial(self._guarded, partial(self._draw, items)))
            while pending := self._next():
                yield from zip(_in_order(pending), pending.numbers, strict=True)
                pending.pieces.clear()
        finally:
            pending = None
            and_finally(self._cancel, self._close)

    def _next(self) -> PendingBatch | None:
        refuse_forked(self._threads)
        pending = self._ready.get()
        try:
            if isinstance(pending, BaseException):
                raise pending
            if pending and pending.error:
                raise pending.error
            if pending:
                with self._lock:
                    self._scheduler.taken(pending)
                    self._offer_room()
            return pending
        finally:
            pending = None

    def _draw(self, items: Iterator[Item]) -> None:
        outcome = None
        try:
            try:
                if (seconds := self._scheduler.sizer.seconds) is not None:
                    with self._lock:
                        self._spawn(partial(self._batcher.run_timer, seconds))
                self._scope.run(partial(self._batcher.draw, items))
            finally:
                getattr(items, "close", lambda: None)()
        except BaseException as error:
            outcome = error
        with self._lock:
            self._scheduler.ending = True
            if not self._scope.cancelled:
                self._outcome.append(outcome)
                self._advance()
        del outcome

    def _submit(self, pending: PendingBatch, batch: Batch) -> None:
        if not self._scheduler.ending:
            self._scheduler.add(pending, batch)
            self._advance()

    def _await_room(self) -> None:
        while not (self._scope.cancelled or self._scheduler.wants_more()):
            self._room.wait()
        self._scope.check()

    def _offer_room(self) -> None:
        if self._scheduler.wants_more():
            self._room.notify()

    def _advance(self) -> None:
        """After any change: start what can start, and hand on what is done."""
        for job, worker in self._scheduler.place(perf_counter()):
            self._spawn(partial(self._attempt, job, worker))
        for pending in self._scheduler.deliverable():
            self._ready.put(pending)
        if self._outcome and self._scheduler.is_empty:
            self._ready.put(self._outcome.pop())
        self._offer_room()

    def _attempt(self, job: Job, worker: Worker) -> None:
        settle: Callable[[float], None]
        try:
            settle = self._scope.run(partial(self._work, job, worker))
        except BaseException as error:
            settle = partial(self._fail, job, worker, error)
        with self._lock:
            if not self._scope.cancelled:
                settle(perf_counter())
                self._advance()
        del settle

    def _work(self, job: Job, worker: Worker) -> Callable[[float], None]:
        """Run a job, and return what is to be recorded of it, under the lock."""
        try:
            results, timings = worker.processor.run(job.batch)
            began = perf_counter()
            results = job.pending.spec.to_destination(results)
        except (ProcessorLost, MemoryError) as error:
            return partial(self._retry, job, worker, failures.without_locals(error))
        except Exception as error:
            if worker.processor.is_optional and not failures.is_source_error(job, error):
                return partial(self._exclude, job, worker, failures.without_locals(error))
            failures.raise_kernel_error(self._name, self._run, job, worker.processor, error)
        copying = timings.copying_seconds + perf_counter() - began
        return partial(
            self._finish, job, worker, results, timings._replace(copying_seconds=copying)
        )

    def _finish(self, job: Job, worker: Worker, results: Any, timings: Timings, now: float) -> None:
        pending, nbytes = job.pending, sum(result.nbytes for result in members(results))
        self._scheduler.finish(job, worker, now, timings, results, nbytes)
        if not job.superseded:
            latency = now - pending.opened
            self._stats.add(worker.name, len(job.batch), timings, latency, now - pending.sealed)
        for processor in worker.processor.new_peers():
            self._processors.append(processor)
            self._scheduler.join(processor)

    def _retry(self, job: Job, worker: Worker, error: Exception, now: float) -> None:
        if job.superseded:  # It is slow, and has no memory either.
            self._scheduler.finish(job, worker, now, Timings(), None, 0)
        elif isinstance(error, ProcessorLost):
            self._stats.note(f"{worker.name} was lost, and others took its work")
            self._scheduler.lose(job, worker, now)
        else:
            self._stats.note(f"{worker.name} ran out of memory, and got less at a time")
            self._scheduler.shrink(job, worker, now)
        self._fail_if_unschedulable(error)

    def _exclude(self, job: Job, worker: Worker, error: Exception, now: float) -> None:
        words = f"{type(error).__name__}: {error}".splitlines()[0]
        self._stats.note(f"{worker.name} was left out, as the function fails there ({words})")
        self._scheduler.lose(job, worker, now)
        self._fail_if_unschedulable(error)

    def _fail_if_unschedulable(self, cause: Exception) -> None:
        if job := self._scheduler.unschedulable():
            error = failures.no_processor_error(self._name, self._run, job, cause)
            self._scheduler.fail(job.pending, error)

    def _fail(self, job: Job, worker: Worker, error: BaseException, now: float) -> None:
        worker.stop(job, now)
        if job.superseded:  # Its batch, and so every earlier one, has had its turn.
            self._ready.put(failures.without_locals(error))
        else:
            self._scheduler.fail(job.pending, failures.without_locals(error))

    def _spawn(self, work: Callable[[], None]) -> None:
        if not self._scope.cancelled:
            # The process may have no more threads.
            self._guarded(partial(self._threads.start, partial(self._guarded, work)))

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:  # Otherwise the consumer would wait for ever.
            self._ready.put(error)

    def _cancel(self) -> None:
        self._scope.cancelled = True

    def _close(self) -> None:
        self._cancel()
        if sys.is_finalizing() or not self._threads.process.is_current:
            return
        is_own_thread = self._input_thread.owns_this_thread or self._threads.owns_this_thread
        if is_own_thread or self._scope in current_scopes():
            # The collector has closed a dropped flow on a thread that this would wait for.
            start_thread("gds-flow", self._close)
            return
        with self._lock:
            self._batcher.stop()
            self._scheduler.clear()
            self._room.notify()
        self._threads.close()
        self._input_thread.close(None if self._run.device else JOIN_TIMEOUT_SECONDS)
        self._ready = SimpleQueue()
        for worker in self._scheduler.workers:
            worker.running.clear()
        for processor in self._processors:
            processor.close()
        atexit.unregister(self._close)


def _in_order(pending: PendingBatch) -> Iterable[Any]:
    if len(pending.pieces) == 1:
        return pending.spec.items(pending.pieces[0][1])  # type: ignore[no-any-return]
    values = [None] * len(pending.numbers)
    for positions, results in pending.pieces:
        for position, value in zip(positions, pending.spec.items(results), strict=True):
            values[position] = value
    return values
