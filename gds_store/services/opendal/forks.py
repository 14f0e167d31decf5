"""OpenDAL's threads do not survive a fork, and a child that calls it waits for them for ever."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from gds_store.errors import Unsupported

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
    if not _running and "opendal" in sys.modules:  # The program may have used it by itself.
        for name in Path("/proc/self/task").glob("*/comm"):
            with suppress(OSError):
                if name.read_bytes().startswith(b"tokio"):
                    note_use()


def _note_fork() -> None:
    global _inherited
    _inherited = _running


os.register_at_fork(before=_look_for_its_threads, after_in_child=_note_fork)
