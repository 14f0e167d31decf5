"""The migration of a folder's layout from format 1. That of its index is in `schema`.

A process of format 1 may still be running. When it cannot store an array it keeps it in memory,
unchecked, provided that it can list `entries`. So a plain file takes that directory's place, which
fails its puts and voids its copies of files.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import shutil
from contextlib import closing, suppress

from gds_store.services.fs.syscalls import Descriptor

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def migrate(old_marker: str, marker: str, old_files: str, files: str) -> None:
    """Each step may be repeated, and the marker changes last."""
    with suppress(FileNotFoundError), closing(Descriptor(old_marker, os.O_RDWR)) as lock:
        fcntl.flock(lock.fd, fcntl.LOCK_EX)
        try:
            if not os.path.exists(marker):
                _move_files(old_files, files)
                os.rename(old_marker, marker)
        finally:
            fcntl.flock(lock.fd, fcntl.LOCK_UN)  # A forked child may hold the descriptor too.


def _move_files(old_files: str, files: str) -> None:
    if os.path.isdir(old_files):
        if os.path.isdir(files):  # Format 1 went on after half a move, so these may be outdated.
            shutil.rmtree(files)
        _create(files)
        if not _exchange(old_files, files):
            os.unlink(files)
            os.rename(old_files, files)
    _create(old_files)


def _create(path: str) -> None:
    Descriptor(path, os.O_RDWR | os.O_CREAT, 0o600).close()


def _exchange(first: str, second: str) -> bool:
    """Swap two names in one step, if the system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return renameat2 is not None and renameat2(*paths, _RENAME_EXCHANGE) == 0
