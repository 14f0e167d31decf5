"""A proxy on loopback that delays each request, as a distant server would."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def proxy(endpoint: str, seconds: float) -> Iterator[str]:
    """For requests without a body, each of which comes in one piece."""
    command = [sys.executable, __file__, endpoint.rpartition(":")[2], str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def _relay(source: socket.socket, target: socket.socket, seconds: float) -> None:
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reading, writing = os.pipe()
    with suppress(OSError):
        while nbytes := os.splice(source.fileno(), writing, 1 << 20):
            if seconds:
                time.sleep(seconds)
            while nbytes:
                nbytes -= os.splice(reading, target.fileno(), nbytes)
        target.shutdown(socket.SHUT_WR)
    os.close(reading)
    os.close(writing)


def _serve(listener: socket.socket, port: int, seconds: float) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for way in ((client, server, seconds), (server, client, 0)):
            threading.Thread(target=_relay, args=way, daemon=True).start()


if __name__ == "__main__":
    listening = socket.create_server(("127.0.0.1", 0), backlog=256)
    job = listening, int(sys.argv[1]), float(sys.argv[2])
    threading.Thread(target=_serve, args=job, daemon=True).start()
    print(listening.getsockname()[1], flush=True)
    sys.stdin.read()
