"""Tells the shards of a save that may yet commit from those of a save that never will.

A sharded save writes a claim before its first shard, and deletes it after its commit. A claim is
void once its process is known to be dead, which only its own machine can tell, or after a day.
The notice of a plain save that is about to delete the index is a claim too.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from gds_store import system
from gds_store.errors import NotFound
from gds_store.store import Store

LIFETIME = timedelta(days=1)

_MOST_BYTES = 4096
# The tokens of this process's saves that are under way.
active: set[str] = set()


def new_token() -> str:
    return os.urandom(8).hex()


def signature() -> bytes:
    """The contents of a claim by this process."""
    return json.dumps({"machine": _machine(), "pid": os.getpid()}).encode()


def stands(store: Store, path: str, token: str) -> bool:
    """Whether there is a claim at this path whose save may yet commit."""
    try:
        written = store.stat(path).modified
        contents = store.read_bytes(path, 0, _MOST_BYTES, clamp=True)
    except NotFound:
        return False
    if written and datetime.now(UTC) - written > LIFETIME:
        return False
    try:
        claim = json.loads(contents)
        if claim["machine"] != _machine():
            return True
        return token in active if claim["pid"] == os.getpid() else _is_running(claim["pid"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return True


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # Signal 0 only asks.
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


@functools.cache
def _machine() -> str:
    """The same for processes that see one another's ids, and only for those."""
    if boot := system.boot_id():
        with suppress(OSError):
            place = f"{os.uname().nodename} {boot} {os.readlink('/proc/self/ns/pid')}"
            return hashlib.sha256(os.fsencode(place)).hexdigest()[:32]
    return os.urandom(16).hex()
