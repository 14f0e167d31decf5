"""The scheduler of `map_gpu`. It has no threads and no clock, so tests run it in virtual time."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Sequence
from typing import Any

from gds_store.flow.offload import batch_sizers, policies
from gds_store.flow.offload.batch import REMOTE, Batch
from gds_store.flow.offload.jobs import Job, PendingBatch, Worker
from gds_store.flow.offload.processor import Processor, Timings
from gds_store.flow.schedule import Static
from gds_store.runtime.workers import io_depth

# How many jobs may wait, so that a slow processor can be given one that is not needed soon.
_LOOKAHEAD = 32
# How many more batches may finish, out of order, while the first is not done.
_MAX_OUT_OF_ORDER = 64


class Scheduler:
    """The queue of a run's batches, from their making to their delivery.

    It decides when another batch is wanted, where each runs, and which may be handed on.

    Args:
        queue_bytes: The most that it holds, beyond what the processors need in flight.
        spare_locals: Keep from this machine whatever another can read for itself.

    Attributes:
        workers: Those that are not lost.
        ending: No more batches will come.
    """

    def __init__(
        self,
        processors: Sequence[Processor],
        batching: batch_sizers.Batching,
        schedule: policies.Schedule,
        queue_bytes: int,
        *,
        spare_locals: bool = False,
    ) -> None:
        self._policy = policies.policy_for(schedule, [p.name for p in processors])
        self.workers = [Worker(processor, self._policy.model()) for processor in processors]
        self.sizer = batch_sizers.sizer(batching, queue_bytes)
        self.ending = False
        self._by_affinity = not isinstance(schedule, Static)
        self._owners = policies.Owners()
        self._locals = frozenset(s for s in self.workers if s.memory != REMOTE)
        self._spare_locals = spare_locals and self._by_affinity
        self._queue_bytes = queue_bytes
        self._readers = io_depth()
        self._low_on_memory: set[Worker] = set()
        self._waiting: list[Job] = []
        self._pending: deque[PendingBatch] = deque()
        self._issued = self._untaken = self._held_bytes = self._last_bytes = 0

    @property
    def is_empty(self) -> bool:
        return not self._pending

    def wants_more(self) -> bool:
        """Whether to make another batch. A short queue keeps the latency low."""
        if self.ending:
            return False
        held = len(self._pending) + self._untaken
        if held > sum(worker.depth for worker in self.workers):
            slots = sum(worker.slots for worker in self.workers)
            # Results pile up behind a slow batch, but need not for a slow consumer.
            if held > slots + (0 if self._untaken else _MAX_OUT_OF_ORDER):
                return False
            if self._held_bytes + self._last_bytes > self._queue_bytes:
                return False
        if not self._waiting:
            return True
        job = self._waiting[-1]
        return len(self._waiting) < _LOOKAHEAD + 2 * len(self.workers) and any(
            s.has_room and s not in job.excluded and self._policy.could_use(s, job, self.workers)
            for s in self.workers
        )

    def add(self, pending: PendingBatch, batch: Batch) -> None:
        pending.rank, self._issued = self._issued, self._issued + 1
        self._pending.append(pending)
        self._held_bytes += pending.held_bytes
        self._last_bytes = pending.held_bytes
        if batch.in_storage:
            # Storage is slow to answer, so more batches are being read than computed.
            fitting = min(self._readers, self._queue_bytes // pending.held_bytes)
            for worker in self._locals - self._low_on_memory:
                worker.slots = max(worker.depth, fitting)
        spared = self._spare_locals and batch.portable and not self._locals >= {*self.workers}
        excluded = self._locals if spared else frozenset()
        self._enqueue(Job(pending, range(len(batch)), batch, excluded=excluded))

    def place(self, now: float) -> list[tuple[Job, Worker]]:
        """The jobs that are to be started now."""
        started = []
        if self._waiting and any(worker.has_room for worker in self.workers):
            waiting = list(self._waiting)
            for job, worker in self._policy.starts(waiting, self.workers, now, self.ending):
                self._waiting.remove(job)
                started.append(self._start(job, worker, now))
        # At the end nothing is gained, as a run waits for every function that is under way.
        if self._pending and not self.ending and len(self.workers) > 1:
            started += self._speculate(self._pending[0], now)
        return started

    def _speculate(self, pending: PendingBatch, now: float) -> list[tuple[Job, Worker]]:
        """Run a slow trial's items again on an idle worker.

        The CPU may be a thousand times slower than a GPU, which must not wait to find out.
        """
        if not (overdue := policies.overdue_trial(pending, self.workers, now)):
            return []
        trial, idle = overdue
        trial.superseded = True
        return [self._start(Job(pending, trial.positions, trial.batch), idle, now)]

    def _start(self, job: Job, worker: Worker, now: float) -> tuple[Job, Worker]:
        while job.batch.nbytes > worker.max_bytes and len(job.batch) > 1:
            job, rest = job.halves()
            self._wait(rest)
        worker.start(job, now)
        return job, worker

    def finish(
        self, job: Job, worker: Worker, now: float, timings: Timings, results: Any, nbytes: int
    ) -> None:
        """Record a job's results, which take `nbytes`."""
        worker.learn(job, seconds := worker.stop(job, now), timings)
        if job.superseded:
            return
        pending, growth = job.pending, max(nbytes - job.batch.nbytes, 0)
        pending.pieces.append((job.positions, results))
        pending.missing -= len(job.batch)
        pending.seconds += sum(timings) or seconds
        if not pending.error:
            pending.held_bytes += growth
            self._held_bytes += growth
        if not pending.missing and worker.samples > 1:
            latency = None if job.trial else now - pending.opened
            self.sizer.observe(pending.nbytes, worker.name, pending.seconds, latency)

    def join(self, processor: Processor) -> None:
        """Add a processor, unless the shares are fixed and leave nothing for it."""
        if self._by_affinity:
            self._owners.admit(processor.name, self.workers)
            self.workers.append(Worker(processor, self._policy.model()))

    def lose(self, job: Job, worker: Worker, now: float) -> None:
        """Remove a worker that is gone, and give its jobs to the others."""
        worker.stop(job, now)
        if worker in self.workers:
            self.workers.remove(worker)
        jobs = self._waiting if job.superseded else [job, *self._waiting]
        self._waiting = []
        for job in jobs:
            if job.owner in self.workers:
                self._wait(job)
            else:
                self._enqueue(job)

    def shrink(self, job: Job, worker: Worker, now: float) -> None:
        """Retry a job that ran out of memory: in halves, then alone, and then on another worker."""
        worker.stop(job, now)
        if len(job.batch) > 1:
            worker.max_bytes = min(worker.max_bytes, job.batch.nbytes / 2)
            for half in job.halves():
                self._enqueue(half)
            return
        if job.alone_on is worker:
            job.excluded |= {worker}
        self._low_on_memory.add(worker)
        worker.depth = worker.slots = 1
        self._enqueue(job)

    def fail(self, pending: PendingBatch, error: BaseException) -> None:
        """End the run at this batch. Those before it are still finished."""
        pending.error = pending.error or error
        self._waiting = [job for job in self._waiting if job.pending.rank < pending.rank]
        self.ending = True

    def unschedulable(self) -> Job | None:
        """The first job that no worker is left to take."""
        return next((job for job in self._waiting if job.excluded.issuperset(self.workers)), None)

    def deliverable(self) -> list[PendingBatch]:
        """The finished batches whose turn has come. Each counts as held until it is `taken`."""
        ready = []
        while self._pending and (self._pending[0].error or not self._pending[0].missing):
            ready.append(self._pending.popleft())
        self._untaken += len(ready)
        return ready

    def taken(self, pending: PendingBatch) -> None:
        self._untaken -= 1
        self._held_bytes -= pending.held_bytes

    def clear(self) -> None:
        self._waiting.clear()
        self._pending.clear()
        self.ending = True

    def _enqueue(self, job: Job) -> None:
        """Divide a job among the remote workers that own its parts, if there are any."""
        job.trial = False
        if job.owner not in self.workers or job.owner in job.excluded:
            job.owner = None
        remote = [s for s in self.workers if s not in self._locals and s not in job.excluded]
        if job.owner or not (remote and self._by_affinity and job.batch.portable):
            self._wait(job)
            return
        owned: dict[Worker, list[int]] = {}
        for index, part in enumerate(job.batch.columns[0].values):
            owned.setdefault(self._owners.assign(part.label, remote), []).append(index)
        for owner, indices in owned.items():
            self._wait(job.part(indices, owner))

    def _wait(self, job: Job) -> None:
        bisect.insort(self._waiting, job, key=lambda job: (job.pending.rank, job.positions[0]))
