"""The verdict and the comparison, from made-up figures."""

import json
import os
from pathlib import Path

import pytest

from gds_store.cli.bench.cases import Case, Work
from gds_store.cli.bench.plot import draw
from gds_store.cli.bench.report import Report, Result
from gds_store.cli.bench.timing import Figure
from gds_store.cli.bench.verdict import verdict
from gds_store.cli.doctor import Proof
from gds_store.cli.sizes import KIB, MIB
from tests.support import optional

SIZES = (4 * KIB, MIB, 16 * MIB, 128 * MIB)
PROVED = Proof(True, "")


def about(value, spread=0.02):
    return Figure(value, value * (1 - spread), value * (1 + spread))


def report(dma=PROVED, link=25, spread=0.02, route="bounce", load=0, **speeds):
    results = [
        Result(
            name,
            Case(Work.COLD, size),
            *(5, 5, about(speed, spread), about(size / speed / 1e9)),
            about(0.01 if name == "cufile" else 0.2),
            route=route if name == "auto" else name,
        )
        for name, each in ({"host": [9] * 4} | speeds).items()
        for size, speed in zip(SIZES, each, strict=True)
    ]
    return Report({"GPU": "made up"}, {}, dma, results, [], link and about(link), load)


@pytest.mark.parametrize(
    ("figures", "sentences"),
    [
        (
            {"cufile": [0.02, 1, 6, 8], "bounce": [0.04, 1, 4, 4], "auto": [0.04, 1, 4, 4]},
            [
                "GDS wins on cold reads from 16 MiB on.",
                "2.00 times (1.92 to 2.08) the bandwidth",
                "0.010 CPU seconds per GB against 0.200",
                "4 KiB takes 205us against 102us",
                'in 2 of 4 cases. The worst is cold read, 128 MiB, where gds="require" is 2.0',
            ],
        ),
        (
            {"cufile": [4] * 4, "bounce": [4] * 4, "auto": [4] * 4},
            ["no clear lead", "chooses well"],
        ),
        ({"cufile": [4, 8, 4, 4], "bounce": [4] * 4}, ["of 1 MiB, but not on the largest"]),
        ({"cufile": [5] * 4, "bounce": [4] * 4, "spread": 0.3}, ["No verdict: the samples spread"]),
        (
            {"cufile": [8] * 4, "bounce": [4] * 4, "load": 0.5},
            ["No verdict: other processes took 50%"],
        ),
        ({"cufile": [8] * 4, "bounce": [4] * 4, "dma": Proof(None, "")}, ["could not be proved"]),
        ({"cufile": [8] * 4, "bounce": [6] * 4, "dma": Proof(False, "")}, ["not GDS", "most 1.50"]),
        (
            {"bounce": [6] * 4, "dma": None},
            ["storage gives 9.00", "at most 1.50 times", "1.2 cores"],
        ),
        ({"bounce": [6] * 4, "dma": None, "link": 7.5}, ["at most 1.25 times"]),
        ({"bounce": [6] * 4, "dma": None, "spread": 0.3}, ["No verdict: the samples spread"]),
        ({"dma": None, "link": None}, ["no GPU", "the storage would be the limit"]),
    ],
)
def test_verdict(figures, sentences):
    said = verdict(report(**figures))
    assert [sentence for sentence in sentences if sentence not in said] == [], said


def test_small_reads_alone_do_not_condemn_gds():
    whole = report(cufile=[1, 1, 8, 8], bounce=[4] * 4)
    small = whole._replace(results=[r for r in whole.results if r.case.size_bytes <= MIB])
    assert verdict(small).startswith("No verdict: GDS is for reads of 16 MiB")


@pytest.mark.parametrize("proved", [True, False])
def test_the_plot_says_gds_only_where_that_is_proved(tmp_path, proved):
    optional("matplotlib")
    found = report(Proof(proved, ""), plain=[1] * 4, bounce=[4] * 4, cufile=[4] * 4)
    machine = dict.fromkeys(["GPU", "CPU", "storage"], "")
    names = dict.fromkeys(["plain", "bounce", "cufile"], "")
    draw(found._replace(machine=machine, contenders=names), tmp_path / "plot.svg")
    assert ("gds_store with GDS" in (tmp_path / "plot.svg").read_text()) == proved


def test_a_terminal_that_knows_only_ascii(start, tmp_path):
    saved = report()._replace(machine={"path": "/données"})
    (tmp_path / "a").write_text(json.dumps(saved.as_json()))
    process = start("bench", "--compare", "a", "a", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    out, errors = process.communicate()
    assert (errors, b"~2%" in out, b"/donn\\xe9es" in out) == (b"", True, True)


def test_two_reports_side_by_side(cli):
    Path("a.json").write_text(json.dumps(report(bounce=[4, 4, 4, 4]).as_json()))
    later = report(bounce=[2, 4, 4, 8], cufile=[1] * 4)._replace(verdict="[b]Buy it.")
    Path("b.json").write_text(json.dumps(later.as_json()), "utf-16")  # as PowerShell saves it
    rows = json.loads(cli("bench", "--compare", "a.json", "b.json", "--json").out)["results"]
    changes = [(row["ratio"], row["change"]) for row in rows if row["a"]["contender"] == "bounce"]
    assert changes == [(0.5, "slower"), (1, "in spread"), (1, "in spread"), (2, "faster")]
    shown = " ".join(cli("bench", "--compare", "a.json", "b.json").out.decode().split())
    for words in ("128 MiB 4.00 ±2% 8.00 ±2% 2.00 faster", "only in B cufile", "[b]Buy it."):
        assert words in shown


def test_a_report_of_the_first_release_is_compared_and_its_keys_stay(cli):
    case = {"contender": "host", "work": "cold read", "size_bytes": 4096, "threads": 1}
    figures = {"samples": 1, "gb_per_second": 3, "p50_seconds": 1, "cpu_seconds_per_gb": 1}
    row = case | figures | {"p99_seconds": None}
    old = {"machine": {}, "contenders": {}, "dma": None, "results": [row], "not_run": []}
    new = report().as_json()
    assert (old.keys() <= new.keys(), row.keys() <= new["results"][0].keys()) == (True, True)
    for name, saved in {"old": old, "new": new}.items():
        Path(name).write_text(json.dumps(saved))
    assert b"3.00 no spread" in b" ".join(cli("bench", "--compare", "old", "new").out.split())
