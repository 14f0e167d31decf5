"""What the verbs do, once the calling thread has described its memory.

`Store`, its `aio` and its files are thin faces of this. Streams and the current GPU belong to a
thread, so the faces turn arrays into `Memory` and devices into allocators, and from there on the
work may move to any thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from time import perf_counter, thread_time
from typing import NamedTuple

from numpy.typing import ArrayLike

from gds_store.errors import InvalidPath, NotADirectory, NotFound, Operation
from gds_store.memory.allocators import NUMPY, Allocator, Array, allocator
from gds_store.memory.borrow import borrow
from gds_store.memory.cuda import Gpu
from gds_store.memory.host import SMALL_BYTES, empty_bytes
from gds_store.memory.regions import Memory, host_memory
from gds_store.paths import StrPath, names_directory, to_file_key, to_key, to_readable_key
from gds_store.ranges import Ranges, ranges_within, span_within
from gds_store.routes.choice import Choice
from gds_store.routes.router import Router
from gds_store.services.access import Tuning
from gds_store.services.contract import Entry, Metadata, Outdated, Reader, Service
from gds_store.workers import check_cancelled, for_each, io_depth

_SMALL_FILE_BYTES = 512 << 10
_LARGE_FILE_BYTES = 64 << 20


class Transfer(NamedTuple):
    """A finished read or write.

    Attributes:
        nbytes: How many bytes it moved.
        seconds: How long it took, from opening the object to the last byte or the commit.
        route: "host", "bounce", "cufile" or "device". More names may come.
        reason: Why it took that route and how it used the storage, in prose.
    """

    nbytes: int
    seconds: float
    route: str
    reason: str


class Settings(NamedTuple):
    device: str
    framework: str | None
    gds: str
    tuning: Tuning
    on_transfer: Callable[[Transfer], object] | None


class Engine:
    def __init__(self, service: Service, settings: Settings) -> None:
        self.service = service
        self.settings = settings
        self.router = Router(settings.gds, settings.tuning)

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
        """Called outside any `Operation`, so that the callback's errors stay its own."""
        transfer = Transfer(nbytes, perf_counter() - started, *choice)
        if self.settings.on_transfer is not None:
            self.settings.on_transfer(transfer)
        return transfer

    def fill(
        self, reader: Reader, ranges: Ranges, target: Allocator | Memory
    ) -> tuple[Array, Choice]:
        """Read into the caller's memory, or else into a new array of bytes, which is returned."""
        if isinstance(target, Allocator):
            array, memory = target.empty(ranges.nbytes)
        elif target.nbytes == ranges.nbytes:
            array, memory = None, target
        else:
            raise ValueError(f"out has {target.nbytes} bytes, but the ranges have {ranges.nbytes}")
        return array, self.router.read(reader, ranges, memory, new=array is not None)

    def _read(
        self, verb: str, path: StrPath, select: Callable[[int], Ranges], target: Allocator | Memory
    ) -> tuple[Array, Transfer]:
        started = perf_counter()
        with Operation(verb, path):
            reader = self.service.reader(to_readable_key(path))
            try:
                ranges = select(reader.size)
                array, choice = self.fill(reader, ranges, target)
            except Outdated:
                return self._read(verb, path, select, target)
            finally:
                reader.close()
        return array, self.report(ranges.nbytes, started, choice)

    def read(self, path: StrPath, offset: int, size: int | None, target: Allocator) -> Array:
        # As `_read`, but for a small file that generality would cost as much as the I/O.
        started = perf_counter()
        with Operation("read", path):
            reader = self.service.reader(to_readable_key(path))
            try:
                span = span_within(reader.size, offset, size)
                if target is NUMPY and span.nbytes < SMALL_BYTES:
                    array, choice = self.router.read_small(reader, span)
                else:
                    array, choice = self.fill(reader, span, target)
            except Outdated:
                return self.read(path, offset, size, target)
            finally:
                reader.close()
        if self.settings.on_transfer is not None:
            self.report(span.nbytes, started, choice)
        return target.finish(array)

    def read_bytes(self, path: StrPath, offset: int, size: int | None, clamp: bool) -> bytes:
        started = perf_counter()
        with Operation("read", path):
            reader = self.service.reader(to_readable_key(path))
            try:
                start, nbytes = offset, size
                if clamp:
                    start = min(offset, reader.size)
                    nbytes = None if size is None else min(size, reader.size - start)
                span = span_within(reader.size, start, nbytes)
                if span.nbytes < SMALL_BYTES:
                    array, choice = self.router.read_small(reader, span)
                    result = array.tobytes()
                else:
                    result, view = empty_bytes(span.nbytes)
                    choice = self.router.read(reader, span, host_memory(view))
            except Outdated:
                return self.read_bytes(path, offset, size, clamp)
            finally:
                reader.close()
        if self.settings.on_transfer is not None:
            self.report(span.nbytes, started, choice)
        return result

    def read_into(self, path: StrPath, offset: int, out: Memory) -> Transfer:
        return self._read("read_into", path, lambda n: span_within(n, offset, out.nbytes), out)[1]

    def read_ranges(
        self, path: StrPath, offsets: ArrayLike, sizes: ArrayLike, target: Allocator | Memory
    ) -> Array:
        array, _ = self._read(
            "read_ranges", path, lambda n: ranges_within(n, offsets, sizes), target
        )
        return target.finish(array) if isinstance(target, Allocator) else None

    def read_many(self, paths: Iterable[StrPath], target: Allocator) -> list[Array]:
        if isinstance(paths, str | bytes):
            raise TypeError("paths must be a collection of paths, not one path")
        wanted = list(paths)
        arrays: list[Array] = [None] * len(wanted)

        def read_one(index: int) -> None:
            arrays[index] = self.read(wanted[index], 0, None, target)

        # Threads only slow down small files that are cached, and a large file brings its own.
        alone = 0
        while alone < len(wanted) and not self.service.remote:
            check_cancelled()
            started, cpu_started = perf_counter(), thread_time()
            read_one(alone)
            waited = perf_counter() - started > 2 * (thread_time() - cpu_started)
            nbytes, alone = arrays[alone].nbytes, alone + 1
            if nbytes < _LARGE_FILE_BYTES and (waited or nbytes > _SMALL_FILE_BYTES):
                break
        workers = min(len(wanted) - alone, self.settings.tuning.threads or io_depth())
        for_each(read_one, range(alone, len(wanted)), workers)
        return arrays

    def write(self, path: StrPath, data: Memory, if_not_exists: bool, durable: bool) -> Transfer:
        started = perf_counter()
        with Operation("write", path):
            key = to_file_key(path)
            writer = self.service.writer(
                key, if_not_exists=if_not_exists, durable=durable, nbytes=data.nbytes
            )
            with closing(writer):
                choice = self.router.write(writer, 0, data)
                check_cancelled()
                writer.commit()
        return self.report(data.nbytes, started, choice)

    def explain(self, path: StrPath, target: Allocator) -> Choice:
        with (
            Operation("explain", path),
            closing(self.service.reader(to_readable_key(path))) as reader,
        ):
            try:
                return self.router.explain(reader, target.gpu)
            except Outdated:
                return self.explain(path, target)

    def prefetch(self, paths: list[StrPath], gpu: Gpu | None) -> int:
        """Have the cache fetch files and directories. Returns the bytes that it could take."""
        sizes: list[int] = []
        folders: list[StrPath] = []

        def fetch(path: StrPath) -> None:
            with Operation("prefetch", path):
                try:
                    with closing(self.service.reader(to_readable_key(path))) as reader:
                        sizes.append(reader.size * self.router.prefetch(reader, gpu))
                except Outdated:
                    fetch(path)
                except IsADirectoryError:
                    folders.append(path)

        workers = self.settings.tuning.threads or io_depth()
        for_each(fetch, paths, min(len(paths), workers))
        found = (entry for folder in tuple(folders) for entry in self.entries(folder, True))
        files = [entry.path for entry in found if not entry.metadata.is_dir]
        for_each(fetch, files, min(len(files), workers))
        return sum(sizes)

    def stat(self, path: StrPath) -> Metadata:
        with Operation("stat", path):
            metadata = self.service.stat(to_key(path))
            if path != "" and names_directory(path) and not metadata.is_dir:
                raise NotADirectory("it is a file")
            return metadata

    def exists(self, path: StrPath) -> bool:
        try:
            self.stat(path)
        except (NotFound, NotADirectory):
            return False
        return True

    def entries(self, path: StrPath, recursive: bool) -> Iterator[Entry]:
        with Operation("list", path):
            entries = iter(self.service.list(to_key(path), recursive))
            first = next(entries, None)  # so that a bad path fails here, and not in the loop

        def rest() -> Iterator[Entry]:
            if first is not None:
                yield first
                with Operation("list", path):
                    yield from entries

        return rest()

    def create_dir(self, path: StrPath) -> None:
        with Operation("create_dir", path):
            self.service.create_dir(to_key(path))

    def delete(self, path: StrPath, recursive: bool) -> None:
        with Operation("delete", path):
            key = _below_root(path)
            if not names_directory(path) or self.exists(path):
                self.service.delete(key, recursive)

    def copy(self, source: StrPath, target: StrPath) -> None:
        with Operation("copy", source, target):
            self.service.copy(to_file_key(source), to_file_key(target))

    def rename(self, source: StrPath, target: StrPath) -> None:
        with Operation("rename", source, target):
            old, new = _below_root(source), _below_root(target)
            if names_directory(source) or names_directory(target):
                self.stat(f"{old}/")
            self.service.rename(old, new)


def _below_root(path: StrPath) -> str:
    if key := to_key(path):
        return key
    raise InvalidPath("the root itself cannot be deleted, moved or replaced")
