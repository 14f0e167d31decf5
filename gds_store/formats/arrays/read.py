"""The reads of one call, carried out as few large transfers and straight into place.

What the routes cannot deliver as it lies in the file passes through a block on the host: other
dtypes, strided targets, compressed members, and items too close together to read one by one. So
does the other byte order, unless a GPU swaps it in place.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np

from gds_store import system
from gds_store.formats.arrays import checksums, swapped, tiles
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.entry import Tiles
from gds_store.formats.arrays.selection import Axis, Selection, offsets_of, select, strides_of
from gds_store.formats.headers import torch_load
from gds_store.memory import host
from gds_store.memory.arrays import device_of
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import Memory, joined
from gds_store.ranges import Int64s
from gds_store.runtime.workers import check_cancelled, for_each, for_each_made, io_depth
from gds_store.store.handle import Handle

BLOCK_BYTES = 8 << 20
MAX_RANGES = 1 << 18  # in one transfer
_PLAN_BYTES = 100  # for each range
# Past this many runs, each shorter than this, it is quicker to read across the small gaps.
FEW_RUNS = 1024
_SHORT_RUN_BYTES = 256
_GAP_BYTES = 4096
_STAGING_THREADS = 4

# Packs ranges of one size in host memory.
_Fetch: TypeAlias = Callable[[Int64s, int, memoryview], object]


class Read(NamedTuple):
    """A read of an array's selected items into `dest`; without a selection, all as stored."""

    entry: ArrayEntry
    selection: Selection | None
    dest: Destination


class _Cover(NamedTuple):
    """Ranges of `nbytes` that each hold all places of the `inner` axes, `lead` bytes in."""

    inner: list[int]
    outer: list[int]
    nbytes: int
    lead: int
    ranges: int


class _Direct(NamedTuple):
    """Runs of bytes in a file that fill a place in their order."""

    offset: int
    run_bytes: int
    outer: Sequence[Axis]
    runs: int
    dest: Destination


_Transfer: TypeAlias = tuple[Handle, list[_Direct], Memory]


def carry_out(reads: Iterable[Read]) -> None:
    """Read all of them, the direct ones first. Call it on the thread whose streams are meant."""
    later = _Deferred()
    transfers = later.transfers(reads)
    for_each(_transfer, transfers, min(len(transfers), _at_once(transfers)))
    later.carry_out()


def carry_out_in_turn(files: Iterator[list[Read]]) -> None:
    """As `carry_out`. The reads of each file are drawn while those before them are under way."""
    later = _Deferred()
    first = later.transfers(next(files))
    rest = (transfer for reads in files for transfer in later.transfers(reads))
    for_each_made(_transfer, chain(first, rest), _at_once(first))
    later.carry_out()


class _Deferred:
    """What waits for the direct transfers: the reads that go by the host, checksums and swaps."""

    def __init__(self) -> None:
        self._staged: list[Read] = []
        self._checked: list[tuple[ArrayEntry, Memory | None]] = []
        self._unswapped: list[Destination] = []

    def transfers(self, reads: Iterable[Read]) -> list[_Transfer]:
        """The transfers for the reads that go straight into place. It keeps the others."""
        direct: dict[Handle, list[_Direct]] = {}
        for read in untiled(reads, scatter=True):
            if not (read.selection or read.entry.stored).nbytes:
                continue
            if runs := _direct(read):
                direct.setdefault(read.entry.file, []).append(runs)
                if read.dest.dtype != read.entry.stored.dtype:
                    self._unswapped.append(read.dest)
            else:
                self._staged.append(read := _via_host(read))
            stored = read.entry.stored
            if stored.checksum and (read.selection or stored).nbytes >= stored.nbytes:
                is_as_stored = runs and runs.run_bytes == stored.nbytes
                memory = borrow(read.dest.flat, writable=False) if is_as_stored else None
                self._checked.append((read.entry, memory))
        return [
            (file, group, _memory_of([runs.dest for runs in group]))
            for file, all_runs in direct.items()
            for group in _groups(all_runs)
        ]

    def carry_out(self) -> None:
        if self._staged:
            _stage(self._staged)
        workers = min(len(self._checked), system.cores())
        for_each(lambda checked: checksums.verify(*checked), self._checked, workers)
        swapped.swap(self._unswapped)


def untiled(reads: Iterable[Read], *, scatter: bool) -> Iterator[Read]:
    """The same reads, with those of an array in tiles as reads of the tiles.

    With `scatter` a place may be several stretches of memory, which only a transfer can fill.
    """
    for read in reads:
        if not isinstance(source := read.entry.compressed, Tiles):
            yield read
            continue
        whole, dest = read.entry.stored, read.dest
        selection = read.selection or select(whole, ...)
        lengths = [axis.length for axis in selection.axes]
        strides = dest.strides or strides_of(lengths, dest.dtype.itemsize)
        memory = borrow(dest.flat, writable=True)
        for tile, part, places in tiles.split(whole, source, selection):
            start = dest.start + sum(map(operator.mul, places, strides))
            outer = [a for a in map(Axis, part.shape, strides) if a.length > 1]
            run_bytes = dest.dtype.itemsize
            while outer and outer[-1].step == run_bytes:
                run_bytes *= outer.pop().length
            is_long = run_bytes >= _SHORT_RUN_BYTES or must_go_direct(tile.file, dest)
            if not outer or (scatter and is_long):
                runs = memory.stretches(offsets_of(start, outer).tolist(), run_bytes)
                if is_direct(straight := Read(tile, part, Destination(runs, dest.dtype))):
                    yield straight
                    continue
            yield Read(tile, part, dest._replace(strides=strides, start=start))


def _at_once(transfers: list[_Transfer]) -> int:
    """How many run side by side. A large one keeps the storage busy, and may use all staging."""
    if not transfers:
        return 2
    staging_bytes = transfers[0][0].store.settings.tuning.staging_bytes
    fitting = staging_bytes // max(
        memory.nbytes + _PLAN_BYTES * sum(runs.runs for runs in group)
        for _, group, memory in transfers
    )
    return min(io_depth(), max(fitting, 2))


def is_direct(read: Read) -> bool:
    """Whether it would go straight into place."""
    return _direct(read) is not None


def _memory_of(dests: list[Destination]) -> Memory:
    flats = [dest.flat for dest in dests]
    if any(isinstance(flat, Memory) for flat in flats):
        return joined([borrow(flat, writable=True) for flat in flats])
    return borrow(flats, writable=True)


def must_go_direct(file: Handle, dest: Destination) -> bool:
    """Whether bytes for this place may not pass through the host."""
    return file.requires_gds and device_of(dest.flat) != "cpu"


def staged(file: Handle, dest: Destination, reason: str) -> Handle:
    """The handle for bytes that reach their place by way of host memory."""
    return file if device_of(dest.flat) == "cpu" else file.via_host(reason)


def _via_host(read: Read) -> Read:
    file = staged(read.entry.file, read.dest, _reason(read))
    return read._replace(entry=read.entry._replace(file=file))


def why_staged(entry: ArrayEntry, selection: Selection | None) -> str | None:
    """Why a read into a new array on a GPU would pass through the host, if it would."""
    if isinstance(source := entry.compressed, Tiles):
        parts = tiles.split(entry.stored, source, selection or select(entry.stored, ...))
        return next(filter(None, (why_staged(tile, part) for tile, part, _ in parts)), None)
    dtype = entry.stored.dtype
    nowhere = Destination(
        np.empty(0), dtype if swapped.is_swappable(dtype) else dtype.newbyteorder("=")
    )
    read = Read(entry, selection, nowhere)
    return None if not entry.stored.nbytes or _direct(read) else _reason(read)


def _reason(read: Read) -> str:
    (_, stored, compressed), _, dest = read
    if isinstance(compressed, torch_load.Loaded):
        return torch_load.ON_HOST
    if compressed:
        return "the member is expanded on the host"
    if dest.dtype == stored.dtype or swapped.gpu_swaps(stored.dtype, dest):
        return "the items are rearranged on the host"
    if np.can_cast(stored.dtype, dest.dtype, "equiv"):
        return "the byte order is converted on the host"
    return "the dtype is converted on the host"


def _direct(read: Read) -> _Direct | None:
    (file, stored, compressed), selection, dest = read
    if compressed or dest.strides:
        return None
    if dest.dtype != stored.dtype and not swapped.gpu_swaps(stored.dtype, dest):
        return None
    if selection is None:
        return _Direct(stored.offset, stored.nbytes, (), 1, dest)
    outer, run_bytes = [axis for axis in selection.axes if axis.length > 1], stored.dtype.itemsize
    while outer and outer[-1].step == run_bytes:
        run_bytes *= outer.pop().length
    runs = selection.nbytes // run_bytes
    crowded = run_bytes < _SHORT_RUN_BYTES and _cover(selection).ranges < runs
    if (crowded or runs > MAX_RANGES) and not must_go_direct(file, dest):
        return None
    offset = selection.offset + sum(axis.bounds()[0] for axis in selection.axes if axis.length == 1)
    return _Direct(offset, run_bytes, outer, runs, dest)


def _groups(all_runs: list[_Direct]) -> list[list[_Direct]]:
    """In the file's order, so that neighbours join."""
    groups: list[list[_Direct]] = []
    count = 0
    for runs in sorted(all_runs, key=lambda runs: runs.offset):
        if (count := count + runs.runs) > MAX_RANGES or not groups:
            groups.append([])
            count = runs.runs
        groups[-1].append(runs)
    return groups


def _transfer(transfer: _Transfer) -> None:
    file, group, memory = transfer
    counts = [runs.runs for runs in group]
    offsets, position = np.repeat([runs.offset for runs in group], counts), 0
    for runs in group:
        if runs.outer:
            offsets[position : position + runs.runs] += offsets_of(0, runs.outer)
        position += runs.runs
    file.read_ranges(offsets, np.repeat([runs.run_bytes for runs in group], counts), memory)


def _stage(reads: list[Read]) -> None:
    _memory_of([read.dest for read in reads]).wait()
    blocks: list[Iterator[tuple[_Fetch, Selection, Destination]]] = []
    for read in reads:
        file, _, compressed = read.entry
        assert not isinstance(compressed, Tiles)
        if compressed:
            with compressed.opened(file) as expansion:
                for block in _blocks(expansion.fetch, *selection_and_dest(read)):
                    _gather(*block)
                expansion.verify()
        else:
            blocks.append(_blocks(file.read_ranges, *selection_and_dest(read)))
    nbytes = sum((read.selection or read.entry.stored).nbytes for read in reads)
    workers = _STAGING_THREADS if len(blocks) > 1 or nbytes > BLOCK_BYTES else 1
    for_each(lambda block: _gather(*block), chain.from_iterable(blocks), workers)


def selection_and_dest(read: Read) -> tuple[Selection, Destination]:
    """With axes for a whole array too, and a stride in the place for each axis."""
    (_, stored, _), selection, dest = read
    if selection is None:
        selection = select(stored._replace(shape=(math.prod(stored.shape),), fortran=False), ...)
    if not dest.strides:
        lengths = [axis.length for axis in selection.axes]
        dest = dest._replace(strides=strides_of(lengths, dest.dtype.itemsize))
    return selection, dest


def _blocks(
    fetch: _Fetch, selection: Selection, dest: Destination
) -> Iterator[tuple[_Fetch, Selection, Destination]]:
    cover, most_bytes = _cover(selection), max(BLOCK_BYTES, selection.dtype.itemsize)
    if max(selection.nbytes, cover.ranges * cover.nbytes) > most_bytes or cover.ranges > MAX_RANGES:
        for half in halves(selection, dest):
            yield from _blocks(fetch, *half)
    else:
        yield fetch, selection, dest


def _gather(fetch: _Fetch, selection: Selection, dest: Destination) -> None:
    check_cancelled()
    axes, cover = list(selection.axes), _cover(selection)
    outer = [axes[i] for i in cover.outer]
    block = host.empty(cover.ranges * cover.nbytes)
    fetch(offsets_of(selection.offset - cover.lead, outer), cover.nbytes, block.data)
    packed = strides_of([axis.length for axis in outer], cover.nbytes)
    for i, step in zip(cover.outer, packed, strict=True):
        axes[i] = Axis(axes[i].length, step)
    dest.put(selection._replace(offset=cover.lead, axes=tuple(axes)).items_in(block))


def _pitch(axis: Axis) -> float:
    """The mean distance between its places."""
    low, high = axis.bounds()
    return (high - low) / max(axis.length - 1, 1)


def _cover(selection: Selection) -> _Cover:
    axes, nbytes, lead = selection.axes, selection.dtype.itemsize, 0
    outer = sorted(range(len(axes)), key=lambda i: _pitch(axes[i]), reverse=True)
    inner: list[int] = []
    ranges, sieving = math.prod(selection.shape), False
    while outer:
        axis = axes[outer[-1]]
        if axis.length > 1 and abs(axis.step) != nbytes:
            sieving = sieving or (ranges > FEW_RUNS and nbytes < _SHORT_RUN_BYTES)
            if not sieving or _pitch(axis) > nbytes + _GAP_BYTES:
                break
        low, high = axis.bounds()
        nbytes, lead, ranges = nbytes + high - low, lead - low, ranges // axis.length
        inner.append(outer.pop())
    return _Cover(inner, outer, nbytes, lead, ranges)


def halves(selection: Selection, dest: Destination) -> list[tuple[Selection, Destination]]:
    """Cut across the axis that moves furthest in the file."""
    assert dest.strides
    axes = selection.axes
    i = max(range(len(axes)), key=lambda i: (axes[i].length > 1, _pitch(axes[i])))
    length, step, table = axes[i]
    cuts = []
    for first, last in ((0, length // 2), (length // 2, length)):
        axis = Axis(last - first, step, None if table is None else table[first:last])
        cut = (*axes[:i], axis, *axes[i + 1 :])
        shape = tuple(axis.length for axis in cut)
        half = Selection(selection.offset + first * step, cut, selection.dtype, shape)
        cuts.append((half, dest._replace(start=dest.start + first * dest.strides[i])))
    return cuts[::-1] if step < 0 else cuts
