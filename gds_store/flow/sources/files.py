"""The source of `from_files`: the files that match a pattern."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from gds_store.errors import Changed, Operation
from gds_store.flow.contract import Item, UnreadPart
from gds_store.flow.sources.stored import StoredFeed, shuffled, travels
from gds_store.formats.arrays.open import open_array
from gds_store.formats.tensors.load import load
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import Layout
from gds_store.memory.caller import Caller
from gds_store.services.contract import Entry
from gds_store.services.metadata import Version
from gds_store.store import Store
from gds_store.store.handle import Handle
from gds_store.store.patterns import Home, Patterns

_BYTE = np.dtype(np.uint8)
# The name decides. By their first bytes, some of any other files would pass for tensors, and a
# damaged tensor file would pass for bytes.
_TENSOR_SUFFIXES = (".npy", ".npz", ".safetensors")


def open_files(patterns: Patterns, with_paths: bool, *, seed: int | None) -> FileFeed:
    found = patterns.find("from_files")
    found = [found[number] for number in shuffled(len(found), seed)]
    others = {n: patterns.homes[match.home] for n, match in enumerate(found) if match.home}
    return FileFeed(*patterns.homes[0], [match.entry for match in found], with_paths, others)


class FileFeed(StoredFeed):
    """Whole files. `others` has, by their numbers, the homes of those that lie in another store."""

    def __init__(
        self,
        store: Store,
        prefix: str,
        entries: list[Entry],
        with_paths: bool,
        others: dict[int, Home],
    ) -> None:
        super().__init__(store)
        self.count, self._with_paths = len(entries), with_paths
        self._homes = [Home(self.store, prefix)] * len(entries)
        recorded = cache(lambda home: Home(self.also(home.store), home.prefix))
        for number, home in others.items():
            self._homes[number] = recorded(home)
        self._paths = [entry.path for entry in entries]
        self._sizes = [entry.metadata.size for entry in entries]
        self._listed = [entry.metadata for entry in entries]

    @property
    def version(self) -> object:  # type: ignore[override]
        return hashlib.sha256(ascii(self._paths).encode()).digest()

    def identity(self) -> object:
        return self._paths, self._sizes

    def nbytes(self, number: int) -> int:
        return self._sizes[number]

    def label(self, number: int) -> str:
        return repr(self._name(number))

    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        if not self._with_paths:
            yield from super().items(share, as_parts, caller)
            return
        with closing(super().items(share, False, caller)) as items:
            for value, number in items:
                yield (self._name(number), value), number

    def read(self, number: int) -> Any:
        store, path = self._homes[number].store, self._paths[number]
        if self._ends_with(number, _TENSOR_SUFFIXES):
            return load((store, path), device=self.device)
        return store.read_as(self.allocator, path)

    def read_group(self, numbers: list[int]) -> Iterator[Any]:
        plain: dict[Store, list[int]] = {}
        for number in numbers:
            if not self._ends_with(number, _TENSOR_SUFFIXES):
                plain.setdefault(self._homes[number].store, []).append(number)
        short: dict[int, Any] = {}
        for store, some in plain.items():
            arrays = store.read_short(self.allocator, [self._paths[n] for n in some])
            short.update(zip(some, arrays, strict=True))
        return (self.read(n) if short.get(n) is None else short[n] for n in numbers)

    def parts(self, numbers: range, caller: Caller) -> Iterator[Item]:
        part = partial(self._part, all(travels(home.store) for home in set(self._homes)))
        if any(self._ends_with(number, _TENSOR_SUFFIXES) for number in numbers):
            return self._read_ahead(partial(map, part), numbers, caller)  # for their headers
        return ((part(number), number) for number in numbers)

    def _part(self, portable: bool, number: int) -> Any:
        store, path = self._homes[number].store, self._paths[number]
        fill: Callable[[Array], None]
        if self._ends_with(number, (".npy",)):
            array = open_array((store, path), device="cpu")
            layout, fill = Layout(array.dtype, array.shape), partial(array.source.read_into, ...)
            versioned = array.source.entry.file.version.tag is not None
        elif self._ends_with(number, _TENSOR_SUFFIXES):
            return self.read(number)
        else:
            layout = Layout(_BYTE, (self._sizes[number],))
            version = Version.of(self._listed[number])
            fill = _ListedFile(store, path, version).fill
            versioned = version.tag is not None
        return UnreadPart(layout, self.label(number), portable and versioned, fill)

    def _name(self, number: int) -> str:
        return self._homes[number].prefix + self._paths[number]

    def _ends_with(self, number: int, suffixes: tuple[str, ...]) -> bool:
        return self._name(number).lower().endswith(suffixes)


def open_listed(store: Store, path: str, size: int, *, lasting: bool = False) -> Handle:
    """A file that a listing has found. That passes by a cache, which may remember an older one."""
    for fresh in (False, True):
        if (file := Handle(store, path, fresh=fresh, lasting=lasting)).size == size:
            return file
        file.close()
    raise Changed("its size changed after it was listed")


@dataclass
class _ListedFile:
    """A listed file. Any version of its size will do, but a pickled copy reads only this one.

    Another machine may have quite another file under that path.
    """

    store: Store
    path: str
    listed: Version
    has_travelled: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"has_travelled": True}

    def fill(self, out: Array) -> None:
        # Opened only now, as a batch may have more parts than a process has descriptors.
        with (
            Operation("read", self.path),
            open_listed(self.store, self.path, self.listed.size) as file,
        ):
            if self.has_travelled:
                now = self.store.stat(self.path)
                # A listing may give a time where `stat` gives an ETag too.
                if self.listed not in (Version.of(now), Version.of(now._replace(etag=None))):
                    raise Changed("it is not the file that was listed")
            file.read_into(out)
