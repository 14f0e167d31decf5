"""The files that a location means, their Hive partitions, and their formats."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import reduce
from operator import and_
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs

from gds_store.errors import (
    FormatError,
    IsADirectory,
    NotFound,
    StoreError,
    Unsupported,
)
from gds_store.formats.headers.detection import HEAD_BYTES, impostor
from gds_store.formats.tables.file import TableFile, fetch, translating
from gds_store.formats.tables.filters import Filter
from gds_store.formats.tables.ipc import IpcFile, IpcStream, is_stream
from gds_store.formats.tables.parquet import ParquetFile
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store import Store, globs
from gds_store.store.handle import Handle
from gds_store.store.patterns import Home, Patterns

_TAIL_BYTES = 64 << 10
_NULL = "__HIVE_DEFAULT_PARTITION__"
_is_hidden = re.compile(r"(^|/)(\.|_(?![^/]*=[^/]*/))").search  # "_key=1/" is a partition.
_is_note = re.compile(r"(^|/)(_SUCCESS|(_common)?_metadata|\.[^/]*\.crc)$|_\$folder\$$").search
_LOGS = {
    "Delta Lake": re.compile(r"(^|/)_delta_log/"),
    "Hudi": re.compile(r"(^|/)\.hoodie/"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json"),
    "Spark's streaming": re.compile(r"(^|/)_spark_metadata/"),
}


class Found(NamedTuple):
    """A file. `partition` has the values that its folders name, as text."""

    home: Home
    path: str
    partition: dict[str, str | None]
    handle: Handle | None = None

    @property
    def name(self) -> str:
        return self.home.prefix + self.path


def find(patterns: Patterns) -> list[Found]:
    """In the order of the list, and within a folder or a glob sorted by path."""
    wanted = patterns.globs()
    found: list[list[Found]] = [[] for _ in wanted]

    def search(number: int) -> None:
        home, pattern = wanted[number]
        with translating(home.prefix + pattern):
            found[number] = _files(home, pattern)

    for_each(search, range(len(wanted)), min(len(wanted), io_depth()))
    files = [file for some in found for file in some]
    if patterns.is_list:  # It has no root, so as in pyarrow every folder counts.
        return [file._replace(partition=_partition(file.name)) for file in files]
    return files


def _files(home: Home, pattern: str) -> list[Found]:
    store, literal = home.store, globs.literal(pattern)
    # A path that exists is no pattern. A server may refuse one with wildcards in any way.
    with suppress(StoreError if literal is None else NotFound, IsADirectory):
        if literal is not None or not store.stat(pattern).is_dir:
            path = literal or pattern
            return [Found(home, path, {}, _open(store, path))]
        literal = pattern
    if literal is None:
        root, entries = "", globs.find(store, pattern)
        if not entries:  # It may match folders.
            entries = globs.find(store, f"{pattern.rstrip('/')}/**")
            _refuse_logs([entry.path for entry in entries])
            depth = pattern.rstrip("/").count("/") + 1
            entries = [e for e in entries if not _is_hidden(e.path.split("/", depth)[-1])]
    else:
        root = f"{literal.strip('/')}/".lstrip("/")
        entries = [e for e in store.list(literal, recursive=True) if not e.metadata.is_dir]
        _refuse_logs([entry.path[len(root) :] for entry in entries])
        entries = [entry for entry in entries if not _is_hidden(entry.path[len(root) :])]
    # Some writers mark a folder by an empty object of its name.
    folders = {e.path[: slash.start()] for e in entries for slash in re.finditer("/", e.path)}
    paths = sorted(
        entry.path
        for entry in entries
        if not _is_note(entry.path) and (entry.metadata.size or entry.path not in folders)
    )
    if not paths:
        raise NotFound("there is no file of a table")
    return [Found(home, path, _partition(path[len(root) :])) for path in paths]


def _refuse_logs(paths: list[str]) -> None:
    for owner, log in _LOGS.items():
        if any(map(log.search, paths)):
            cause = f"it is a table of {owner}, whose files also hold rows that were deleted"
            fix = "Have its own library list the files that count, or give a glob to take them all."
            raise Unsupported(cause, fix=fix)


def _partition(path: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def key_types(found: list[Found]) -> dict[str, list[Any]]:
    """Each key's type, and then those that a filter may also take it for.

    A key is a number only if each value prints the same again, so that "007" keeps its zeros.
    """
    types = {}
    for key in dict.fromkeys(key for file in found for key in file.partition):
        texts = {text for file in found if (text := file.partition.get(key)) is not None}
        are_digits = all(re.fullmatch("-?[0-9]{1,19}", text) for text in texts)
        bits = max((int(text).bit_length() for text in texts), default=0) if are_digits else 64
        number = pa.int32() if bits < 32 else pa.int64()
        if bits < 64:
            is_exact = all(str(int(text)) == text for text in texts)
            types[key] = [number] if is_exact else [pa.string(), number]
        else:
            types[key] = [pa.string(), *_other_types(texts)]
    return types


def _other_types(texts: set[str]) -> list[Any]:
    kinds, array = [], pa.array(sorted(texts))
    for kind in (pa.date32(), pa.timestamp("us"), pa.bool_(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            kinds.append(array.cast(kind).type)
    return kinds


def value_of(text: str | None, kind: Any) -> Any:
    return pa.scalar(text, pa.string()).cast(kind)


def key_of(file: Found, key: str, kind: Any) -> Any:
    """The value that its folders give a column. None if they give none that is of this type."""
    if key in file.partition:
        with suppress(pa.ArrowException):
            return value_of(file.partition[key], kind)
    return None


def allowed(found: list[Found], filter: Filter) -> list[Found]:
    """Those whose partitions do not rule the filter out. Nothing is read."""
    guarantees, keys = [], set(filter.schema.names)
    for file in found:
        facts = [ds.scalar(True)]
        for key in file.partition.keys() & keys:
            field, text = ds.field(key), file.partition[key]
            if (value := key_of(file, key, filter.schema.field(key).type)) is not None:
                facts.append(field.is_null() if text is None else field == value)
        guarantees.append(reduce(and_, facts))
    names = [f"/{number}" for number in range(len(found))]
    where = filter.schema, ds.IpcFileFormat(), pa.fs.LocalFileSystem(), guarantees
    fragments = ds.FileSystemDataset.from_paths(names, *where).get_fragments(filter.expression)
    return [found[int(fragment.path[1:])] for fragment in fragments]


def _open(store: Store, path: str) -> Handle:
    """It holds no descriptor, as there may be thousands."""
    (handle := Handle(store, path, lasting=not store.remote)).rest()
    return handle


def open_file(found: Found) -> TableFile:
    with translating(found.name):
        handle = found.handle or _open(found.home.store, found.path)
        tail = fetch(handle, [(max(handle.size - _TAIL_BYTES, 0), _TAIL_BYTES)])
        end = tail[0][1][-8:].tobytes() if tail else b""
        if end.endswith(b"PAR1"):
            return ParquetFile(handle, tail)
        if end.endswith(b"ARROW1"):
            return IpcFile(handle, tail)
        head = handle.read(0, HEAD_BYTES)
        if head.startswith((b"PAR1", b"ARROW1")):
            raise FormatError("the file is truncated: it has no footer", fix="Copy it again.")
        if head.startswith(b"PARE"):
            raise Unsupported("it is encrypted Parquet", fix="Read it with pyarrow and its keys.")
        if head.startswith(b"FEA1"):
            raise Unsupported("it is Feather 1", fix="Write it again, as Feather 2 or Parquet.")
        if is_stream(handle, head):
            return IpcStream(handle)
        cause = f"it is not Parquet or Arrow IPC: it begins with {head[:16]!r}"
        raise impostor(head) or FormatError(cause)
