"""Ways to run the command."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import pytest

from gds_store.cli import main

COMMAND = [sys.executable, "-m", "gds_store.cli"]


class Ran(NamedTuple):
    status: int
    out: bytes
    errors: list[str]


@pytest.fixture
def cli(tmp_path, monkeypatch, capfdbinary):
    """Runs the entry point in this process, with `tmp_path` as the current directory."""
    monkeypatch.chdir(tmp_path)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gds-store", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, errors = capfdbinary.readouterr()
        return Ran(ended.value.code or 0, out, errors.decode().splitlines())

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def start(tmp_path):
    """Starts the command as a process of its own, which does not outlive the test."""
    processes = []

    def launch(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tmp_path} | options
        # A shell's background job inherits an ignored SIGINT, but not a handled one.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            processes.append(subprocess.Popen([*COMMAND, *arguments], **options))
        finally:
            signal.signal(signal.SIGINT, previous)
        return processes[-1]

    yield launch
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def on_terminal(start):
    """Runs the command on a pseudo-terminal, and gives all that it showed."""

    def run(*arguments):
        ours, theirs = pty.openpty()
        process = start(*arguments, stdout=theirs, stderr=theirs)
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while piece := terminal.read(4096):
                shown += piece
        assert process.wait() == 0
        return shown

    return run
