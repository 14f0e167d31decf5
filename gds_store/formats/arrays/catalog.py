"""The arrays of one version of a file or of a sharded checkpoint, and where each lies."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, TypeAlias, TypeVar

from gds_store.errors import Changed, FormatError, NotFound, Operation
from gds_store.formats.arrays.distributed import open_checkpoint
from gds_store.formats.arrays.entry import ArrayEntry as ArrayEntry
from gds_store.formats.arrays.model_files import find
from gds_store.formats.arrays.shards import Shards
from gds_store.formats.headers import (
    NAMELESS,
    Header,
    listed,
    nested,
    npy,
    npz,
    pytorch,
    quoted,
    safetensors,
)
from gds_store.formats.headers.detection import HEAD_BYTES, format_of, is_json, unknown_format
from gds_store.formats.headers.zips import Archive
from gds_store.formats.save.model_names import kind_of
from gds_store.paths import to_key
from gds_store.store import Store
from gds_store.store.handle import Handle

T = TypeVar("T")

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]

_ATTEMPTS = 8


class Catalog:
    """The arrays of a file or checkpoint, by name. Shards' headers are read on demand.

    Attributes:
        is_array: It holds one array, which is `NAMELESS`.
        metadata: That of the file, or of the shards that have been opened.
        is_pickle: The metadata is then what the file holds besides tensors. In a distributed
            checkpoint those values are `Unread`.
        may_share: The file, or a shard that has been opened, is PyTorch's.

    Args:
        is_folders: The file was not named, but found in the folder that was.
    """

    names: Collection[str]

    def __init__(self, file: Handle, *, is_folders: bool = False) -> None:
        self.file = file
        self._files = Shards(file, HEAD_BYTES)
        self._shards: dict[str, tuple[Handle, Header]] = {}
        self._header = Header({}, {}, {})
        self._arrays: npz.Arrays | None = None
        self._index: dict[str, str] | None = None
        self._stored_names: dict[str, str] | None = None
        self._reuses_names = False
        self._checkpoint = checkpoint = open_checkpoint(file, is_folders)
        self.is_distributed = checkpoint is not None
        self.metadata: dict[str, Any]
        if checkpoint:
            self.names, self.metadata = checkpoint.names, checkpoint.values
            self.is_pickle, self.may_share, self.is_array = True, False, False
            return
        kind = format_of(file.head)
        archive = Archive(file) if kind == "zip" else None
        self.is_pickle = pytorch.holds_pickle(archive) if archive else pytorch.is_legacy(file)
        if archive and not self.is_pickle:
            self._arrays = npz.Arrays(archive)
            self.names = self._arrays.names
        elif kind is None and is_json(file.head):
            self.names = self._index = safetensors.read_index(file.read, file.size)
            kinds = {*map(kind_of, {*self._index.values()})}
            self._reuses_names = kinds != {"our shard"} and not file.store.service.is_snapshot
        else:
            if kind == "npy":
                self._header.tensors[NAMELESS] = npy.read_header(file.read, file.size)
            else:
                self._header = pytorch.read_header(archive) if archive else _header_of(file)
            self.names = self._header.tensors
        self.may_share = self.is_pickle
        self.metadata = self._header.metadata
        self.is_array = kind == "npy" or (self.is_pickle and [*self.names] == [NAMELESS])

    def nests(self) -> Mapping[str, Any]:
        """The dicts, lists and tuples in which the entries were saved, by their stored names."""
        return nested.unflatten(self._checkpoint.paths) if self._checkpoint else self._header.nests

    def complete(self) -> None:
        """Add the tensors that an index omits and its shards hold, as transformers loads them too.

        It opens every shard that is there and sound. After `rename` it does nothing.
        """
        if (index := self._index) is None or self._stored_names is not None:
            return
        keys = sorted({*index.values()})
        self._open_shards(keys, optional=True)
        held = {key: self._shards[key][1].tensors for key in keys if key in self._shards}
        found = {name: key for key, names in held.items() for name in names}
        for name, key in found.items():
            if name not in index or name not in held.get(index[name], [name]):
                index[name] = key

    def unopened(self) -> list[str]:
        """The index's names whose shards are not open: after `complete`, missing or damaged."""
        return [name for name, key in (self._index or {}).items() if key not in self._shards]

    def rename(self, rename: Rename | None) -> None:
        """From here on the tensors, and a pickle's other entries, go by their new names."""
        if rename is None:
            return
        if self.is_array:
            raise TypeError("the file holds one array, which has no name to change")
        self.complete()
        new = new_names(rename, [*self.names, *(self.metadata if self.is_pickle else ())])
        self.names = self._stored_names = {new[name]: name for name in self.names}
        if self.is_pickle:
            self.metadata = {new[name]: value for name, value in self.metadata.items()}

    def require(self, names: Iterable[str]) -> None:
        if absent := [name for name in names if name not in self.names]:
            self.complete()
        if absent := [name for name in absent if name not in self.names]:
            raise KeyError(f"the file lacks {listed(absent)}; it has {listed(list(self.names))}")

    def entries(self, names: Sequence[str]) -> list[ArrayEntry]:
        """Where these arrays lie. It opens the shards that hold them, and reads their headers."""
        file, (tensors, _, compressed, _) = self.file, self._header
        if self._stored_names is not None:
            names = [self._stored_names[name] for name in names]
        if self._checkpoint:
            return self._checkpoint.entries(names)
        if self._arrays:
            return [ArrayEntry(file, *array) for array in self._arrays.find(names)]
        if self._index is None:
            new = tuple.__new__  # A named tuple's own constructor is written in Python.
            return [new(ArrayEntry, (file, tensors[name], compressed.get(name))) for name in names]
        index = self._index
        self._open_shards(index[name] for name in names)
        if any(name not in self._shards[index[name]][1].tensors for name in names):
            self.complete()
        for key in dict.fromkeys(index[name] for name in names):
            self.metadata |= self._shards[key][1].metadata
        entries = []
        for name in names:
            file, (tensors, _, compressed, _) = self._shards[index[name]]
            if name not in tensors:
                cause = f"the index places {quoted(name)} in this shard, which lacks it"
                raise FormatError(cause, path=file.path)
            entries.append(ArrayEntry(file, tensors[name], compressed.get(name)))
        return entries

    def _open_shards(self, keys: Iterable[str], *, optional: bool = False) -> None:
        def read_header(key: str, file: Handle) -> None:
            with suppress(FormatError) if optional else nullcontext():  # such as Git LFS's pointer
                self._shards[key] = file, _header_of(file)
            if key in self._shards and format_of(file.head) != "safetensors":
                self.may_share = True

        new = [key for key in dict.fromkeys(keys) if key not in self._shards]
        self._files.visit(new, read_header, optional=optional)
        if self._reuses_names:
            self._files.require_one_version()

    def close(self) -> None:
        self.file.close()
        self._files.close()
        if self._checkpoint:
            self._checkpoint.close()


def new_names(rename: Rename, names: Collection[str]) -> dict[str, str]:
    """What `rename` makes of each name. No two may get the same."""
    if isinstance(rename, Mapping):
        if absent := sorted(rename.keys() - names):
            warnings.warn(f"rename has names that the file lacks: {listed(absent)}", stacklevel=3)
        new = {name: rename.get(name, name) for name in names}
    elif callable(rename):
        new = {name: rename(name) for name in names}
    else:
        raise TypeError(f"rename must be a mapping or a function, not {type(rename).__name__}")
    stored: dict[str, str] = {}
    for old, name in new.items():
        if not isinstance(name, str):
            raise TypeError(f"rename gives {name!r} for {old!r}; leave tensors out by select")
        if stored.setdefault(name, old) != old:
            raise ValueError(f"rename gives {name!r} for both {stored[name]!r} and {old!r}")
    return new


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
                    catalog = Catalog(file, is_folders=to_key(file.path) != to_key(path))
                    closing.callback(catalog.close)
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
