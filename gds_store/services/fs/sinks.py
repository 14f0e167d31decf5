"""The two ways to write a local file: through the page cache, and past it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gds_store.memory import host
from gds_store.memory.regions import HostRegion
from gds_store.services.access import Sink
from gds_store.services.fs import syscalls
from gds_store.system import PAGE_BYTES


class Buffered(Sink):
    """One worker, since file systems let one buffered write at a time into a file."""

    def __init__(self, fd: int, note: str) -> None:
        self.note = note
        self._fd = fd

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        syscalls.write_at(self._fd, views, offset)


class Direct(Buffered):
    """O_DIRECT for whole pages. It turns into its base class if the file system refuses."""

    def __init__(self, fd: int, note: str, workers: int, staging_bytes: int) -> None:
        super().__init__(fd, note)
        self._staging_bytes = staging_bytes
        self._direct_fd = -1
        try:
            self._direct_fd = syscalls.reopen_direct(fd, os.O_WRONLY)
            self.uncached, self.workers = True, workers
        except OSError as error:
            self.note = syscalls.refusal_note(error)

    def release(self) -> None:
        if self._direct_fd >= 0:
            os.close(self._direct_fd)

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        region = HostRegion(list(views))
        head = min(-offset % PAGE_BYTES, region.nbytes)
        tail = (region.nbytes - head) % PAGE_BYTES
        body = region.nbytes - head - tail
        if not (self.uncached and body):
            return super().write(offset, views)
        try:
            self._write_pages(offset + head, region.window(head, body), body)
        except OSError as error:
            if not syscalls.is_refusal(error):
                raise
            self.uncached, self.note = False, syscalls.refusal_note(error)
            return super().write(offset, views)
        super().write(offset, region.window(0, head))
        return super().write(offset + head + body, region.window(head + body, tail))

    def _write_pages(self, offset: int, views: list[memoryview], nbytes: int) -> None:
        if len(views) == 1 and host.address_of(views[0]) % PAGE_BYTES == 0:
            return syscalls.write_at(self._direct_fd, views, offset)

        def write(stage: memoryview) -> None:
            host.gather(stage, views)
            syscalls.write_at(self._direct_fd, [stage[:nbytes]], offset)

        return syscalls.staged(self._staging_bytes, write)
