"""A stream on which kernels work through tables of spans, and the memory that they use."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gds_store.errors import DeviceError
from gds_store.memory.allocators import Allocator, Array, allocator
from gds_store.memory.copies import copy
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import Memory, host_memory
from gds_store.ranges import Int64s
from gds_store.runtime.workers import and_finally, check_cancelled

T = TypeVar("T")

OPTIONS = ("--std=c++17", "--fmad=false")
_ALIGNMENT_BYTES = 16
_BLOCK_THREADS = 256
_THREAD_STEPS = 4
_MAX_GRID_Y = 65535

_compiling = threading.Lock()


class Unusable(DeviceError):
    """The error for a kernel that does not compile, or a call that nvCOMP refuses."""


@dataclass(frozen=True)
class Spans:
    """Runs of device memory. Each belongs to the chunk, or the other span, that `owners` gives."""

    owners: Int64s
    starts: Int64s
    sizes: Int64s

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, which: Any) -> Spans:
        return Spans(self.owners[which], self.starts[which], self.sizes[which])

    @staticmethod
    def joined(some: list[Spans]) -> Spans:
        columns = [np.array([spans.owners, spans.starts, spans.sizes]) for spans in some]
        return Spans(*np.concatenate([np.zeros((3, 0), np.int64), *columns], axis=1))

    @property
    def ends(self) -> Int64s:
        return self.starts + self.sizes

    def inner(self, head: Any, tail: Any = 0) -> Spans:
        """Without so many bytes at the start and at the end."""
        return Spans(self.owners, self.starts + head, self.sizes - head - tail)


class Lane:
    """One thread's work on a GPU. What it allocates is `kept` until the work is over."""

    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self.gpu, self.stream = gpu, stream
        self.allocator: Allocator = allocator(f"cuda:{gpu.index}", None)
        self.kept: list[Array] = []

    def empty(self, nbytes: int) -> tuple[int, Memory]:
        """The address of new memory, and that memory."""
        array, memory = self.allocator.empty(max(nbytes, 1))
        self.kept.append(array)
        return array.data.ptr, memory.window(0, nbytes)

    def spans(self, owners: Int64s, sizes: Any) -> Spans:
        """New ones, each aligned for any decoder."""
        sizes = np.broadcast_to(sizes, len(owners)).astype(np.int64)
        padded = sizes + -sizes % _ALIGNMENT_BYTES
        address, _ = self.empty(int(padded.sum()))
        return Spans(owners, address + padded.cumsum() - padded, sizes)

    def upload(self, *arrays: np.ndarray[Any, Any]) -> tuple[list[int], Memory]:
        """The address of each, in one copy. The memory is that of the last."""
        datas = [array.tobytes() for array in arrays]
        padded = [data + bytes(-len(data) % _ALIGNMENT_BYTES) for data in datas]
        *offsets, nbytes = np.cumsum([0, *map(len, padded)]).tolist()
        address, memory = self.empty(nbytes)
        copy(host_memory(memoryview(b"".join(padded))), memory)
        return [address + at for at in offsets], memory.window(offsets[-1], len(datas[-1]))

    def download(self, memory: Memory, dtype: Any = np.int64) -> Any:
        data = np.empty(memory.nbytes, np.uint8)
        copy(memory, host_memory(data.data))
        return data.view(dtype)

    def launch(self, kernel: str, rows: int, steps: int, *addresses: int) -> None:
        """Queue "file.function", with threads for at most so many steps on each row."""
        check_cancelled()
        with _compiling:
            function = _function(self.gpu, kernel)
        threads = min(max(steps, 1), _BLOCK_THREADS)
        blocks = min(steps // (threads * _THREAD_STEPS) + 1, _MAX_GRID_Y)
        function((rows, blocks), (threads,), tuple(map(np.uint64, addresses)))

    def run(self, kernel: str, columns: list[ArrayLike], steps: Any = 1, results: int = 0) -> Any:
        """Run a kernel of bytes.cu on a table. Gives its results, which begin as zeros."""
        table = np.stack(np.broadcast_arrays(*columns), axis=1, dtype=np.int64)
        found = np.zeros(results, np.int64)
        if not len(table):
            return found
        addresses, memory = self.upload(table, found)
        self.launch(
            f"bytes.{kernel}", len(table), int(np.max(steps)), *addresses[: 1 + (results > 0)]
        )
        return self.download(memory) if results else found

    def unshuffle(self, source: Spans, targets: Int64s, item_bytes: Any) -> None:
        self.run("unshuffle", [source.starts, targets, source.sizes, item_bytes], source.sizes)

    def copy(self, source: Spans, targets: Int64s) -> None:
        self.unshuffle(source, targets, 1)

    def peek(self, starts: Int64s, dtype: Any) -> Any:
        """The item at each address, on the host."""
        dtype, count = np.dtype(dtype), len(starts)
        if not count:
            return np.empty(0, dtype)
        address, memory = self.empty(count * dtype.itemsize)
        targets = address + np.arange(count) * dtype.itemsize
        self.copy(Spans(starts, starts, np.full(count, dtype.itemsize)), targets)
        return self.download(memory, dtype)


def on_lane(gpu: Gpu, work: Callable[[Lane], T]) -> T:
    """Do work on a stream of its own. It returns or raises only when that stream is idle."""
    handle = gpu.take_stream()
    try:
        with gpu.current(), gpu.cuda.cupy.cuda.Stream.from_external(_Handle(handle)) as stream:
            # Held here, as not every allocator that CuPy may be given waits for the kernels.
            lane = Lane(gpu, stream)
            return and_finally(lambda: work(lane), gpu.fence(handle).wait)
    finally:
        gpu.give_back_stream(handle)


@functools.cache
def compiles(gpu: Gpu, kernel: str) -> bool:
    """False where CuPy lacks NVRTC, which the routes themselves do not need."""
    try:
        with _compiling, gpu.current():
            _function(gpu, kernel)
    except Unusable:
        return False
    return True


@dataclass
class _Handle:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def source_of(file: str) -> str:
    return resources.files(__package__).joinpath(f"{file}.cu").read_text()


@functools.cache
def _module(gpu: Gpu, file: str) -> Any:
    return gpu.cuda.cupy.RawModule(code=source_of(file), options=OPTIONS)


@functools.cache
def _function(gpu: Gpu, kernel: str) -> Any:
    file, name = kernel.split(".")
    try:
        return _module(gpu, file).get_function(name)
    except gpu.cuda.failures:
        raise
    except Exception as error:  # CuPy has no one type for a missing compiler or header.
        raise Unusable(f"CuPy cannot compile a kernel ({' '.join(str(error).split())})") from error
