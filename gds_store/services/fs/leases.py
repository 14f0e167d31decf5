"""File leases, by which the kernel tells whether another program has a file open for writing."""

from __future__ import annotations

import ctypes
import fcntl
import signal
from contextlib import suppress

from gds_store import system

# The types of statfs(2).
_TMPFS = 0x01021994
_EXT4, _XFS, _BTRFS, _F2FS = 0xEF53, 0x58465342, 0x9123683E, 0xF2F52010
_ZFS, _OVERLAY = 0x2FC12FC1, 0x794C7630
# A network's file system refuses a lease for other reasons too.
_LOCAL = (_TMPFS, _EXT4, _XFS, _BTRFS, _F2FS, _ZFS, _OVERLAY)


def has_writer(fd: int) -> bool:
    """Whether the file is known to be open or mapped for writing. `fd` is open for reading only.

    The kernel tells that by refusing a read lease, and only to the file's owner and to root.
    """
    if _filesystem(fd) not in _LOCAL:
        return False
    try:
        # A writer that comes meanwhile raises a signal. The usual one, SIGIO, would end us.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def is_in_memory(fd: int) -> bool:
    return _filesystem(fd) == _TMPFS


def _filesystem(fd: int) -> int:
    status = (ctypes.c_ulong * 32)()  # More than a struct statfs, which begins with the type.
    return 0 if system.libc.fstatfs(fd, status) else int(status[0])
