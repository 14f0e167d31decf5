"""A child process for steps that may hang or crash, with a journal of what they found."""

from __future__ import annotations

import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gds_store.errors import StoreError

STEP_SECONDS = 30.0
_START_SECONDS = 30.0
_KILL_SECONDS = 2.0
_EXITING = "exiting"


class Failure(NamedTuple):
    """The reason why a step has no result. `fix` is empty where none is known."""

    cause: str
    fix: str = ""


class Outcome(NamedTuple):
    """The steps' results and failures, by name. A step that never began is in neither.

    Attributes:
        death: How the process ended, unless it exited cleanly. The step that it was in, if any,
            has this as its failure.
    """

    results: dict[str, Any]
    failures: dict[str, Failure]
    death: Failure | None = None


class Journal:
    """The child's log of its steps. Each line is on disk before the next step can crash."""

    def __init__(self, path: str) -> None:
        self._path = path

    def step(self, name: str, work: Callable[[], object]) -> bool:
        """Record the result of `work`, which must suit JSON, or its error. True if it worked."""
        self.write(name)
        try:
            self.write(name, result=work())
        except StoreError as error:
            self.write(name, failure=[error.cause, error.fix or ""])
        except Exception as error:
            self.write(name, failure=[f"{name} raised {type(error).__name__}: {error}"])
        else:
            return True
        return False

    def write(self, name: str, **fields: object) -> None:
        with open(self._path, "a") as file:
            print(json.dumps({"step": name, **fields}), file=file)


def run_in_child(
    steps: Callable[..., object],
    arguments: Sequence[str],
    *,
    scratch: Path,
    environment: Mapping[str, str],
    step_seconds: float = STEP_SECONDS,
) -> Outcome:
    """Call the module-level function `steps(journal, *arguments)` in a new interpreter.

    The child is killed when a step takes longer than `step_seconds`. It reports through files in
    `scratch`, because a pipe stays open for as long as any process that inherited it.
    """
    journal, output = scratch / "journal", scratch / "output"
    journal.write_text("")
    program = (
        f"from {__name__} import _serve; from {steps.__module__} import {steps.__name__} as steps;"
        "_serve(steps)"
    )
    with output.open("wb") as sink:
        streams = {"stdin": subprocess.DEVNULL, "stdout": sink, "stderr": sink}
        with interpreter([program, str(journal), *arguments], environment, **streams) as child:
            status = _wait_while_it_progresses(child, journal, step_seconds)
    return _outcome(journal.read_text(), _describe_exit(status, step_seconds), _last_line(output))


@contextmanager
def interpreter(
    program: Sequence[str], environment: Mapping[str, str], **streams: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """A new Python that runs code with arguments, and is killed at the end of the block."""
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    child = subprocess.Popen([sys.executable, "-P", "-c", *program], env=variables, **streams)
    try:
        yield child
    finally:
        child.kill()
        # A process that is stuck inside a driver outlives SIGKILL.
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_KILL_SECONDS)


def _serve(steps: Callable[..., object]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    journal = Journal(sys.argv[1])
    steps(journal, *sys.argv[2:])
    journal.write(_EXITING)


def _wait_while_it_progresses(
    child: subprocess.Popen[bytes], journal: Path, step_seconds: float
) -> int | None:
    seen_bytes, deadline = 0, time.monotonic() + _START_SECONDS
    while child.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
        if (size := journal.stat().st_size) > seen_bytes:
            seen_bytes, deadline = size, time.monotonic() + step_seconds
    return child.returncode


def _describe_exit(status: int | None, step_seconds: float) -> str:
    if status is None:
        return f"hung for {step_seconds:g} s"
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"ended with status {status}"


def _last_line(output: Path) -> str:
    return output.read_text(errors="replace").strip().rpartition("\n")[2][:200]


def _outcome(journal: str, ending: str, last_line: str) -> Outcome:
    results, failures, step = {}, {}, "starting"
    # Whatever follows the last newline was cut short.
    for record in map(json.loads, journal.split("\n")[:-1]):
        step = record["step"]
        if "result" in record:
            results[step] = record["result"]
        elif "failure" in record:
            failures[step] = Failure(*record["failure"])
    if step == _EXITING and ending == _describe_exit(0, 0):
        return Outcome(results, failures)
    said = f", after printing: {last_line}" if last_line else ""
    death = Failure(f"the test process {ending} while {step}{said}")
    if step != _EXITING and step not in results:
        failures.setdefault(step, death)
    return Outcome(results, failures, death)
