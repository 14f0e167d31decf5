"""What makes the benchmark's figures true: its checks, its page cache and its sharing of time."""

import os
from contextlib import closing, contextmanager
from itertools import pairwise

import numpy as np
import pytest

from gds_store import GdsUnavailable, StoreError, core
from gds_store.cli.bench import schedule
from gds_store.cli.bench.buffers import GpuBuffers, HostBuffers
from gds_store.cli.bench.cases import LOCAL_WORKS, Case, Work, plan_cases
from gds_store.cli.bench.contenders import Plain, Route
from gds_store.cli.bench.report import summarise
from gds_store.cli.bench.rounds import Rounds, WrongBytes, spread
from gds_store.cli.bench.scratch import ScratchFile, StaysCached
from gds_store.cli.bench.timing import Figure, Sample, take_turns
from gds_store.cli.sizes import GIB, KIB, MIB
from gds_store.memory import cuda


@pytest.fixture
def scratch(tmp_path):
    return ScratchFile(tmp_path, MIB, seconds=float("inf"))


@pytest.fixture
def rounds(scratch):
    with closing(Rounds(scratch)) as rounds:
        yield rounds


@pytest.fixture(params=["host", "bounce"])
def route(request, scratch):
    if request.param == "host":
        return Route("host", scratch.path.parent, HostBuffers(scratch.data))
    if not isinstance(found := cuda.probe(), cuda.Cuda):
        pytest.skip(found.cause)
    return Route("bounce", scratch.path.parent, GpuBuffers(scratch.data, found.cupy))


def test_every_word_of_the_file_differs(scratch):
    words = np.fromfile(scratch.path, np.uint64)
    assert len(np.unique(words[words != 0])) == MIB // 8


def test_slow_disk_gets_a_small_file(tmp_path):
    scratch = ScratchFile(tmp_path, GIB, seconds=0)
    assert scratch.path.stat().st_size == len(scratch.data) < MIB


def test_read_cannot_pass_on_what_the_last_one_left(rounds, route):
    whole_file, read = Case(Work.CACHED, MIB), route.read
    assert len(rounds.run(route, whole_file, 1).latencies) == 1
    route.read = lambda path, offset, out: (read(path, offset, out[:-1]), out)[1]
    with pytest.raises(WrongBytes):
        rounds.run(route, whole_file, 1)


def test_read_from_another_offset_fails(rounds, route):
    read = route.read
    route.read = lambda path, offset, out: read(path, offset ^ 4096, out)
    with pytest.raises(WrongBytes):
        rounds.run(route, Case(Work.CACHED, 4 * KIB, threads=4), 8)


@pytest.mark.parametrize("spoil", [lambda d: d[:-8], lambda d: [d, d], lambda d: [d[8:], d[:8]]])
def test_wrong_write_fails(rounds, route, scratch, spoil):
    case, write = Case(Work.WRITE, 4 * KIB, threads=4), route.write
    assert len(rounds.run(route, case, 8).latencies) == 8
    route.write = lambda path, data: write(path, spoil(data))
    with pytest.raises(WrongBytes):
        rounds.run(route, case, 8)
    assert os.listdir(scratch.path.parent) == [scratch.path.name]


def test_transfer_by_another_route_fails(rounds, scratch):
    impostor = Route("bounce", scratch.path.parent, HostBuffers(scratch.data))
    with pytest.raises(StoreError, match="took the host route"):
        rounds.run(impostor, Case(Work.CACHED, 4 * KIB), 1)


def test_each_sample_is_as_cold_or_cached_as_claimed(rounds, scratch):
    try:
        scratch.evict([0], MIB)
    except StaysCached as refusal:
        pytest.skip(str(refusal))
    plain, seen = Plain(HostBuffers(scratch.data)), []
    read = plain.read
    with closing(core.File(str(scratch.path))) as cache:
        plain.read = lambda path, at, out: (seen.append(cache.holds(at)), read(path, at, out))[1]
        for work in (Work.CACHED, Work.COLD, Work.COLD):
            rounds.run(plain, Case(work, 4 * KIB), 32)
    assert seen == [True] * 32 + [False] * 64


def test_no_read_begins_once_the_kernel_is_over(scratch):
    class ShortKernel:
        @contextmanager
        def running(self):
            yield iter([True, True, False]).__next__

    with closing(Rounds(scratch, ShortKernel())) as rounds:
        timing = rounds.run(Plain(HostBuffers(scratch.data)), Case(Work.BESIDE_KERNEL, 4 * KIB), 9)
    assert len(timing.latencies) == 2


@pytest.mark.parametrize(("count", "nbytes"), [(1, MIB), (3, 64 * KIB), (256, 4 * KIB)])
def test_ranges_descend_and_do_not_overlap(count, nbytes):
    offsets = spread(count, nbytes, MIB)
    assert len(offsets) == count
    assert all(0 <= low <= high - nbytes for high, low in pairwise([MIB, *offsets]))


@pytest.mark.parametrize(("samples", "p99_seconds"), [(99, None), (100, 0.5)])
def test_figures(samples, p99_seconds):
    result = summarise("x", Case(Work.COLD, 10**9, 2), [Sample([0.5], 0.25, 3)] * samples).as_json()
    names = ("samples", "gb_per_second", "p50_seconds", "p99_seconds", "cpu_seconds_per_gb")
    assert [result[name] for name in names] == [samples, 4, 0.5, p99_seconds, 3]


@pytest.mark.parametrize(("count", "figure"), [(5, (2, 0, 4)), (9, (4, 1, 7)), (25, (12, 7, 17))])
def test_the_range_of_a_median_narrows_with_its_samples(count, figure):
    assert Figure.of(reversed(range(count))) == figure


def test_each_turn_has_another_opener():
    order = []
    take_turns({name: lambda name=name: order.append(name) for name in "abc"}, range(3))
    assert "".join(order) == "abcbcacab"


@pytest.mark.parametrize("work", [Work.RANGES, Work.FILES])
def test_a_batch_in_the_wrong_order_fails(rounds, route, work):
    case, ranges, files = Case(work, 4 * KIB, batch=8), route.read_ranges, route.read_files
    try:
        assert len(rounds.run(route, case, 1).latencies) == 1
    except StaysCached as refusal:
        pytest.skip(str(refusal))
    route.read_ranges = lambda path, offsets, out: ranges(path, offsets[::-1], out)
    route.read_files = lambda paths: files(paths[::-1])
    with pytest.raises(WrongBytes):
        rounds.run(route, case, 1)


class MadeUpDisk:
    """Rounds that only move a clock of their own. cuFile refuses to write."""

    file_bytes = GIB

    def __init__(self, bytes_per_second):
        self.now = 0
        self._bytes_per_second = bytes_per_second

    def run(self, contender, case, count):
        if (contender.name, case.work) == ("cufile", Work.WRITE):
            raise GdsUnavailable("it will not write")
        latencies = [0.0002 + case.size_bytes * case.batch / self._bytes_per_second] * count
        self.now += sum(latencies)
        return Sample(latencies, sum(latencies), 1)


@pytest.mark.parametrize(("bytes_per_second", "is_cut"), [(2e9, False), (1e8, True), (1e6, True)])
def test_time_is_kept_and_what_is_cut_is_named(monkeypatch, tmp_path, bytes_per_second, is_cut):
    disk, cases = MadeUpDisk(bytes_per_second), plan_cases(LOCAL_WORKS, GIB, GIB)
    monkeypatch.setattr(schedule, "monotonic", lambda: disk.now)
    routes = [Route(name, tmp_path, HostBuffers(b"1")) for name in ("host", "cufile")]
    results, omissions = schedule.Schedule(disk, 45, lambda step: None).run(cases, routes)
    cut = {what for what, why in omissions if why == schedule.NO_TIME}
    assert disk.now <= 45
    assert bool(cut) == is_cut
    assert min(result.turns for result in results) >= 5
    assert {str(r.case) for r in results if r.contender == "host"} | cut >= set(map(str, cases))
    assert ("synced write, 4 KiB by cufile", "it will not write") in omissions
