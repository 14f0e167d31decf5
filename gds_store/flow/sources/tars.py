"""`from_tar`."""

from __future__ import annotations

import hashlib
import math
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from gds_store.errors import Changed, GdsUnavailable, Operation
from gds_store.flow.ahead import Ahead
from gds_store.flow.contract import QUEUE_BYTES, Item
from gds_store.flow.recycler import Recycler
from gds_store.flow.sources.stored import Recorded, matching, shuffled
from gds_store.formats import tar
from gds_store.formats.cursor import Cursor
from gds_store.memory import host
from gds_store.memory.caller import Caller
from gds_store.memory.copies import copy
from gds_store.memory.regions import HostRegion, Memory, host_memory
from gds_store.store import Store
from gds_store.store.versions import OpenVersion
from gds_store.workers import check_cancelled

WINDOW_BYTES = 8 << 20
# Samples are handled in blocks of so many and so large. A seed shuffles each block.
_BLOCK, _SHUFFLED_BLOCK = (64, 4 << 20), (1024, 64 << 20)


class _Block(NamedTuple):
    """Numbered samples, and the bytes of all their members, perhaps as views of a window."""

    samples: list[tuple[int, dict[str, Any]]]
    values: list[host.Bytes]
    is_own: bool


def _memory(arrays: list[host.Bytes]) -> Memory:
    return Memory([HostRegion([array.data for array in arrays if len(array)])], [])


class TarFeed(Recorded):
    """Only a shard's headers tell where its samples lie, so shards are gone through in order.

    A shard is streamed, unless it is local and only some samples are wanted. Then just its headers
    are read, and those samples.
    """

    def __init__(self, store: Store, pattern: str, prefix: str, seed: int | None) -> None:
        super().__init__(store)
        if self.allocator.gpu and store.settings.gds == "require":
            raise GdsUnavailable("tar is taken apart on the host", fix='Use gds="auto".')
        entries = matching(store, pattern, prefix, "from_tar")
        self._shards = [entries[number] for number in shuffled(len(entries), seed)]
        self._name, self._seed = prefix + pattern, seed
        self.version = hashlib.sha256(ascii([s.path for s in self._shards]).encode()).digest()

    def label(self, number: int) -> str:
        return f"sample {number} of {self._name!r}"

    def divide(self, index: int, count: int) -> tuple[int, int]:
        """Whole shards, as far as each consumer gets equally many."""
        groups = math.gcd(len(self._shards), count)
        self._shards = self._shards[index % groups :: groups]
        return index // groups, count // groups

    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        # Parsing holds the GIL, and copying does not.
        ahead = Ahead(self._finished, len, caller, threads=1, least=2, limit_bytes=0)
        with closing(self._wanted(share, caller)) as blocks, closing(ahead.results(blocks)) as done:
            for items in done:
                items.reverse()
                while items:
                    yield items.pop()

    def _wanted(self, share: slice, caller: Caller) -> Generator[_Block, None, None]:
        numbers, number, windows = range(1 << 62)[share], 0, None
        with ExitStack() as stack:
            for position, shard in enumerate(self._shards):
                wants_all = number >= numbers.start and numbers.step == 1
                if windows is None and (wants_all or self.store.remote):
                    windows = stack.enter_context(closing(self._windows(position, caller)))
                with Operation("from_tar", shard.path), self._source(shard, windows) as source:
                    for block in self._blocks(source):
                        wanted = [(n, s) for n, s in enumerate(block, number) if n in numbers]
                        number += len(block)
                        yield self._fetched(source, wanted)

    def _source(self, shard: Any, windows: Iterator[host.Bytes] | None) -> Any:
        if windows is not None:
            return tar.Streamed(windows, shard.metadata.size)
        file = OpenVersion(self.store, shard.path, lasting=False, head_bytes=0)
        return _Local(file, ahead_bytes=1024)

    def _blocks(self, source: Any) -> Iterator[list[dict[str, Any]]]:
        most, most_bytes = _BLOCK if self._seed is None else _SHUFFLED_BLOCK
        block, total = list[dict[str, Any]](), 0
        for sample, nbytes in tar.samples(source, is_streamed=not isinstance(source, Cursor)):
            if len(block) == most or total >= most_bytes:
                yield self._in_order(block)
                block, total = [], 0
            block.append(sample)
            total += nbytes
        yield self._in_order(block)

    def _in_order(self, block: list[dict[str, Any]]) -> list[dict[str, Any]]:
        check_cancelled()
        if self._seed is None or not block:
            return block
        salt = hashlib.blake2b(ascii((self._seed, block[0][tar.KEY])).encode(), digest_size=8)
        return [block[n] for n in shuffled(len(block), int.from_bytes(salt.digest()))]

    def _fetched(self, source: Any, samples: list[tuple[int, dict[str, Any]]]) -> _Block:
        values = [value for _, sample in samples for key, value in sample.items() if key != tar.KEY]
        if not (values and isinstance(values[0], tuple)):
            return _Block(samples, values, is_own=False)
        offsets, sizes = zip(*values, strict=True)
        values = [host.empty(size) for size in sizes]
        source.file.read_ranges(offsets, sizes, _memory(values), self._detour)
        return _Block(samples, values, is_own=True)

    def _finished(self, block: _Block) -> list[Item]:
        samples, values, is_own = block
        if not (is_own or self.allocator.gpu):
            views, values = values, [np.empty(len(view), np.uint8) for view in values]
            copy(_memory(views), _memory(values))
        staging_bytes = self.store.settings.tuning.staging_bytes
        arrays = map(
            self.allocator.finish, self.allocator.take_all(values, staging_bytes) if values else ()
        )
        return [
            (
                {key: value if key == tar.KEY else next(arrays) for key, value in sample.items()},
                number,
            )
            for number, sample in samples
        ]

    @property
    def _detour(self) -> str | None:
        return "tar is taken apart on the host" if self.allocator.gpu else None

    def _windows(self, first: int, caller: Caller) -> Generator[host.Bytes, None, None]:
        """All the bytes of the shards from this one on."""

        def open_shard(shard: Any) -> OpenVersion:
            file = OpenVersion(self.store, shard.path, lasting=False, head_bytes=0)
            if file.size != shard.metadata.size:
                raise Changed("its size changed after it was listed", path=shard.path)
            return file

        def read(window: tuple[Any, int, int]) -> host.Bytes:
            opened, offset, nbytes = window
            data = recycler.block(nbytes)
            opened().read_ranges([offset], nbytes, host_memory(data.data), self._detour)
            return data

        def spans() -> Iterator[tuple[Any, int, int]]:
            for shard in self._shards[first:]:
                opened, size = _once(partial(open_shard, shard)), shard.metadata.size
                for offset in range(0, size, WINDOW_BYTES):
                    yield opened, offset, min(WINDOW_BYTES, size - offset)

        recycler, threads = Recycler(2), 8 if self.store.remote else 2
        ahead = Ahead(
            read, lambda w: w[2], caller, threads=threads, least=2, limit_bytes=QUEUE_BYTES // 2
        )
        try:
            yield from ahead.results(spans())
        finally:
            self.reading_seconds += ahead.seconds


class _Local(Cursor):
    def close(self) -> None:
        self.file.close()
        super().close()


def _once(make: Any) -> Any:
    """Windows of one shard must share one version of it."""
    lock, made = threading.Lock(), cache(make)

    def get() -> Any:
        with lock:
            return made()

    return get
