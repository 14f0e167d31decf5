"""The arrays of one machine: those in memory, and those on the disk.

With a disk, every array is written there at once, and its copy in memory holds only while its file
does. One that does not fit the disk gets a small file to stand in for it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from gds_store.cache.arrays.copies import Copies
from gds_store.cache.arrays.descriptions import Description
from gds_store.cache.arrays.in_memory import InMemory
from gds_store.cache.arrays.keys import PREFIX, Key, encode, name_of
from gds_store.cache.arrays.sources import Put
from gds_store.cache.arrays.targets import Out, Target
from gds_store.cache.tiers import Tiers
from gds_store.cache.tiers.memory import Block
from gds_store.errors import Operation

if TYPE_CHECKING:
    from gds_store.cache.arrays.files import ArrayFiles, Stored

    # Which key of a call, its file, and where that goes.
    _Read: TypeAlias = tuple[int, Stored, Target]

# How often a key is looked up, if each time its file is replaced before it has been read.
_MOST_LOOKS = 4


class _Tag(NamedTuple):
    """What a block in memory holds, and the names of its entry and its file on the disk."""

    description: Description
    name: str = ""
    file_name: str = ""


class _Get(NamedTuple):
    """One call of `get`, whose targets are None until they are found."""

    keys: Sequence[Key]
    outs: Sequence[Out | None]
    device: str | None
    targets: list[Target | None]
    names: list[str]  # on the disk, of those that were found
    counts: bool


class LocalCache:
    """The tiers of a `TensorCache` on this machine. A pickled copy has empty memory."""

    def __init__(self, tiers: Tiers, gds: str, verify: bool) -> None:
        self.tiers, self._options = tiers, (gds, verify)
        tiers.device.protects = tiers.host.protects = False
        self._memory = InMemory(tiers)
        self._files: ArrayFiles | None = None
        if tiers.disk:
            from gds_store.cache.arrays import files  # It loads SQLite.

            self._files = files.ArrayFiles(tiers.disk, gds, verify)

    def __reduce__(self) -> tuple[object, ...]:
        return LocalCache, (self.tiers, *self._options)

    def put(self, puts: Sequence[Put]) -> None:
        """The keys are distinct. The first ends up as the newest."""
        memory, copies = self._memory, Copies()
        files: Sequence[tuple[str, str] | None] = [("", "")] * len(puts)
        if self._files:
            files = self._files.write(puts, stand_ins=bool(memory.both))
        if not memory.both:
            return
        for (key, description, source), file in zip(reversed(puts), reversed(files), strict=True):
            if copies.nbytes + source.nbytes > memory.pending_bytes:
                copies.finish()
            # Without a file, no other process could tell this one of a deletion.
            block = memory.reserve(key, source.nbytes, source.gpu) if file else None
            if file and not block:  # The room may be that of the old value, which is pinned.
                memory.place(key, None)
                block = memory.reserve(key, source.nbytes, source.gpu)
            if file and block:
                copies.add(block, source, fill=True)
                block.tag = _Tag(description, *file)
            copies.then(partial(memory.place, key, block))
        copies.finish()

    def get(
        self,
        keys: Sequence[Key],
        outs: Sequence[Out | None],
        device: str | None,
        *,
        count: bool = True,
    ) -> list[Target | None]:
        """Misses are the caller's to count."""
        call = _Get(keys, outs, device, [None] * len(keys), [""] * len(keys), count)
        tiers = self._memory.both
        if tiers:
            # A block that is held cannot make room, which one that rises to the GPU may need.
            step, copies = 1 if len(tiers) > 1 else max(len(keys), 1), Copies()
            for start in range(0, len(keys), step):
                self._get_from_memory(call, start, keys[start : start + step], copies)
            copies.finish()
        has_read = self._files and None in call.targets and self._get_from_disk(call, self._files)
        if len(keys) > 1 and (has_read or len(tiers) > 1):
            for tier in tiers:
                tier.touch(keys)
        if disk := self.tiers.disk:
            disk.index.touch(list(filter(None, call.names)))
        return call.targets

    def _get_from_memory(self, call: _Get, start: int, keys: Sequence[Key], copies: Copies) -> None:
        memory, rises = self._memory, self.tiers.device.budget_bytes
        blocks = memory.both[0].touch(keys)
        for tier in memory.both[1:]:
            blocks = [one or other for one, other in zip(blocks, tier.touch(keys), strict=True)]
        hits: dict[bool, list[int]] = {False: [], True: []}
        for index, block in enumerate(self._current(keys, blocks), start):
            if block:
                description, call.names[index], _ = block.tag
                call.targets[index] = target = Target(description, call.outs[index], call.device)
                hits[not block.gpu].append(target.buffer.nbytes)
                if rises and not block.gpu and (gpu := target.buffer.gpu):
                    memory.raise_to(gpu, call.keys[index], block, copies)
                copies.add(block, target.buffer)
                if copies.nbytes >= memory.pending_bytes:
                    copies.finish()
        for on_host, sizes in hits.items():
            if sizes and call.counts:
                self.tiers.count("host" if on_host else "device", len(sizes), sum(sizes))

    def _current(self, keys: Sequence[Key], blocks: list[Block | None]) -> list[Block | None]:
        """The same, less those whose files are gone. They are discarded."""
        if self._files and (held := [block.tag.file_name for block in blocks if block]):
            sizes = self._files.sizes(held)
            rest = iter(sizes)
            for index, block in enumerate(blocks if -1 in sizes else ()):
                if block and next(rest) < 0:
                    self._memory.discard(keys[index], block)
                    blocks[index] = None
        return blocks

    def _get_from_disk(self, call: _Get, files: ArrayFiles) -> bool:
        """Whether there was anything to read."""
        missing = [index for index, target in enumerate(call.targets) if target is None]
        for looks in range(_MOST_LOOKS):
            found = files.find([call.keys[index] for index in missing])
            reads = [
                (index, stored, Target(stored[1], call.outs[index], call.device))
                for index, stored in zip(missing, found, strict=True)
                if stored
            ]
            if not reads:
                return looks > 0
            self._read_in_shares(call, files, reads)
            if not (missing := [index for index, _, _ in reads if call.targets[index] is None]):
                break
        return True

    def _read_in_shares(self, call: _Get, files: ArrayFiles, reads: list[_Read]) -> None:
        end, nbytes = len(reads), 0
        # If memory cannot keep them all, the first should be those that stay.
        for start in reversed(range(end if self._memory.both else min(end, 1))):
            nbytes += reads[start][2].buffer.nbytes
            if not start or nbytes >= self._memory.pending_bytes:
                self._read(call, files, reads[start:end])
                end, nbytes = start, 0

    def _read(self, call: _Get, files: ArrayFiles, reads: list[_Read]) -> None:
        """Through the memory tiers, as far as they have room."""
        memory, copies, sizes = self._memory, Copies(), []
        buffers = [target.buffer for _, _, target in reads]
        blocks: list[Block | None] = [None] * len(reads)
        for at, buffer in enumerate(buffers if memory.both else ()):
            if block := memory.reserve(call.keys[reads[at][0]], buffer.nbytes, buffer.gpu):
                blocks[at], buffers[at] = block, block.memory()
        filled = files.read([stored for _, stored, _ in reads], buffers)
        for (index, stored, target), block, is_filled in zip(reads, blocks, filled, strict=True):
            if is_filled:
                call.targets[index], call.names[index] = target, stored[0].partition("-")[0]
                sizes.append(target.buffer.nbytes)
                if block:
                    block.tag = _Tag(stored[1], call.names[index], stored[0])
                    memory.place(call.keys[index], block)
                    copies.add(block, target.buffer)
        copies.finish()
        if call.counts:
            self.tiers.count("disk", len(sizes), sum(sizes))

    def contains(self, keys: Sequence[Key]) -> list[bool]:
        held = self._in_memory(keys)
        if not (files := self._files):
            return held
        missing = [key for key, is_held in zip(keys, held, strict=True) if not is_held]
        rest = iter(files.are_whole(files.entries(_names(missing))))
        return [is_held or next(rest) for is_held in held]

    def _in_memory(self, keys: Sequence[Key]) -> list[bool]:
        if not self._memory.both:
            return [False] * len(keys)
        host, device = self.tiers.host, self.tiers.device
        blocks = [host.peek(key) or device.peek(key) for key in keys]
        return list(map(bool, self._current(keys, blocks)))

    @contextmanager
    def pinned(self, keys: Sequence[Key]) -> Iterator[list[bool]]:
        """Gives whether each is there."""
        tiers, files = self._memory.both, self._files
        names = _names(keys) if files else []
        for tier in tiers:
            tier.pin(keys)
        try:
            whole = files.are_whole(files.disk.index.pin(names)) if files else [False] * len(keys)
            yield [one or other for one, other in zip(whole, self._in_memory(keys), strict=True)]
        finally:
            for tier in tiers:
                tier.unpin(keys)
            if files:
                files.disk.index.unpin(names)

    def keys(self) -> list[Key]:
        held = cast(list[Key], [*self.tiers.host.keys(), *self.tiers.device.keys()])
        current = [key for key, is_held in zip(held, self._in_memory(held), strict=True) if is_held]
        return [*dict.fromkeys([*current, *(self._files.keys() if self._files else ())])]

    def delete(self, key: Key) -> None:
        self._memory.place(key, None)
        if disk := self.tiers.disk:
            with Operation("delete", disk.folder.path):
                disk.remove(_names([key]))

    def clear(self) -> None:
        for tier in self._memory.both:
            tier.clear()
        if disk := self.tiers.disk:
            with Operation("clear", disk.folder.path):
                disk.remove([PREFIX])

    def routes(self) -> dict[str, int]:
        return dict(self._files.mover.routes) if self._files else {}


def _names(keys: Sequence[Key]) -> list[str]:
    return [name_of(encode(key)) for key in keys]
