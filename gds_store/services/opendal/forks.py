"""The guard against forks: a child that called OpenDAL would wait for ever for its threads."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gds_store.errors import Unsupported
from gds_store.runtime.process import after_fork, before_fork

_PATIENCE_SECONDS = 1.0

_running = False
_inherited = False


def check() -> None:
    if _inherited:
        raise Unsupported(
            "OpenDAL does not work in a child that was forked after its parent had used it",
            fix='Start processes with the "spawn" method.',
        )


def note_use() -> None:
    global _running
    _running = True


def _look_for_its_threads() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _running and "opendal" in sys.modules:  # The program may have used it by itself.
        threads = list(_other_threads())
        if any(name.startswith(b"tokio") for name, _ in threads):
            note_use()
        # A thread has no name of its own until it has had a turn on a core.
        elif any(is_new for _, is_new in threads) and time.monotonic() < deadline:
            time.sleep(0.001)
        else:
            break


def _other_threads() -> Iterator[tuple[bytes, bool]]:
    """The name of each, and whether it is awake and has had no tick of CPU time yet."""
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):
            if int(path.parent.name) != threading.get_native_id():
                name, _, rest = path.read_bytes().partition(b"(")[2].rpartition(b")")
                fields = rest.split()
                yield name, fields[:1] in ([b"R"], [b"D"]) and fields[11:13] == [b"0", b"0"]


def _note_fork() -> None:
    global _inherited
    _inherited = _running


before_fork(_look_for_its_threads)
after_fork(_note_fork)
