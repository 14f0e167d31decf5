"""A real scheduler and real workers, started by Dask's command line, on loopback only."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

import gds_store as gs
from gds_store.memory import cuda

# Stops a process from binding, or even aiming a socket at, any other address.
GUARD = """
import socket, sys

def guard(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        sock, address = arguments[:2]
        if sock.family != socket.AF_UNIX and address[0] not in ("127.0.0.1", "::1"):
            print("BEYOND LOOPBACK", event, address, flush=True)
            raise RuntimeError(f"{event} of {address} is beyond loopback")

sys.addaudithook(guard)
"""
# PR_SET_PDEATHSIG, for tests that are themselves killed.
_MORTAL = "import ctypes; ctypes.CDLL(None).prctl(1, 9)"
_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def eventually(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it never came to hold"
        time.sleep(0.02)
    return result


def patiently(use):
    """On a busy machine even a healthy process may miss a pool's short time limit."""

    def attempt():
        with suppress(gs.DeviceError):
            return use()

    return eventually(attempt)


def fails(use, words):
    """Every call must raise, though on a busy machine at first for another cause."""

    def attempt():
        with pytest.raises(gs.DeviceError) as caught:
            use()
        return re.search(words, str(caught.value))

    eventually(attempt)


def shards(client):
    return sum(client.run(lambda dask_worker: len(dask_worker.state.actors)).values())


class Cluster:
    """Each worker has one GPU, if there are any, and a working folder of its own."""

    def __init__(self, folder, *options, protocol="tcp"):
        self.folder, self.workers = folder, {}
        self._options = [*_LOOPBACK, "--protocol", protocol, *options]
        self._started = []
        found = cuda.probe()
        count = found.driver.gpu_count if isinstance(found, cuda.Cuda) else 0
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        self.gpus = listed.split(",")[:count] if listed else [*map(str, range(count))]
        self.device = "cuda:0" if count else "cpu"
        self._file = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "scheduler", "", "--port", "0")

    @property
    def address(self):
        text = eventually(lambda: self._file.exists() and self._file.read_text().endswith("}"))
        return text and json.loads(self._file.read_text())["address"]

    def add(self, name, gpu=True, memory_limit=0, first=""):
        visible = self.gpus[len(self.workers) % len(self.gpus)] if gpu and self.gpus else ""
        options = ["--name", name, "--no-nanny", "--nthreads", "3", "--memory-limit", memory_limit]
        self.workers[name] = self._start("worker", name, visible, *options, first=first)

    def kill(self, name):
        (worker := self.workers.pop(name)).kill()
        worker.wait()

    @contextmanager
    def frozen(self, process):
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    def logs(self):
        return "".join(path.read_text() for path in self.folder.glob("*/log"))

    def _start(self, kind, name, gpus, *options, first=""):
        (home := self.folder / name).mkdir(exist_ok=True)
        code = f"{GUARD}\n{_MORTAL}\n{first}\nfrom distributed.cli.dask_{kind} import main; main()"
        arguments = ["--scheduler-file", self._file, *self._options, *options]
        variables = {
            "CUDA_VISIBLE_DEVICES": gpus,
            # The profiler holds the frames that it samples, and so memory that tests count as free.
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
            "DASK_TEMPORARY_DIRECTORY": str(home),
            "NODE_NAME": name,
        }
        with (home / "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", code, *map(str, arguments)],
                cwd=home,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
            )
        self._started.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._started:
            process.kill()
            process.wait()
        assert "BEYOND LOOPBACK" not in self.logs()
