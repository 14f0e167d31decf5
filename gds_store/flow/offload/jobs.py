"""The scheduler's records of batches, jobs and workers. The time is always passed in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gds_store.flow.offload.batch import Batch
from gds_store.flow.offload.cost_models import CostModel, Load
from gds_store.flow.offload.processor import Processor, Timings

# The weight of the past in a model, at each batch and after a time without any.
_DECAY, _STALE_DECAY = 0.75, 0.1
# A processor that gets no work is tried again at this many times what the trial will take.
_STALE_AFTER = 50
_MUCH_LARGER = 4
# A processor that is slower than the best by more is of no use beside it.
USEFUL_RATIO = 16
_TICK_SECONDS = 1e-9
# What Python needs for an item that is waiting, besides its data.
_ITEM_OVERHEAD_BYTES = 128


class PendingBatch:
    """A batch of consecutive items, from its making until its results are taken.

    Attributes:
        numbers: Those of the source's items.
        spec: Whatever is needed to make items of the results.
        pieces: For each job that has ended, the positions of its items, and their results.
        seconds: How long they took, without waiting for a turn.
    """

    def __init__(
        self, batch: Batch, numbers: Sequence[int], spec: Any, opened: float, sealed: float
    ) -> None:
        self.numbers, self.spec = numbers, spec
        self.opened, self.sealed = opened, sealed
        self.nbytes = work_bytes(batch)
        self.held_bytes = batch.nbytes + _ITEM_OVERHEAD_BYTES * len(batch)
        self.rank = 0
        self.missing = len(batch)
        self.pieces: list[tuple[Sequence[int], Any]] = []
        self.seconds = 0.0
        self.error: BaseException | None = None


class Job:
    """The items of a pending batch that go to a processor together. Usually it is all of them.

    Attributes:
        owner: The worker that should have it.
        excluded: Those that must not.
        trial: It was given out to measure its processor.
        superseded: It still runs, but only to be timed. Another job has its items.
        alone_on: The worker that it last started on, if that had a single slot.
    """

    def __init__(
        self,
        pending: PendingBatch,
        positions: Sequence[int],
        batch: Batch,
        owner: Worker | None = None,
        excluded: frozenset[Worker] = frozenset(),
    ) -> None:
        self.pending, self.positions, self.batch = pending, positions, batch
        self.owner, self.excluded = owner, excluded
        self.trial = self.superseded = False
        self.started = 0.0
        self.alone_on: Worker | None = None
        self._loads: dict[str, Load] = {}

    def load(self, memory: str) -> Load:
        if memory not in self._loads:
            self._loads[memory] = Load(work_bytes(self.batch), self.batch.moved_bytes(memory))
        return self._loads[memory]

    def part(self, indices: Sequence[int], owner: Worker | None) -> Job:
        positions = [self.positions[index] for index in indices]
        return Job(self.pending, positions, self.batch.take(indices), owner, self.excluded)

    def halves(self) -> list[Job]:
        every, middle = range(len(self.batch)), len(self.batch) // 2
        return [self.part(half, self.owner) for half in (every[:middle], every[middle:])]


class Worker:
    """A processor, its jobs in flight, and what it has shown of its speed.

    The time of jobs that are in flight together is shared among them equally. So the sum is the
    time for which it was busy, whether it works on one at a time, on several, or as a pipeline.

    Attributes:
        depth: How many jobs it needs in flight.
        slots: How many it may have, which is more while they mostly wait for storage.
        max_bytes: A larger job is split first.
        samples: How many jobs it has finished.
    """

    def __init__(self, processor: Processor, model: CostModel) -> None:
        self.processor = processor
        self.name, self.memory = processor.name, processor.memory
        self.depth = self.slots = processor.depth
        self.max_bytes = math.inf
        self.samples = 0
        self.running: dict[Job, float] = {}  # and the clock when it started
        self._model = model
        self._clock = 0.0  # seconds of each job's share
        self._now = 0.0
        self._last_bytes = 0
        self._last_seconds = 0.0
        self._scales = False  # Its time has been seen to grow with the size.

    @property
    def has_room(self) -> bool:
        return len(self.running) < self.slots

    def cost(self, job: Job) -> float:
        """For how long the job would occupy it. It must have a sample."""
        return self._model.seconds(job.load(self.memory))

    def backlog(self, now: float) -> float:
        """When it will be done with what it has. It is taken to be as late again as it is now."""
        if not self.running:
            return 0.0
        clock = self._clock + (now - self._now) / len(self.running)
        return abs(sum(self.cost(job) - (clock - start) for job, start in self.running.items()))

    def needs_trial(self, job: Job, now: float, best_seconds: float) -> bool:
        """Whether too little is known to pass it over for a job that another does that quickly."""
        if self.running:
            return False
        if not self.samples or now - self._now > _STALE_AFTER * self.cost(job):
            return True
        # A first batch pays for a context and a compiler, and so says little, except on the CPU.
        hopeless = self.memory == "cpu" and self.cost(job) > USEFUL_RATIO * best_seconds
        if self.samples < 2 and not hopeless:
            return True
        # Its time may have been all launch, and then a larger batch would take no longer.
        larger = work_bytes(job.batch) >= _MUCH_LARGER * self._last_bytes
        return larger and not self._scales and self._last_seconds < _MUCH_LARGER * best_seconds

    def start(self, job: Job, now: float) -> None:
        self._advance(now)
        self.running[job], job.started = self._clock, now
        job.alone_on = self if self.slots == 1 else None

    def stop(self, job: Job, now: float) -> float:
        """Take a job off it, and say for how long it was occupied by it."""
        self._advance(now)
        return max(self._clock - self.running.pop(job), _TICK_SECONDS)

    def learn(self, job: Job, seconds: float, timings: Timings) -> None:
        load = job.load(self.memory)
        keep = 0.0 if self.samples < 2 else _STALE_DECAY if job.trial else _DECAY
        self._model.learn(load, seconds, timings, keep)
        if job.trial and self.samples > 1 and load.nbytes >= _MUCH_LARGER * self._last_bytes:
            self._scales = 2 * seconds / self._last_seconds > load.nbytes / self._last_bytes
        self._last_bytes, self._last_seconds = load.nbytes, seconds
        self.samples += 1

    def _advance(self, now: float) -> None:
        if self.running:
            self._clock += (now - self._now) / len(self.running)
        self._now = now


def work_bytes(batch: Batch) -> int:
    """The measure of a batch's work. Even an empty item is some."""
    return max(batch.nbytes, len(batch))
