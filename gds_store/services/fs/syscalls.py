"""The calls on a descriptor that `os` lacks, or gets wrong for us."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Sequence
from contextlib import suppress

from gds_store import core, system
from gds_store.plans import PIECE_BYTES, Tuning
from gds_store.ranges import Ranges


def write_at(fd: int, views: Sequence[memoryview], offset: int, *, direct: bool = False) -> None:
    """Write all of the views. With `direct`, whole pages bypass the page cache if they can."""
    access = core.Access.DIRECT if direct else core.Access.BUFFERED
    extent = fd, Ranges.one(offset, sum(map(len, views))).parts, access, False
    core.move([extent], list(views), None, True, 1, PIECE_BYTES, Tuning().staging_bytes)


def close(fd: int) -> None:
    """Close a descriptor that has nothing left to report. It is freed even if the call fails."""
    with suppress(OSError):
        os.close(fd)


def flush(fd: int) -> None:
    """Raise now the write errors that NFS and FUSE keep until a descriptor is closed."""
    os.close(os.dup(fd))


def reserve(fd: int, offset: int, nbytes: int) -> None:
    """Allocate blocks now: a full disk shows at once, and direct writes need not take turns."""
    # os.posix_fallocate would fall back on writing to every block.
    fallocate = getattr(system.libc, "fallocate64", None)
    if fallocate and fallocate(fd, 0, ctypes.c_int64(offset), ctypes.c_int64(nbytes)):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))
