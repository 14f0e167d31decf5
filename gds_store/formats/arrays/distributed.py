"""The folder of a distributed checkpoint as named arrays, with no process group."""

from __future__ import annotations

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from gds_store.errors import Changed, FormatError, InvalidPath, IsADirectory, Unsupported
from gds_store.formats.arrays.entry import ArrayEntry, Point, tiled
from gds_store.formats.arrays.saved_tensors import SavedTensors
from gds_store.formats.arrays.shards import Shards
from gds_store.formats.headers import Stored, distributed, quoted, safetensors, torch_load
from gds_store.formats.headers.detection import HEAD_BYTES, format_of
from gds_store.formats.headers.distributed import METADATA, RANKS_METADATA, RANKS_SAFETENSORS
from gds_store.formats.headers.nested import Unread
from gds_store.memory.dtypes import numpy_dtype
from gds_store.paths import to_file_key
from gds_store.store.handle import Handle


class _Chunk(NamedTuple):
    """A stretch of a data file that holds a value, or a tensor of the given shape."""

    key: str
    offset: int
    nbytes: int
    shape: Point | None
    is_compressed: bool


class Checkpoint:
    """The form that has `.metadata`. Data files are opened on demand.

    Attributes:
        names: Those of the tensors.
        values: The other entries.
        paths: For each entry, its keys in the nests of the state that was saved.
    """

    def __init__(self, file: Handle) -> None:
        self._file, self._shards = file, Shards(file, 0)
        # A copy of a small chunk would not go with a lazy array to another process.
        self._saved = SavedTensors(may_keep=not file.lasting)
        self._chunks: dict[str, dict[Point, _Chunk]] = defaultdict(dict)
        self.names: dict[str, tuple[Point, Any]] = {}
        self.values: dict[str, Any] = {}
        self.paths: dict[str, tuple[Any, ...]] = {}
        pickles = [(file.path, file.read(0, file.size))]
        if RANKS_METADATA(posixpath.basename(file.path)):
            folder = posixpath.dirname(file.path)
            found = filter(None, map(RANKS_METADATA, file.store.names(folder, "__")))
            paths = [posixpath.join(folder, m[0]) for m in sorted(found, key=lambda m: int(m[1]))]
            pickles = [(path, file.store.read_bytes(path)) for path in paths]
        for path, pickled in reversed(pickles):  # What several ranks have saved is the first's.
            try:
                self._add(distributed.read_metadata(pickled, path))
            except (AttributeError, KeyError, TypeError, InvalidPath, IsADirectory) as error:
                cause = f"it does not say where in its folder the data lies ({error!r})"
                raise FormatError(cause, path=path) from error

    def _add(self, metadata: Any) -> None:
        places = {
            (index.fqn, tuple(index.offset or ())): place
            for index, place in metadata.storage_data.items()
        }
        keys = {path: to_file_key(path) for path in {p.relative_path for p in places.values()}}
        for name, entry in metadata.state_dict_metadata.items():
            boxes: list[tuple[Point, Point | None]] = [((), None)]
            if hasattr(entry, "chunks"):
                self.names[name] = tuple(entry.size), entry.properties.dtype
                boxes = [(tuple(c.offsets), tuple(c.sizes)) for c in entry.chunks if all(c.sizes)]
            else:
                self.values[name] = Unread(partial(self._value, name))
            for corner, shape in boxes:
                at = places[name, corner]
                is_compressed = bool(getattr(at, "transform_descriptors", None))
                chunk = _Chunk(keys[at.relative_path], at.offset, at.length, shape, is_compressed)
                self._chunks[name][corner] = chunk
        if isinstance(paths := metadata.planner_data, Mapping):
            self.paths |= {n: path for n, path in paths.items() if isinstance(path, tuple) and path}

    def entries(self, names: Sequence[str]) -> list[ArrayEntry]:
        found, entries = self._find(names), []
        for name in names:
            (shape, dtype), parts = self.names[name], []
            with _about(name):
                for corner, chunk in self._chunks[name].items():
                    if (tile := found[name, corner]).stored.shape != chunk.shape:
                        cause = f"its chunk at {list(corner)} is not the one that the metadata has"
                        raise FormatError(cause, path=tile.file.path)
                    parts.append((corner, tile))
                if not parts:
                    empty = ArrayEntry(self._file, Stored(0, numpy_dtype(dtype), (0,)))
                    parts = [((0,), empty)]
                entries.append(tiled(shape, parts))
        return entries

    def _value(self, name: str) -> Any:
        chunk = self._plain(name, ())
        path = posixpath.join(posixpath.dirname(self._file.path), chunk.key)
        with Handle(self._file.store, path, fresh=True) as file:
            saved = file.read(chunk.offset, chunk.nbytes)
        self._require_current()
        return distributed.read_value(name, saved)

    def _plain(self, name: str, corner: Point) -> _Chunk:
        if (chunk := self._chunks[name][corner]).is_compressed:
            raise Unsupported("the checkpoint is compressed, so it cannot be read in parts")
        return chunk

    def _find(self, names: Iterable[str]) -> dict[tuple[str, Point], Any]:
        wanted, found = defaultdict(list), dict[tuple[str, Point], Any]()
        for name in names:
            for corner in self._chunks[name]:
                wanted[self._plain(name, corner).key].append((name, corner))

        def look(key: str, file: Handle) -> None:
            chunks = [(name, self._chunks[name][corner]) for name, corner in wanted[key]]
            records = [(chunk.offset, chunk.nbytes, name) for name, chunk in chunks]
            found.update(zip(wanted[key], self._saved.find(file, records), strict=True))

        try:
            self._shards.visit(wanted, look)
        except FormatError:
            self._require_current()
            raise
        self._require_current()
        return found

    def _require_current(self) -> None:
        """PyTorch's own writer uses its names again, so the files may be a later save's."""
        file = self._file
        with Handle(file.store, file.path, fresh=True, lasting=file.lasting) as now:
            if now.version != file.version:
                raise Changed("a save has replaced it", path=file.path)

    def close(self) -> None:
        self._shards.close()


class RanksSafetensors:
    """The form in which each rank has written safetensors, whose headers place its chunks.

    The attributes are as for `Checkpoint`.
    """

    def __init__(self, file: Handle) -> None:
        self._shards = Shards(file, HEAD_BYTES)
        keys = file.store.names(posixpath.dirname(file.path), "shard-")
        found: dict[str, list[Any]] = {key: [] for key in sorted(filter(RANKS_SAFETENSORS, keys))}
        try:
            self._shards.visit(found, lambda key, shard: found[key].extend(_chunks_in(shard)))
            parts = defaultdict(list)
            for name, corner, tile in chain(*found.values()):
                parts[name].append((corner, tile))
            # A gap in one tensor shows that a file is missing, of which any other may lack a part.
            self.names = {name: _joined(name, chunks) for name, chunks in parts.items()}
            _check_files(found, parts)
        except BaseException:
            self.close()
            raise
        self.values: dict[str, Any] = {}
        # Its names do not tell nests from modules, so any first word may be a nest's.
        self.paths = {name: tuple(name.split(".", 1)) for name in self.names}

    def entries(self, names: Sequence[str]) -> list[ArrayEntry]:
        return [self.names[name] for name in names]

    def close(self) -> None:
        self._shards.close()


def open_checkpoint(file: Handle, is_folders: bool) -> Checkpoint | RanksSafetensors | None:
    """The checkpoint that a file stands for. A rank's does if it was found as its folder's."""
    name = posixpath.basename(file.path)
    if (name == METADATA and not format_of(file.head)) or RANKS_METADATA(name):
        torch_load.check_release()
        return Checkpoint(file)
    return RanksSafetensors(file) if is_folders and RANKS_SAFETENSORS(name) else None


def _joined(name: str, parts: list[tuple[Point, ArrayEntry]]) -> ArrayEntry:
    ends = [map(sum, zip(at, tile.stored.shape, strict=True)) for at, tile in parts]
    with _about(name):
        return tiled(tuple(map(max, zip(*ends, strict=False))), parts)


def _check_files(files: Mapping[str, list[Any]], parts: Mapping[str, list[Any]]) -> None:
    """Raise if a rank's file is seen to be missing. No file records a whole shape, or the ranks."""
    # Where chunks differ in shape, some ranks' may have been empty and are left out.
    even = {n: len(p) for n, p in parts.items() if len({t.stored.shape for _, t in p}) == 1}
    ranks: dict[str, set[int]] = defaultdict(set)
    counts: dict[str, set[int]] = defaultdict(set)
    for key, chunks in files.items():
        _, rank, kind = key.split("-", 2)
        ranks[kind].add(int(rank))
        counts[kind] |= {even[name] for name, *_ in chunks if name in even}
    present = set[int]().union(*ranks.values())
    fix = "Save or copy the checkpoint again."
    if gap := next((n for n in range(1, len(present) + 1) if n not in present), None):
        raise FormatError(f"the folder has no file shard-{gap:05}-*, but later ranks'", fix=fix)
    # Where ranks hold different tensors, as in a pipeline, the last rank's are in the last file.
    for total in {kind.removesuffix(".safetensors").rpartition("-")[2] for kind in ranks}:
        if (last := f"model-{total}-of-{total}.safetensors") not in ranks:
            raise FormatError(f"the folder lacks shard-*-{last}, which its names count", fix=fix)
    # On any mesh a tensor's chunks are as many as all of a stage's ranks, or a divisor of that.
    most = max(chain(*counts.values()), default=1)
    for kind, found in counts.items():
        if found and most % max(found) and (absent := present - ranks[kind]):
            raise FormatError(
                f"the folder lacks shard-{max(absent):05}-{kind}: tensors are in "
                f"{max(found)} chunks there, and elsewhere in {most}",
                fix=fix,
            )


def _chunks_in(file: Handle) -> Iterator[tuple[str, Point, ArrayEntry]]:
    if format_of(file.head) != "safetensors":
        raise FormatError("it is not safetensors", fix="That form can hold nothing but tensors.")
    header = safetensors.read_header(file.read, file.size)
    try:
        places = json.loads(header.metadata["DCP_SHARDING_INFO"])
        corners = {name: tuple(places[name]["saved_offsets"]) for name in header.tensors}
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError("its header does not say where its chunks belong") from error
    for name, stored in header.tensors.items():
        if [type(at) for at in corners[name]] != [int] * len(stored.shape):
            raise FormatError(f"tensor {quoted(name)} cannot lie at {quoted(corners[name])}")
        yield name, corners[name], ArrayEntry(file, stored)


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        cause = f"tensor {quoted(name)}: {error.cause}"
        raise FormatError(cause, fix=error.fix, path=error.path) from None
