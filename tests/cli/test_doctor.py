"""The doctor command from end to end, on whatever this machine has."""

import json
import os
import subprocess
import sys
import time

import pytest

from gds_store.cli.doctor import prove_dma, timeout


def doctor(*arguments, cwd):
    command = [sys.executable, "-m", "gds_store.cli", "doctor", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.fixture
def simgpu():
    simgpu = pytest.importorskip("simgpu", reason="only a simulated cuFile can be told how to read")
    if not simgpu.gds_enabled():
        pytest.skip("the simulated machine has GDS only under --gds")
    return simgpu


def test_directory_is_examined_and_left_empty(tmp_path):
    result = doctor("--json", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert report["path"] == str(tmp_path.resolve())
    assert report["route"] in ("cufile", "bounce", "host")
    assert report["route"] == "cufile" or report["obstacles"]
    assert os.listdir(tmp_path) == []


def test_directory_may_be_named_by_a_gds_url(tmp_path):
    (folder := tmp_path / "d").mkdir()
    result = doctor("--json", f"gds://{folder}", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout)["path"] == str(folder.resolve())


def test_file_is_left_as_it_was(tmp_path):
    file = tmp_path / "[bold]x"
    file.write_bytes(b"0123456789")
    modified = file.stat().st_mtime_ns
    result = doctor(file.name, cwd=tmp_path)
    assert result.returncode == 0
    assert file.name in "".join(result.stdout.split())
    assert (file.read_bytes(), file.stat().st_mtime_ns) == (b"0123456789", modified)
    assert os.listdir(tmp_path) == [file.name]


@pytest.mark.parametrize("name", ["missing", "pipe"])
def test_bad_path_is_a_one_line_error(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    result = doctor(name, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert len(result.stderr.splitlines()) == 1
    assert name in result.stderr


def test_directory_that_takes_no_sample(tmp_path):
    result = doctor("--json", "/proc", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, report["route"], report["dma"]["verdict"]) == (0, None, None)
    assert "Name a large file" in report["reason"]


# As on a dead mount, in every process that doctor starts.
STALLING = """
import os, time

def stalling(call):
    def stall(path, *more, **options):
        if "stalled" in str(path):
            time.sleep(600)
        return call(path, *more, **options)
    return stall

for name in {names}:
    setattr(os, name, stalling(getattr(os, name)))
"""


@pytest.fixture
def stall(tmp_path, monkeypatch):
    def arrange(*names):
        (tmp_path / "stalled").mkdir()
        (tmp_path / "sitecustomize.py").write_text(STALLING.format(names=names))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(timeout, "SECONDS", 5)

    return arrange


def test_path_that_does_not_answer_is_an_error(cli, stall, monkeypatch):
    stall("stat", "lstat")
    looked_up, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda p, **k: (looked_up.append(str(p)), stat(p, **k))[1])
    status, out, [error] = cli("doctor", "stalled")
    assert (status, out) == (1, b"")
    assert error.startswith("gds-store: stalled: it gave no answer for 5 s")
    assert "stalled" not in looked_up


def test_directory_that_stalls_on_a_write_proves_nothing(stall, tmp_path):
    stall("mkdir")
    started, proof = time.monotonic(), prove_dma(tmp_path / "stalled")
    assert time.monotonic() - started < 30
    assert proof == (None, "No proof of DMA, because it gave no answer for 5 s.")


def test_machine_with_gds_has_no_obstacle(simgpu, tmp_path):
    report = json.loads(doctor("--json", cwd=tmp_path).stdout)
    assert (report["route"], report["dma"]["verdict"], report["obstacles"]) == ("cufile", True, [])


@pytest.mark.parametrize(
    ("mode", "verdict", "words"), [("p2p", True, "P2PDMA"), ("posix", False, "POSIX")]
)
def test_counters_decide(simgpu, tmp_path, monkeypatch, mode, verdict, words):
    monkeypatch.setenv("SIMGPU_CUFILE_MODE", mode)
    proof = prove_dma(tmp_path)
    assert proof.verdict is verdict
    assert words in proof.sentence


@pytest.mark.parametrize("name", ["empty", "missing"])
def test_nothing_to_read_proves_nothing(tmp_path, name):
    (tmp_path / "empty").touch()
    assert prove_dma(tmp_path / name).verdict is None
