"""Whatever a step does to its process, doctor learns of it and keeps the earlier findings."""

import os
import signal
import subprocess
import sys

import pytest

from gds_store.cli.doctor.child import Failure, run_in_child

# The child imports its steps, so they live in a module that needs nothing else.
STEPS = """
import atexit, ctypes, os, signal, sys, time
from gds_store.errors import DeviceError

def refuse():
    raise DeviceError("no GPU", fix="Buy one.")

def hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)

def steps(journal, code):
    journal.step("warming up", os.getpid)
    journal.step("misbehaving", lambda: exec(code, globals()))
    journal.step("going on", lambda: "done")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "misbehaving.py").write_text(STEPS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "misbehaving", raising=False)
    from misbehaving import steps

    return lambda code, **options: run_in_child(
        steps, [code], scratch=tmp_path, environment={}, **options
    )


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("refuse()", Failure("no GPU", "Buy one.")),
        ("1 / 0", Failure("misbehaving raised ZeroDivisionError: division by zero")),
        (r"os.write(1, b'{\xff' * 100_000)", None),
    ],
)
def test_errors_and_noise_stop_nothing(run, code, failure):
    outcome = run(code)
    assert outcome.failures.get("misbehaving") == failure
    assert outcome.results["going on"] == "done"
    assert outcome.death is None


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("ctypes.string_at(0)", "died of signal 11 (Segmentation fault) while misbehaving"),
        ("os.write(2, b'bad\\n'); os.abort()", "(Aborted) while misbehaving, after printing: bad"),
        ("os._exit(0)", "ended with status 0 while misbehaving"),
    ],
)
def test_crash_is_named(run, code, words):
    outcome = run(code)
    assert words in outcome.death.cause
    assert outcome.failures == {"misbehaving": outcome.death}
    assert list(outcome.results) == ["warming up"]


def test_crash_at_exit_loses_nothing(run):
    outcome = run("atexit.register(os.abort)")
    assert "(Aborted) while exiting" in outcome.death.cause
    assert (outcome.results["going on"], outcome.failures) == ("done", {})


@pytest.mark.parametrize(
    ("code", "step"), [("hang()", "misbehaving"), ("atexit.register(hang)", "exiting")]
)
def test_hang_is_named_and_ended(run, code, step):
    outcome = run(code, step_seconds=1)
    assert outcome.death.cause == f"the test process hung for 1 s while {step}"
    with pytest.raises(ProcessLookupError):
        os.kill(outcome.results["warming up"], 0)


def test_unkillable_child_is_left_behind(run, monkeypatch):
    survivors = []
    monkeypatch.setattr(subprocess.Popen, "kill", lambda child: survivors.append(child))
    try:
        assert "hung" in run("hang()", step_seconds=1).death.cause
        assert survivors[0].poll() is None
    finally:
        for child in survivors:
            child.send_signal(signal.SIGKILL)
            child.wait()
