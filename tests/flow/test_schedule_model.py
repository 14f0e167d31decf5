"""The schedulers and `Adaptive` in virtual time, on modelled processors of known speed."""

import heapq
import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from gds_store.flow.batching import Adaptive, Fixed, Single
from gds_store.flow.contract import QUEUE_BYTES
from gds_store.flow.offload.batch import REMOTE, STORAGE, Batch, Column
from gds_store.flow.offload.jobs import PendingBatch
from gds_store.flow.offload.policies import Owners, owner_of
from gds_store.flow.offload.processor import Timings
from gds_store.flow.offload.scheduler import Scheduler
from gds_store.flow.schedule import Feedback, Predictive, Static, WorkStealing
from gds_store.memory.arrays import Layout

DYNAMIC = pytest.mark.parametrize(
    "schedule", [WorkStealing(), Predictive(), Feedback()], ids=lambda s: type(s).__name__
)
ITEM = Layout(np.dtype("u1"), (64,))


class CostModel:
    """Works on `width` batches at a time. `cost(items, now)` is the time for one."""

    def __init__(self, name, cost, *, width=1, memory=REMOTE, copy=0.0, warm_up=0.0):
        self.name, self.memory, self.depth = name, memory, width + 1
        self.cost = cost if callable(cost) else lambda items, now: items * cost
        self.free, self.copy, self.warm_up = [0.0] * width, copy, warm_up

    def run(self, batch, now):
        start = max(heapq.heappop(self.free), now)
        copying = self.copy * batch.moved_bytes(self.memory) / ITEM.nbytes
        timings = Timings(0.0, copying, self.cost(len(batch), start) + self.warm_up)
        self.warm_up = 0.0
        heapq.heappush(self.free, end := start + sum(timings))
        return end, timings


def simulate(models, count, schedule=None, batching=None, where=lambda n: "cpu", item=ITEM):
    """An instant source and consumer around a real `Scheduler`."""
    scheduler = Scheduler(models, batching or Single(), schedule or Feedback(), QUEUE_BYTES)
    now, made, events, order = 0.0, 0, [], itertools.count()
    run = SimpleNamespace(places={}, sizes=[], latencies=[], order=[])
    while True:
        for job, worker in scheduler.place(now):
            end, timings = worker.processor.run(job.batch, now)
            heapq.heappush(events, (end, next(order), job, worker, timings))
        for pending in scheduler.deliverable():
            run.order += pending.numbers
            scheduler.taken(pending)
        if scheduler.wants_more():
            numbers = range(made, min(made + scheduler.sizer.items(item.nbytes), count))
            values, memory = numbers, where(made)
            if memory == STORAGE:
                values = [SimpleNamespace(label=f"part {n}", portable=True) for n in numbers]
            batch = Batch([Column(values, item, memory)], "cpu" if memory == STORAGE else memory)
            scheduler.add(PendingBatch(batch, numbers, None, now, now), batch)
            run.sizes.append(len(batch))
            scheduler.ending = (made := numbers.stop) == count
        elif events:
            now, _, job, worker, timings = heapq.heappop(events)
            scheduler.finish(job, worker, now, timings, None, 0)
            run.latencies.append(now - job.pending.opened)
            numbers = map(job.pending.numbers.__getitem__, job.positions)
            run.places |= dict.fromkeys(numbers, worker.name)
        else:
            assert run.order == list(range(count))
            run.seconds, run.items = now, Counter(run.places.values())
            return run


@DYNAMIC
@pytest.mark.parametrize(
    "costs",
    [(1, 1), (1, 3), (3, 1), (10, 1), (1, 2, 4, 8), (1, 1, 1, 1), (1, 30), (100, 1)],
    ids=str,
)
def test_ends_near_the_best_split_and_the_best_single_processor(schedule, costs):
    run = simulate([CostModel(f"p{i}", cost) for i, cost in enumerate(costs)], 2000, schedule)
    assert run.seconds <= 1.1 * 2000 / sum(1 / cost for cost in costs)
    assert run.seconds <= 1.05 * 2000 * min(costs)


@DYNAMIC
@pytest.mark.parametrize(
    ("before", "after", "other"), [(1, 4, 1), (1, 4, 3), (3, 12, 1), (40, 1, 2)]
)
def test_follows_a_processor_that_changes_speed(schedule, before, after, other):
    turn = 2500 / (1 / before + 1 / other)
    changing = CostModel("a", lambda items, now: items * (before if now < turn else after))
    run = simulate([changing, CostModel("b", other)], 5000, schedule)
    best = turn + 2500 / (1 / after + 1 / other)
    # One that was too slow to use is noticed only at its next trial.
    assert run.seconds <= (1.1 if after > before else 1.25) * best


@DYNAMIC
def test_a_slow_first_batch_does_not_count_against_a_processor(schedule):
    run = simulate([CostModel("gpu", 1, warm_up=500), CostModel("cpu", 50)], 1000, schedule)
    assert run.seconds < 500 + 1.1 * 1000


@DYNAMIC
@pytest.mark.parametrize("count", [1100, 2500])
def test_a_hopeless_cpu_does_not_hold_up_the_gpu(schedule, count):
    models = [CostModel("gpu", 1, memory="cuda:0"), CostModel("cpu", 1000, memory="cpu")]
    assert simulate(models, count, schedule).seconds <= 1.01 * count


@DYNAMIC
def test_finds_that_a_processor_works_on_many_batches_at_once(schedule):
    run = simulate([CostModel("gpu", 1), CostModel("cpu", 8, width=8)], 2000, schedule)
    assert run.seconds <= 1.1 * 1000


@DYNAMIC
def test_bears_noise(schedule):
    noise = np.random.default_rng(0)
    models = [
        CostModel(f"p{c}", lambda n, now, c=c: c * noise.uniform(0.5, 1.5)) for c in (1, 2, 5)
    ]
    assert simulate(models, 2000, schedule).seconds <= 1.1 * 2000 / 1.7


def test_predictive_runs_a_batch_where_its_data_is():
    def run(schedule):
        models = [CostModel(name, 1, memory=name, copy=2) for name in ("cuda:0", "cuda:1")]
        places = np.random.default_rng(0).choice(["cuda:0", "cuda:1"], 1000).tolist()
        return simulate(models, 1000, schedule, where=places.__getitem__).seconds

    assert run(Predictive()) < 0.6 * run(Feedback())


def test_static_keeps_its_split_whatever_the_speeds():
    models = [CostModel("a", 5), CostModel("b", 1), CostModel("c", 1)]
    assert simulate(models, 400, Static({"a": 3, "b": 1})).items == {"a": 300, "b": 100}
    assert simulate(models, 400, Static([0, 0.5, 0.5]), Fixed(10)).items == {"b": 200, "c": 200}


@DYNAMIC
@pytest.mark.parametrize("batching", [Single(), Fixed(7), Adaptive(1000)], ids=repr)
def test_parts_go_to_the_same_nodes_in_every_run(schedule, batching):
    def run(seed):
        noise = np.random.default_rng(seed)
        models = [
            CostModel(f"node {i}", lambda n, now: n * noise.uniform(0.9, 1.1)) for i in range(4)
        ]
        return simulate(models, 400, schedule, batching, lambda n: STORAGE)

    first, second = run(0), run(1)
    assert len(first.places.items() & second.places.items()) >= 0.95 * 400
    assert first.seconds <= 400 / 3.4


@DYNAMIC
@pytest.mark.parametrize("nbytes", [64, 16 << 20])
def test_four_nodes_that_keep_their_parts_scale(schedule, nbytes):
    models, item = [CostModel(f"node {i}", 1) for i in range(4)], ITEM._replace(shape=(nbytes,))
    for model in models:
        model.depth = 4
    assert simulate(models, 160, schedule, where=lambda n: STORAGE, item=item).seconds <= 160 / 3.7


def test_most_parts_keep_their_owners_when_the_source_changes():
    def owners(numbers):
        assign, nodes = Owners().assign, [CostModel(name, 1) for name in "abcd"]
        return {(n, assign(f"part {n}", nodes).name) for n in numbers}

    assert len(owners(range(1000)) & owners(range(-1, 1000))) >= 0.8 * 1000
    assert len(owners(range(1000)) & owners(range(0, 1000, 2))) >= 0.7 * 500


@DYNAMIC
def test_affinity_gives_way_to_a_slow_node(schedule):
    models = [CostModel("a", 1), CostModel("b", 1), CostModel("slow", 20)]
    assert simulate(models, 1000, schedule, where=lambda n: STORAGE).seconds <= 1.1 * 500


def test_only_the_parts_of_a_lost_owner_move():
    names = ["a", "b", "c", "d"]
    owners = {str(n): owner_of(str(n), names) for n in range(1000)}
    assert min(Counter(owners.values()).values()) > 200
    assert all(owner_of(label, names[:3]) == at for label, at in owners.items() if at < 3)


CURVES = {
    "launch": lambda n, now: 1e-3 + n * 1e-5,
    "heavy launch": lambda n, now: 1e-2 + n * 1e-5,
    "no launch": lambda n, now: n * 1e-5,
    "cache": lambda n, now: 1e-4 + n * (1e-5 if n <= 256 else 3e-5),
}


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_adaptive_is_near_the_best_fixed_size_that_meets_its_target(curve):
    count, sizes = 500_000, [round(2 ** (n / 2)) for n in range(14, 27)]
    fixed = [simulate([CostModel("p", curve)], 20 * n, batching=Fixed(n)) for n in sizes]
    pace = min(run.seconds / len(run.order) for run in fixed if max(run.latencies) <= 0.1)
    run = simulate([CostModel("p", curve)], count, batching=Adaptive(0.1))
    assert run.seconds <= 1.1 * pace * count
    assert np.quantile(run.latencies, 0.9) <= 0.1


def test_adaptive_shrinks_when_the_kernel_slows():
    model = CostModel("p", lambda n, now: 1e-3 + n * (1e-5 if now < 1 else 1e-4))
    run = simulate([model], 130_000, batching=Adaptive(0.1))
    assert max(run.latencies[-30:]) <= 0.1
    assert np.median(run.sizes[-30:]) < max(run.sizes) / 5


def test_adaptive_still_batches_where_no_size_meets_its_target():
    run = simulate([CostModel("p", lambda n, now: 0.2 + n * 1e-4)], 100_000, batching=Adaptive(0.1))
    assert np.median(run.sizes[-20:]) > 500


@DYNAMIC
def test_adaptive_finds_a_gpu_that_wins_only_at_large_batches(schedule):
    gpu = CostModel("gpu", lambda n, now: 2e-3 + n * 1e-7)
    run = simulate([gpu, CostModel("cpu", 1e-5)], 1_000_000, schedule, Adaptive(0.1))
    assert run.items["gpu"] > 850_000
    assert run.seconds < 0.1 * 1_000_000 * 1e-5
