"""The arrays of one version of a file or of a sharded checkpoint, and where each lies."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from typing import NamedTuple, TypeVar

from gds_store.errors import Changed, FormatError, IsADirectory, NotADirectory, NotFound, Operation
from gds_store.formats import npy, npz, safetensors
from gds_store.formats.detection import HEAD_BYTES, format_of, is_json, unknown_format
from gds_store.formats.finding import find
from gds_store.formats.headers import Stored, listed, quoted
from gds_store.store import Store
from gds_store.store.versions import OpenVersion, distrust_caches
from gds_store.workers import for_each, io_depth

T = TypeVar("T")

NAMELESS = ""  # the array of a .npy file
_ATTEMPTS = 8
_HELD_SHARDS = 32


class Entry(NamedTuple):
    file: OpenVersion
    stored: Stored
    compressed: npz.Compressed | None = None


class Catalog:
    """Headers beyond the first are read only for the names that are asked for.

    Attributes:
        is_array: It is a .npy file, whose one array is `NAMELESS`.
    """

    names: Collection[str]

    def __init__(self, file: OpenVersion, lasting: bool) -> None:
        self._file = file
        self._lasting = lasting
        self._opened_shards: list[OpenVersion] = []
        self._tensors: dict[str, Stored] = {}
        self._archive: npz.Archive | None = None
        self._index: dict[str, str] | None = None
        kind = format_of(file.head)
        self.is_array = kind == "npy"
        if kind == "npz":
            self._archive = npz.Archive(file)
            self.names = self._archive.names
        elif kind == "npy":
            self.names = self._tensors = {NAMELESS: npy.read_header(file.read, file.size)}
        elif kind is None and is_json(file.head):
            self.names = self._index = safetensors.read_index(file.read, file.size)
        else:
            self.names = self._tensors = _tensors_of(file)

    def require(self, names: Iterable[str]) -> None:
        if absent := [name for name in names if name not in self.names]:
            raise KeyError(f"the file lacks {listed(absent)}; it has {listed(list(self.names))}")

    def entries(self, names: Sequence[str]) -> list[Entry]:
        if self._archive:
            return [Entry(self._file, *array) for array in self._archive.arrays(names)]
        if self._index is None:
            return [Entry(self._file, self._tensors[name]) for name in names]
        shards = self._open_shards(list(dict.fromkeys(self._index[name] for name in names)))
        entries = []
        for name in names:
            file, tensors = shards[self._index[name]]
            if name not in tensors:
                cause = f"the index places {quoted(name)} in this shard, which lacks it"
                raise FormatError(cause, path=file.path)
            entries.append(Entry(file, tensors[name]))
        return entries

    def _open_shards(self, keys: list[str]) -> dict[str, tuple[OpenVersion, dict[str, Stored]]]:
        store, folder = self._file.store, posixpath.dirname(self._file.path)
        resting = () if store.remote else set(keys[_HELD_SHARDS:])
        shards = {}
        absent: dict[str, OSError] = {}

        def open_shard(key: str) -> None:
            path = posixpath.join(folder, key)
            try:
                file = OpenVersion(
                    store, path, lasting=self._lasting or key in resting, head_bytes=HEAD_BYTES
                )
            except (NotFound, NotADirectory, IsADirectory) as error:
                absent[path] = error
                return
            self._opened_shards.append(file)
            with Operation("open", path):
                shards[key] = file, _tensors_of(file)
            if key in resting:
                file.rest()

        for_each(open_shard, keys, min(len(keys), io_depth()))
        if absent:  # The first in order, whichever thread was quickest.
            path = min(absent)
            distrust_caches(store, self._file.path)
            cause = "the index names this shard, which is missing"
            raise NotFound(cause, path=path) from absent[path]
        return shards

    def close(self) -> None:
        for file in self._opened_shards:
            file.close()


def _tensors_of(file: OpenVersion) -> dict[str, Stored]:
    if (kind := format_of(file.head)) != "safetensors":
        raise FormatError(f"it is .{kind}, not safetensors") if kind else unknown_format(file.head)
    return safetensors.read_header(file.read, file.size)


def with_catalog(
    verb: str, store: Store, path: str, work: Callable[[Catalog], T], *, lasting: bool = False
) -> T:
    """Call `work` on the current version, and again on the next if a save takes that one away.

    With `lasting` the files of the entries can be read afterwards.
    """
    missing: set[str | None] = set()
    for _ in range(_ATTEMPTS):
        try:
            with (
                Operation(verb, path),
                closing(find(store, path, lasting=lasting)) as file,
                Operation(verb, file.path),
                closing(Catalog(file, lasting)) as catalog,
            ):
                return work(catalog)
        except NotFound as error:
            # Each save gives its shards new names, so what is missing twice is really missing.
            if error.path in missing:
                raise
            missing.add(error.path)
        except Changed:
            missing.clear()
    cause = f"it changed during each of {_ATTEMPTS} attempts to read it"
    raise Changed(cause, operation=verb, path=path)
