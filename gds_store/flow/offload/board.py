"""Every batch of a run, from its making to its delivery. It has no threads and no clock."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Sequence
from typing import Any

from gds_store.flow.offload import placing, sizing
from gds_store.flow.offload.batch import REMOTE, Batch
from gds_store.flow.offload.processor import Processor, Timings
from gds_store.flow.offload.stations import Job, Station, Ticket
from gds_store.flow.schedule import Static
from gds_store.runtime import workers

# How many jobs may wait, so that a slow processor can be given one that is not needed soon.
_LOOKAHEAD = 32
# How many more tickets may finish, out of order, while the first is not done.
_OVERTAKERS = 64


class Board:
    """Decides when another batch is wanted, where each runs, and which may be handed on.

    Args:
        queue_bytes: The most that it holds, beyond what the processors need in flight.
        spare_locals: Keep from this machine whatever another can read for itself.

    Attributes:
        stations: Those that are not lost.
        ending: No more batches will come.
    """

    def __init__(
        self,
        processors: Sequence[Processor],
        batching: sizing.Batching,
        schedule: placing.Schedule,
        queue_bytes: int,
        *,
        spare_locals: bool = False,
    ) -> None:
        self._scheduler = placing.scheduler(schedule, [p.name for p in processors])
        self.stations = [Station(processor, self._scheduler.model()) for processor in processors]
        self.sizer = sizing.sizer(batching, queue_bytes)
        self.ending = False
        self._by_affinity = not isinstance(schedule, Static)
        self._owners = placing.Owners()
        self._locals = frozenset(s for s in self.stations if s.memory != REMOTE)
        self._spare_locals = spare_locals and self._by_affinity
        self._queue_bytes = queue_bytes
        self._readers = workers.io_depth()
        self._cramped: set[Station] = set()
        self._waiting: list[Job] = []
        self._tickets: deque[Ticket] = deque()
        self._issued = self._untaken = self._held_bytes = self._last_bytes = 0

    @property
    def is_empty(self) -> bool:
        return not self._tickets

    def wants_more(self) -> bool:
        """Whether to make another batch. A short queue keeps the latency low."""
        if self.ending:
            return False
        held = len(self._tickets) + self._untaken
        if held > sum(station.depth for station in self.stations):
            slots = sum(station.slots for station in self.stations)
            # Results pile up behind a slow batch, but need not for a slow consumer.
            if held > slots + (0 if self._untaken else _OVERTAKERS):
                return False
            if self._held_bytes + self._last_bytes > self._queue_bytes:
                return False
        if not self._waiting:
            return True
        job = self._waiting[-1]
        return len(self._waiting) < _LOOKAHEAD + 2 * len(self.stations) and any(
            s.has_room and s not in job.barred and self._scheduler.could_use(s, job, self.stations)
            for s in self.stations
        )

    def add(self, ticket: Ticket, batch: Batch) -> None:
        ticket.rank, self._issued = self._issued, self._issued + 1
        self._tickets.append(ticket)
        self._held_bytes += ticket.held_bytes
        self._last_bytes = ticket.held_bytes
        if batch.in_storage:
            # Storage is slow to answer, so more batches are being read than computed.
            fitting = min(self._readers, self._queue_bytes // ticket.held_bytes)
            for station in self._locals - self._cramped:
                station.slots = max(station.depth, fitting)
        spared = self._spare_locals and batch.portable and not self._locals >= {*self.stations}
        barred = self._locals if spared else frozenset()
        self._enqueue(Job(ticket, range(len(batch)), batch, barred=barred))

    def place(self, now: float) -> list[tuple[Job, Station]]:
        """The jobs that are to be started now."""
        started = []
        if self._waiting and any(station.has_room for station in self.stations):
            waiting = list(self._waiting)
            for job, station in self._scheduler.starts(waiting, self.stations, now, self.ending):
                self._waiting.remove(job)
                started.append(self._start(job, station, now))
        # At the end nothing is gained, as a run waits for every function that is under way.
        if self._tickets and not self.ending and len(self.stations) > 1:
            started += self._overtake(self._tickets[0], now)
        return started

    def _overtake(self, ticket: Ticket, now: float) -> list[tuple[Job, Station]]:
        """The CPU may be a thousand times slower than a GPU, which must not wait to find out."""
        if not (overdue := placing.overdue_trial(ticket, self.stations, now)):
            return []
        trial, idle = overdue
        trial.overtaken = True
        return [self._start(Job(ticket, trial.positions, trial.batch), idle, now)]

    def _start(self, job: Job, station: Station, now: float) -> tuple[Job, Station]:
        while job.batch.nbytes > station.max_bytes and len(job.batch) > 1:
            job, rest = job.halves()
            self._wait(rest)
        station.start(job, now)
        return job, station

    def finish(
        self, job: Job, station: Station, now: float, timings: Timings, results: Any, nbytes: int
    ) -> None:
        """A job has its results, of so many bytes."""
        station.learn(job, seconds := station.stop(job, now), timings)
        if job.overtaken:
            return
        ticket, growth = job.ticket, max(nbytes - job.batch.nbytes, 0)
        ticket.pieces.append((job.positions, results))
        ticket.missing -= len(job.batch)
        ticket.seconds += sum(timings) or seconds
        if not ticket.error:
            ticket.held_bytes += growth
            self._held_bytes += growth
        if not ticket.missing and station.samples > 1:
            latency = None if job.trial else now - ticket.opened
            self.sizer.observe(ticket.nbytes, station.name, ticket.seconds, latency)

    def join(self, processor: Processor) -> None:
        """Fixed shares leave nothing for a newcomer."""
        if self._by_affinity:
            self._owners.admit(processor.name, self.stations)
            self.stations.append(Station(processor, self._scheduler.model()))

    def lose(self, job: Job, station: Station, now: float) -> None:
        """A station is gone. Its work goes to the others."""
        station.stop(job, now)
        if station in self.stations:
            self.stations.remove(station)
        jobs, self._waiting = [*[job] * (not job.overtaken), *self._waiting], []
        for job in jobs:
            if job.owner in self.stations:
                self._wait(job)
            else:
                self._enqueue(job)

    def shrink(self, job: Job, station: Station, now: float) -> None:
        """A station had no memory for a job. Try it smaller, then alone, and then elsewhere."""
        station.stop(job, now)
        if len(job.batch) > 1:
            station.max_bytes = min(station.max_bytes, job.batch.nbytes / 2)
            for half in job.halves():
                self._enqueue(half)
            return
        if job.alone_on is station:
            job.barred |= {station}
        self._cramped.add(station)
        station.depth = station.slots = 1
        self._enqueue(job)

    def fail(self, ticket: Ticket, error: BaseException) -> None:
        """End the run at a ticket. Those before it are still finished."""
        ticket.error = ticket.error or error
        self._waiting = [job for job in self._waiting if job.ticket.rank < ticket.rank]
        self.ending = True

    def stranded(self) -> Job | None:
        """The first job that no station is left to take."""
        return next((job for job in self._waiting if job.barred.issuperset(self.stations)), None)

    def deliverable(self) -> list[Ticket]:
        """The tickets whose turn has come. Each counts as held until it is `taken`."""
        tickets = []
        while self._tickets and (self._tickets[0].error or not self._tickets[0].missing):
            tickets.append(self._tickets.popleft())
        self._untaken += len(tickets)
        return tickets

    def taken(self, ticket: Ticket) -> None:
        self._untaken -= 1
        self._held_bytes -= ticket.held_bytes

    def clear(self) -> None:
        self._waiting.clear()
        self._tickets.clear()
        self.ending = True

    def _enqueue(self, job: Job) -> None:
        """Divide a job among the remote stations that own its parts, if there are any."""
        job.trial = False
        if job.owner not in self.stations or job.owner in job.barred:
            job.owner = None
        remote = [s for s in self.stations if s not in self._locals and s not in job.barred]
        if job.owner or not (remote and self._by_affinity and job.batch.portable):
            self._wait(job)
            return
        owned: dict[Station, list[int]] = {}
        for index, part in enumerate(job.batch.columns[0].values):
            owned.setdefault(self._owners.assign(part.label, remote), []).append(index)
        for owner, indices in owned.items():
            self._wait(job.part(indices, owner))

    def _wait(self, job: Job) -> None:
        bisect.insort(self._waiting, job, key=lambda job: (job.ticket.rank, job.positions[0]))
