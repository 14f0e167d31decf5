"""The count of a dataset's epochs, which its copies in a DataLoader's workers share."""

from __future__ import annotations

import fcntl
import multiprocessing
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from gds_store.raw.pytorch import Process

_REMEMBERED = 16


class _Loop(NamedTuple):
    """A loop of a DataLoader that some of its workers have yet to begin."""

    base_seed: int
    epoch: int
    awaited: set[int]


@dataclass
class _Count:
    """One rank's count.

    Attributes:
        upcoming: The next loop's epoch, for each of the latest calls of `set`, by its number.
        is_in_workers: The latest loop ran in workers.
    """

    upcoming: dict[int, int]
    loops: list[_Loop] = field(default_factory=list)
    is_in_workers: bool = False


class Epochs:
    """A counter that gives each loop the next epoch, and all workers of one loop the same.

    A worker has a copy of the dataset, which is dropped after one loop or never brought up to date.
    So the count lies in a nameless file, which they inherit. Ranks may inherit it too, and each
    has a count of its own there.
    """

    def __init__(self, epoch: int = 0, setting: int = 0, descriptor: int | None = None) -> None:
        self._setting, self._epoch = setting, epoch  # as of the time when this copy was made
        self._is_persistent = False
        if descriptor is None:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        self._file = descriptor
        weakref.finalize(self, os.close, self._file).atexit = False

    def __reduce__(self) -> tuple[type[Epochs], tuple[int]]:
        return Epochs, (self.upcoming(),)

    def upcoming(self) -> int:
        return self.latest()[1]

    def latest(self) -> tuple[int, int]:
        """How often `set` has been called, and the next loop's epoch."""
        with self._count() as count:
            return max(count.upcoming.items())

    def set(self, epoch: int) -> None:
        with self._count() as count:
            self._setting, self._epoch = max(count.upcoming) + 1, epoch
            count.upcoming[self._setting] = epoch
            count.upcoming.pop(self._setting - _REMEMBERED, None)

    def begin(self, resumed: int | None = None) -> int:
        """The epoch of the loop that this process begins. The next loop gets the one after it."""
        worker = get_worker_info()
        with self._count() as count:
            setting, count.is_in_workers = max(count.upcoming), worker is not None
            if worker:
                # A `set` that came after a loop was made is for the next, however late we start.
                setting = setting if self._is_persistent else self._setting
                self._is_persistent, base_seed = True, worker.seed - worker.id
                for loop in count.loops:
                    if loop.base_seed == base_seed and worker.id in loop.awaited:
                        loop.awaited.remove(worker.id)
                        return loop.epoch if resumed is None else resumed
            epoch = count.upcoming.get(setting, self._epoch) if resumed is None else resumed
            count.upcoming[setting] = epoch + 1
            if worker:
                others = {*range(worker.num_workers)} - {worker.id}
                loops = [*count.loops[-_REMEMBERED:], _Loop(base_seed, epoch, others)]
                count.loops = [loop for loop in loops if loop.awaited]
            return epoch

    def peek(self) -> int:
        """The epoch of a loop without workers, which counts only once it has `passed`."""
        with self._count() as count:
            count.is_in_workers = False
            return count.upcoming[max(count.upcoming)]

    def passed(self, epoch: int) -> None:
        if get_worker_info() is None:
            with self._count() as count:
                if count.upcoming[setting := max(count.upcoming)] == epoch:
                    count.upcoming[setting] = epoch + 1

    def is_in_workers(self) -> bool:
        """Whether this is the rank's own process, and its latest loop ran in workers."""
        if get_worker_info():
            return False
        with self._count() as count:
            return count.is_in_workers

    @contextmanager
    def _count(self) -> Iterator[_Count]:
        parent = get_worker_info() and multiprocessing.parent_process()
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            stored = os.pread(self._file, os.fstat(self._file).st_size, 0)
            counts = pickle.loads(stored) if stored else {}
            rank = parent.pid if parent else Process().pid
            yield counts.setdefault(rank, _Count({self._setting: self._epoch}))
            os.pwrite(self._file, pickle.dumps(counts), 0)
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)

    def for_child(self) -> tuple[Any, ...]:
        return _inherited, (self._epoch, self._setting, DupFd(self._file))


def _inherited(epoch: int, setting: int, descriptor: Any) -> Epochs:
    return Epochs(epoch, setting, descriptor.detach())


ForkingPickler.register(Epochs, Epochs.for_child)
