"""A Valkey or Redis server on loopback, which keeps nothing on disk."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

INSTALL = "micromamba create -y -p ~/.cache/gds-store/valkey -c conda-forge valkey-server"
HOST = "127.0.0.1"

_START_SECONDS = 30


def find() -> str | None:
    """The server's program: on PATH, or where `INSTALL` puts it."""
    folders = [os.environ.get("PATH", ""), str(Path.home() / ".cache/gds-store/valkey/bin")]
    found = (
        shutil.which(n, path=os.pathsep.join(folders)) for n in ("valkey-server", "redis-server")
    )
    return next(filter(None, found), None)


@contextmanager
def serve() -> Iterator[int]:
    """Run an empty server for the length of the block, which gets its port."""
    if (program := find()) is None:
        raise RuntimeError(f"no Valkey server is installed: {INSTALL}")
    with socket.create_server((HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="valkey-") as folder:
        log = Path(folder, "log")
        options = ["--bind", HOST, "--port", str(port), "--save", "", "--logfile", str(log)]
        with subprocess.Popen([program, *options], cwd=folder) as server:
            try:
                _await_start(server, log)
                yield port
            finally:
                server.kill()


def _await_start(server: subprocess.Popen[bytes], log: Path) -> None:
    """By its log, since an answer on the port might be another program's."""
    end, text = time.monotonic() + _START_SECONDS, ""
    while "Ready to accept connections" not in text:
        if server.poll() is not None or time.monotonic() > end:
            raise RuntimeError(f"the Valkey server did not start:\n{text}")
        time.sleep(0.02)
        with suppress(FileNotFoundError):
            text = log.read_text()
