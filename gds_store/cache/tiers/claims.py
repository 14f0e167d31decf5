"""Who fetches a block, among the threads of a process and the processes of a machine."""

from __future__ import annotations

import fcntl
import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from gds_store.runtime.workers import check_cancelled
from gds_store.services.fs import syscalls

STUCK_SECONDS = 60.0
_FIRST_PAUSE_SECONDS = 0.0005
_LONGEST_PAUSE_SECONDS = 0.02

_holders: dict[tuple[int, str, int], Claim] = {}
os.register_at_fork(after_in_child=_holders.clear)


class Claim:
    """The right to fetch some blocks of one object. It saves work, and nothing's safety needs it.

    Among processes it is a lock on a byte of `lock_file` for each block, which `kill -9` frees.
    """

    def __init__(self, cache: object, name: str, lock_file: str | None) -> None:
        self._cache = id(cache)
        self._name = name
        self._lock_file = lock_file
        self._blocks: list[int] = []
        self._file: syscalls.Descriptor | None = None

    def take(self, blocks: list[int]) -> list[int]:
        """Claim those that nobody else has, once there are any; or all, if a holder is stuck."""
        if self._lock_file and not self._file:
            with suppress(OSError):
                self._file = syscalls.Descriptor(self._lock_file, os.O_RDWR)
        return self._blocks if wait_until(lambda: self._try(blocks), STUCK_SECONDS) else blocks

    def _try(self, blocks: list[int]) -> bool:
        for block in blocks:
            self._blocks.append(block)
            key = self._cache, self._name, block
            if _holders.setdefault(key, self) is self:
                if self._lock(fcntl.F_WRLCK, int(self._name[-15:], 16) + block, 1):
                    continue
                del _holders[key]
            self._blocks.pop()
        return bool(self._blocks)

    def release(self) -> None:
        """It may be repeated."""
        if file := self._file:
            self._lock(fcntl.F_UNLCK, 0, 0)  # A forked child may hold the descriptor too.
            self._file = None
            file.close()
        for block in self._blocks:
            if _holders.get(key := (self._cache, self._name, block)) is self:
                del _holders[key]

    def _lock(self, kind: int, start: int, nbytes: int) -> bool:
        """False only if another holds it. Where there are no such locks, each process fetches."""
        try:
            request = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, nbytes, 0)
            if self._file:
                fcntl.fcntl(self._file.fd, fcntl.F_OFD_SETLK, request)
        except (AttributeError, OSError) as error:
            return not isinstance(error, BlockingIOError | PermissionError)
        return True


def wait_until(done: Callable[[], object], seconds: float) -> bool:
    """Whether it came true in time. The kernel's own waits could not be cancelled or limited."""
    end, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while not done():
        if time.monotonic() > end:
            return False
        check_cancelled()
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
    return True
