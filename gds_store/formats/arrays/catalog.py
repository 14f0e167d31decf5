"""The arrays of one version of a file or of a sharded checkpoint, and where each lies."""

from __future__ import annotations

import posixpath
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gds_store.errors import Changed, FormatError, IsADirectory, NotADirectory, NotFound, Operation
from gds_store.formats.arrays.model_files import find
from gds_store.formats.headers import (
    NAMELESS,
    Header,
    Stored,
    listed,
    npy,
    npz,
    pytorch,
    quoted,
    safetensors,
)
from gds_store.formats.headers.detection import HEAD_BYTES, format_of, is_json, unknown_format
from gds_store.formats.headers.torch_load import Loaded, Special
from gds_store.formats.headers.zips import Archive, Compressed
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store import Store
from gds_store.store.handle import Handle

T = TypeVar("T")

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]

_ATTEMPTS = 8
# Local shards past so many hold no descriptor between reads.
_HELD_SHARDS = 32


class ArrayEntry(NamedTuple):
    """An array in an open file. `compressed` is the way to its bytes, if they are not plain."""

    file: Handle
    stored: Stored
    compressed: Compressed | Loaded | Special | None = None

    def refiled(self, change: Callable[[Handle], Handle]) -> ArrayEntry:
        return self._replace(file=change(self.file))


class Catalog:
    """The arrays of a file or checkpoint, by name. Shards' headers are read on demand.

    Attributes:
        is_array: It holds one array, which is `NAMELESS`.
        metadata: That of the file, or of the shards that have been opened.
        is_pickle: The metadata is then what the file holds besides tensors.
        may_share: The file, or a shard that has been opened, is PyTorch's.
    """

    names: Collection[str]

    def __init__(self, file: Handle) -> None:
        self.file = file
        self._opened_shards: list[Handle] = []
        self._shards: dict[str, tuple[Handle, Header]] = {}
        self._header = Header({}, {}, {})
        self._arrays: npz.Arrays | None = None
        self._index: dict[str, str] | None = None
        self._stored_names: dict[str, str] | None = None
        kind = format_of(file.head)
        archive = Archive(file) if kind == "zip" else None
        self.is_pickle = pytorch.holds_pickle(archive) if archive else pytorch.is_legacy(file)
        if archive and not self.is_pickle:
            self._arrays = npz.Arrays(archive)
            self.names = self._arrays.names
        elif kind is None and is_json(file.head):
            self.names = self._index = safetensors.read_index(file.read, file.size)
        else:
            if kind == "npy":
                self._header.tensors[NAMELESS] = npy.read_header(file.read, file.size)
            else:
                self._header = pytorch.read_header(archive) if archive else _header_of(file)
            self.names = self._header.tensors
        self.may_share = self.is_pickle
        self.metadata: dict[str, Any] = self._header.metadata
        self.is_array = kind == "npy" or (self.is_pickle and [*self.names] == [NAMELESS])

    def rename(self, rename: Rename | None) -> None:
        """From here on the tensors, and a pickle's other entries, go by their new names."""
        if rename is None:
            return
        if self.is_array:
            raise TypeError("the file holds one array, which has no name to change")
        entries = [*self.names, *(self.metadata if self.is_pickle else ())]
        if isinstance(rename, Mapping):
            if absent := sorted(rename.keys() - entries):
                warnings.warn(
                    f"rename has names that the file lacks: {listed(absent)}", stacklevel=2
                )
            new = {name: rename.get(name, name) for name in entries}
        elif callable(rename):
            new = {name: rename(name) for name in entries}
        else:
            raise TypeError(f"rename must be a mapping or a function, not {type(rename).__name__}")
        stored: dict[str, str] = {}
        for old, name in new.items():
            if not isinstance(name, str):
                raise TypeError(f"rename gives {name!r} for {old!r}; leave tensors out by select")
            if stored.setdefault(name, old) != old:
                raise ValueError(f"rename gives {name!r} for both {stored[name]!r} and {old!r}")
        self.names = self._stored_names = {new[name]: name for name in self.names}
        if self.is_pickle:
            self.metadata = {new[name]: value for name, value in self.metadata.items()}

    def require(self, names: Iterable[str]) -> None:
        if absent := [name for name in names if name not in self.names]:
            raise KeyError(f"the file lacks {listed(absent)}; it has {listed(list(self.names))}")

    def entries(self, names: Sequence[str]) -> list[ArrayEntry]:
        """Where these arrays lie. It opens the shards that hold them, and reads their headers."""
        file, (tensors, _, compressed) = self.file, self._header
        if self._stored_names is not None:
            names = [self._stored_names[name] for name in names]
        if self._arrays:
            return [ArrayEntry(file, *array) for array in self._arrays.find(names)]
        if self._index is None:
            new = tuple.__new__  # A named tuple's own constructor is written in Python.
            return [new(ArrayEntry, (file, tensors[name], compressed.get(name))) for name in names]
        keys = dict.fromkeys(self._index[name] for name in names)
        self._open_shards([key for key in keys if key not in self._shards])
        for key in keys:
            self.metadata |= self._shards[key][1].metadata
        entries = []
        for name in names:
            file, (tensors, _, compressed) = self._shards[self._index[name]]
            if name not in tensors:
                cause = f"the index places {quoted(name)} in this shard, which lacks it"
                raise FormatError(cause, path=file.path)
            entries.append(ArrayEntry(file, tensors[name], compressed.get(name)))
        return entries

    def _open_shards(self, keys: list[str]) -> None:
        store, folder = self.file.store, posixpath.dirname(self.file.path)
        resting = () if store.remote else set(keys[_HELD_SHARDS:])
        absent: dict[str, OSError] = {}

        def open_shard(key: str) -> None:
            path, lasting = posixpath.join(folder, key), self.file.lasting or key in resting
            try:
                # Other savers use their names again, and a cache may remember just some shards.
                file = Handle(store, path, fresh=True, lasting=lasting, head_bytes=HEAD_BYTES)
            except (NotFound, NotADirectory, IsADirectory) as error:
                absent[path] = error
                return
            self._opened_shards.append(file)
            with Operation("open", path):
                self._shards[key] = file, _header_of(file)
            if format_of(file.head) != "safetensors":
                self.may_share = True
            if key in resting:
                file.rest()

        for_each(open_shard, keys, min(len(keys), io_depth()))
        if absent:  # The first in order, whichever thread was quickest.
            path = min(absent)
            store.revalidate(self.file.path)
            cause = "the index names this shard, which is missing"
            raise NotFound(cause, path=path) from absent[path]

    def close(self) -> None:
        for file in (self.file, *self._opened_shards):
            file.close()


def _header_of(file: Handle) -> Header:
    if (kind := format_of(file.head)) == "safetensors":
        return safetensors.read_header(file.read, file.size)
    if kind == "zip" and pytorch.holds_pickle(archive := Archive(file)):
        return pytorch.read_header(archive)
    if pytorch.is_legacy(file):
        return pytorch.read_legacy_header(file)
    if kind:
        raise FormatError(f"it is .{kind.replace('zip', 'npz')}, not safetensors")
    raise unknown_format(file.head)


def with_catalog(
    verb: str,
    store: Store,
    path: str,
    work: Callable[[Catalog], T],
    *,
    lasting: bool = False,
    keep: bool = False,
    otherwise: Callable[[Handle], T | None] = lambda file: None,
) -> T:
    """Call `work` on the current version, and again on the next if a save takes that one away.

    With `lasting` the files of the entries can be read afterwards. With `keep` they stay open, and
    `work` sees to closing the catalog. `otherwise` may answer for a file of another format.
    """
    missing: set[str | None] = set()
    last: Changed | None = None
    for _ in range(_ATTEMPTS):
        try:
            with Operation(verb, path), ExitStack() as closing:
                file = closing.enter_context(find(store, path, lasting=lasting))
                with Operation(verb, file.path):
                    if not format_of(file.head) and (other := otherwise(file)) is not None:
                        return other
                    closing.callback((catalog := Catalog(file)).close)
                    result = work(catalog)
                if keep:
                    closing.pop_all()
                return result
        except NotFound as error:
            # Each save gives its shards new names, so what is missing twice is really missing.
            if error.path in missing:
                raise
            missing.add(error.path)
        except Changed as error:
            if error is last:  # The work cannot be done again, as in a group of ranks.
                raise
            last = error
            missing.clear()
    cause = f"it changed during each of {_ATTEMPTS} attempts to read it"
    raise Changed(cause, operation=verb, path=path)
