"""The files of arrays, whose names hold a tag where others have a checksum.

A tag is the mark of the array's description, and then the number of the batch that wrote it. The
checksum ends the file, so that the bytes are gone through only once, after the index has their row.
"""

from __future__ import annotations

import fcntl
import os
import struct
from contextlib import closing, suppress

import xxhash

from gds_store import core
from gds_store.cache.tiers.claims import wait_until
from gds_store.cache.tiers.folder import CacheEntry, Folder, boot_id
from gds_store.services.fs import syscalls

MARK_DIGITS = 10
CHECKSUM_BYTES = 4
WRITER_SECONDS = 10.0

_BATCH_DIGITS = 14
# Where the name of such a file has its mark, with the dash before it.
MARK = slice(-1 - MARK_DIGITS - _BATCH_DIGITS, -_BATCH_DIGITS)
_STEP_BYTES = 8 << 20
_LOCK = struct.Struct("hhqqi4x")


def is_tagged(entry: CacheEntry) -> bool:
    return len(entry.checksum) == MARK_DIGITS + _BATCH_DIGITS


def mark_of(description: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(description)[:MARK_DIGITS]


def seal() -> int:
    """What this boot of the machine adds to a file's inode, to make its seal."""
    return xxhash.xxh3_64_intdigest(boot_id().encode()) % 10**9


class Batch:
    """The number of some new files, and the lock that tells readers that their writer lives."""

    def __init__(self, folder: Folder) -> None:
        self.number = os.urandom(_BATCH_DIGITS // 2).hex()
        self._folder = folder
        self._directory: syscalls.Descriptor | None = None

    def lock(self) -> None:
        self.unlock()
        self._directory = syscalls.Descriptor(self._folder.files, os.O_RDONLY)
        with suppress(OSError):  # Without such locks, a reader misses and does not wait.
            _ask(self._directory, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self.number)

    def unlock(self) -> None:
        if directory := self._directory:
            with suppress(OSError):  # A forked child may hold the descriptor too.
                _ask(directory, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, self.number)
            self._directory = None
            directory.close()


def wait_for_writers(folder: Folder, entries: list[CacheEntry]) -> None:
    numbers = {entry.checksum[MARK_DIGITS:] for entry in entries}
    with suppress(OSError), closing(syscalls.Descriptor(folder.files, os.O_RDONLY)) as directory:

        def are_done() -> bool:
            locks = (_ask(directory, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, n) for n in numbers)
            return all(kind == fcntl.F_UNLCK for kind in locks)

        wait_until(are_done, WRITER_SECONDS)


def is_whole(folder: Folder, entry: CacheEntry, fd: int) -> bool:
    """Whether the file matches its checksum, once its writer is done."""
    wait_for_writers(folder, [entry])
    crc, end = 0, entry.nbytes - CHECKSUM_BYTES
    if end < 0 or os.fstat(fd).st_size != entry.nbytes:
        return False
    for at in range(0, end, _STEP_BYTES):
        crc = core.extend_crc32c(crc, os.pread(fd, min(_STEP_BYTES, end - at), at))
    crc = core.extend_crc32c(crc, entry.file_name.encode())
    return os.pread(fd, CHECKSUM_BYTES, end) == crc.to_bytes(CHECKSUM_BYTES, "little")


def _ask(directory: syscalls.Descriptor, command: int, kind: int, number: str) -> int:
    request = _LOCK.pack(kind, os.SEEK_SET, int(number, 16), 1, 0)
    return int(_LOCK.unpack(fcntl.fcntl(directory.fd, command, request))[0])
