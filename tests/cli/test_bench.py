"""The bench command from end to end, on whatever this machine has."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from gds_store import DeviceError
from gds_store.cli.bench import machine
from gds_store.cli.bench.contenders import Route
from gds_store.memory import cuda
from tests.support import optional

BRIEF = ("--max-size", "64K", "--seconds", "0.001")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr("gds_store.cli.bench.run.probe", lambda: DeviceError("no GPU today"))


def reasons(report):
    return {omission["what"]: omission["why"] for omission in report["not_run"]}


def test_every_route_is_measured_or_explained(cli):
    optional("matplotlib")
    Path("mine").write_bytes(b"mine")
    before = os.stat("mine")
    status, out, errors = cli("bench", "mine", "--json", "--plot", "plot.png", *BRIEF)
    report = json.loads(out)
    assert (status, bool(errors)) == (0, True)
    names = set(report["contenders"])
    on_gpu = {"bounce", "cufile", "auto", "kvikio"} if "bounce" in names else set()
    assert report["verdict"]
    assert min(result["turns"] for result in report["results"]) >= 5
    assert names == ({"plain", "host"} | on_gpu) - set(reasons(report))
    assert ("bounce" in names) == isinstance(cuda.probe(), cuda.Cuda)
    assert ("cufile" in names) == (report["dma"] is not None)
    for work in ("cached read", "cold read", "synced write", "cached read while a kernel runs"):
        measured = {r["contender"] for r in report["results"] if r["work"] == work}
        assert measured == names or any(what.startswith(work) for what in reasons(report))
    assert "--seconds" in reasons(report)["synced write, 64 KiB"]
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert (sorted(os.listdir()), os.stat("mine")) == (["mine", "plot.png"], before)


def test_table_of_a_machine_with_gds(cli, monkeypatch):
    simgpu = pytest.importorskip("simgpu", reason="only a simulated cuFile can be told how to read")
    if not simgpu.gds_enabled():
        pytest.skip("the simulated machine has GDS only under --gds")
    monkeypatch.setenv("SIMGPU_CUFILE_MODE", "posix")
    table = cli("bench", *BRIEF).out.decode()
    assert "disproved" in table
    assert "plain bounce cufile auto kvikio host" in " ".join(table.split())
    assert "this is not GDS" in table.partition("Verdict")[2] or "other processes" in table
    assert "\ncached read while a kernel runs\n" in table
    assert max(map(len, table.splitlines())) <= 100


def test_table_without_a_gpu(cli, no_gpu):
    os.mkdir("[bold]")
    table = cli("bench", "[bold]", *BRIEF).out.decode()
    assert "[bold]" in "".join(table.split())
    assert "only its host half" in table
    assert "no GPU today" in table


def test_tmpfs_has_no_cold_reads(cli, no_gpu):
    if " /dev/shm tmpfs rw" not in Path("/proc/mounts").read_text():
        pytest.skip("/dev/shm is not a writable tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        report = json.loads(cli("bench", folder, "--json", *BRIEF).out)
    assert "in memory" in reasons(report)["cold read"]
    assert {result["work"] for result in report["results"]} == {"cached read", "synced write"}


def test_sizes_shrink_to_the_free_memory(cli, no_gpu, monkeypatch):
    monkeypatch.setattr(machine.system, "spare_memory_bytes", lambda: 100_000)
    report = json.loads(cli("bench", "--json", "--seconds", "0.001").out)
    assert reasons(report)["sizes above 8 KiB"] == "there is too little free host memory"


def test_wrong_bytes_fail_the_run(cli, no_gpu, monkeypatch):
    monkeypatch.setattr(Route, "read", lambda self, path, offset, out: out)
    status, out, errors = cli("bench", *BRIEF)
    assert (status, out, os.listdir()) == (1, b"", [])
    assert "host gave wrong bytes" in errors[-1]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("missing", 1, "missing: No such file"),
        ("/proc", 1, "Name a writable directory"),
        ("--max-size 5000", 2, "--max-size"),
        ("--seconds nan", 2, "--seconds"),
        ("--compare a.json b.json", 1, "a.json: No such file"),
        ("--compare /dev/null /dev/null", 1, "no report of gds-store bench"),
        ("--compare a b --plot plot.png", 2, "--compare"),
        ("--plot plot.txt", 2, ".png"),
        ("--plot missing/plot.png", 1, "missing/plot.png: its directory"),
        ("--plot plot.png", 1, 'pip install ".[plot]"'),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, monkeypatch, arguments, status, words):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    ran = cli("bench", *arguments.split())
    assert (ran.status, ran.out, len(ran.errors), os.listdir()) == (status, b"", 1, [])
    assert words in ran.errors[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_nothing_behind(start, tmp_path, number):
    process = start("bench", "--max-size", "4K", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    while not any("written" in name for _, _, names in os.walk(tmp_path) for name in names):
        assert process.poll() is None
    process.send_signal(number)
    out, errors = process.communicate()
    assert (process.returncode, out, os.listdir(tmp_path)) == (128 + number, b"", [])
    assert b"Traceback" not in errors
