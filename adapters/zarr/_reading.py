"""Zarr's requests for bytes, as reads into the memory that its prototype asks for."""

from __future__ import annotations

import asyncio
from functools import partial
from time import perf_counter

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.buffer import gpu
from zarr.core.buffer import BufferPrototype

from gds_store.engine import Engine
from gds_store.errors import IsADirectory, NotADirectory, NotFound
from gds_store.memory.allocators import NUMPY, Allocator, Array, allocator
from gds_store.ranges import Span
from gds_store.services.fs.service import FsService

# A directory is no key, and nor is anything below a file.
NO_SUCH_KEY = (NotFound, IsADirectory, NotADirectory)

# About what it costs to hand a read to a thread and to get its result back.
_QUICK_SECONDS = 200e-6
# Once reads have overrun that by this much in all, threads take over for many times as long.
_PATIENCE_SECONDS = 2e-3
_PENALTY = 50


class Dispatcher:
    """Makes local reads on the event loop while they are quick, and all others on threads."""

    def __init__(self) -> None:
        self._overrun_seconds = 0.0
        self._threads_until = 0.0

    def __reduce__(self) -> tuple[type[Dispatcher], tuple[()]]:
        return Dispatcher, ()  # The clock means nothing on another machine.

    async def read(
        self, engine: Engine, path: str, request: ByteRequest | None, target: Allocator
    ) -> Array | None:
        started = perf_counter()
        local = target is NUMPY and isinstance(engine.service, FsService)
        if not local or started < self._threads_until:
            # The memory is the read's own, so a cancellation need not wait as `offload` does.
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(None, read, engine, path, request, target)
        array = read(engine, path, request, target)
        overrun = max(0.0, self._overrun_seconds + perf_counter() - started - _QUICK_SECONDS)
        if overrun > _PATIENCE_SECONDS:
            self._threads_until, overrun = started + _PENALTY * overrun, 0.0
        self._overrun_seconds = overrun
        return array


def allocator_for(prototype: BufferPrototype) -> Allocator:
    """Zarr works on its thread's current GPU, whatever the store's device and framework are."""
    return allocator("cuda", None) if issubclass(prototype.buffer, gpu.Buffer) else NUMPY


def read(engine: Engine, path: str, request: ByteRequest | None, target: Allocator) -> Array | None:
    """As many of the bytes as the object has, or None if there is no such object."""
    try:
        if request is None:
            return engine.read(path, 0, None, target)
        return engine._read("read", path, partial(_clamp, _as_slice(request)), target)[0]
    except NO_SUCH_KEY:
        return None


def _as_slice(request: ByteRequest) -> slice:
    match request:
        case RangeByteRequest(start, end) if start >= 0 and end >= 0:
            return slice(start, end)
        case OffsetByteRequest(offset) if offset >= 0:
            return slice(offset, None)
        case SuffixByteRequest(suffix) if suffix >= 0:
            return slice(-suffix, None) if suffix else slice(0)
    raise ValueError(f"Unexpected byte_range, got {request!r}")


def _clamp(part: slice, size: int) -> Span:
    start, stop, _ = part.indices(size)
    return Span(int(start), max(int(stop - start), 0))
