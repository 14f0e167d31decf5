"""An array that is stored as a grid of chunks, each perhaps encoded or missing."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from gds_store import system
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.index import Picks, part_of
from gds_store.formats.arrays.pieces import Pieces, Refile
from gds_store.formats.arrays.read import FEW_RUNS, Read, must_go_direct
from gds_store.formats.arrays.selection import strides_of
from gds_store.formats.headers import Stored
from gds_store.memory import host
from gds_store.memory.arrays import device_of
from gds_store.memory.borrow import borrow
from gds_store.ranges import Int64s
from gds_store.runtime.workers import check_cancelled, for_each
from gds_store.store.handle import Handle

# How much is fetched at a time, and put together on the host for a GPU.
SLAB_BYTES = 32 << 20
# A range costs about as much as reading so many bytes more.
_RANGE_BYTES = 2048
_MISSING = -1
_ON_HOST = "the chunks are decoded or put together on the host"

_Groups = list[tuple[int, Any]]


class Grid(NamedTuple):
    """The chunks that are known to exist, sorted by their numbers in C order."""

    chunk: tuple[int, ...]
    numbers: Int64s
    offsets: Int64s
    sizes: Int64s


def chunk_counts(shape: tuple[int, ...], chunk: tuple[int, ...]) -> list[int]:
    """How many chunks lie along each axis."""
    return [-(-length // step) for length, step in zip(shape, chunk, strict=True)]


class Owner(Protocol):
    """The library that owns the format."""

    def opened(
        self, file: Handle, chunks: Mapping[int, Any]
    ) -> AbstractContextManager[Callable[[tuple[slice, ...]], Any]]:
        """A function that reads a box of the array. `chunks` has bytes by their offsets."""


class Codec(NamedTuple):
    """The fast path's decoder of chunks.

    Attributes:
        fill: The value of the items of a missing chunk.
        decode: Gives a chunk's items as bytes, or None to leave that chunk to the owner.
            It is None itself if the chunks are not encoded.
    """

    fill: Any
    decode: Callable[[Any], Any] | None


class Chunked(Pieces):
    """An array in chunks. Without a codec its owner reads them all, for the reason `why`."""

    def __init__(
        self,
        file: Handle,
        stored: Stored,
        grid: Grid,
        codec: Codec | None,
        owner: Owner,
        why: str,
    ) -> None:
        self.file, self.stored, self._grid = file, stored, grid
        self._codec, self._owner, self._why = codec, owner, why
        self.chunk, self.offsets = grid.chunk, grid.offsets
        self._chunk = Stored(0, stored.dtype, grid.chunk)
        self._counts = chunk_counts(stored.shape, grid.chunk)
        self._edges: Any = [_Edges(length) for length in grid.chunk]
        self.weights = np.array(strides_of(self._counts, 1))

    def refiled(self, change: Refile) -> Self:
        twin = copy.copy(self)
        twin.file = change(self.file)
        return twin

    def reads(self, picks: Picks, dest: Destination) -> list[Read]:
        base, keys = self._keys(picks)
        is_plain = self._codec and not self._codec.decode
        if is_plain and self._is_worth_ranges(picks, dest, base, keys):
            unchunked = _Unchunked(self)
            return [Read(ArrayEntry(unchunked, self.stored), picks.selection(self.stored), dest)]
        memory, lengths = borrow(dest.flat, writable=True), picks.lengths
        if device_of(dest.flat) == "cpu":
            memory.wait()
            view: Any = memory.regions[0].views[0]
            self.assemble(picks, np.ndarray(lengths, dest.dtype, view, dest.start, dest.strides))
            return []
        for first, count in self._slabs(picks, keys):
            some = picks.only(0, range(first, first + count)) if lengths else picks
            out = np.ndarray(
                some.lengths,
                dest.dtype,
                host.empty(math.prod(some.lengths) * dest.dtype.itemsize),
            )
            self.assemble(some, out, to_gpu=True)
            (part_of(dest, lengths, 0, first, count) if lengths else dest).put(out)
        return []

    def find(self, numbers: Int64s) -> Int64s:
        """Their rows in the grid, or `_MISSING`."""
        known = self._grid.numbers
        if not len(known):
            return np.full(len(numbers), _MISSING)
        rows = np.minimum(known.searchsorted(numbers), len(known) - 1)
        return np.where(known[rows] == numbers, rows, _MISSING)

    def _keys(self, picks: Picks) -> tuple[int, list[_Groups]]:
        """An item's chunk is the first number plus the key of its group on each axis."""
        still = ~np.any([np.zeros(len(picks.first), bool), *(m.moved for m in picks.moves)], axis=0)
        (base,) = picks.keys(picks.first[None], still, self._edges, self.weights)
        return base, [picks.groups(i, self._edges, self.weights) for i in range(len(picks.moves))]

    def _is_worth_ranges(
        self, picks: Picks, dest: Destination, base: int, keys: list[_Groups]
    ) -> bool:
        """Whether to read just the selected bytes, straight into place, and not whole chunks."""
        numbers = np.array([base])
        for groups in keys:
            numbers = np.add.outer(numbers, [key for key, _ in groups]).reshape(-1)
        if (self.find(numbers) == _MISSING).any():
            return False
        selection, run_bytes = picks.selection(self.stored), self.stored.dtype.itemsize
        for axis in reversed([axis for axis in selection.axes if axis.length > 1]):
            if axis.step != run_bytes:
                break
            run_bytes *= axis.length
        runs = selection.nbytes // min(run_bytes, self.granule()[1])
        must = must_go_direct(self.file, dest)
        return must or runs <= max(FEW_RUNS, len(numbers) * self._chunk.nbytes // _RANGE_BYTES)

    def granule(self) -> tuple[int, int]:
        """The last axis that chunks cut, and the bytes that they keep together from there on."""
        chunk, shape = self.chunk, self.stored.shape
        axis = max((i for i, n in enumerate(shape) if chunk[i] != n), default=0)
        return axis, math.prod(chunk[axis:]) * self.stored.dtype.itemsize

    def _slabs(self, picks: Picks, keys: list[_Groups]) -> Iterator[tuple[int, int]]:
        """Stretches of the first axis that share no chunk, as far as its order allows."""
        if not keys or picks.moves[0].table is not None:
            yield 0, picks.lengths[0] if keys else 0
            return
        row_bytes, first = math.prod(picks.lengths[1:]) * self.stored.dtype.itemsize, 0
        for end in (places.stop for _, places in keys[0]):
            if (end - first) * row_bytes >= SLAB_BYTES or end == picks.lengths[0]:
                yield first, end - first
                first = end

    def assemble(self, picks: Picks, out: np.ndarray[Any, Any], to_gpu: bool = False) -> None:
        """Fill an array on the host, whose items may be meant for a GPU."""
        (base, keys), grid = self._keys(picks), self._grid
        file = self.file
        if to_gpu or not self._codec:
            file = file.via_host(_ON_HOST if self._codec else self._why, to_gpu=to_gpu)
        tasks = itertools.product(*keys)
        while some := list(itertools.islice(tasks, max(SLAB_BYTES // self._chunk.nbytes, 1))):
            numbers = np.array([base + sum(key for key, _ in task) for task in some])
            rows = self.find(numbers)
            offsets, sizes = (column[rows[rows != _MISSING]] for column in grid[2:])
            datas = file.read_list(offsets, sizes)
            if not self._codec:
                chunks = dict(zip(offsets.tolist(), datas, strict=False))
                self._ask_owner(picks, out, some, chunks, file)
                continue
            each = iter(datas)
            jobs = [
                (task, number, None if row == _MISSING else next(each))
                for task, number, row in zip(some, numbers, rows, strict=True)
            ]
            if undecoded := self._decode(self._codec, picks, out, jobs):
                self._ask_owner(picks, out, undecoded, {}, file.via_host(self._why, to_gpu=to_gpu))

    def _decode(self, codec: Codec, picks: Picks, out: Any, jobs: list[Any]) -> list[Any]:
        """Returns the tasks whose chunks the codec has left."""
        undecoded = []

        def decode(task: Any, number: int, data: Any) -> None:
            index, within = _narrowed(picks, task)
            if data is None:
                out[index] = codec.fill
            elif codec.decode and (data := codec.decode(data)) is None:
                undecoded.append(task)
            else:
                origin = np.array(np.unravel_index(number, self._counts)) * self.chunk
                out[index] = within.selection(self._chunk, origin).items_in(data)

        workers = min(len(jobs), system.cores()) if codec.decode else 1
        for_each(lambda job: decode(*job), jobs, workers)
        return undecoded

    def _ask_owner(
        self, picks: Picks, out: Any, tasks: list[Any], chunks: dict[int, Any], file: Handle
    ) -> None:
        with self._owner.opened(file, chunks) as read:
            for task in tasks:
                check_cancelled()
                index, within = _narrowed(picks, task)
                low, high = within.bounds()
                box = read(tuple(map(slice, low.tolist(), (high + 1).tolist())))
                # Objects cannot be viewed as bytes, so their numbers are picked instead.
                items = np.arange(box.size) if box.dtype.hasobject else np.ascontiguousarray(box)
                selection = within.selection(Stored(0, items.dtype, box.shape), low)
                found = selection.items_in(items.reshape(-1).view(np.uint8))
                out[index] = box.reshape(-1)[found, ...] if box.dtype.hasobject else found


class _Edges:
    """Where the chunks of an axis begin, as an array that takes no memory however long it is."""

    def __init__(self, length: int) -> None:
        self._length = length

    def searchsorted(self, coordinates: Any, side: Literal["right"]) -> Any:
        return np.asarray(coordinates) // self._length + 1

    def __getitem__(self, span: slice) -> Int64s:
        return np.arange(span.start, span.stop) * self._length


def _narrowed(picks: Picks, task: Any) -> tuple[tuple[Any, ...], Picks]:
    """Where the items of one chunk go in the result, and which they are."""
    index: list[Any] = []
    for axis, (_, places) in enumerate(task):
        is_slice = picks.moves[axis].table is None
        index.append(slice(places[0], places[-1] + 1) if is_slice else places)
        picks = picks.only(axis, places)
    return (*index, ...), picks


class _Unchunked(Handle):
    """The plain chunks of an array, as if they were a file that holds it in C order."""

    _array: Chunked

    def __init__(self, array: Chunked) -> None:
        vars(self).update(vars(array.file), _array=array)

    def read_ranges(self, offsets: Any, sizes: Any, out: object) -> None:
        array, (axis, granule_bytes) = self._array, self._array.granule()
        shape, chunk = array.stored.shape, array.chunk
        step_bytes = granule_bytes // chunk[axis]
        line_bytes = shape[axis] * step_bytes
        # The array is lines, which each chunk crosses in one granule. Ranges are cut at those.
        starts, per_line = np.asarray(offsets), -(-shape[axis] // chunk[axis])
        ends = starts + sizes
        first, last = (
            at // line_bytes * per_line + at % line_bytes // granule_bytes
            for at in (starts, ends - 1)
        )
        owners = np.repeat(np.arange(len(starts)), counts := last - first + 1)
        granules = np.arange(len(owners)) + (first - counts.cumsum() + counts)[owners]
        lines, across = np.divmod(granules, per_line)
        low = lines * line_bytes + across * granule_bytes
        high = np.minimum(low + granule_bytes, (lines + 1) * line_bytes)
        begin, end = np.maximum(low, starts[owners]), np.minimum(high, ends[owners])
        numbers, within = across * array.weights[axis], begin - low
        strides = strides_of(chunk, array.stored.dtype.itemsize)
        for outer in reversed(range(axis)):
            lines, coordinate = np.divmod(lines, shape[outer])
            numbers += coordinate // chunk[outer] * array.weights[outer]
            within += coordinate % chunk[outer] * strides[outer]
        # Gaps that are read along may reach chunks that do not exist. Any bytes will do there.
        found = array.offsets[np.maximum(array.find(numbers), 0)]
        super().read_ranges(found + within, end - begin, out)
