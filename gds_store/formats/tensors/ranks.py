"""A load that the ranks of a torch.distributed group share, so that the storage is read once.

A tensor of which each rank wants its own stretch is read by each. The others are cut into windows.
Each window is read by one rank, which sends the others just the items that they want of it.
Under NCCL a window is read into the GPU, and is cut up, sent and put in place there.

Ranks agree before each exchange, and once at the end. One that fails goes straight to its next
agreement, so that all raise there and none is left waiting. All that an exchange needs is allocated
before its agreement.
"""

from __future__ import annotations

import pickle
import socket
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple, Self, cast

import numpy as np

from gds_store.errors import Changed, DeviceError
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.read import (
    Read,
    carry_out,
    carry_out_in_turn,
    halves,
    must_go_direct,
    selection_and_dest,
    untiled,
)
from gds_store.formats.arrays.selection import Selection, strides_of
from gds_store.memory import cuda
from gds_store.memory.allocators import Array, allocator
from gds_store.memory.caller import Caller
from gds_store.memory.regions import Memory
from gds_store.memory.strided import Items, copy_items
from gds_store.runtime.ahead import Ahead
from gds_store.store.handle import Handle

# A rank holds four: one that it reads, one that it cuts up, one going out and one coming in.
ROUND_BYTES = 24 << 20
WINDOW_BYTES = 4 << 20
# Where, as shares of its size, and how much of a local file the ranks compare.
_SAMPLES, _SAMPLE_BYTES = (0.19, 0.43, 0.71, 0.97), 1024

_Want = tuple[str, Selection, Destination]  # The path. Only a rank's own places have memory.


class _Window(NamedTuple):
    """A stretch of a file, and for each rank the numbers of its wants that reach into it."""

    path: str
    start: int
    end: int
    wants: list[list[int]]


_Piece = tuple[int, Selection, Destination]  # It begins so far into the block of its reader.
_Buffer = tuple[Array, Memory]  # a tensor of bytes


class _Step(NamedTuple):
    """One step of an exchange: a rank sends to one rank while it receives from another."""

    target: int
    sends: list[_Piece]
    source: int
    receives: list[_Piece]


class Ranks:
    """The processes that share a load: a group's ranks, or this one alone.

    In a group it is a `with` block, in which every rank reads once.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._failure: Exception | None = None
        self._has_shared = False
        self.is_alone = group is None
        if group is not None:
            self._dist = cast(Any, sys.modules.get("torch.distributed"))
            if not isinstance(group, getattr(self._dist, "ProcessGroup", ())):
                raise TypeError(
                    f"group must be a torch.distributed group of this rank, not {group!r}"
                )
            self._rank, self._count = self._group.rank(), self._group.size()
            self._device = "cpu" if "cpu:" in self._dist.get_backend_config(group) else "cuda"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.is_alone and not self._failure and isinstance(error, Exception | None):
            self._agree(None, error)

    def _agree(self, message: object, error: Exception | None = None) -> list[Any]:
        """Every rank's message. Raises this rank's error, or else the first that there is."""
        gathered: list[Any] = [None] * self._count
        try:
            mine = message, error and _picklable(error)
            self._dist.all_gather_object(gathered, mine, self._group)
        except Exception as lost:
            error = error or lost
        if not error and (failed := [rank for rank, (_, e) in enumerate(gathered) if e]):
            error = gathered[failed[0]][1]
            error.add_note(f"It was raised on rank {failed[0]} of the group.")
        if error:
            self._failure = error
            raise error
        return [message for message, _ in gathered]

    def read_in_turn(self, files: Iterator[list[Read]]) -> None:
        """As `read`. A process that is alone draws each file's reads while others are under way."""
        if self.is_alone:
            carry_out_in_turn(files)
        else:
            self.read(chain.from_iterable(files))

    def read(self, reads: Iterable[Read]) -> None:
        """Carry out the reads: alone, or shared with the group's other ranks."""
        if self.is_alone:
            carry_out(reads)
            return
        if self._failure:  # A rank cannot try again by itself.
            raise self._failure
        if self._has_shared:  # The others are at their last agreement, and there this is told.
            raise Changed("it was replaced after the ranks had shared it")
        self._has_shared = True
        try:
            self._share(list(untiled(reads, scatter=False)))
        except Exception as error:
            if not self._failure:
                self._agree(None, error)
            raise

    def _share(self, reads: list[Read]) -> None:
        # Without CuPy nothing reaches the GPU's memory, which is all that NCCL sends.
        is_able = self._device == "cpu" or not isinstance(cuda.probe(), DeviceError)
        offered = [read for read in reads if is_able and _can_share(read)]
        files = {read.entry.file.path: read.entry.file for read in offered}
        mine: list[_Want] = [(read.entry.file.path, *selection_and_dest(read)) for read in offered]
        told = [(path, part, dest._replace(flat=None)) for path, part, dest in mine]
        # Copies on two machines may differ where nobody has looked, so each serves its own ranks.
        keys = [
            (file.path, repr(file.version), stored.offset) for (file, stored, _), _, _ in offered
        ]
        prints = dict(pair for file in files.values() for pair in _fingerprints(file))
        gathered = self._agree((told, keys, prints))
        wants, all_keys, all_prints = map(list, zip(*gathered, strict=True))
        seen: dict[Any, Any] = {}
        for key, fingerprint in chain.from_iterable(each.items() for each in all_prints):
            if seen.setdefault(key, fingerprint) != fingerprint:
                cause = "the ranks have opened different files or versions under this name"
                raise Changed(cause, fix="If they mean to, give no group.", path=key[0])
        wants[self._rank] = mine
        windows = _windows(wants, all_keys)
        shared = {id(offered[n]) for window in windows for n in window.wants[self._rank]}
        carry_out([read for read in reads if id(read) not in shared])
        if windows:
            self._run(_rounds(windows, self._count), files, wants)

    def _run(
        self,
        rounds: list[list[list[_Window]]],
        files: dict[str, Handle],
        wants: list[list[_Want]],
    ) -> None:
        """The next round's block is read while this one's is exchanged."""
        # A rank that has offered nothing only takes part in the agreements.
        buffers = allocator(self._device if files else "cpu", "torch")

        def fetch(share: tuple[list[_Window], Memory]) -> Memory:
            return _fetch(files, *share)

        def share_of(turns: list[list[_Window]]) -> tuple[list[_Window], Memory]:
            mine = turns[self._rank]
            return mine, buffers.empty(sum(w.end - w.start for w in mine))[1].marked()

        ahead = Ahead(fetch, len, Caller(), threads=1, least=2)
        with closing(ahead.results(map(share_of, rounds))) as blocks:
            for turns in rounds:
                block = next(blocks)
                steps = [self._step(n, turns, wants) for n in range(self._count)]
                outbox = buffers.empty(max(_size(step.sends) for step in steps))
                inbox = buffers.empty(max(_size(step.receives) for step in steps))
                self._agree(None)
                self._exchange(steps, block, outbox, inbox)
                del block  # or three would be held at once

    def _step(self, distance: int, turns: list[list[_Window]], wants: list[list[_Want]]) -> _Step:
        me = self._rank
        target, source = (me + distance) % self._count, (me - distance) % self._count
        sends, receives = _pieces(turns[me], target, wants), _pieces(turns[source], me, wants)
        return _Step(target, list(sends), source, list(receives))

    def _exchange(self, steps: list[_Step], block: Memory, outbox: _Buffer, inbox: _Buffer) -> None:
        """Send and receive a round. A failed copy stops no step, as the others count on them."""
        failures: list[Exception] = []
        for step in steps:
            with _collecting(failures):
                _pack(block, step.sends, outbox[1])
            if step.target != self._rank:
                self._swap(step, outbox[0], inbox[0])
            with _collecting(failures):
                _unpack((outbox if step.target == self._rank else inbox)[1], step.receives)
        if failures:
            raise failures[0]

    def _swap(self, step: _Step, outbox: Array, inbox: Array) -> None:
        """Send and receive one step. On a GPU it is only queued, on the buffers' stream."""
        dist = self._dist
        calls = [
            dist.P2POp(
                verb, box[: _size(pieces)], dist.get_global_rank(self._group, peer), self._group
            )
            for verb, box, pieces, peer in [
                (dist.isend, outbox, step.sends, step.target),
                (dist.irecv, inbox, step.receives, step.source),
            ]
            if pieces
        ]
        for work in dist.batch_isend_irecv(calls) if calls else ():
            work.wait()


ALONE = Ranks(None)


@contextmanager
def _collecting(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(error)


def _picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:  # It may hold anything.
        return RuntimeError(f"{type(error).__name__}: {error}")


def _fingerprints(file: Handle) -> Iterator[tuple[tuple[str, str | None], object]]:
    """What ranks must agree on. Each machine may have a copy of its own, with another time."""
    yield (file.path, "" if file.store.remote else socket.gethostname()), file.version
    shares = () if file.store.remote else _SAMPLES
    samples = [file.read(int(share * file.size), _SAMPLE_BYTES) for share in shares]
    yield (file.path, None), (file.size, zlib.crc32(b"".join([file.head, *samples])))


def _can_share(read: Read) -> bool:
    (file, stored, compressed), selection, dest = read
    if compressed or stored.checksum or not (selection or stored).nbytes:
        return False
    if must_go_direct(file, dest):
        return False
    return not selection or all(axis.table is None for axis in selection.axes)


def _bounds(selection: Selection) -> tuple[int, int]:
    ends = [axis.bounds() for axis in selection.axes]
    low, high = (selection.offset + sum(end[side] for end in ends) for side in (0, 1))
    return low, high + selection.dtype.itemsize


def _windows(wants: list[list[_Want]], keys: list[list[tuple[str, str, int]]]) -> list[_Window]:
    """The windows of the tensors whose bytes several ranks want, in the files' order."""
    spans = defaultdict(list)
    for rank, its in enumerate(wants):
        for number, (key, (_, selection, _)) in enumerate(zip(keys[rank], its, strict=True)):
            spans[key].append((*_bounds(selection), rank, number))
    windows = []
    for (path, *_), found in sorted(spans.items()):
        found.sort()
        if all(a[1] <= b[0] for a, b in pairwise(found)):
            continue
        last = max(end for _, end, _, _ in found)
        # No item may straddle two windows.
        unit = int(np.lcm.reduce([wants[rank][n][1].dtype.itemsize for *_, rank, n in found]))
        for start in range(found[0][0], last, step := max(WINDOW_BYTES // unit, 1) * unit):
            end, reaching = min(start + step, last), [list[int]() for _ in wants]
            for low, high, rank, number in found:
                if low < end and start < high:
                    reaching[rank].append(number)
            if any(reaching):
                windows.append(_Window(path, start, end, reaching))
    return windows


def _rounds(windows: list[_Window], count: int) -> list[list[list[_Window]]]:
    """For each round and rank, what it reads. It has those files open, as it wants some of each."""
    share = min(ROUND_BYTES, -(-sum(w.end - w.start for w in windows) // count))
    rounds: list[list[list[_Window]]] = []
    loads, reader = [share] * count, 0
    for window in windows:
        able, nbytes = [r for r in range(count) if window.wants[r]], window.end - window.start
        if reader not in able or loads[reader] + nbytes > share:
            reader = min(able, key=loads.__getitem__)
        if loads[reader] + nbytes > ROUND_BYTES or not rounds:
            rounds.append([[] for _ in range(count)])
            loads = [0] * count
        rounds[-1][reader].append(window)
        loads[reader] += nbytes
    return rounds


def _fetch(files: dict[str, Handle], windows: list[_Window], block: Memory) -> Memory:
    position = 0
    for path, some in groupby(windows, lambda window: window.path):
        offsets, sizes = np.array([(w.start, w.end - w.start) for w in some]).T
        files[path].read_ranges(offsets, sizes, block.stretches([position], int(sizes.sum())))
        position += int(sizes.sum())
    return block


def _pieces(windows: list[_Window], rank: int, wants: list[list[_Want]]) -> Iterator[_Piece]:
    """What a rank wants of the windows, and where each piece begins in a block of them all."""
    position = 0
    for _, start, end, reaching in windows:
        parts = [wants[rank][number][1:] for number in reaching[rank]]
        while parts:
            low, high = _bounds((part := parts.pop())[0])
            if start <= low and high <= end:
                yield position + part[0].offset - start, *part
            elif low < end and start < high:
                parts += halves(*part)
        position += end - start


def _size(pieces: list[_Piece]) -> int:
    return sum(piece.nbytes for _, piece, _ in pieces)


def _pack(block: Memory, pieces: list[_Piece], outbox: Memory) -> None:
    position = 0
    for start, piece, _ in pieces:
        lengths, item_bytes = [axis.length for axis in piece.axes], piece.dtype.itemsize
        source = Items(block, start, [axis.step for axis in piece.axes])
        target = Items(outbox, position, strides_of(lengths, item_bytes))
        copy_items(source, target, lengths, item_bytes)
        position += piece.nbytes


def _unpack(box: Memory, pieces: list[_Piece]) -> None:
    position = 0
    for _, piece, dest in pieces:
        lengths = tuple(axis.length for axis in piece.axes)
        dest.put_packed(box.stretches([position], piece.nbytes), piece.dtype, lengths)
        position += piece.nbytes
