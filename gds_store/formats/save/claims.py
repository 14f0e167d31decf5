"""The small files by which a save says that it is under way, and whether their writer lives."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

from gds_store import system
from gds_store.errors import NotFound
from gds_store.runtime.process import Process
from gds_store.store import Store

# Only its own machine can tell whether a process is running.
Writer: TypeAlias = Literal["this process", "running", "dead", "unknown"]

_MOST_BYTES = 4096


def signature() -> bytes:
    """The contents of a claim or a lock by this process."""
    pid = Process().pid
    return json.dumps({"machine": _machine(), "pid": pid, "started": _status(pid)[1]}).encode()


def writer_of(store: Store, path: str) -> Writer:
    """The state of the process that signed a file. A missing file's is dead."""
    store.revalidate(path)
    try:
        contents = store.read_bytes(path, 0, _MOST_BYTES, clamp=True)
    except NotFound:
        return "dead"
    try:
        signed = json.loads(contents)
        if signed["machine"] != _machine():
            return "unknown"
        if signed["pid"] == Process().pid:
            return "this process"
        return "running" if _is_running(signed["pid"], signed.get("started")) else "dead"
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return "unknown"


def _is_running(pid: int, started: int | None) -> bool:
    try:
        os.kill(pid, 0)  # Signal 0 only asks.
    except ProcessLookupError:
        return False
    except OSError:
        pass
    state, since = _status(pid)
    has_reused_id = None not in (started, since) and started != since
    return state not in (b"Z", b"X") and not has_reused_id


def _status(pid: int) -> tuple[bytes, int | None]:
    """The letter of its state, and the clock tick at which it started, unless /proc hides them."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return fields[0], int(fields[19])
    except (OSError, IndexError):
        return b"", None


@functools.cache
def _machine() -> str:
    """The same for processes that see one another's ids, and only for those."""
    if boot := system.boot_id():
        with suppress(OSError):
            place = f"{os.uname().nodename} {boot} {os.readlink('/proc/self/ns/pid')}"
            return hashlib.sha256(os.fsencode(place)).hexdigest()[:32]
    return os.urandom(16).hex()
