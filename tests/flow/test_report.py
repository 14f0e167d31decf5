"""The report and the progress bar."""

import pickle
import time

import pytest

import gds_store as gs
from gds_store.flow.contract import StageReport
from gds_store.flow.report import Report, delays
from tests.support import MIB, watched


def report_of(flow):
    reports = []
    flow.collect(on_report=reports.append)
    (report,) = reports
    return report


def slow(item):
    time.sleep(0.03)
    return item


def test_it_counts_each_stage():
    report = report_of(gs.Flow.from_iter(range(20)).shard(0, 2).filter(bool).map(str).batch(4))
    assert [(stage.name, stage.items) for stage in report.stages] == [
        *(("from_iter", 10), ("filter(bool)", 9), ("map(str)", 9), ("batch(4)", 3), ("collect", 3))
    ]
    assert report.stages[3].batch_sizes == {4: 2, 1: 1}
    assert sum(stage.held_up for stage in report.stages) == pytest.approx(1)
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize("workers", [1, 2])
def test_a_slow_function_is_the_bottleneck(workers):
    report = report_of(gs.Flow.from_iter(range(8)).map(abs).map(slow, workers=workers).map(abs))
    assert "The bottleneck is map(slow), computing." in str(report)
    assert report.bottleneck.computing_seconds >= 0.24
    assert report.stages[3].waiting_seconds >= 0.24 / workers


def test_a_slow_iterable_is_the_bottleneck():
    report = report_of(gs.Flow.from_iter(map(slow, range(8))).map(abs, workers=2))
    assert "The bottleneck is from_iter, reading." in str(report)


def test_slow_storage_is_the_bottleneck_and_its_route_is_named(tmp_path):
    (tmp_path / "f").write_bytes(bytes(6 * MIB))
    transfers = []
    store = gs.Store(
        tmp_path, device="cpu", layers=watched(slow), threads=1, on_transfer=transfers.append
    )
    text = str(report_of(gs.Flow.from_chunks((store, "f"), chunk_bytes=MIB).map(len)))
    assert "The bottleneck is from_chunks, reading." in text
    assert f"from_chunks: 6,291,456 bytes by host ({transfers[0].reason})" in text
    assert len(transfers) == 6


def test_a_slow_loop_is_the_bottleneck_and_a_break_reports():
    reports = []
    for item in gs.Flow.from_iter(range(99)).map(abs).iterate(on_report=reports.append):
        if slow(item) == 5:
            break
    assert [(report.items, report.bottleneck.name) for report in reports] == [(6, "the loop")]


def test_a_failed_run_reports_too():
    reports = []
    with pytest.raises(gs.FlowError):
        gs.Flow.from_iter([2, 1, 0]).map(lambda n: 1 / n).collect(on_report=reports.append)
    assert [stage.items for stage in reports[0].stages] == [3, 2, 2]


@pytest.mark.parametrize(
    ("waits", "overlapped", "expected"),
    [
        ([6, 9, 10], False, [6, 3, 1]),
        ([6, 9, 10], True, [0, 9, 1]),  # The input had time to spare.
        ([8.5, 9, 10], True, [8.5, 0.5, 1]),
        ([8, 1, 10], True, [1, 0, 9]),  # The consumer hid nearly all of it.
    ],
)
def test_delays(waits, overlapped, expected):
    assert delays(waits, [False, overlapped, False]) == expected


def test_its_text():
    sizes, shares = {100: 2, 1000: 1}, {"cuda:0": 0.75, "cpu": 0.25}
    gpu = StageReport("map_gpu(f)", 1200, 0.25, 1.5, 0.0005, 0, sizes, shares, 0.002, 0.01, "", 0.9)
    source = StageReport("from_iter", 1200, held_up=0.1)
    assert str(Report(1200, 2, (source, gpu))).splitlines() == [
        "1,200 items in 2.00 s. The bottleneck is map_gpu(f), copying.",
        "stage       items   reading  copying  computing  waiting  held up",
        "from_iter   1,200         -        -          -        -      10%",
        "map_gpu(f)  1,200  250.0 ms   1.50 s     500 µs        -      90%",
        "map_gpu(f): batches of 100 to 1,000, mostly 1,000 (3 in all)",
        "map_gpu(f): 75% on cuda:0, 25% on cpu",
        "map_gpu(f): latency 2.0 ms (p50), 10.0 ms (p99)",
    ]


@pytest.mark.parametrize(("items", "shown"), [(range(30), "15/15"), (iter(range(30)), "15/?")])
def test_the_bar_follows_the_source_on_standard_error(capsys, items, shown):
    flow = gs.Flow.from_iter(items).shard(0, 2).map(abs).filter(lambda n: n < 3)
    assert flow.collect(progress=True) == [0, 2]
    out, err = capsys.readouterr()
    assert out == ""
    assert shown in err
