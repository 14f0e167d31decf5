"""Where the chunks of an HDF5 dataset lie, as h5py tells it.

A few chunks of many are looked up. All are listed once that costs no more, or one is missing:
only the whole list shows whether it is the index that is damaged.
"""

from __future__ import annotations

import array
import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gds_store.errors import FormatError, StoreError
from gds_store.formats.arrays.hdf5.reader import H5PY_ERRORS, H5pyReader, Source, root_of
from gds_store.formats.arrays.selection import strides_of
from gds_store.formats.chunks.cut import counts_of
from gds_store.formats.headers import Stored
from gds_store.memory import host
from gds_store.ranges import Int64s
from gds_store.store.handle import Handle

MISSING = -1
# So many chunks are listed in about the time of one look-up, and so many with its reads.
LISTED_PER_LOOK_UP, LISTED_AT_ONCE = 16, 4096
_LISTED_ON_OPENING = 64  # One node of the index holds them.


class Grid(NamedTuple):
    """Chunks that exist, sorted by their numbers in C order.

    Attributes:
        skipped: For each, a bit for each filter that it has skipped.
        fill: The bytes of an item of a missing chunk, if the dataset has one.
    """

    numbers: Int64s
    offsets: Int64s
    sizes: Int64s
    skipped: Int64s
    fill: bytes | None = None

    def rows(self, numbers: Int64s) -> Int64s:
        """Theirs in the grid, or `MISSING`."""
        if not len(self.numbers):
            return np.full(len(numbers), MISSING)
        rows = np.minimum(self.numbers.searchsorted(numbers), len(self.numbers) - 1)
        return np.where(self.numbers[rows] == numbers, rows, MISSING)


class ChunkIndex:
    """What is known of a dataset's chunks so far. Threads may use it at once.

    Attributes:
        chunk: The shape of one.
        counts: How many chunks lie along each axis.
    """

    def __init__(
        self, file: Handle, reader: H5pyReader, dataset: Any, stored: Stored, chunk: tuple[int, ...]
    ) -> None:
        self._reader, self._stored, self.chunk = reader, stored, chunk
        self.counts = counts_of(stored.shape, chunk)
        self._found: dict[int, tuple[int, int, int]] = {}
        self._is_listed = False
        self._listed: Grid | None = None
        if math.prod(self.counts) <= _LISTED_ON_OPENING:
            self._listed, self._is_listed = self._list(dataset, file.size), True

    def find(self, file: Handle, numbers: Int64s) -> Grid | None:
        """A grid with those of them that exist. None if h5py cannot list the chunks."""
        if self._is_listed:
            return self._listed
        found, total = self._found, math.prod(self.counts)
        is_few = (len(found) + len(numbers)) * LISTED_PER_LOOK_UP + LISTED_AT_ONCE < total
        wanted = sorted(numbers.tolist()) if is_few else []
        if (unknown := [number for number in wanted if number not in found]) or not is_few:
            probe = _Probe(file, self._reader.start, metadata=self._reader.metadata)
            with root_of(probe, "the HDF5 file is truncated or damaged") as root:
                dataset = root[self._reader.path]
                is_few = is_few and self._look_up(probe, dataset, unknown)
                listed = None if is_few else self._list(dataset, file.size)
            if not is_few:  # Only now is it sure that no read of the storage has failed.
                self._listed, self._is_listed, self._found = listed, True, {}
                return listed
        offsets, sizes, skipped = np.array([found[number] for number in wanted]).T
        return Grid(np.array(wanted), offsets, sizes, skipped)

    def coordinates(self, numbers: Int64s) -> Int64s:
        """Of chunks in the grid, a row for each."""
        return numbers[:, None] // strides_of(self.counts, 1) % self.counts

    def _look_up(self, probe: _Probe, dataset: Any, numbers: list[int]) -> bool:
        """False if one of them is missing or odd."""
        nbytes = _chunk_bytes(dataset)
        is_filtered = dataset.id.get_create_plist().get_nfilters()
        probe.room = np.empty(2 * nbytes + 4096, np.uint8)
        origins = (self.coordinates(np.array(numbers)) * self.chunk)[:, : dataset.ndim]
        for number, origin in zip(numbers, origins.tolist(), strict=True):
            probe.asked = []
            try:
                skipped, data = dataset.id.read_direct_chunk(origin, out=probe.room)
            except H5PY_ERRORS:
                return False
            if [size for _, size in probe.asked] != [len(data)]:
                return False
            ((offset, size),) = probe.asked
            if offset + size > probe.size or not (is_filtered or size == nbytes):
                return False
            self._found[number] = probe.start + offset, size, skipped
        return True

    def _list(self, dataset: Any, file_bytes: int) -> Grid | None:
        try:
            return self._grid(dataset, file_bytes)
        except StoreError:
            raise
        except H5PY_ERRORS:  # Whether that is damage shows when h5py reads the data.
            return None

    def _grid(self, dataset: Any, file_bytes: int) -> Grid:
        facts, axes, start = array.array("q"), dataset.ndim, self._reader.start
        dataset.id.chunk_iter(lambda c: facts.extend((c.byte_offset, c.size, c.filter_mask, *c[0])))
        table = np.array(facts).reshape(-1, 3 + axes)
        table[:, 3:] = _origins(dataset, table[:, 3:])
        _check_chunks(dataset, table[:, 3:], table[:, 1])
        table = table[(table[:, 3:] < dataset.shape).all(axis=1)]  # It may have been shrunk.
        numbers = table[:, 3:] // self.chunk[:axes] @ strides_of(self.counts, 1)[:axes]
        offsets, sizes, skipped = table[order := numbers.argsort(), :3].T
        numbers, count, fill = numbers[order], len(numbers), None
        if (offsets > file_bytes - start - sizes).any() or not np.diff(numbers).all():
            raise ValueError("the chunks lie outside the file, or one is listed twice")
        if count < math.prod(self.counts) and dataset.shape == self._stored.shape:
            # Whether it is the fill value depends on other settings, so h5py reads one such item.
            missing = np.append(np.flatnonzero(numbers != np.arange(count)), count)[:1]
            (origin,) = (self.coordinates(missing) * self.chunk).tolist()
            fill = dataset[*(slice(at, at + 1) for at in origin)].tobytes()
        return Grid(numbers, start + offsets, sizes, skipped, fill)


class _Probe(Source):
    """A file that only notes where h5py means to read from, if it reads into `room`.

    h5py's call for one chunk's place walks the whole index. That for its bytes searches it.
    """

    room: host.Bytes | None = None
    asked: list[tuple[int, int]]

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        if self.room is None or host.address_of(view) != self.room.ctypes.data:
            return super().readinto(buffer)
        self.asked.append((self.tell(), len(view)))
        return len(view)


def _chunk_bytes(dataset: Any) -> int:
    nbytes: int = math.prod(dataset.chunks) * dataset.id.get_type().get_size()
    return nbytes


def _check_chunks(dataset: Any, origins: Int64s, sizes: Int64s) -> None:
    """Raises for damage that h5py would read as fill values, or as memory that nobody has set."""
    most = [np.inf if length is None else length for length in dataset.maxshape]
    if (origins < 0).any() or (origins >= most).any():
        raise FormatError("the index of the dataset's chunks is damaged: one lies outside it")
    # Only an index that keeps a later, unlimited axis outermost has another order.
    is_sorted = (np.lexsort(origins.T[::-1]) == np.arange(len(origins))).all()
    if not is_sorted and None not in dataset.maxshape[1:]:
        raise FormatError("the index of the dataset's chunks is damaged: it is out of order")
    nbytes = _chunk_bytes(dataset)
    if not dataset.id.get_create_plist().get_nfilters() and (sizes != nbytes).any():
        odd = "short" if (sizes < nbytes).any() else "long"
        raise FormatError(f"the dataset is damaged: it has no filter, and a chunk is too {odd}")


def _origins(dataset: Any, told: Int64s) -> Int64s:
    """HDF5 misplaces the chunks that it lists, if just one axis is unlimited and is not the first.

    Its newer index keeps that axis outermost, and the list then counts all chunks of the axes
    before it along it. Only looking a chunk up tells whether this index and library do so.
    """
    most, chunk = dataset.maxshape, np.array(dataset.chunks)
    if most.count(None) != 1 or not (axis := most.index(None)) or not len(told):
        return told
    if told[:, :axis].any():
        return told
    with suppress(RuntimeError, OSError):
        dataset.id.read_direct_chunk(told[told[:, axis].argmax()].tolist())
        return told
    counts = (-(-np.array(most[:axis]) // chunk[:axis])).tolist()
    found: Int64s = told // chunk
    found[:, axis], before = np.divmod(found[:, axis], math.prod(counts))
    found[:, :axis] = np.column_stack(np.unravel_index(before, counts))
    found *= chunk
    dataset.id.read_direct_chunk(found[0].tolist())  # It raises if that was not the cause.
    return found
