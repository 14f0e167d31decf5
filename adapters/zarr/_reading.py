"""Zarr's requests for bytes, as reads into the memory that its prototype asks for."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.buffer import gpu
from zarr.core.buffer import BufferPrototype

from gds_store.errors import IsADirectory, NotADirectory, NotFound
from gds_store.memory.allocators import NUMPY, Allocator, Array, allocator
from gds_store.ranges import clamped_span
from gds_store.services.fs.service import FsService
from gds_store.store import Store
from gds_store.store.engine import Transfer
from gds_store.store.handle import Handle

# A directory is no key, and nor is anything below a file.
NO_SUCH_KEY = (NotFound, IsADirectory, NotADirectory)


class Dispatcher:
    """Reads on threads. Small local files that are asked for together share one call."""

    def __init__(self) -> None:
        self._batches: dict[tuple[asyncio.AbstractEventLoop, Allocator], _Batch] = {}

    def __reduce__(self) -> tuple[type[Dispatcher], tuple[()]]:
        return Dispatcher, ()

    async def read(
        self, store: Store, path: str, request: ByteRequest | None, target: Allocator
    ) -> Array | None:
        loop = asyncio.get_running_loop()
        if request is None and isinstance(store.service, FsService):
            if (loop, target) not in self._batches:
                self._batches[loop, target] = []
                loop.call_soon(self._send, store, loop, target)
            self._batches[loop, target].append((path, future := loop.create_future()))
            if (array := await future) is not None:
                return array
        # The memory is the read's own, so a cancellation need not wait as `offload` does.
        return await loop.run_in_executor(None, read, store, path, request, target)

    def _send(self, store: Store, loop: asyncio.AbstractEventLoop, target: Allocator) -> None:
        paths, futures = zip(*self._batches.pop((loop, target)), strict=True)

        def answer(done: asyncio.Future[list[Array | None]]) -> None:
            for index, future in enumerate(futures):
                with suppress(asyncio.InvalidStateError):  # It has been cancelled.
                    if error := done.exception():
                        future.set_exception(error)
                    else:
                        future.set_result(done.result()[index])

        try:
            sent = loop.run_in_executor(None, _read_short, store, paths, target)
        except RuntimeError as error:  # At exit. Unanswered, the readers would wait for ever.
            (sent := loop.create_future()).set_exception(error)
        sent.add_done_callback(answer)


def _read_short(store: Store, paths: Sequence[str], target: Allocator) -> list[Array | None]:
    """They move in one call, and are reported as one transfer."""
    if not (report := store.settings.on_transfer):
        return store.read_short(target, paths)
    each: list[Transfer] = []
    arrays = store.variant(on_transfer=each.append).read_short(target, paths)
    if each:
        report(each[-1]._replace(nbytes=sum(transfer.nbytes for transfer in each)))
    return arrays


_Batch: TypeAlias = list[tuple[str, "asyncio.Future[Array | None]"]]


def allocator_for(prototype: BufferPrototype) -> Allocator:
    """Zarr works on its thread's current GPU, whatever the store's device and framework are."""
    return allocator("cuda", None) if issubclass(prototype.buffer, gpu.Buffer) else NUMPY


def read(store: Store, path: str, request: ByteRequest | None, target: Allocator) -> Array | None:
    """As many of the bytes as the object has, or None if there is no such object."""
    try:
        return store.read_as(target, path, *_offset_and_size(request), clamp=True)
    except NO_SUCH_KEY:
        return None


def read_ranges(
    store: Store, path: str, requests: Sequence[ByteRequest | None], target: Allocator
) -> list[Array] | None:
    """As `read`, of one version and in one transfer."""
    try:
        with Handle(store, path) as file:
            spans = [clamped_span(file.size, *_offset_and_size(request)) for request in requests]
            return file.read_list([s.offset for s in spans], [s.nbytes for s in spans], target)
    except NO_SUCH_KEY:
        return None


def _offset_and_size(request: ByteRequest | None) -> tuple[int, int | None]:
    match request:
        case None:
            return 0, None
        case RangeByteRequest(start, end) if start >= 0 and end >= 0:
            return start, max(end - start, 0)
        case OffsetByteRequest(offset) if offset >= 0:
            return offset, None
        case SuffixByteRequest(suffix) if suffix >= 0:
            return -suffix, suffix
    raise ValueError(f"Unexpected byte_range, got {request!r}")
