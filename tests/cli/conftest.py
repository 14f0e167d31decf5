"""Ways to run the command."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from gds_store.cli import main
from tests import servers

COMMAND = [sys.executable, "-m", "gds_store.cli"]


class Ran(NamedTuple):
    status: int
    out: bytes
    errors: list[str]


@pytest.fixture
def cli(tmp_path, tmp_path_factory, monkeypatch, capfdbinary):
    """Runs the entry point in this process, with `tmp_path` as the current directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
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


@pytest.fixture
def bucket(s3, monkeypatch):
    """The prefix of an S3 server, which bare URLs reach through the proxy `bucket.proxy`."""
    with servers.Server(servers.forward(s3.server.endpoint)) as s3.proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.proxy.url)
        for name in ("region", "access_key_id", "secret_access_key"):
            monkeypatch.setenv(f"AWS_{name.upper()}", s3.options[name])
        yield s3


class Place:
    """A tree on the disk or in a bucket, which is seeded and read without the code under test."""

    def __init__(self, name, bucket=None):
        self.name, self.bucket = name, bucket
        self.url = f"{bucket.url}/{name}" if bucket else name

    def put(self, files):
        for path, data in files.items():
            if self.bucket:
                self.bucket.put(f"{self.name}/{path}", data)
            else:
                (file := Path(self.name, path)).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)

    def files(self):
        if self.bucket:
            found, start = self.bucket.contents().items(), f"{self.name}/"
            return {p.removeprefix(start): data for p, data in found if p.startswith(start)}
        paths = filter(Path.is_file, Path(self.name).rglob("*"))
        return {str(path.relative_to(self.name)): path.read_bytes() for path in paths}


@pytest.fixture(params=["local", "up", "down", "within"])
def ends(request, cli):
    """A source and a target, in each direction."""
    way = request.param
    bucket = None if way == "local" else request.getfixturevalue("bucket")
    source = Place("source", bucket if way in ("down", "within") else None)
    return source, Place("target", bucket if way in ("up", "within") else None)
