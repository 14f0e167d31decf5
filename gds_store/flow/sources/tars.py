"""The source of `from_tar`: the samples of WebDataset shards."""

from __future__ import annotations

import hashlib
import heapq
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from gds_store.errors import Operation
from gds_store.flow.contract import QUEUE_BYTES, Item
from gds_store.flow.sources.files import open_listed
from gds_store.flow.sources.stored import Recorded, shuffled
from gds_store.formats.headers import tar
from gds_store.memory import host
from gds_store.memory.blocks import BlockPool
from gds_store.memory.caller import Caller
from gds_store.memory.copies import copy
from gds_store.memory.regions import HostRegion, Memory
from gds_store.runtime.ahead import Ahead
from gds_store.runtime.workers import check_cancelled
from gds_store.store import Store
from gds_store.store.handle import Handle
from gds_store.store.patterns import Patterns
from gds_store.store.raw_file import RawFile

WINDOW_BYTES = 8 << 20
# Samples are handled in blocks of so many and so large. A seed shuffles each block.
_BLOCK, _SHUFFLED_BLOCK = (64, 4 << 20), (1024, 64 << 20)
# A shuffle draws from at most so many shards at once, and a consumer is left at least so many.
_MOST_MIXED, _FEWEST_MIXED = 8, 4
# So many bytes, or so many remote shards, are too much for every consumer to go through.
_LARGE_BYTES, _MANY_REMOTE = 8 << 30, 256
# The part of all bytes that may lie beyond equal shares.
_MOST_CUT = 0.01


class _Shard(NamedTuple):
    store: Store
    path: str
    size: int
    name: str


class _Sample(NamedTuple):
    """One sample. Its members are views of a window, or else offsets and sizes in `file`."""

    members: dict[str, Any]
    nbytes: int
    file: Handle | None


class _Block(NamedTuple):
    """Numbered samples, and the bytes of all their members, of which some are views of windows."""

    samples: list[tuple[int, dict[str, Any]]]
    values: list[host.Bytes]
    are_own: bool


def _memory(arrays: list[host.Bytes]) -> Memory:
    return Memory([HostRegion([array.data for array in arrays if len(array)])], [])


class TarFeed(Recorded):
    """The samples of shards, in order, as only a shard's headers tell where they lie.

    A shard is streamed, unless it is local and only some samples are wanted. Then just its headers
    are read, and those samples.
    """

    def __init__(self, patterns: Patterns, *, seed: int | None) -> None:
        super().__init__(patterns.homes[0].store)
        stores = [self.store, *(self.also(home.store) for home in patterns.homes[1:])]
        shards = [
            _Shard(stores[home], path, metadata.size, patterns.homes[home].prefix + path)
            for home, (path, metadata) in patterns.find("from_tar")
        ]
        self._shards = [shards[number] for number in shuffled(len(shards), seed)]
        self._name, self._seed = patterns.name, seed
        self._has_quotas = False
        listed = [(shard.path, shard.size) for shard in self._shards]
        self.version = hashlib.sha256(ascii(listed).encode()).digest()

    def label(self, number: int) -> str:
        return f"sample {number} of {self._name}"

    def expect_quotas(self) -> bool:
        self._has_quotas = True
        return True

    def divide(self, index: int, count: int) -> tuple[int, int]:
        """Groups of consumers get whole shards, enough of them to mix, and divide their samples."""
        most = count if self._seed is None else max(len(self._shards) // _FEWEST_MIXED, 1)
        choices = [n for n in range(1, min(count, most) + 1) if count % n == 0]
        if self._has_quotas:
            groups = self._groups_for_quotas(choices)
        else:
            groups = max(n for n in choices if len(self._shards) % n == 0)
        self._shards, self.is_divided_roughly = self._shards[index % groups :: groups], groups > 1
        return index // groups, count // groups

    def _groups_for_quotas(self, choices: list[int]) -> int:
        """One, which loses no sample, unless the data is large. Then bytes stand for samples."""
        sizes = [shard.size for shard in self._shards]
        total, remote = sum(sizes), sum(shard.store.remote for shard in self._shards)
        if total < _LARGE_BYTES and remote < _MANY_REMOTE:
            return 1
        if self._seed is None:
            if not remote:
                return 1
            raise ValueError(
                f"{self._name} is too large for every worker to read, and whole shards that are "
                "cut to steps= would lose the same samples in every epoch. Give a shuffle_seed; "
                "or give even=None and no steps."
            )

        def cut(groups: int) -> float:
            return sum(max(sum(sizes[n::groups]) - total / groups, 0) for n in range(groups))

        return next(n for n in reversed(choices) if cut(n) <= _MOST_CUT * total)

    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        # Parsing holds the GIL, and copying does not.
        ahead = Ahead(self._finished, len, caller, threads=1, least=2, limit_bytes=0)
        with closing(self._wanted(share, caller)) as blocks, closing(ahead.results(blocks)) as done:
            for items in done:
                items.reverse()
                while items:
                    yield items.pop()

    def _wanted(self, share: slice, caller: Caller) -> Generator[_Block, None, None]:
        numbers, number = range(1 << 62)[share], 0

        def wants_all() -> bool:
            return number >= numbers.start and numbers.step == 1

        count = len(self._shards)
        count = 1 if self._seed is None else -(-count // -(-count // _MOST_MIXED))
        rows = [self._shards[first::count] for first in range(count)]
        with ExitStack() as stack:
            lanes = [self._lane(row, count, wants_all, caller) for row in rows]
            lanes = [stack.enter_context(closing(lane)) for lane in lanes]
            sizes = [sum(shard.size for shard in row) for row in rows]
            for block in self._blocks(_interleaved(lanes, sizes) if count > 1 else lanes[0]):
                wanted = [(n, s) for n, s in enumerate(block, number) if n in numbers]
                number += len(block)
                yield self._fetched(wanted)

    def _lane(
        self, shards: list[_Shard], lanes: int, wants_all: Callable[[], bool], caller: Caller
    ) -> Generator[_Sample, None, None]:
        """The samples of these shards in order, as one of so many lanes that are read at once."""
        windows = None
        with ExitStack() as stack:
            for position, shard in enumerate(shards):
                if windows is None and (wants_all() or shard.store.remote):
                    rest = self._windows(shards[position:], lanes, caller)
                    windows = stack.enter_context(closing(rest))
                with Operation("from_tar", shard.name):
                    if windows is not None:
                        found = tar.samples(_streamed(windows), is_streamed=True)
                        yield from (_Sample(members, nbytes, None) for members, nbytes in found)
                        continue
                    file = open_listed(shard.store, shard.path, shard.size, lasting=True)
                    try:
                        staged = self._staged(file)
                        found = tar.samples(RawFile(file, ahead=1024), is_streamed=False)
                        yield from (_Sample(members, nbytes, staged) for members, nbytes in found)
                    finally:
                        file.rest()  # Its last samples have yet to be fetched.

    def _blocks(self, samples: Iterator[_Sample]) -> Iterator[list[_Sample]]:
        most, most_bytes = _BLOCK if self._seed is None else _SHUFFLED_BLOCK
        block, total = list[_Sample](), 0
        try:
            for sample in samples:
                block.append(sample)
                total += sample.nbytes
                if len(block) == most or total >= most_bytes:
                    full, block, total = block, [], 0
                    yield self._in_order(full)
        except Exception:
            # Part of a block would be shuffled into another order than the whole, which a later
            # run that skips these samples would not repeat.
            if self._seed is None:
                yield block
            raise
        yield self._in_order(block)

    def _in_order(self, block: list[_Sample]) -> list[_Sample]:
        check_cancelled()
        if self._seed is None or not block:
            return block
        key = block[0].members[tar.KEY]
        salt = hashlib.blake2b(ascii((self._seed, key)).encode(), digest_size=8)
        return [block[n] for n in shuffled(len(block), int.from_bytes(salt.digest()))]

    def _fetched(self, samples: list[tuple[int, _Sample]]) -> _Block:
        values: list[host.Bytes] = []
        reads: dict[Any, list[tuple[int, int, host.Bytes]]] = {}
        for _, (members, _, file) in samples:
            for key, value in members.items():
                if isinstance(value, tuple):
                    values.append(host.empty(value[1]))
                    reads.setdefault(file, []).append((value[0], value[1], values[-1]))
                elif key != tar.KEY:
                    values.append(value)
        for file, ranges in reads.items():
            offsets, sizes, arrays = zip(*ranges, strict=True)
            file.read_ranges(offsets, sizes, _memory(list(arrays)))
        are_own = sum(map(len, reads.values())) == len(values)
        return _Block([(number, sample.members) for number, sample in samples], values, are_own)

    def _finished(self, block: _Block) -> list[Item]:
        samples, values, are_own = block
        if not (are_own or self.allocator.gpu):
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

    def _staged(self, file: Handle) -> Handle:
        return file.via_host(tar.ON_HOST) if self.allocator.gpu else file

    def _windows(
        self, shards: list[_Shard], lanes: int, caller: Caller
    ) -> Generator[tuple[Handle, host.Bytes], None, None]:
        """All the bytes of the shards, each window after its handle. An empty shard has one too."""
        step = WINDOW_BYTES // min(lanes, 4)
        # Each closes once its windows have been read, but an error's frames would keep some open.
        files = WeakSet[Handle]()

        def read(window: tuple[Any, int, int]) -> tuple[Handle, host.Bytes]:
            opened, offset, nbytes = window
            data = pool.take(nbytes)
            files.add(file := opened())
            self._staged(file).read_into(data, offset)
            return file, data

        def spans() -> Iterator[tuple[Any, int, int]]:
            for shard in shards:
                opened = _once(partial(open_listed, shard.store, shard.path, shard.size))
                for offset in range(0, shard.size or 1, step):
                    yield opened, offset, min(step, shard.size - offset)

        pool, limit = BlockPool(QUEUE_BYTES), QUEUE_BYTES // 2 // lanes
        threads = max((8 if shards[-1].store.remote else 2) // lanes, 2)
        ahead = Ahead(read, lambda w: w[2], caller, threads=threads, least=2, limit_bytes=limit)
        try:
            yield from ahead.results(spans())
        finally:
            self.reading_seconds += ahead.seconds
            for file in list(files):
                file.close()


def _streamed(windows: Iterator[tuple[Handle, host.Bytes]]) -> RawFile:
    """The shard whose windows come next."""
    file, first = next(windows)
    return RawFile(file, ahead=tar.Windows(first, (data for _, data in windows)))


def _interleaved(
    lanes: list[Generator[_Sample, None, None]], sizes: list[int]
) -> Iterator[_Sample]:
    """Draws from the lane that is least far through its bytes, so that all end together."""
    behind = [(0.0, number) for number in range(len(lanes))]
    while behind:
        done, number = heapq.heappop(behind)
        if (sample := next(lanes[number], None)) is not None:
            yield sample
            nbytes = sample.nbytes + tar.HEADER_BYTES * len(sample.members)
            heapq.heappush(behind, (done + nbytes / sizes[number], number))


def _once(make: Any) -> Any:
    """Windows of one shard must share one version of it."""
    lock, made = threading.Lock(), cache(make)

    def get() -> Any:
        with lock:
            return made()

    return get
