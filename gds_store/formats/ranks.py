"""Lets the ranks of a torch.distributed group share one read of the storage.

A tensor of which each rank wants its own stretch is read by each. The others are cut into windows.
Each window is read by one rank, which sends the others just the items that they want of it.

Ranks agree before each exchange, and once at the end. One that fails goes straight to its next
agreement, so that all raise there and none is left waiting.
"""

from __future__ import annotations

import concurrent.futures
import pickle
import socket
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Self, cast

import numpy as np

from gds_store.errors import Changed
from gds_store.formats.gathering import Read, carry_out, halves, spelt_out
from gds_store.formats.places import Place
from gds_store.formats.selection import Selection
from gds_store.memory import host
from gds_store.memory.arrays import device_of
from gds_store.memory.regions import host_memory
from gds_store.store.versions import OpenVersion

# A rank holds four: one that it reads, one that it cuts up, one going out and one coming in.
ROUND_BYTES = 24 << 20
WINDOW_BYTES = 4 << 20

_Want = tuple[str, Selection, Place]  # The path. Only a rank's own places have memory.


class _Window(NamedTuple):
    """A stretch of a file, and for each rank the numbers of its wants that reach into it."""

    path: str
    start: int
    end: int
    wants: list[list[int]]


class Ranks:
    """A block in which every rank calls `carry_out` once. Without a group it does nothing."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._failure: Exception | None = None
        self._has_shared = False
        self.carry_out = carry_out
        if group is not None:
            self._dist = cast(Any, sys.modules.get("torch.distributed"))
            if not isinstance(group, getattr(self._dist, "ProcessGroup", ())):
                raise TypeError(
                    f"group must be a torch.distributed group of this rank, not {group!r}"
                )
            self._rank, self._count = self._group.rank(), self._group.size()
            self._device = "cpu" if "cpu:" in self._dist.get_backend_config(group) else "cuda"
            self.carry_out = self._together

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._group is not None and not self._failure and isinstance(error, Exception | None):
            self._agree(None, error)

    def _agree(self, news: object, error: Exception | None = None) -> list[Any]:
        """Every rank's news. Raises this rank's error, or else the first that there is."""
        said: list[Any] = [None] * self._count
        try:
            self._dist.all_gather_object(said, (news, error and _portable(error)), self._group)
        except Exception as lost:
            error = error or lost
        for rank, (_, theirs) in enumerate(() if error else said):
            if theirs and not error:
                (error := theirs).add_note(f"It was raised on rank {rank} of the group.")
        if error:
            self._failure = error
            raise error
        return [news for news, _ in said]

    def _together(self, reads: Iterable[Read]) -> None:
        if self._failure:  # A rank cannot try again by itself.
            raise self._failure
        if self._has_shared:  # The others are at their last agreement, and there this is told.
            raise Changed("it was replaced after the ranks had shared it")
        self._has_shared = True
        try:
            self._share(list(reads))
        except Exception as error:
            if not self._failure:
                self._agree(None, error)
            raise

    def _share(self, reads: list[Read]) -> None:
        offered = [read for read in reads if _can_share(read)]
        files = {read.entry.file.path: read.entry.file for read in offered}
        mine: list[_Want] = [(read.entry.file.path, *spelt_out(read)) for read in offered]
        told = [(path, part, place._replace(flat=None)) for path, part, place in mine]
        keys = [(read.entry.file.path, read.entry.stored.offset) for read in offered]
        said = self._agree((told, keys, dict(m for f in files.values() for m in _marks(f))))
        stamps: dict[Any, Any] = {}
        for (path, _), stamp in (item for *_, seen in said for item in seen.items()):
            if stamps.setdefault((path, _), stamp) != stamp:
                cause = "the ranks have opened different files or versions under this name"
                raise Changed(cause, fix="If they mean to, give no group.", path=path)
        wants = [mine if rank == self._rank else told for rank, (told, _, _) in enumerate(said)]
        windows = _windows(wants, [keys for _, keys, _ in said])
        shared = {id(offered[n]) for window in windows for n in window.wants[self._rank]}
        carry_out([read for read in reads if id(read) not in shared])
        rounds = _rounds(windows, self._count)
        with concurrent.futures.ThreadPoolExecutor(1, "gds-ranks") as reader:
            pending = [reader.submit(_fetch, files, r[self._rank]) for r in rounds[:1]]
            for number, turns in enumerate(rounds):
                block = pending.pop().result()
                pending = [
                    reader.submit(_fetch, files, r[self._rank]) for r in rounds[number + 1 :][:1]
                ]
                self._agree(None)
                self._exchange(turns, block, wants)

    def _exchange(self, turns: list[list[_Window]], block: Any, wants: list[list[_Want]]) -> None:
        """It goes through all its steps even if a place fails, as the others count on them."""
        failure = None
        for step in range(self._count):
            to, of = (self._rank + step) % self._count, (self._rank - step) % self._count
            coming = [(p, place) for _, p, place in _pieces(turns[of], self._rank, wants)]
            data = self._swap(_packed(block, turns[self._rank], to, wants), to, coming, of)
            position = 0
            for piece, place in coming:
                lengths = [axis.length for axis in piece.axes]
                try:
                    place.put(np.ndarray(lengths, piece.dtype, data, position))
                except Exception as error:
                    failure = failure or error
                position += piece.nbytes
        if failure:
            raise failure

    def _swap(self, going: Any, to: int, coming: list[tuple[Selection, Place]], of: int) -> Any:
        if to == self._rank:
            return going
        torch, dist = sys.modules["torch"], self._dist
        nbytes = sum(piece.nbytes for piece, _ in coming)
        inbox = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        steps = [
            dist.P2POp(verb, tensor, dist.get_global_rank(self._group, peer), self._group)
            for verb, tensor, peer in [
                (dist.isend, torch.from_numpy(going).to(self._device), to),
                (dist.irecv, inbox, of),
            ]
            if len(tensor)
        ]
        for work in dist.batch_isend_irecv(steps) if steps else ():
            work.wait()
        return inbox.cpu().numpy()


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:  # It may hold anything.
        return RuntimeError(f"{type(error).__name__}: {error}")


def _marks(file: OpenVersion) -> Iterator[tuple[tuple[str, str | None], object]]:
    """What ranks must agree on. Each machine may have a copy of its own, with another time."""
    yield (file.path, "" if file.store.remote else socket.gethostname()), file.stamp
    yield (file.path, None), (file.size, zlib.crc32(file.head))


def _can_share(read: Read) -> bool:
    (file, stored, compressed), selection, place = read
    if compressed or stored.checksum or not (selection or stored).nbytes:
        return False
    if file.store.settings.gds == "require" and device_of(place.flat) != "cpu":
        return False
    return not selection or all(axis.table is None for axis in selection.axes)


def _bounds(selection: Selection) -> tuple[int, int]:
    ends = [axis.bounds() for axis in selection.axes]
    low, high = (selection.offset + sum(end[side] for end in ends) for side in (0, 1))
    return low, high + selection.dtype.itemsize


def _windows(wants: list[list[_Want]], keys: list[list[tuple[str, int]]]) -> list[_Window]:
    """Of the tensors in which the stretches of several wants overlap, in the files' order."""
    spans = defaultdict(list)
    for rank, its in enumerate(wants):
        for number, (key, (_, selection, _)) in enumerate(zip(keys[rank], its, strict=True)):
            spans[key].append((*_bounds(selection), rank, number))
    windows = []
    for (path, _), found in sorted(spans.items()):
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


def _fetch(files: dict[str, OpenVersion], windows: list[_Window]) -> host.Bytes:
    rest = block = host.empty(sum(window.end - window.start for window in windows))
    for path in dict.fromkeys(window.path for window in windows):
        offsets, sizes = np.array([(w.start, w.end - w.start) for w in windows if w.path == path]).T
        files[path].read_ranges(offsets, sizes, host_memory(rest[: sizes.sum()].data))
        rest = rest[sizes.sum() :]
    return block


def _pieces(
    windows: list[_Window], rank: int, wants: list[list[_Want]]
) -> Iterator[tuple[int, Selection, Place]]:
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


def _packed(block: Any, windows: list[_Window], rank: int, wants: list[list[_Want]]) -> host.Bytes:
    pieces = list(_pieces(windows, rank, wants))
    rest = packed = host.empty(sum(piece.nbytes for _, piece, _ in pieces))
    for start, (_, axes, dtype, _), _ in pieces:
        lengths, steps = [axis.length for axis in axes], [axis.step for axis in axes]
        (out := np.ndarray(lengths, dtype, rest))[...] = np.ndarray(
            lengths, dtype, block, start, steps
        )
        rest = rest[out.nbytes :]
    return packed
