"""An array in chunks, of any format, and the way that each of its chunks takes.

A GPU's decoder has the first turn, then the host's. The owner gets the encodings that they lack.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any, Self

import numpy as np

from gds_store.errors import StoreError, Unsupported
from gds_store.formats.arrays.cf import Decoding
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.index import Picks
from gds_store.formats.arrays.pieces import Pieces, Refile
from gds_store.formats.arrays.read import Read
from gds_store.formats.arrays.selection import Axis, strides_of
from gds_store.formats.arrays.swapped import is_swappable
from gds_store.formats.chunks import cache, choice, codecs
from gds_store.formats.chunks.batch import Batch, Box, Chunk, Decoder, Extent
from gds_store.formats.chunks.cut import Cut, counts_of
from gds_store.formats.chunks.fetch import fetch, most_stored_bytes, pool
from gds_store.formats.chunks.host import HostDecoder, Keep, runs_of
from gds_store.formats.chunks.layout import UNKNOWN_STEPS, Layout
from gds_store.formats.chunks.result import Result, flattened
from gds_store.formats.headers import Stored
from gds_store.memory.borrow import borrow
from gds_store.memory.cuda import Gpu
from gds_store.memory.host import Bytes
from gds_store.runtime.workers import check_cancelled, for_each
from gds_store.services.metadata import Version
from gds_store.store.handle import Handle

# How much is put together on the host for a GPU at a time, or given to the owner.
SLAB_BYTES = 32 << 20
BATCH_CHUNKS = 4096
_OPEN_CHUNKS = 64
_BY_HOST = "the chunks are decoded on the host, as "
BY_NVCOMP = "nvCOMP decompresses its chunks on the GPU"
_UNEXPECTED = "a chunk is not as expected"


class Chunked(Pieces):
    """An array in chunks. `decode` is as for `open_array`."""

    def __init__(self, file: Handle, shape: tuple[int, ...], layout: Layout, decode: str) -> None:
        self.file, self.stored = file, Stored(0, layout.encoding.dtype, shape)
        self.chunks = layout.encoding.shape if layout.is_chunked else None
        self._layout, self._decode, self._cache = layout, decode, cache.ChunkCache()

    def refiled(self, change: Refile) -> Self:
        twin = copy.copy(self)
        twin.file = change(self.file)
        return twin

    @property
    def is_encoded(self) -> bool:
        layout = self._layout
        return layout.is_chunked and bool(layout.obstacle or layout.encoding.steps)

    def undecoded(self) -> tuple[float, str]:
        """As for a machine that has nvCOMP."""
        layout, shape = self._layout, self.stored.shape
        if layout.obstacle:
            return 0.0, self._by_owner(layout.obstacle)
        why = self._why_host(math.prod(counts_of(shape, layout.encoding.shape)))
        if not why and choice.needs_nvcomp(layout.encoding):
            return 1.0, BY_NVCOMP
        if not why:
            return 1.0, "its chunks are decoded and put together on the GPU"
        is_usable = self.stored.dtype.isnative or is_swappable(self.stored.dtype)
        if not self.is_encoded and self.stored.nbytes and is_usable:
            nowhere = Destination(np.empty(0), self.stored.dtype)
            if layout.reads(self.file, Picks.of(shape, ...), nowhere, lambda count: False):
                return 1.0, "its chunks are stored as they are"
        return 0.0, _BY_HOST + why

    def _why_host(self, count: int) -> str | None:
        return choice.why_host(self._layout.encoding, count, self._decode, self.file.requires_gds)

    def reads(self, picks: Picks, dest: Destination) -> list[Read]:
        gpu, layout = _gpu_of(dest), self._layout

        def by_gpu(count: int) -> bool:
            return gpu is not None and not self._why_host(count)

        is_plain = not (layout.obstacle or layout.encoding.steps)
        if is_plain and (reads := layout.reads(self.file, picks, dest, by_gpu)):
            return reads
        if not self.fill_scaled(picks, dest, None):
            assert gpu
            file = self.file.via_host(str(self._decoder(gpu, picks, None)))
            self._run(partial(self._upload, file, picks, dest))
        return []

    def fill_scaled(self, picks: Picks, dest: Destination, scaling: Decoding | None) -> bool:
        if not (gpu := _gpu_of(dest)):
            work = partial(self._on_host, self.file, picks, dest, scaling)
        elif isinstance(decoder := self._decoder(gpu, picks, scaling), str):
            return False  # The stored items are fewer bytes to upload than their values.
        else:
            work = partial(self._on_gpu, decoder, picks, dest, scaling)
        self._run(work)
        return True

    def _run(self, work: Callable[[], None]) -> None:
        self._layout.unchanged(self.file, work)
        pool.trim()

    def _decoder(self, gpu: Gpu, picks: Picks, scaling: Decoding | None) -> Decoder | str:
        if not (obstacle := self._layout.obstacle):
            encoding = replace(self._layout.encoding, scaling=scaling)
            cut = Cut(picks, encoding.shape)
            is_slight, requires_gds = self._is_slight(picks, cut), self.file.requires_gds
            found = choice.decoder_for(
                encoding, len(cut), self._decode, gpu, requires_gds, is_slight
            )
            return _BY_HOST + found if isinstance(found, str) else found
        if self._decode == "gpu":
            cause = self._by_owner(obstacle)
            raise Unsupported(cause, fix='Use decode="auto".', path=self.file.path)
        return self._by_owner(obstacle)

    def _by_owner(self, why: str) -> str:
        return f"{self._layout.owner} reads it on the host, as {why}"

    def _for_owner(self, file: Handle, why: str) -> Handle:
        to_gpu = file.staging is not None and file.staging.route != "host"
        return file.via_host(self._by_owner(why), to_gpu=to_gpu)

    def _for_batches(
        self,
        work: Callable[[Batch], object],
        file: Handle,
        chunks: Iterator[Chunk],
        scaling: Decoding | None,
    ) -> None:
        while some := [*islice(chunks, BATCH_CHUNKS)]:
            with closing(self._layout.batches(file, some)) as batches:
                for batch in batches:
                    work(batch._replace(encoding=replace(batch.encoding, scaling=scaling)))

    def _on_gpu(
        self, decoder: Decoder, picks: Picks, dest: Destination, scaling: Decoding | None
    ) -> None:
        def decode(batch: Batch) -> None:
            known, left = _by_steps(batch.chunks)
            left += decoder.decode(batch._replace(chunks=known), dest) if known else ()
            for some in runs_of(left, max(SLAB_BYTES // batch.encoding.nbytes, 1)):
                self._upload_chunks(batch._replace(chunks=some), dest)

        encoding = self._layout.encoding
        chunks = Cut(picks, encoding.shape).chunks(encoding, dest)
        self._for_batches(decode, self.file, chunks, scaling)

    def _upload(self, file: Handle, picks: Picks, dest: Destination) -> None:
        """One slab is decoded while another is uploaded."""
        (memory := borrow(dest.flat, writable=True)).wait()
        cut = Cut(picks, self._layout.encoding.shape)
        slabs = [*cut.slabs(dest._replace(flat=memory), SLAB_BYTES)]

        def upload(slab: tuple[Picks, Destination]) -> None:
            some, place = slab
            block = pool.take(math.prod(some.lengths) * dest.dtype.itemsize)
            self._on_host(file, some, Destination(block, dest.dtype), None)
            place.put(np.ndarray(some.lengths, dest.dtype, block))

        for_each(upload, slabs, min(len(slabs), 2))

    def _upload_chunks(self, batch: Batch, dest: Destination) -> None:
        packed, nbytes = [], 0
        for chunk in batch.chunks:
            lengths = [axis.length for axis in chunk.target.axes]
            axes = map(Axis, lengths, strides_of(lengths, dest.dtype.itemsize))
            packed.append(chunk._replace(target=Box(nbytes, (*axes,))))
            nbytes += math.prod(lengths) * dest.dtype.itemsize
        block = pool.take(nbytes)
        # Where GDS is required too, damage is the cause to tell, so the refusal comes after this.
        file = self.file.via_host(why := _BY_HOST + _UNEXPECTED, to_gpu=not self.file.requires_gds)
        self._decode_on_host(Batch(file, batch.encoding, packed), Destination(block, dest.dtype))
        self.file.via_host(why)
        for chunk, (_, _, _, (start, axes_in_block)) in zip(batch.chunks, packed, strict=True):
            lengths = [axis.length for axis in axes_in_block]
            _scatter(np.ndarray(lengths, dest.dtype, block, start), chunk.target, dest)

    def _on_host(
        self, file: Handle, picks: Picks, dest: Destination, scaling: Decoding | None
    ) -> None:
        layout, cut = self._layout, Cut(picks, self._layout.encoding.shape)
        keeps = self._is_worth_keeping(picks, cut)
        if why := layout.obstacle or codecs.obstacle(layout.encoding.steps):
            file = self._for_owner(file, why)
            if layout.fill(file, picks, Result(dest, self.stored.dtype, scaling), not keeps):
                return
        chunks = cut.chunks(layout.encoding, dest)
        if keeps and layout.is_one_file:
            self._serve_from_file(file, [*chunks], dest, scaling)
        else:
            work = self._serve_from_objects if keeps else self._decode_on_host
            self._for_batches(partial(work, dest=dest), file, chunks, scaling)

    def _is_worth_keeping(self, picks: Picks, cut: Cut) -> bool:
        """Whether the chunks fit in the cache, and the read leaves half of their items or more."""
        nbytes = len(cut) * (self._layout.encoding.nbytes + cache.ENTRY_BYTES)
        if not self.is_encoded or self.stored.dtype.hasobject or nbytes > cache.CACHE_BYTES:
            return False
        return self._leaves_half(picks, cut)

    def _leaves_half(self, picks: Picks, cut: Cut) -> bool:
        return 2 * math.prod(picks.lengths) <= cut.items_in_cells(self.stored.shape)

    def _is_slight(self, picks: Picks, cut: Cut) -> bool:
        """As for `choice.why_host`."""
        if self.is_encoded:
            return self._is_worth_keeping(picks, cut)
        nbytes = math.prod(picks.lengths) * self.stored.dtype.itemsize
        return nbytes < choice.WORTHWHILE_BYTES and self._leaves_half(picks, cut)

    def _serve_from_file(
        self, file: Handle, chunks: list[Chunk], dest: Destination, scaling: Decoding | None
    ) -> None:
        result = Result(dest, self.stored.dtype, scaling)
        misses = [chunk for chunk in chunks if not self._serve(chunk, None, result)]

        def keep(chunk: Chunk, items: Bytes) -> None:
            self._cache.put(chunk.coordinates, None, items)

        decode = partial(self._decode_on_host, dest=dest, keep=keep)
        self._for_batches(decode, file, iter(misses), scaling)
        if len(misses) < len(chunks):
            _require_current(file)

    def _serve_from_objects(self, batch: Batch, dest: Destination) -> None:
        """Each chunk's object is opened for its version."""
        has_paths = any(isinstance(chunk.stored, str) for chunk in batch.chunks)
        if has_paths and batch.file.store.remote and len(batch.chunks) > _OPEN_CHUNKS:
            self._decode_on_host(batch, dest)  # So many come sooner without their versions.
            return
        result = Result(dest, self.stored.dtype, batch.encoding.scaling)
        versions: dict[tuple[int, ...], Version | None] = {}

        def keep(chunk: Chunk, items: Bytes) -> None:
            if (version := versions.get(chunk.coordinates)) and version.strong:
                self._cache.put(chunk.coordinates, version, items)

        for some in runs_of(batch.chunks, _OPEN_CHUNKS if has_paths else BATCH_CHUNKS):
            with batch.opened(some, lambda chunk: chunk.coordinates not in self._cache) as extents:
                misses = []
                for chunk, extent in zip(some, extents, strict=True):
                    version = versions[chunk.coordinates] = extent.file.version if extent else None
                    if not (version and self._serve(chunk, version, result)):
                        misses.append(chunk._replace(stored=extent))
                self._decode_on_host(batch._replace(chunks=misses), dest, keep)

    def _serve(self, chunk: Chunk, version: Version | None, result: Result) -> bool:
        if (items := self._cache.get(chunk.coordinates, version)) is None:
            return False
        result.put(items, chunk.source, chunk.target)
        return True

    def _decode_on_host(self, batch: Batch, dest: Destination, keep: Keep | None = None) -> None:
        encoding, layout = batch.encoding, self._layout
        if why := layout.obstacle or codecs.obstacle(encoding.steps):
            left = [*batch.chunks]
        else:
            known, left = _by_steps(batch.chunks)
            if known:
                HostDecoder(keep).decode(batch._replace(chunks=known), dest)
        if not left:
            return
        file = self._for_owner(batch.file, why or _UNEXPECTED)
        result = Result(dest, encoding.dtype, encoding.scaling)
        most_bytes = None if layout.obstacle else most_stored_bytes(encoding.nbytes)

        def ask_owner(some: Sequence[Chunk]) -> None:
            arrays = layout.decode(file, some, fetch(file, some, most_bytes))
            for chunk, array in zip(some, arrays, strict=True):
                check_cancelled()
                items = flattened(array.transpose(encoding.order), encoding.dtype)
                if keep:
                    keep(chunk, items.copy())
                result.put(items, chunk.source, chunk.target)

        groups = [*runs_of(left, max(SLAB_BYTES // 2 // encoding.nbytes, 1))]
        for_each(ask_owner, groups, min(len(groups), 2))


def _gpu_of(dest: Destination) -> Gpu | None:
    return None if dest.dtype.hasobject else borrow(dest.flat, writable=True).gpu


def _require_current(file: Handle) -> None:
    """Raises `Changed` as any read of a lasting handle would. A local `stat` is quicker."""
    with suppress(StoreError):
        if (
            not file.store.remote
            and Version.of(file.store.engine.tree.stat(file.path)) == file.version
        ):
            return
    file.read_into(bytearray(1))


def _by_steps(chunks: Sequence[Chunk]) -> tuple[list[Chunk], list[Chunk]]:
    """Those whose steps are known, and the others."""
    kinds: tuple[list[Chunk], list[Chunk]] = [], []
    for chunk in chunks:
        stored = chunk.stored
        kinds[isinstance(stored, Extent) and stored.skipped == UNKNOWN_STEPS].append(chunk)
    return kinds


def _scatter(values: np.ndarray[Any, Any], target: Box, dest: Destination) -> None:
    """Each place of an axis that has a table is a copy of its own."""
    choices = [
        [(slice(None), 0)]
        if axis.table is None
        else [(slice(i, i + 1), offset) for i, offset in enumerate(axis.table.tolist())]
        for axis in target.axes
    ]
    strides = tuple(axis.step or dest.dtype.itemsize for axis in target.axes)
    for picked in product(*choices):
        start = target.offset + sum(offset for _, offset in picked)
        index: Any = *(span for span, _ in picked), ...
        dest._replace(strides=strides, start=start).put(values[index])
