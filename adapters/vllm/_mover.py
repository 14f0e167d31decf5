"""The mover between an engine's pages and a `TensorCache`. It knows nothing of vLLM.

A block has a page in each layer. A chunk is so many blocks, and is kept under one key, block
after block.
"""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import gds_store as gs
from gds_store.raw import Memory, Rows, borrow
from gds_store.raw.clients import submit

Bytes: TypeAlias = NDArray[np.uint8]

log = logging.getLogger("vllm.gds_store")

# What a store takes from the pages at a time. The model may have to wait for one such copy.
_BATCH_BYTES = 16 << 20
# What may wait in host memory for a slow disk, once the model needs the pages again.
_HELD_BYTES = 1 << 30


class Blocks(NamedTuple):
    """Blocks of one group of layers, in the order of their tokens.

    Attributes:
        addresses: A row for each block, with the address of its page in each layer.
        sizes: The bytes of each layer's page, without padding. A stage of a pipeline may have no
            layer of a group. Its chunks are then empty, but are kept like any others.
        skip: How many blocks of the first chunk come before these.
    """

    addresses: NDArray[np.integer[Any]]
    sizes: NDArray[np.integer[Any]]
    skip: int = 0


class Outcome(NamedTuple):
    """How a job ended. A failed load leaves zeros in its pages."""

    job: int
    succeeded: bool
    nbytes: int
    seconds: float


class _Chunks(NamedTuple):
    """Chunks of one group. The first and the last may lack blocks."""

    keys: Sequence[bytes]
    blocks: Blocks
    blocks_per_chunk: int
    like: Any

    @property
    def chunk_bytes(self) -> int:
        return int(self.blocks.sizes.sum()) * self.blocks_per_chunk

    @property
    def is_whole(self) -> bool:
        has_all = len(self.blocks.addresses) == len(self.keys) * self.blocks_per_chunk
        return has_all and self.chunk_bytes > 0

    def part(self, first: int, end: int) -> _Chunks:
        addresses, sizes, skip = self.blocks
        start, stop = (n * self.blocks_per_chunk - skip for n in (first, end))
        blocks = Blocks(addresses[max(start, 0) : stop], sizes, max(-start, 0))
        return self._replace(keys=self.keys[first:end], blocks=blocks)

    def batches(self) -> list[_Chunks]:
        step = max(_BATCH_BYTES // max(self.chunk_bytes, 1), 1)
        return [self.part(first, first + step) for first in range(0, len(self.keys), step)]

    def pages(self, blocks_per_row: int = 1) -> Rows:
        sizes = np.tile(self.blocks.sizes, blocks_per_row)
        return Rows(self.like, self.blocks.addresses.reshape(-1, len(sizes)), sizes, wait=False)

    def on_host(self) -> Bytes:
        """A row of zeros for each chunk."""
        return np.zeros((len(self.keys), self.chunk_bytes), np.uint8)

    def copy_to(self, rows: Bytes) -> None:
        if self.chunk_bytes:
            self.pages().copy_to(self._within(rows))

    def copy_from(self, rows: Bytes) -> None:
        if self.chunk_bytes:
            self.pages().copy_from(self._within(rows))

    def _within(self, rows: Bytes) -> Bytes:
        """The part of those rows that has pages."""
        blocks = rows.reshape(len(rows) * self.blocks_per_chunk, -1)
        return blocks[self.blocks.skip :][: len(self.blocks.addresses)]


class _Batch:
    """Chunks on their way to the cache, which any thread may copy from their pages."""

    def __init__(self, chunks: _Chunks, after: Memory) -> None:
        self.keys, self.nbytes = chunks.keys, len(chunks.keys) * chunks.chunk_bytes
        self.rows: Bytes | None = None
        self._chunks: _Chunks | None = chunks
        self._after, self._lock = after, threading.Lock()

    def leave_pages(self, *, keep: bool = True) -> None:
        """On return nothing reads the pages any more. `rows` has their bytes, if they were kept."""
        with self._lock:
            chunks, self._chunks = self._chunks, None
            if chunks and keep:
                shape = len(self.keys), chunks.chunk_bytes
                rows = np.empty(shape, np.uint8) if chunks.is_whole else chunks.on_host()
                self._after.wait()
                chunks.copy_to(rows)
                self.rows = rows


class _Job(NamedTuple):
    future: Future[Outcome]
    batches: list[_Batch] | None  # of a store


class Mover:
    """Stores and loads in the background, for one thread, which is the model's.

    A job follows the work that this thread's stream holds when the job is given. It never raises
    for a fault of storage: its outcome says that it failed.

    Args:
        cache: The mover closes it.
        arrays: All that the pages lie in, of one library and on one device. Each has a contiguous
            row for each block.
    """

    def __init__(
        self, cache: gs.TensorCache, arrays: Sequence[Any], blocks_per_chunk: int = 1
    ) -> None:
        self._cache, self._blocks_per_chunk = cache, blocks_per_chunk
        self._rows = [array[0] for array in arrays]
        self._is_on_gpu = borrow(self._rows[0], writable=True).gpu is not None
        self._jobs: dict[int, _Job] = {}

    def store(self, job: int, keys: Sequence[bytes], groups: Sequence[Blocks]) -> None:
        """Begin to store a chunk under each key. Zeros stand for the blocks that a chunk lacks."""
        now, chunks = self._now(), self._chunks(keys, groups)
        batches = [_Batch(part, now) for group in chunks for part in group.batches()]
        work = _timed(job, "store", groups, lambda: self._store(batches))
        # Stores take turns, on other threads than the loads, for which requests wait.
        future = submit(work, fences=now.fences, places=[(self,)], label=None)
        self._jobs[job] = _Job(future, batches)

    def load(self, job: int, keys: Sequence[bytes], groups: Sequence[Blocks]) -> None:
        """Begin to load. Once it has succeeded, any stream may use the pages."""
        chunks = list(self._chunks(keys, groups))
        work = _timed(job, "load", groups, lambda: self._load(chunks))
        future = submit(work, remote=True, fences=self._now().fences, label=None)
        self._jobs[job] = _Job(future, None)

    def finished(self) -> list[Outcome]:
        """The jobs that have ended since the last call."""
        ended = [job for job, (future, _) in self._jobs.items() if future.done()]
        futures = {job: self._jobs.pop(job).future for job in ended}
        return [
            Outcome(job, False, 0, 0.0) if future.exception() else future.result()
            for job, future in futures.items()
        ]

    def release(self, jobs: Iterable[int]) -> None:
        """Return once these jobs are done with their pages.

        A store is not waited for. What it has yet to read is copied to the host, or else given up.
        """
        batches = (batch for job in self._jobs.values() for batch in job.batches or ())
        room = _HELD_BYTES - sum(batch.nbytes for batch in batches if batch.rows is not None)
        for future, stored in filter(None, map(self._jobs.get, sorted(jobs))):
            if stored is None:
                wait([future])
            for batch in stored or ():
                was_held = batch.rows is not None
                try:
                    batch.leave_pages(keep=batch.nbytes <= room)
                except (gs.StoreError, MemoryError) as error:
                    log.warning("Attention blocks are not stored: %s", error)
                if batch.rows is not None and not was_held:
                    room -= batch.nbytes

    def wait(self, jobs: Iterable[int]) -> None:
        """Return once these jobs have ended."""
        wait([job.future for job in map(self._jobs.get, jobs) if job])

    @property
    def store_route(self) -> str:
        return "bounce" if self._is_on_gpu else "host"

    def load_routes(self) -> set[str]:
        """The routes that loads from the disk have taken so far."""
        taken = {route for route, nbytes in self._cache.routes().items() if nbytes}
        return taken - {"host"} if self._is_on_gpu else taken

    def close(self) -> None:
        """Finish every job, and close the cache."""
        self.wait(self._jobs)
        self._cache.close()

    def _now(self) -> Memory:
        """Its fences are the work that the caller's stream holds now."""
        return borrow(self._rows[0], writable=True).marked()

    def _chunks(self, keys: Sequence[bytes], groups: Sequence[Blocks]) -> Iterator[_Chunks]:
        counts = [-(-(g.skip + len(g.addresses)) // self._blocks_per_chunk) for g in groups]
        if sum(counts) != len(keys):
            raise ValueError(f"there are {len(keys)} keys for {sum(counts)} chunks")
        for count, blocks in zip(counts, groups, strict=True):
            yield _Chunks(keys[:count], blocks, self._blocks_per_chunk, self._rows[0])
            keys = keys[count:]

    def _store(self, batches: list[_Batch]) -> bool:
        # By way of the host, where the checksum is made, so that no page ever waits for a disk.
        try:
            for batch in batches:
                batch.leave_pages()
                if batch.rows is None:
                    return False
                self._cache.put_many(dict(zip(batch.keys, batch.rows, strict=True)))
                batch.rows = None
            return True
        finally:
            for batch in batches:
                batch.leave_pages(keep=False)
                batch.rows = None

    def _load(self, groups: list[_Chunks]) -> bool:
        runs = [run for chunks in groups for run in _runs(chunks)]
        # A checksum is of a whole chunk, so one that lacks blocks goes by way of the host.
        outs = [run.pages(run.blocks_per_chunk) if run.is_whole else run.on_host() for run in runs]
        keys, succeeded = [key for run in runs for key in run.keys], False
        try:
            found = self._cache.get_many(keys, out=[row for rows in outs for row in rows])
            if any(one is None for one in found):
                return False
            for run, rows in zip(runs, outs, strict=True):
                if isinstance(rows, np.ndarray):
                    run.copy_from(rows)
            succeeded = True
        finally:
            if not succeeded:
                _erase(runs)
        return True


def check_route(cache: gs.TensorCache, array: Any) -> None:
    """Raise now what would fail every job, such as `GdsUnavailable`. It only reads the array."""
    key = f"trial {uuid.uuid4()}"
    try:
        cache.put(key, array[0])
        cache.get(key)
    finally:
        cache.delete(key)


def _runs(chunks: _Chunks) -> list[_Chunks]:
    """The whole chunks, and apart from them those that lack blocks."""
    addresses, _, skip = chunks.blocks
    whole = min(skip, 1), (skip + len(addresses)) // chunks.blocks_per_chunk
    return [chunks.part(*ends) for ends in pairwise(sorted({0, *whole, len(chunks.keys)}))]


def _erase(runs: list[_Chunks]) -> None:
    """Damage may read as NaN, which a kernel can spread even from the slots that it masks."""
    for part in (part for run in runs for part in run.batches()):
        part.copy_from(part.on_host())


def _timed(
    job: int, verb: str, groups: Sequence[Blocks], work: Callable[[], bool]
) -> Callable[[], Outcome]:
    def run() -> Outcome:
        began = time.perf_counter()
        try:
            succeeded = work()
        except Exception as error:
            log.warning("A %s of attention blocks failed: %s", verb, error)
            succeeded = False
        nbytes = sum(int(blocks.sizes.sum()) * len(blocks.addresses) for blocks in groups)
        return Outcome(job, succeeded, nbytes, time.perf_counter() - began)

    return run
