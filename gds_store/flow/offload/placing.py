"""The schedulers: which of the waiting jobs start now, and where."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from gds_store.flow.offload.costs import Model, Rate, Stages
from gds_store.flow.offload.stations import USEFUL_RATIO, Job, Station, Ticket
from gds_store.flow.schedule import Feedback, Predictive, Static, WorkStealing

Schedule: TypeAlias = Static | WorkStealing | Predictive | Feedback
# Each must be started before the next is drawn.
Starts: TypeAlias = Iterator[tuple[Job, Station]]

# A job leaves its owner only to gain this many times its own length.
_LOYALTY = 5
# Hashing alone gives runs of parts to one node, which a bounded queue makes the others wait for.
_LEAD = 3
# A trial is overdue once an idle processor could have done it so many times.
_OVERDUE = 4


def owner_of(label: str, names: Sequence[str]) -> int:
    """By rendezvous hashing: when a name comes or goes, only its own labels move."""
    keys = (f"{name}\0{label}".encode(errors="backslashreplace") for name in names)
    scores = [hashlib.blake2b(key, digest_size=8).digest() for key in keys]
    return scores.index(max(scores))


class Owners:
    """Gives each part to its label's owner, among those not `_LEAD` parts ahead of any other.

    Timing plays no role, so the same parts in the same order get the same owners in every run.
    """

    def __init__(self) -> None:
        self._given: Counter[str] = Counter()

    def admit(self, name: str, others: Sequence[Station]) -> None:
        """It starts level with the others, as it would otherwise get every part to catch up."""
        self._given[name] = max((self._given[station.name] for station in others), default=0)

    def assign(self, label: str, stations: Sequence[Station]) -> Station:
        limit = min(self._given[station.name] for station in stations) + _LEAD
        behind = [station for station in stations if self._given[station.name] < limit]
        owner = behind[owner_of(label, [station.name for station in behind])]
        self._given[owner.name] += 1
        return owner


class Split:
    """`Static`: each job goes to the station that is furthest behind its share."""

    model: Callable[[], Model] = Rate

    def __init__(self, shares: Mapping[str, float]) -> None:
        self._shares = shares
        self._given = dict.fromkeys(shares, 0)

    def starts(
        self, waiting: Sequence[Job], stations: Sequence[Station], now: float, ending: bool
    ) -> Starts:
        for job in waiting:
            if job.owner is None:
                job.owner = self._assign(len(job.batch), _allowed(job, stations))
            if job.owner.has_room:
                yield job, job.owner

    def _assign(self, items: int, stations: Sequence[Station]) -> Station:
        def lead(station: Station) -> tuple[float, float]:
            given, share = self._given[station.name] + items / 2, self._shares[station.name]
            return given / share if share else math.inf, given

        station = min(stations, key=lead)
        self._given[station.name] += items
        return station

    def could_use(self, station: Station, job: Job, stations: Sequence[Station]) -> bool:
        """Whether a station with room might get one of the jobs that follow this one."""
        return self._shares[station.name] > 0


class Dynamic:
    """Gives trials to the stations of which too little is known, and the rest by a `rule`."""

    def __init__(
        self,
        rule: Callable[[Sequence[Job], Sequence[Station], float], Starts],
        model: Callable[[], Model],
    ) -> None:
        self._rule = rule
        self.model = model

    def starts(
        self, waiting: Sequence[Job], stations: Sequence[Station], now: float, ending: bool
    ) -> Starts:
        if len(stations) == 1:
            yield from ((job, stations[0]) for job in waiting if stations[0].has_room)
            return
        jobs, known = list(waiting), [station for station in stations if station.samples]
        for station in stations:
            if not station.running and (job := _trial(station, jobs, known, now, ending)):
                jobs.remove(job)
                job.trial = True
                yield job, station
        if any(station.has_room for station in known):
            ready = [job for job in jobs if job.owner in (None, *known) and _allowed(job, known)]
            yield from self._rule(ready, known, now)

    def could_use(self, station: Station, job: Job, stations: Sequence[Station]) -> bool:
        if not station.samples:
            return not station.running
        best = min(other.cost(job) for other in _allowed(job, stations) if other.samples)
        return station.cost(job) <= USEFUL_RATIO * best


def _trial(
    station: Station, jobs: Sequence[Job], known: Sequence[Station], now: float, ending: bool
) -> Job | None:
    # The later the job, the less it holds up if the station is slow.
    for job in reversed(jobs) if known else jobs:
        if station in job.barred or job.owner not in (None, station):
            continue
        costs = [other.cost(job) for other in _allowed(job, known)]
        if not costs or (job.owner is station and not station.samples):
            return job
        if not ending:
            return job if station.needs_trial(job, now, min(costs)) else None
    return None


def overdue_trial(
    ticket: Ticket, stations: Sequence[Station], now: float
) -> tuple[Job, Station] | None:
    """A trial of the CPU for which a ticket waits, and an idle station that could have done it."""
    running = (job for station in stations if station.memory == "cpu" for job in station.running)
    for job in running:
        if job.trial and job.ticket is ticket and not job.overtaken:
            for idle in (s for s in _allowed(job, stations) if s.samples and not s.running):
                if now - job.started > _OVERDUE * idle.cost(job):
                    return job, idle
    return None


def earliest_finish(waiting: Sequence[Job], stations: Sequence[Station], now: float) -> Starts:
    """Plan every job where it would finish first, and start those for which there is room.

    So a slow station gets a job from far down the queue, and finishes it when its turn comes.
    """
    ends = {station: station.backlog(now) for station in stations}
    for job in waiting:
        best = min(_allowed(job, stations), key=lambda s: ends[s] + _reluctant_cost(s, job))
        ends[best] += best.cost(job)
        if best.has_room:
            yield job, best
            if not any(station.has_room for station in stations):
                return


def stealing(waiting: Sequence[Job], stations: Sequence[Station], now: float) -> Starts:
    """Stations work from the head of their own queues, and then steal from the tail of others'."""
    queues: dict[Station, list[Job]] = {station: [] for station in stations}
    for job in waiting:
        home = min(_allowed(job, stations), key=lambda station: _reluctant_cost(station, job))
        if home.has_room:
            yield job, home
        else:
            queues[home].append(job)
    ends = {s: s.backlog(now) + sum(map(s.cost, queue)) for s, queue in queues.items()}
    for thief in sorted(stations, key=ends.__getitem__):
        while thief.has_room:
            victims = [s for s, queue in queues.items() if queue and thief not in queue[-1].barred]
            if not victims:
                break
            victim = max(victims, key=ends.__getitem__)
            if ends[thief] + _reluctant_cost(thief, job := queues[victim][-1]) > ends[victim]:
                break
            ends[victim] -= victim.cost(queues[victim].pop())
            ends[thief] += thief.cost(job)
            yield job, thief


def scheduler(schedule: Schedule, names: Sequence[str]) -> Split | Dynamic:
    if isinstance(schedule, Static):
        return Split(shares_by_name(schedule, names))
    if isinstance(schedule, WorkStealing):
        return Dynamic(stealing, Rate)
    return Dynamic(earliest_finish, Stages if isinstance(schedule, Predictive) else Rate)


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


def _allowed(job: Job, stations: Sequence[Station]) -> Sequence[Station]:
    return [s for s in stations if s not in job.barred] if job.barred else stations


def _reluctant_cost(station: Station, job: Job) -> float:
    return station.cost(job) * (1 if job.owner in (None, station) else 1 + _LOYALTY)
