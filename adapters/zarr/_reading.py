"""Zarr's requests for bytes, as reads into the memory that its prototype asks for."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.buffer import gpu
from zarr.core.buffer import BufferPrototype

from gds_store import IsADirectory, NotADirectory, NotFound, Store, Transfer
from gds_store.raw import Allocator, Array, Handle, allocator
from gds_store.raw.clients import NUMPY, clamped_span, submit

T = TypeVar("T")
_Batch: TypeAlias = tuple[list[str], "asyncio.Task[list[Array | None]]"]

# A directory is no key, and nor is anything below a file.
NO_SUCH_KEY = (NotFound, IsADirectory, NotADirectory)


class Dispatcher:
    """A queue of reads for threads. Small local files asked for together share one call."""

    def __init__(self) -> None:
        self._batches: dict[tuple[asyncio.AbstractEventLoop, Allocator], _Batch] = {}

    def __reduce__(self) -> tuple[type[Dispatcher], tuple[()]]:
        return Dispatcher, ()

    async def read(
        self, store: Store, path: str, request: ByteRequest | None, target: Allocator
    ) -> Array | None:
        if request is None and not store.remote:
            key = asyncio.get_running_loop(), target
            if key not in self._batches:
                self._batches[key] = [], asyncio.create_task(self._send(store, target))
            paths, sent = self._batches[key]
            index = len(paths)
            paths.append(path)
            if (array := (await asyncio.shield(sent))[index]) is not None:
                return array
        return await _start(store, partial(read, store, path, request, target))

    async def _send(self, store: Store, target: Allocator) -> list[Array | None]:
        """It starts once the tasks that were ready have added their paths."""
        paths, _ = self._batches.pop((asyncio.get_running_loop(), target))
        return await _start(store, partial(_read_short, store, paths, target))


def _start(store: Store, work: Callable[[], T]) -> asyncio.Future[T]:
    """The memory is the read's own, so a cancellation need not wait as `offload` does."""
    return asyncio.wrap_future(submit(work, remote=store.remote, label=None))


def _read_short(store: Store, paths: Sequence[str], target: Allocator) -> list[Array | None]:
    """They move in one call, and are reported as one transfer."""
    if not (report := store.settings.on_transfer):
        return store.read_short(target, paths)
    each: list[Transfer] = []
    arrays = store.variant(on_transfer=each.append).read_short(target, paths)
    if each:
        report(each[-1]._replace(nbytes=sum(transfer.nbytes for transfer in each)))
    return arrays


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
