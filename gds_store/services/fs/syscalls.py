"""Reads and writes that move every byte or raise, and the pieces that O_DIRECT needs."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable, Sequence

from gds_store import system
from gds_store.errors import Changed
from gds_store.memory import host
from gds_store.memory.stock import Stock
from gds_store.services.access import CHUNK_BYTES

# Room for a chunk that is widened to whole pages at both ends.
STAGE_BYTES = CHUNK_BYTES + 2 * system.PAGE_BYTES

_IOV_MAX = 1024
_stages: Stock[memoryview] = Stock(lambda: host.huge_pages(STAGE_BYTES, permanent=True).data)
os.register_at_fork(after_in_child=_stages.reset)


def read_exactly(fd: int, views: Sequence[memoryview], offset: int, needed: int) -> None:
    """Read into the views until at least `needed` bytes are there."""
    while needed > 0:
        got = os.preadv(fd, views[:_IOV_MAX], offset)
        if not got:
            raise Changed("the file shrank while it was read")
        offset, needed = offset + got, needed - got
        if needed > 0:
            views = _after(views, got)


def write_all(
    write: Callable[[Sequence[memoryview], int], int], views: Sequence[memoryview]
) -> None:
    """Call `write` with the views that are left and the bytes that are done, until none is left."""
    done = 0
    while views:
        written = write(views[:_IOV_MAX], done)
        if not written:
            raise OSError(errno.EIO, "the file system accepts no bytes")
        views, done = _after(views, written), done + written


def write_at(fd: int, views: Sequence[memoryview], offset: int) -> None:
    write_all(lambda rest, done: os.pwritev(fd, rest, offset + done), views)


def _after(views: Sequence[memoryview], nbytes: int) -> list[memoryview]:
    for index, view in enumerate(views):
        if nbytes < len(view):
            return [view[nbytes:], *views[index + 1 :]]
        nbytes -= len(view)
    return []


def close(fd: int) -> None:
    """Close a descriptor that has nothing left to report. It is freed even if the call fails."""
    try:  # noqa: SIM105 (`suppress` would show in the time of a small read)
        os.close(fd)
    except OSError:
        pass


def flush(fd: int) -> None:
    """Raise now the write errors that NFS and FUSE keep until a descriptor is closed."""
    os.close(os.dup(fd))


def reopen_direct(fd: int, access: int) -> int:
    """A second descriptor of the same inode, whatever became of its path, with O_DIRECT."""
    if not hasattr(os, "O_DIRECT"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    return os.open(f"/proc/self/fd/{fd}", access | os.O_DIRECT)


def is_refusal(error: OSError) -> bool:
    """Whether O_DIRECT may be at fault, and not the storage: for this file or for this memory."""
    return error.errno in (errno.EINVAL, errno.EFAULT, errno.ENOTSUP)


def refusal_note(error: OSError) -> str:
    return f"buffered I/O, as O_DIRECT was refused ({error.strerror})"


def staged(staging_bytes: int, work: Callable[[memoryview], None]) -> None:
    """Call `work` with page-aligned memory, for bytes whose own place is not."""
    _stages.using(max(1, staging_bytes // STAGE_BYTES), work)


def reserve(fd: int, offset: int, nbytes: int) -> None:
    """Allocate blocks now: a full disk shows at once, and direct writes need not take turns."""
    # os.posix_fallocate would fall back on writing to every block.
    fallocate = getattr(system.libc, "fallocate64", None)
    if fallocate and fallocate(fd, 0, ctypes.c_int64(offset), ctypes.c_int64(nbytes)):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))
