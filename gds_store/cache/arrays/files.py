"""Arrays on the disk tier. A batch is one call of the index, and one of the core."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from gds_store import core
from gds_store.cache.arrays import descriptions, keys, trailers
from gds_store.cache.arrays.descriptions import Description
from gds_store.cache.arrays.keys import Key
from gds_store.cache.arrays.mover import Move, Mover
from gds_store.cache.arrays.sources import Put
from gds_store.cache.tiers import tags
from gds_store.cache.tiers.disk import FAULTS, DiskTier
from gds_store.cache.tiers.folder import CacheEntry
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


class Stored(NamedTuple):
    """An array's file. One of format 1 has no trailer that is known beforehand."""

    entry: CacheEntry
    file_name: str
    description: Description
    trailer: bytes | None


class _New(NamedTuple):
    name: str
    mark: str
    trailer: bytes
    source: Buffer


class ArrayFiles:
    """The arrays in a folder. Only a change that would leave an old value behind raises."""

    def __init__(self, disk: DiskTier, gds: str, verify: bool) -> None:
        self.disk, self.mover = disk, Mover(disk.folder, gds, verify)
        self._verify, self._router = verify, Router(gds, Tuning())

    def sizes(self, file_names: list[str]) -> list[int]:
        """-1 for each that some process has replaced, deleted or evicted."""
        return core.file_sizes(self.disk.folder.files, file_names)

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
        kinds: dict[str, tuple[Description, bytes]] = {}
        found: list[Stored | None] = []
        for key, entry in zip(encoded, self.entries([*map(keys.name_of, encoded)]), strict=True):
            if entry is None:
                found.append(None)
            elif not tags.is_tagged(entry):
                found.append(self._find_old(entry))
            elif kind := kinds.get(entry.checksum) or self._kind(entry):
                kinds[entry.checksum] = kind
                found.append(Stored(entry, entry.file_name, kind[0], key + kind[1]))
            else:
                found.append(None)
        return found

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
                return Stored(entry, entry.file_name, description, None)
        self.disk.drop(entry)
        return None

    def read(self, found: Sequence[Stored], buffers: Sequence[Buffer]) -> list[bool]:
        """Whether each was filled. What is damaged is dropped."""
        pairs = list(zip(found, buffers, strict=True))
        moves = [Move(s.file_name, s.trailer, buffer) for s, buffer in pairs if s.trailer]
        errors = self.mover.move(moves, write=False)
        if failed := [index for index, error in enumerate(errors) if error]:
            entries = [stored.entry for stored in found if stored.trailer]
            tags.wait_for_writers(self.disk.folder, [entries[index] for index in failed])
            self._move_again(moves, errors, failed, write=False)
            self.disk.drop(*(entries[index] for index in failed if errors[index] in _DAMAGE))
        rest = iter(errors)
        return [not next(rest) if s.trailer else self._read_old(s.entry, b) for s, b in pairs]

    def _move_again(
        self, moves: Sequence[Move], errors: list[int], indices: list[int], *, write: bool
    ) -> None:
        again = self.mover.move([moves[index] for index in indices], write=write, alone=True)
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
        names = [entry.file_name for entry in entries]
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
            moves = [Move(names[i], news[i].trailer, news[i].source) for i in admitted]
            errors = self.mover.move(moves, write=True)
            if starved := [i for i, error in enumerate(errors) if error in _NO_DESCRIPTOR]:
                self._move_again(moves, errors, starved, write=True)
            files: list[str | None] = [None] * len(news)
            for index, error in zip(admitted, errors, strict=True):
                files[index] = "" if error else names[index]
            if failed := [entries[index] for index in admitted if not files[index]]:
                with suppress(OSError):  # The index may need this room to record it.
                    disk.folder.unlink_many(failed)
                disk.drop(*failed)
            return files

        return and_finally(run, batch.unlock)
