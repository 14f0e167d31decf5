"""Claims on blocks, so that one thread of all the machine's processes fetches each."""

from __future__ import annotations

import fcntl
import os
import struct
import time
from collections.abc import Callable
from contextlib import closing, suppress

from gds_store.runtime.process import fork_safe_lock, per_process
from gds_store.runtime.workers import check_cancelled
from gds_store.services.fs import syscalls
from gds_store.transfer.plans import Plans

STUCK_SECONDS = 60.0
_FIRST_PAUSE_SECONDS = 0.0005
_LONGEST_PAUSE_SECONDS = 0.02
_FLOCK = struct.Struct("hhqqi4x")

_holders: per_process[dict[tuple[int, str, int], Claim]] = per_process(dict)
# For each claim that has staging, its cache and the bytes.
_staging: per_process[dict[Claim, tuple[int, int]]] = per_process(dict)
_lock = fork_safe_lock()


class Claim:
    """The right to fetch some blocks of one object. It saves work, and nothing's safety needs it.

    Among processes it is a lock on a byte of `lock_file` for each block, which `kill -9` frees.
    """

    def __init__(self, cache: object, name: str, lock_file: str | None) -> None:
        self._cache = id(cache)
        self._name = name
        self._lock_file = lock_file
        self._holders, self._staging = _holders(), _staging()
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
            if self._holders.setdefault(key, self) is self:
                if self._lock(fcntl.F_WRLCK, int(self._name[-15:], 16) + block, 1):
                    continue
                del self._holders[key]
            self._blocks.pop()
        return bool(self._blocks)

    def take_staging(self, nbytes: int, limit_bytes: int) -> None:
        """Wait until the cache's other claims leave so much of the limit, or hold none of it."""

        def fits() -> bool:
            with _lock:
                self._staging.pop(self, None)
                held = sum(n for cache, n in self._staging.values() if cache == self._cache)
                if not held or held + nbytes <= limit_bytes:
                    self._staging[self] = self._cache, nbytes
                return self in self._staging

        wait_until(fits, STUCK_SECONDS)

    def held_during(self, plans: Plans) -> Plans:
        """The same plans, at whose end the claim is released."""
        try:
            yield from plans
            self._release()
        except BaseException:  # Not `finally`, as Ctrl-C may strike on entry to the release.
            self._release()
            raise

    def _release(self) -> None:
        with _lock:
            self._staging.pop(self, None)
        if file := self._file:
            self._lock(fcntl.F_UNLCK, 0, 0)  # A forked child may hold the descriptor too.
            self._file = None
            file.close()
        for block in self._blocks:
            if self._holders.get(key := (self._cache, self._name, block)) is self:
                del self._holders[key]

    def _lock(self, kind: int, start: int, nbytes: int) -> bool:
        """False only if another holds it. Where there are no such locks, each process fetches."""
        try:
            if self._file:
                lock_bytes(self._file, kind, start, nbytes)
        except (AttributeError, OSError) as error:
            return not isinstance(error, BlockingIOError | PermissionError)
        return True


def lock_bytes(file: syscalls.Descriptor, kind: int, start: int, nbytes: int) -> None:
    fcntl.fcntl(file.fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, nbytes, 0))


def may_be_locked(path: str, byte: int) -> bool:
    """Whether any descriptor has locked it. True too where there are no such locks."""
    request = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
    with closing(syscalls.Descriptor(path, os.O_RDONLY)) as file, suppress(AttributeError, OSError):
        kind: int = _FLOCK.unpack(fcntl.fcntl(file.fd, fcntl.F_OFD_GETLK, request))[0]
        return kind != fcntl.F_UNLCK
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
