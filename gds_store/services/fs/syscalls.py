"""The system calls on a descriptor that `os` lacks, or gets wrong for us."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Sequence
from contextlib import suppress

from gds_store import core, system
from gds_store.errors import Unsupported
from gds_store.ranges import Ranges
from gds_store.transfer.plans import PIECE_BYTES, Tuning

# How file systems, above all FUSE's, say that they lack a call.
MISSING_CALL = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


def write_at(fd: int, views: Sequence[memoryview], offset: int, *, direct: bool = False) -> None:
    """Write all of the views. With `direct`, whole pages bypass the page cache if they can."""
    access = core.Access.DIRECT if direct else core.Access.BUFFERED
    extent = fd, Ranges.one(offset, sum(map(len, views))).parts, access, False
    core.move([extent], list(views), None, True, 1, PIECE_BYTES, Tuning().staging_bytes)


class Descriptor:
    """A file descriptor that Ctrl-C cannot leak. Closing it reports nothing, and may be repeated.

    Python runs signal handlers between bytecodes. With `map` there is none between the system call
    and the list that owns its result.
    """

    _held: list[int] = []  # noqa: RUF012 (It stays empty, for one that was stopped at its start.)

    def __init__(self, path: str, flags: int, mode: int = 0o666) -> None:
        self._held = []
        self._held.extend(map(os.open, [path], [flags], [mode]))
        self.fd = self._held[0]

    def __del__(self) -> None:
        with suppress(OSError):  # It is freed even so.
            # As in `__init__`: no bytecode runs between taking the number and closing it.
            list(map(os.close, map(list.pop, [self._held] * len(self._held))))

    close = __del__


def flush(fd: int) -> None:
    """Raise now the write errors that NFS and FUSE keep until a descriptor is closed."""
    list(map(os.close, map(os.dup, [fd])))  # With `map`, Ctrl-C cannot come between the two.


def sync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in MISSING_CALL:
            raise
        raise Unsupported(
            "this file system cannot sync", fix="Write with durable=False."
        ) from error


def reserve(fd: int, offset: int, nbytes: int) -> None:
    """Allocate blocks now: a full disk shows at once, and direct writes need not take turns."""
    # os.posix_fallocate would fall back on writing to every block.
    fallocate = getattr(system.libc, "fallocate64", None)
    if fallocate and fallocate(fd, 0, ctypes.c_int64(offset), ctypes.c_int64(nbytes)):
        code = ctypes.get_errno()
        if code in core.NO_ROOM:
            raise OSError(code, os.strerror(code))
