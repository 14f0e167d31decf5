"""Runs a command for a bounded time, with its output going straight to a file."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 10


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    seconds: float,
    grace_seconds: float = GRACE_SECONDS,
) -> int | None:
    """The exit status, or None if the time ran out. No process of its group is left.

    A late command gets SIGINT first, after which pytest still names its failures.
    """
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):
            # A process that is stuck in the driver outlasts even SIGKILL.
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(grace_seconds)
