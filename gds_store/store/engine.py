"""The engine, which carries out reads and writes once the calling thread has described its memory.

`Store`, its `aio` and its files are the public entry points. Streams and the current GPU belong to
a thread, so those turn arrays into `Memory` and devices into allocators, and from there on the work
may move to any thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gds_store.errors import Operation, StoreError
from gds_store.memory.allocators import NUMPY, Allocator, Array, allocator
from gds_store.memory.borrow import borrow
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import Memory
from gds_store.paths import StrPath, to_file_key, to_readable_key, to_readable_keys
from gds_store.ranges import Ranges, Span, clamped_span, ranges_within, span_within
from gds_store.routes.choice import HOST, Choice, Facts, choose
from gds_store.routes.router import Router
from gds_store.runtime import order
from gds_store.runtime.workers import check_cancelled, for_each, io_depth
from gds_store.services.contract import Reader, Service
from gds_store.services.fs.reader import SMALL_BYTES, SMALL_HOW
from gds_store.services.hooks import MISSING, Outdated
from gds_store.store.order import WriteOrder
from gds_store.store.tree import Tree
from gds_store.store.unopened import read_unopened
from gds_store.transfer.plans import Tuning

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

# A short read that has to be copied once more to its place pays only up to here.
_SHORT_COPY_BYTES = 256 << 10
# A remote object up to this long is one of the many requests of a `read_many` for the host.
_REMOTE_SHORT_BYTES = 8 << 20
# Of the longer ones, or those of a service that has no such call, so many are read at once.
_REMOTE_READS = 64
# How often an object is opened, if each time a cache's version turns out to be outdated.
_ATTEMPTS = 4


class Transfer(NamedTuple):
    """A finished read or write.

    Attributes:
        nbytes: How many bytes it moved, with those between remote ranges that went as one request.
        seconds: How long it took, from opening the object to the last byte or the commit.
        route: "host", "bounce", "cufile" or "device". More names may come.
        reason: Why it took that route and how it used the storage, in prose.
    """

    nbytes: int
    seconds: float
    route: str
    reason: str


class Settings(NamedTuple):
    """A store's options, once they are checked."""

    device: str
    framework: str | None
    gds: str
    tuning: Tuning
    on_transfer: Callable[[Transfer], object] | None


class Engine:
    """A service with its router and its order of writes, on which reads and writes run."""

    def __init__(self, service: Service, settings: Settings) -> None:
        self.service = service
        self.settings = settings
        self.router = Router(settings.gds, settings.tuning)
        self.order = WriteOrder(service)
        self.tree = Tree(service, self.order)
        how = "one request" if service.remote else SMALL_HOW
        # The route of a short read: to the host, and to a GPU.
        self._short_choices = [
            Choice(choice.route, f"{choice.reason}; {how}")
            for choice in (HOST, choose(Facts(0, False, None), settings.gds))
        ]

    def allocator(self, device: str | None) -> Allocator:
        return allocator(
            self.settings.device if device is None else device, self.settings.framework
        )

    def target(self, out: object, device: str | None, stream: object) -> Allocator | Memory:
        """Where the bytes of a verb with an optional `out` go."""
        if out is None:
            # A new array has no work queued on it but its allocator's, so `stream` has no say.
            return self.allocator(device)
        if device is not None:
            raise ValueError("out has a device of its own; give either out or device")
        return borrow(out, writable=True, stream=stream)

    def report(self, nbytes: int, started: float, choice: Choice) -> Transfer:
        """Tell `on_transfer`. Call it outside any `Operation`, so that its errors stay its own."""
        transfer = Transfer(nbytes, perf_counter() - started, *choice)
        if self.settings.on_transfer is not None:
            self.settings.on_transfer(transfer)
        return transfer

    def fill(
        self, reader: Reader, ranges: Ranges, target: Allocator | Memory
    ) -> tuple[int, Array, Choice]:
        """Read into the caller's memory, or else into a new array of bytes, which is returned."""
        nbytes = ranges.nbytes
        if isinstance(target, Memory) and target.nbytes != nbytes:
            raise ValueError(f"out has {target.nbytes} bytes, but the ranges have {nbytes}")
        is_short = nbytes <= min(self._short_bytes(target), _SHORT_COPY_BYTES) and not target.gpu
        if is_short and len(ranges.parts) == 1:
            data = reader.read_short(ranges.parts.item(1), nbytes)
            if data is not None:
                return self._placed(data, target)
        array, memory = target.empty(nbytes) if isinstance(target, Allocator) else (None, target)
        nbytes, choice = self.router.read(reader, ranges, memory, new=array is not None)
        return nbytes, array, choice

    def _placed(self, data: Array, target: Allocator | Memory) -> tuple[int, Array, Choice]:
        array = target.take(data, self.settings.tuning.staging_bytes)
        return len(data), array, self._short_choices[target.gpu is not None]

    def _on_version(self, key: str, reader: Reader, work: Callable[[Reader], T]) -> T:
        """Work on the reader, and close it. If a cache's version was outdated, try anew."""
        for _ in range(_ATTEMPTS - 1):
            with suppress(Outdated), closing(reader):
                return work(reader)
            reader = self.service.reader(key)
        with closing(reader):
            return work(reader)

    def _opened(self, verb: str, path: StrPath, work: Callable[[Reader], T]) -> T:
        with Operation(verb, path):
            key = to_readable_key(path)
            return self._on_version(key, self.service.reader(key), work)

    def _read_span(
        self,
        verb: str,
        path: StrPath,
        offset: int,
        size: int | None,
        target: Allocator | Memory,
        within: Callable[[int, int, int | None], Span] = span_within,
    ) -> tuple[int, Array, Choice]:
        """Open the object and read one range. A short read takes microseconds: add no steps."""
        with Operation(verb, path):
            key, most_bytes = to_readable_key(path), self._short_bytes(target)
            if not (most_bytes or self.service.remote):  # A first GET can bring the range.
                reader = self.service.reader(key)
            elif isinstance(
                found := self.service.open_or_read(key, offset, size, most_bytes), np.ndarray
            ):
                return self._placed(found, target)
            else:
                reader = found

            def fill(reader: Reader) -> tuple[int, Array, Choice]:
                return self.fill(reader, Ranges.one(*within(reader.size, offset, size)), target)

            return self._on_version(key, reader, fill)

    def _short_bytes(self, target: Allocator | Memory) -> int:
        """Up to which size a read may be done in one call, into new memory on the host."""
        if self.settings.tuning.page_cache == "bypass" or self.router.piece_bytes:
            return 0
        if isinstance(target, Memory) and len(target.regions) > 1:
            return 0
        if target.gpu:
            return 0 if self.settings.gds == "require" else _SHORT_COPY_BYTES
        return _SHORT_COPY_BYTES if isinstance(target, Memory) else SMALL_BYTES

    def read(
        self,
        path: StrPath,
        offset: int,
        size: int | None,
        target: Allocator | Memory,
        clamp: bool = False,
    ) -> Array:
        started, within = perf_counter(), clamped_span if clamp else span_within
        nbytes, array, choice = self._read_span("read", path, offset, size, target, within)
        if self.settings.on_transfer is not None:
            self.report(nbytes, started, choice)
        return _finished(array, target)

    def read_into(self, path: StrPath, offset: int, out: Memory) -> Transfer:
        started = perf_counter()
        done = self.service.remote and read_unopened(self.service, self.router, path, offset, out)
        if done:
            return self.report(done[0], started, done[1])
        nbytes, _, choice = self._read_span("read_into", path, offset, out.nbytes, out)
        return self.report(nbytes, started, choice)

    def read_ranges(
        self,
        path: StrPath,
        offsets: ArrayLike,
        sizes: ArrayLike,
        target: Allocator | Memory,
        out: object,
    ) -> Array:
        """Pack the ranges in the target. Returns the new array, or else `out`."""

        def fill(reader: Reader) -> tuple[int, Array, Choice]:
            return self.fill(reader, ranges_within(reader.size, offsets, sizes), target)

        started = perf_counter()
        nbytes, array, choice = self._opened("read_ranges", path, fill)
        self.report(nbytes, started, choice)
        return _finished(array, target) if out is None else out

    def read_many(self, paths: Iterable[StrPath], target: Allocator) -> list[Array]:
        if isinstance(paths, str | bytes):
            raise TypeError("paths must be a collection of paths, not one path")
        wanted = list(paths)
        arrays = self.read_short(wanted, target)

        def read_one(index: int) -> None:
            arrays[index] = self.read(wanted[index], 0, None, target)

        rest = [index for index, array in enumerate(arrays) if array is None]
        workers = _REMOTE_READS if self.service.remote else io_depth()
        for_each(read_one, rest, min(len(rest), self.settings.tuning.threads or workers))
        return arrays

    def read_short(
        self,
        paths: Sequence[StrPath],
        target: Allocator,
        expected_bytes: int = 0,
        missing: set[StrPath] | None = None,
    ) -> list[Array | None]:
        """Read the short objects together. None is for one that is long or fails: read it alone."""
        tuning, most_bytes = self.settings.tuning, self._short_bytes(target)
        arrays: list[Array | None] = [None] * len(paths)
        try:
            keys = to_readable_keys(paths) if most_bytes else []
        except (StoreError, TypeError):
            return arrays
        workers = tuning.threads or io_depth()
        if self.service.remote:  # The remote engine finds its own level.
            workers = tuning.threads or len(keys)
            for_gpu = min(max(most_bytes, expected_bytes), _REMOTE_SHORT_BYTES)
            most_bytes = for_gpu if target.gpu else _REMOTE_SHORT_BYTES
        # What has yet to be copied to its place counts as staging.
        step = max(1, tuning.staging_bytes // max(most_bytes, 1) if target.gpu else len(keys))
        for first in range(0, len(keys), step):
            started = perf_counter()
            found = self.service.read_short(keys[first : first + step], most_bytes, workers)
            if self.service.remote:
                if missing is not None:
                    missing.update(paths[n] for n, d in enumerate(found, first) if d is MISSING)
                found = [None if data is MISSING else data for data in found]
            if not (datas := [data for data in found if data is not None]):
                continue
            with Operation("read_many", None):
                placed = target.take_all(datas, tuning.staging_bytes)
            finished = iter(placed if target is NUMPY else map(target.finish, placed))
            arrays[first : first + step] = [
                data if data is None else next(finished) for data in found
            ]
            for data in datas if self.settings.on_transfer else ():
                self.report(len(data), started, self._short_choices[target.gpu is not None])
        return arrays

    def write(self, path: StrPath, data: Memory, if_not_exists: bool, durable: bool) -> Transfer:
        if order.pending:
            with Operation("write", path):
                self.order.wait(to_file_key(path))
        return self.write_now(path, data, if_not_exists, durable)

    def write_later(
        self, path: StrPath, data: Memory, if_not_exists: bool, durable: bool
    ) -> Future[Transfer]:
        from gds_store.runtime.futures import submit  # concurrent.futures is slow to import

        with Operation("write", path):
            places, marked = self.order.places(to_file_key(path)), data.marked()
        write = partial(self.write_now, path, marked, if_not_exists, durable)
        return submit(write, remote=self.service.remote, fences=marked.fences, places=places)

    def write_now(
        self, path: StrPath, data: Memory, if_not_exists: bool, durable: bool
    ) -> Transfer:
        started = perf_counter()
        with Operation("write", path):
            key = self.tree.checked(to_file_key(path))
            writer = self.service.writer(
                key, if_not_exists=if_not_exists, durable=durable, nbytes=data.nbytes
            )
            with closing(writer):
                choice = self.router.write(writer, 0, data)
                check_cancelled()
                writer.commit()
        return self.report(data.nbytes, started, choice)

    def explain(self, path: StrPath, target: Allocator) -> Choice:
        return self._opened("explain", path, partial(self.router.explain, gpu=target.gpu))

    def prefetch(self, paths: list[StrPath], gpu: Gpu | None) -> int:
        """Have the cache fetch files and directories. Returns the bytes that it could take."""
        sizes: list[int] = []
        folders: list[StrPath] = []

        def keep(reader: Reader) -> None:
            sizes.append(reader.size * self.router.prefetch(reader, gpu))

        def fetch(path: StrPath) -> None:
            try:
                self._opened("prefetch", path, keep)
            except IsADirectoryError:
                folders.append(path)

        workers = self.settings.tuning.threads or io_depth()
        for_each(fetch, paths, min(len(paths), workers))
        found = (entry for folder in tuple(folders) for entry in self.tree.entries(folder, True))
        files = [entry.path for entry in found if not entry.metadata.is_dir]
        for_each(fetch, files, min(len(files), workers))
        return sum(sizes)


def _finished(array: Array, target: Allocator | Memory) -> Array:
    return target.finish(array) if isinstance(target, Allocator) else None
