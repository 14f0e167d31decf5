"""Arrays that are not one stretch of one file, and the one kind that joins other arrays."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.index import Picks, part_of
from gds_store.formats.arrays.read import Read, carry_out, is_direct, staged, why_staged
from gds_store.formats.arrays.selection import select
from gds_store.formats.headers import Stored
from gds_store.memory import host
from gds_store.memory.borrow import borrow
from gds_store.store.handle import Handle

Refile: TypeAlias = Callable[[Handle], Handle]

PLAIN = "its items are stored as they are"


class Labels(NamedTuple):
    """An array's attributes, and the names of its axes if it has any."""

    attrs: dict[str, Any]
    dims: tuple[str | None, ...] | None


def no_labels() -> Labels:
    return Labels({}, None)


class Pieces(ABC):
    """An array whose items lie in several stretches of storage, or are encoded. It pickles.

    Attributes:
        file: The first of its files.
        stored: Its dtype and shape.
        chunks: The shape of the chunks in which it is stored, if it is.
    """

    file: Handle
    stored: Stored
    chunks: tuple[int, ...] | None = None

    @property
    def is_encoded(self) -> bool:
        """Whether a part of a chunk costs as much to read as all of it."""
        return False

    def undecoded(self) -> tuple[float, str]:
        """The share of its stored bytes that would reach a GPU as they are, and why."""
        return 1.0, PLAIN

    def fill_scaled(self, picks: Picks, dest: Destination, scaling: Any) -> bool:
        """Fill `dest` with the values that CF's `Decoding` makes, if it can as it goes."""
        return False

    @abstractmethod
    def reads(self, picks: Picks, dest: Destination) -> list[Read]:
        """Fill what it must itself, and return the reads for the rest. `picks` is not empty."""

    @abstractmethod
    def refiled(self, change: Refile) -> Self:
        """The same, with each file changed."""


class Variable(NamedTuple):
    """An array that has been opened. `labels` pickles, and may read the file."""

    source: ArrayEntry | Pieces
    labels: Callable[[], Labels] = no_labels


def chunks_of(source: ArrayEntry | Pieces) -> tuple[int, ...] | None:
    return source.chunks if isinstance(source, Pieces) else None


def is_encoded(source: ArrayEntry | Pieces) -> bool:
    return isinstance(source, Pieces) and source.is_encoded


def undecoded(source: ArrayEntry | Pieces) -> tuple[float, str]:
    """As `Pieces.undecoded`, for a read of all of it."""
    if isinstance(source, Pieces):
        return source.undecoded()
    why = why_staged(source, select(source.stored, ...))
    return (0.0, why) if why else (1.0, PLAIN)


def reads_of(source: ArrayEntry | Pieces, picks: Picks, dest: Destination) -> list[Read]:
    if isinstance(source, ArrayEntry):
        return [Read(source, picks.selection(source.stored), dest)]
    return source.reads(picks, dest)


class Joined(Pieces):
    """Arrays one after the other on the first axis."""

    def __init__(self, parts: Sequence[ArrayEntry | Pieces]) -> None:
        self._parts, self.file, first = parts, parts[0].file, parts[0].stored
        for part in parts:
            dtype, shape = part.stored.dtype, part.stored.shape
            if not shape:
                raise ValueError(f"{part.file.path!r} has no axis to be joined on")
            if dtype.hasobject:
                raise TypeError(f"{part.file.path!r} has items of varying length; open it alone")
            if shape[1:] != first.shape[1:] or not np.can_cast(dtype, first.dtype, "equiv"):
                raise ValueError(
                    f"{part.file.path!r} is {dtype}{list(shape)}, which cannot be joined with "
                    f"{self.file.path!r}, {first.dtype}{list(first.shape)}"
                )
        self._starts = np.cumsum([0, *(part.stored.shape[0] for part in parts)])
        shape = int(self._starts[-1]), *first.shape[1:]
        self.stored = Stored(0, first.dtype, shape, packed=first.packed)
        if len({*map(chunks_of, parts)}) == 1:
            self.chunks = chunks_of(parts[0])

    @property
    def is_encoded(self) -> bool:
        return any(map(is_encoded, self._parts))

    def undecoded(self) -> tuple[float, str]:
        found = [*map(undecoded, self._parts)]
        weights = np.diff(self._starts) if self._starts[-1] else None
        return float(np.average([share for share, _ in found], weights=weights)), min(found)[1]

    def refiled(self, change: Refile) -> Self:
        return type(self)([part.refiled(change) for part in self._parts])

    def reads(self, picks: Picks, dest: Destination) -> list[Read]:
        axis = next((i for i, move in enumerate(picks.moves) if move.moved[0]), None)
        if axis is None:
            return self._of(
                int(self._starts.searchsorted(picks.first[0], "right")) - 1, picks, dest
            )
        # The other axes are not cut.
        edges = [self._starts, *[np.zeros(1, np.int64)] * (len(picks.first) - 1)]
        reads, lengths = [], picks.lengths
        for number, places in picks.groups(axis, edges, np.ones(len(edges), np.int64)):
            some = picks.only(axis, places)
            if places[-1] - places[0] < len(places):
                reads += self._of(
                    number, some, part_of(dest, lengths, axis, places[0], len(places))
                )
            elif read := self._scattering(number, some, dest, axis, np.array(places)):
                reads.append(read)
            else:
                via = partial(staged, dest=dest, reason="the items are rearranged on the host")
                block = host.empty(math.prod(some.shape) * dest.dtype.itemsize)
                carry_out(self._of(number, some, Destination(block, dest.dtype), via))
                values = np.ndarray(some.shape, dest.dtype, block)
                for i, at in enumerate(places):
                    part_of(dest, lengths, axis, at, 1).put(values.take([i], axis))
        return reads

    def _of(
        self, number: int, picks: Picks, dest: Destination, change: Refile | None = None
    ) -> list[Read]:
        first = picks.first.copy()
        first[0] -= self._starts[number]
        part = self._parts[number].refiled(change) if change else self._parts[number]
        return reads_of(part, picks._replace(first=first), dest)

    def _scattering(
        self, number: int, picks: Picks, dest: Destination, axis: int, places: np.ndarray
    ) -> Read | None:
        """Shuffled rows, as one read into all their places."""
        if axis or dest.strides or not isinstance(self._parts[number], ArrayEntry):
            return None
        row_bytes = math.prod(picks.shape[1:]) * dest.dtype.itemsize
        rows = borrow(dest.flat, writable=True).stretches((places * row_bytes).tolist(), row_bytes)
        (read,) = self._of(number, picks, Destination(rows, dest.dtype))
        return read if is_direct(read) else None
