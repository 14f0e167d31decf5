"""Arrays on the disk tier. A batch is one call of the index, and one of the core."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple, TypeAlias

from gds_store import core, system
from gds_store.cache.arrays import descriptions, keys, trailers
from gds_store.cache.arrays.descriptions import Description
from gds_store.cache.arrays.keys import Key
from gds_store.cache.arrays.mover import Mover, Moves
from gds_store.cache.arrays.sources import Put
from gds_store.cache.tiers import tags
from gds_store.cache.tiers.disk import FAULTS, DiskTier
from gds_store.cache.tiers.folder import CacheEntry, entries_named
from gds_store.cache.tiers.ledger import Ledger, cost_of, room_in
from gds_store.errors import GdsUnavailable, Operation
from gds_store.memory.regions import host_memory
from gds_store.memory.rows import Buffer, memory_of
from gds_store.ranges import Ranges
from gds_store.routes.router import Router
from gds_store.runtime.workers import and_finally
from gds_store.services.fs.reader import FileReader
from gds_store.transfer.plans import Tuning

_NO_DESCRIPTOR = (errno.EMFILE, errno.ENFILE)
_DAMAGE = (errno.ENOENT, errno.EBADMSG)


# An array's file name, description and trailer. In a file of format 1 the trailer counts as empty.
Stored: TypeAlias = tuple[str, Description, bytes]


class _New(NamedTuple):
    name: str
    mark: str
    trailer: bytes
    source: Buffer


class ArrayFiles:
    """The arrays in a folder. Only a change that would leave an old value behind raises."""

    def __init__(self, disk: DiskTier, gds: str, verify: bool) -> None:
        self.disk, self.mover = disk, Mover(disk.folder, gds, verify)
        self._cores = system.cores()
        self._verify, self._router = verify, Router(gds, Tuning())

    def sizes(self, file_names: list[str]) -> list[int]:
        """-1 for each that some process has replaced, deleted or evicted."""
        return core.file_sizes(self.disk.folder.files, file_names, self._cores)

    def entries(self, names: Sequence[str]) -> list[CacheEntry | None]:
        try:
            return self.disk.index.look(lambda ledger: ledger.find(names))
        except FAULTS:
            return [None] * len(names)

    def are_whole(self, entries: Sequence[CacheEntry | None]) -> list[bool]:
        """Whether each is an array, whose file has been written to its end."""
        arrays = [None if not e or trailers.is_stand_in(e) else e for e in entries]
        sizes = iter(self.sizes([entry.file_name for entry in arrays if entry]))
        return [entry is not None and next(sizes) == entry.nbytes for entry in arrays]

    def keys(self) -> list[Key]:
        with Operation("list", self.disk.folder.path):
            entries = self.disk.index.look(lambda ledger: ledger.beginning(keys.PREFIX))
        arrays = (e for e in entries if tags.is_tagged(e) and not trailers.is_stand_in(e))
        return [key for e in arrays if (key := trailers.stored_key(self.disk.folder, e))]

    def find(self, wanted: Sequence[Key]) -> list[Stored | None]:
        encoded = list(map(keys.encode, wanted))
        names = list(map(keys.name_of, encoded))
        try:
            files = self.disk.index.look(lambda ledger: ledger.file_names(names))
        except FAULTS:
            return [None] * len(names)
        kinds: dict[str, tuple[Description, bytes]] = {}

        def stored(key: bytes, file: str) -> Stored | None:
            if not (kind := kinds.get(mark := file[tags.MARK])):
                if not tags.is_tagged(entry := _entry(file)):
                    return self._find_old(entry)
                if not (kind := self._kind(entry)):
                    return None
                kinds[mark] = kind
            return file, kind[0], key + kind[1]

        return [stored(k, file) if file else None for k, file in zip(encoded, files, strict=True)]

    def _kind(self, entry: CacheEntry) -> tuple[Description, bytes] | None:
        """The description, and what follows the key in the file."""
        if trailers.is_stand_in(entry):
            return None
        try:
            text = trailers.stored_description(self.disk.folder, entry)
        except OSError as error:
            if error.errno in _NO_DESCRIPTOR:
                return None
            text = None
        if text and (description := descriptions.decode(text)):
            return description, trailers.ending(text)
        self.disk.drop(entry)
        return None

    def _find_old(self, entry: CacheEntry) -> Stored | None:
        if trailers.is_stand_in(entry) or not (file := self.disk.open(entry)):
            return None
        with closing(file), suppress(OSError):
            if description := trailers.old_description(file):
                return entry.file_name, description, b""
        self.disk.drop(entry)
        return None

    def read(self, found: Sequence[Stored], buffers: list[Buffer]) -> list[bool]:
        """Whether each was filled. What is damaged is dropped."""
        moves = Moves([one[0] for one in found], [one[2] for one in found], buffers)
        if all(moves.trailers):
            return self._read(moves)
        rest = iter(self._read(moves.at([i for i, one in enumerate(moves.trailers) if one])))
        return [
            next(rest) if trailer else self._read_old(_entry(file), buffer)
            for file, trailer, buffer in zip(*moves, strict=True)
        ]

    def _read(self, moves: Moves) -> list[bool]:
        if any(errors := self.mover.move(moves, write=False)):
            failed = {i: _entry(moves.file_names[i]) for i, error in enumerate(errors) if error}
            tags.wait_for_writers(self.disk.folder, list(failed.values()))
            self._move_again(moves, errors, list(failed), write=False)
            self.disk.drop(*(entry for index, entry in failed.items() if errors[index] in _DAMAGE))
        return [not error for error in errors]

    def _move_again(
        self, moves: Moves, errors: list[int], indices: list[int], *, write: bool
    ) -> None:
        again = self.mover.move(moves.at(indices), write=write, alone=True)
        for index, error in zip(indices, again, strict=True):
            errors[index] = error

    def _read_old(self, entry: CacheEntry, buffer: Buffer) -> bool:
        if not (file := self.disk.open(entry, thorough=self._verify)):
            return False
        with closing(file):
            try:
                whole = Ranges.one(0, buffer.nbytes)
                _, choice = self._router.read(FileReader(file), whole, memory_of(buffer))
            except GdsUnavailable:
                raise
            except OSError:
                self.disk.drop(entry)
                return False
        self.mover.count(choice.route, buffer.nbytes)
        return True

    def write(self, puts: Sequence[Put], *, stand_ins: bool) -> list[tuple[str, str] | None]:
        """The name of each entry and of its file, or None if the key now has no value.

        With `stand_ins`, an array that is too large for the disk gets a small file in its place.
        """
        kinds = {}
        for description in {put.description for put in puts}:
            text = descriptions.encode(description)
            kinds[description] = trailers.remember(text), trailers.ending(text)
        news, room_bytes = [], room_in(self.disk.budget_bytes)
        for key, description, source in puts:
            (mark, ending), stored = kinds[description], keys.encode(key)
            news.append(_New(keys.name_of(stored), mark, stored + ending, source))
        files = self._store(news)
        unfit = [
            index
            for index, file in enumerate(files if stand_ins else ())
            if file == "" or (not file and 2 * cost_of(news[index].source.nbytes) > room_bytes)
        ]
        if unfit:
            empty = tags.mark_of(b""), trailers.ending(b""), host_memory(memoryview(b""))
            small = self._store([_New(news[index].name, *empty) for index in unfit])
            for index, file in zip(unfit, small, strict=True):
                files[index] = file
        return [(new.name, file) if file else None for new, file in zip(news, files, strict=True)]

    def _store(self, news: Sequence[_New]) -> list[str | None]:
        """The name of each file; None if the budget has no room, and "" if the disk failed."""
        disk, batch = self.disk, tags.Batch(self.disk.folder)
        number, extra = batch.number, tags.CHECKSUM_BYTES
        entries = [
            CacheEntry(name, 0, source.nbytes + len(trailer) + extra, mark + number)
            for name, mark, trailer, source in news
        ]
        names, unwritten = [entry.file_name for entry in entries], list[CacheEntry]()
        disk.make_room(entries)

        def announce(ledger: Ledger) -> list[int]:
            fits = ledger.add_many(entries, disk.budget_bytes)
            admitted = [index for index, fit in enumerate(fits) if fit]
            batch.lock()
            core.create_files(disk.folder.files, [names[index] for index in admitted])
            return admitted

        def run() -> list[str | None]:
            try:
                admitted = disk.index.change(announce)
            except FAULTS:
                batch.unlock()
                with Operation("put", disk.folder.path):
                    disk.folder.unlink_many(entries)
                    disk.remove([new.name for new in news])
                return [""] * len(news)
            unwritten[:] = entries
            moves = Moves(names, [n.trailer for n in news], [n.source for n in news]).at(admitted)
            errors = self.mover.move(moves, write=True)
            if starved := [i for i, error in enumerate(errors) if error in _NO_DESCRIPTOR]:
                self._move_again(moves, errors, starved, write=True)
            files: list[str | None] = [None] * len(news)
            for index, error in zip(admitted, errors, strict=True):
                files[index] = "" if error else names[index]
            unwritten[:] = [entries[index] for index in admitted if not files[index]]
            return files

        def finish() -> None:
            batch.unlock()
            if unwritten:
                with suppress(OSError):  # The index may need this room to record it.
                    disk.folder.unlink_many(unwritten)
                disk.drop(*unwritten)

        return and_finally(run, finish)


def _entry(file_name: str) -> CacheEntry:
    return next(entries_named([file_name]))
