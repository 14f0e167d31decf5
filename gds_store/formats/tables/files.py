"""The files that a location means, and their Hive partitions."""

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

from gds_store.errors import FormatError, IsADirectory, NotFound, Operation, Unsupported
from gds_store.formats.headers.detection import HEAD_BYTES, impostor
from gds_store.formats.tables.fetched import fetch, translating
from gds_store.formats.tables.ipc import IpcFile, IpcStream
from gds_store.formats.tables.parquet import ParquetFile
from gds_store.store import Store, globs
from gds_store.store.handle import Handle

File = ParquetFile | IpcFile | IpcStream

_TAIL_BYTES = 64 << 10
_NULL = "__HIVE_DEFAULT_PARTITION__"
_HIDDEN = re.compile(r"(^|/)(\.|_(?![^/]*=[^/]*/))").search  # "_key=1/" is a partition.
_NOTE = re.compile(r"(^|/)(_SUCCESS|(_common)?_metadata|\.[^/]*\.crc)$").search
_LOGGED = re.compile(r"(^|/)(_delta_log|\.hoodie)/").search
_KINDS: dict[bytes, type[File]] = {b"PAR1": ParquetFile, b"ARROW1": IpcFile}


class Found(NamedTuple):
    """`partition` has the values that its folders name, as text."""

    path: str
    partition: dict[str, str | None]
    opened: Handle | None = None


def find(store: Store, pattern: str, prefix: str) -> list[Found]:
    """Sorted by path. In a folder, names that begin with "." or "_" are notes of the writer's."""
    if (path := globs.literal(pattern)) is None:
        root, paths = (
            "",
            [entry.path for entry in globs.find(store, pattern) if not _NOTE(entry.path)],
        )
    else:
        with suppress(NotFound, IsADirectory):
            return [Found(path, {}, open_version(store, path))]
        root = f"{path.strip('/')}/".lstrip("/")
        paths = [e.path for e in store.list(path, recursive=True) if not e.metadata.is_dir]
        if any(_LOGGED(p[len(root) :]) for p in paths):
            cause = "it is a Delta or Hudi table, whose files also hold rows that were deleted"
            fix = "Read it with its own library, or give a glob to take the files as they are."
            raise Unsupported(cause, fix=fix, path=prefix + pattern)
        paths = sorted(p for p in paths if not _HIDDEN(p[len(root) :]))
    if not paths:
        raise NotFound("there is no file of a table", path=prefix + pattern)
    return [Found(path, _partition(path[len(root) :])) for path in paths]


def _partition(path: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def partition_schema(found: list[Found]) -> Any:
    """A key is a string, unless its values are all integers, and none spelt in two ways."""
    fields = []
    for key in dict.fromkeys(key for file in found for key in file.partition):
        texts = {text for file in found if (text := file.partition.get(key)) is not None}
        numbers = {int(text) for text in texts if re.fullmatch("-?[0-9]+", text)}
        bits = max(map(int.bit_length, numbers), default=0) if len(numbers) == len(texts) else 64
        fields.append((key, pa.int32() if bits < 32 else pa.int64() if bits < 64 else pa.string()))
    return pa.schema(fields)


def value_of(text: str | None, kind: Any) -> Any:
    return pa.scalar(text, pa.string()).cast(kind)


def allowed(found: list[Found], schema: Any, filter: Any) -> list[Found]:
    """Those whose partitions do not rule the filter out. Nothing is read."""
    guarantees = []
    for file in found:
        facts = [ds.scalar(True)]
        for key, text in file.partition.items():
            field = ds.field(key)
            with suppress(pa.ArrowException):  # The files have this column, and spell it otherwise.
                value = value_of(text, schema.field(key).type)
                facts.append(field.is_null() if text is None else field == value)
        guarantees.append(reduce(and_, facts))
    names = [f"/{number}" for number in range(len(found))]
    where = schema, ds.IpcFileFormat(), pa.fs.LocalFileSystem(), guarantees
    fragments = ds.FileSystemDataset.from_paths(names, *where).get_fragments(filter)
    return [found[int(fragment.path[1:])] for fragment in fragments]


def open_version(store: Store, path: str) -> Handle:
    """It holds no descriptor, as there may be thousands."""
    with Operation("open", path):
        (file := Handle(store, path, lasting=not store.remote)).rest()
    return file


def open_file(store: Store, found: Found) -> File:
    file = found.opened or open_version(store, found.path)
    with translating(file):
        tail = fetch(file, [(max(file.size - _TAIL_BYTES, 0), min(file.size, _TAIL_BYTES))])
        for magic, kind in _KINDS.items():
            if tail[0][1][-len(magic) :].tobytes() == magic:
                return kind(file, tail)
        head = file.read(0, HEAD_BYTES)
        if head.startswith(b"\xff" * 4):
            return IpcStream(file, tail)
        if head.startswith(tuple(_KINDS)):
            raise FormatError("the file is truncated: it has no footer", fix="Copy it again.")
        if head.startswith(b"PARE"):
            raise FormatError("it is encrypted Parquet")
        cause = f"it is not Parquet or Arrow IPC: it begins with {head[:16]!r}"
        raise impostor(head) or FormatError(cause)
