"""The scheduling policies, which say which of the waiting jobs start now, and where."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from gds_store.flow.offload.cost_models import CostModel, LinearModel, RateModel
from gds_store.flow.offload.jobs import USEFUL_RATIO, Job, PendingBatch, Worker
from gds_store.flow.schedule import Feedback, Predictive, Static, WorkStealing

Schedule: TypeAlias = Static | WorkStealing | Predictive | Feedback
# Each must be started before the next is drawn.
Starts: TypeAlias = Iterator[tuple[Job, Worker]]

# A job leaves its owner only to gain this many times its own length.
_AFFINITY = 5
# Hashing alone gives runs of parts to one node, which a bounded queue makes the others wait for.
_MAX_LEAD = 3
# A trial is overdue once an idle processor could have done it so many times.
_OVERDUE = 4


def owner_of(label: str, names: Sequence[str]) -> int:
    """By rendezvous hashing: when a name comes or goes, only its own labels move."""
    keys = (f"{name}\0{label}".encode(errors="backslashreplace") for name in names)
    scores = [hashlib.blake2b(key, digest_size=8).digest() for key in keys]
    return scores.index(max(scores))


class Owners:
    """The assignment of stored arrays to nodes, so that each node's cache sees the same ones again.

    An array goes to its label's owner, among the nodes that are not `_MAX_LEAD` ahead of any other.

    Timing plays no role, so the same parts in the same order get the same owners in every run.
    """

    def __init__(self) -> None:
        self._given: Counter[str] = Counter()

    def admit(self, name: str, others: Sequence[Worker]) -> None:
        """Add a node, level with the others: it would otherwise get every array to catch up."""
        self._given[name] = max((self._given[worker.name] for worker in others), default=0)

    def assign(self, label: str, workers: Sequence[Worker]) -> Worker:
        limit = min(self._given[worker.name] for worker in workers) + _MAX_LEAD
        behind = [worker for worker in workers if self._given[worker.name] < limit]
        owner = behind[owner_of(label, [worker.name for worker in behind])]
        self._given[owner.name] += 1
        return owner


class StaticPolicy:
    """The policy of `Static`: each job goes to the worker that is furthest behind its share."""

    model: Callable[[], CostModel] = RateModel

    def __init__(self, shares: Mapping[str, float]) -> None:
        self._shares = shares
        self._given = dict.fromkeys(shares, 0)

    def starts(
        self, waiting: Sequence[Job], workers: Sequence[Worker], now: float, ending: bool
    ) -> Starts:
        for job in waiting:
            if job.owner is None:
                job.owner = self._assign(len(job.batch), _allowed(job, workers))
            if job.owner.has_room:
                yield job, job.owner

    def _assign(self, items: int, workers: Sequence[Worker]) -> Worker:
        def lead(worker: Worker) -> tuple[float, float]:
            given, share = self._given[worker.name] + items / 2, self._shares[worker.name]
            return given / share if share else math.inf, given

        worker = min(workers, key=lead)
        self._given[worker.name] += items
        return worker

    def could_use(self, worker: Worker, job: Job, workers: Sequence[Worker]) -> bool:
        """Whether a worker with room might get one of the jobs that follow this one."""
        return self._shares[worker.name] > 0


class DynamicPolicy:
    """A policy that measures: workers of unknown speed get trials, and a `rule` places the rest."""

    def __init__(
        self,
        rule: Callable[[Sequence[Job], Sequence[Worker], float], Starts],
        model: Callable[[], CostModel],
    ) -> None:
        self._rule = rule
        self.model = model

    def starts(
        self, waiting: Sequence[Job], workers: Sequence[Worker], now: float, ending: bool
    ) -> Starts:
        if len(workers) == 1:
            yield from ((job, workers[0]) for job in waiting if workers[0].has_room)
            return
        jobs, known = list(waiting), [worker for worker in workers if worker.samples]
        for worker in workers:
            if not worker.running and (job := _trial(worker, jobs, known, now, ending)):
                jobs.remove(job)
                job.trial = True
                yield job, worker
        if any(worker.has_room for worker in known):
            ready = [job for job in jobs if job.owner in (None, *known) and _allowed(job, known)]
            yield from self._rule(ready, known, now)

    def could_use(self, worker: Worker, job: Job, workers: Sequence[Worker]) -> bool:
        if not worker.samples:
            return not worker.running
        best = min(other.cost(job) for other in _allowed(job, workers) if other.samples)
        return worker.cost(job) <= USEFUL_RATIO * best


def _trial(
    worker: Worker, jobs: Sequence[Job], known: Sequence[Worker], now: float, ending: bool
) -> Job | None:
    # The later the job, the less it holds up if the worker is slow.
    for job in reversed(jobs) if known else jobs:
        if worker in job.excluded or job.owner not in (None, worker):
            continue
        costs = [other.cost(job) for other in _allowed(job, known)]
        if not costs or (job.owner is worker and not worker.samples):
            return job
        if not ending:
            return job if worker.needs_trial(job, now, min(costs)) else None
    return None


def overdue_trial(
    pending: PendingBatch, workers: Sequence[Worker], now: float
) -> tuple[Job, Worker] | None:
    """A trial of the CPU for which a batch waits, and an idle worker that could have done it."""
    running = (job for worker in workers if worker.memory == "cpu" for job in worker.running)
    for job in running:
        if job.trial and job.pending is pending and not job.superseded:
            for idle in (s for s in _allowed(job, workers) if s.samples and not s.running):
                if now - job.started > _OVERDUE * idle.cost(job):
                    return job, idle
    return None


def earliest_finish(waiting: Sequence[Job], workers: Sequence[Worker], now: float) -> Starts:
    """Plan every job where it would finish first, and start those for which there is room.

    So a slow worker gets a job from far down the queue, and finishes it when its turn comes.
    """
    ends = {worker: worker.backlog(now) for worker in workers}
    for job in waiting:
        best = min(_allowed(job, workers), key=lambda s: ends[s] + _cost_with_affinity(s, job))
        ends[best] += best.cost(job)
        if best.has_room:
            yield job, best
            if not any(worker.has_room for worker in workers):
                return


def stealing(waiting: Sequence[Job], workers: Sequence[Worker], now: float) -> Starts:
    """Workers work from the head of their own queues, and then steal from the tail of others'."""
    queues: dict[Worker, list[Job]] = {worker: [] for worker in workers}
    for job in waiting:
        home = min(_allowed(job, workers), key=lambda worker: _cost_with_affinity(worker, job))
        if home.has_room:
            yield job, home
        else:
            queues[home].append(job)
    ends = {s: s.backlog(now) + sum(map(s.cost, queue)) for s, queue in queues.items()}
    for thief in sorted(workers, key=ends.__getitem__):
        while thief.has_room:
            victims = [
                s for s, queue in queues.items() if queue and thief not in queue[-1].excluded
            ]
            if not victims:
                break
            victim = max(victims, key=ends.__getitem__)
            if ends[thief] + _cost_with_affinity(thief, job := queues[victim][-1]) > ends[victim]:
                break
            ends[victim] -= victim.cost(queues[victim].pop())
            ends[thief] += thief.cost(job)
            yield job, thief


def policy_for(schedule: Schedule, names: Sequence[str]) -> StaticPolicy | DynamicPolicy:
    if isinstance(schedule, Static):
        return StaticPolicy(shares_by_name(schedule, names))
    if isinstance(schedule, WorkStealing):
        return DynamicPolicy(stealing, RateModel)
    return DynamicPolicy(
        earliest_finish, LinearModel if isinstance(schedule, Predictive) else RateModel
    )


def shares_by_name(schedule: Static, names: Sequence[str]) -> dict[str, float]:
    """Raises `ValueError` if the shares do not fit the processors. "cuda" is the first GPU."""
    shares, listed = schedule.shares, ", ".join(names)
    if not isinstance(shares, Mapping):
        if len(shares) != len(names):
            raise ValueError(f"Static has {len(shares)} shares, but the processors are {listed}")
        return dict(zip(names, shares, strict=True))
    first_gpu = next((name for name in names if name.startswith("cuda:")), "cuda")
    found = dict.fromkeys(names, 0.0)
    for given, share in shares.items():
        if (name := first_gpu if given == "cuda" else given) not in found:
            raise ValueError(f"Static has a share for {given!r}, but the processors are {listed}")
        found[name] += share
    return found


def _allowed(job: Job, workers: Sequence[Worker]) -> Sequence[Worker]:
    return [s for s in workers if s not in job.excluded] if job.excluded else workers


def _cost_with_affinity(worker: Worker, job: Job) -> float:
    return worker.cost(job) * (1 if job.owner in (None, worker) else 1 + _AFFINITY)
