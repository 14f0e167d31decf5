"""The benchmark's own files: known bytes, in or out of the page cache."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from gds_store import StoreError, core, system
from gds_store.cli.bench.cases import Work
from gds_store.cli.sizes import KIB, MIB
from gds_store.memory import host
from gds_store.memory.host import Bytes
from gds_store.runtime.workers import for_each
from gds_store.services.fs import directories

_FIRST_BYTES = 256 * KIB
_PIECE_BYTES = 4 * MIB
_ODD_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_EVICTION_TRIES = 20


class StaysCached(Exception):
    """The error for a file that the kernel does not drop from the page cache."""


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    try:
        folder = tempfile.mkdtemp(prefix=".gds-store-bench-", dir=parent)
    except OSError as error:
        cause = f"no scratch file can be made in {parent} ({error.strerror})"
        raise StoreError(cause, fix="Name a writable directory on the same storage.") from error
    try:
        yield Path(folder)
    finally:
        try:
            shutil.rmtree(folder, ignore_errors=True)
        finally:  # A second Ctrl-C may have cut that short.
            shutil.rmtree(folder, ignore_errors=True)


class Scratch(ABC):
    """An object that holds `data`, in which no two 64-bit words are equal and none is zero.

    It doubles until it has `most_bytes`, or until the next doubling would exceed `seconds`.
    """

    def __init__(self, path: Path, most_bytes: int, seconds: float) -> None:
        self.path = path
        data, size, started = host.huge_pages(most_bytes), 0, time.monotonic()
        while not size or (size < most_bytes and 2 * (time.monotonic() - started) < seconds):
            self.data = data[: max(2 * size, _FIRST_BYTES)]
            _fill(self.data[size:], size)
            self._grow(size)
            size = len(self.data)

    @abstractmethod
    def _grow(self, old_bytes: int) -> None:
        """Make the object, which holds the start of `data`, hold all of it."""

    @abstractmethod
    def prepare(self, work: Work, offsets: list[int], nbytes: int) -> None:
        """Put these ranges into the page cache or out of it, as the work needs."""

    @abstractmethod
    def was_written(self, path: Path, offset: int, nbytes: int) -> bool:
        """Whether another object in the folder holds just this range of the data."""

    @abstractmethod
    def remove(self, paths: list[Path]) -> None: ...

    def matches(self, offset: int, nbytes: int, fetch: Callable[[int, int], Bytes]) -> bool:
        """Whether `fetch(position, nbytes)` gives this range of the data, piece by piece."""
        wrong = []

        def compare(position: int, length: int) -> None:
            got, expected = fetch(position, length), self.data[offset + position :][:length]
            if len(got) != length or (got.view(np.uint64) != expected.view(np.uint64)).any():
                wrong.append(position)

        _in_pieces(nbytes, compare)
        return not wrong


class ScratchFile(Scratch):
    """A synced local file."""

    def __init__(self, folder: Path, most_bytes: int, seconds: float) -> None:
        super().__init__(folder / "source", most_bytes, seconds)

    def _grow(self, old_bytes: int) -> None:
        _append(self.path, self.data[old_bytes:])

    def prepare(self, work: Work, offsets: list[int], nbytes: int) -> None:
        (self.evict if work is Work.COLD else self.cache)(offsets, nbytes)

    def cache(self, offsets: list[int], nbytes: int) -> None:
        """Bring ranges into the page cache."""
        with self.path.open("rb") as file:

            def touch(offset: int) -> None:
                _in_pieces(nbytes, lambda at, length: os.pread(file.fileno(), length, offset + at))

            for_each(touch, offsets, min(len(offsets), system.cores()))

    def evict(self, offsets: list[int], nbytes: int) -> None:
        """Drop the file from the page cache, and see that the ranges are gone."""
        probes = [offset + at for offset in offsets for at in (0, nbytes // 2, nbytes - 1)]
        _evict(self.path, probes)

    def cold_files(self, offsets: list[int], nbytes: int) -> list[Path]:
        """Files that hold these ranges, and are not cached."""
        paths = [self.path.with_name(f"small-{offset}-{nbytes}") for offset in offsets]
        for path, offset in zip(paths, offsets, strict=True):
            if not path.exists():
                _append(path, self.data[offset:][:nbytes])
            _evict(path, [0, nbytes - 1])
        return paths

    def was_written(self, path: Path, offset: int, nbytes: int) -> bool:
        with path.open("rb") as file:
            fd = file.fileno()
            return os.fstat(fd).st_size == nbytes and self.matches(
                offset, nbytes, lambda at, n: np.frombuffer(os.pread(fd, n, at), np.uint8)
            )

    def remove(self, paths: list[Path]) -> None:
        """Delete files for good, so that no later sync has to pay for it."""
        for path in paths:
            path.unlink(missing_ok=True)
        directories.sync(str(self.path.parent))


def _append(path: Path, data: Bytes) -> None:
    with path.open("ab") as file:
        file.write(data.data)
        file.flush()
        os.fsync(file.fileno())


def _evict(path: Path, probes: list[int]) -> None:
    with closing(core.File(str(path))) as file:
        for _ in range(_EVICTION_TRIES):
            with suppress(AttributeError, OSError):
                os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
            if not any(map(file.holds, probes)):
                return
            time.sleep(0.01)  # Pages that are still being read ahead cannot be dropped.
    raise StaysCached("the file system keeps the file in memory, so no read would be cold")


def _fill(out: Bytes, offset: int) -> None:
    def fill_piece(position: int, nbytes: int) -> None:
        first = (offset + position) // 8 + 1
        counts = np.arange(first, first + nbytes // 8, dtype=np.uint64)
        np.multiply(counts, _ODD_FACTOR, out=out[position:][:nbytes].view(np.uint64))

    _in_pieces(len(out), fill_piece)


def _in_pieces(nbytes: int, task: Callable[[int, int], object]) -> None:
    starts = range(0, nbytes, _PIECE_BYTES)
    workers = min(len(starts), system.cores())
    for_each(lambda start: task(start, min(_PIECE_BYTES, nbytes - start)), starts, workers)
