"""The record of a model's save that has committed, and has yet to give its files their names.

A config and its weights cannot change in one write. So both are first stored under hidden names,
which a record lists. One write then marks the config with the record's name, and that is the
commit. Whatever writes the config next, we or another tool, ends the record's effect.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gds_store.errors import FormatError, NotFound
from gds_store.paths import to_file_key
from gds_store.store import Store

HIDDEN = ".pretrained-"
# A save without weights, as of a tokenizer, may overlap a model's, and must not sweep its files.
HIDDEN_TEXTS = f"{HIDDEN}texts-"

is_record = re.compile(rf"{re.escape(HIDDEN)}(texts-)?[0-9a-f]{{16}}\.json").fullmatch


class Record(NamedTuple):
    """All names in it are relative to the model's folder.

    Attributes:
        marks: What each config holds meanwhile. The first one decides whether the record counts.
        files: For each name of the new model, the hidden file that has its bytes.
        removed: The old model's files that the new one lacks.
        shards: The new model's shards, which have their final names already.
    """

    marks: dict[str, str]
    files: dict[str, str]
    removed: list[str]
    shards: list[str]

    def encoded(self) -> bytes:
        return json.dumps({"version": 1, **self._asdict()}, indent=2).encode()


def pending_files(store: Store, folder: str, names: Iterable[str]) -> dict[str, str | None]:
    """Where a model's files differ from a listing of its folder, which is empty or ends in "/".

    Each name maps to that of the file which has its bytes, or to None if it counts as deleted.
    """
    files: dict[str, str | None] = {}
    for _, record in records(store, folder, names):
        files |= dict.fromkeys(record.removed) | record.files
    return files


def records(store: Store, folder: str, names: Iterable[str]) -> Iterator[tuple[str, Record]]:
    """Those among the names that count, each with its name."""
    for name in filter(is_record, names):
        if text := current_bytes(store, folder + name):
            record = _decoded(text, folder + name)
            if name.encode() in (current_bytes(store, folder + next(iter(record.marks))) or b""):
                yield name, record


def current_bytes(store: Store, path: str) -> bytes | None:
    """What a file holds now, whatever a cache says. None if it is missing."""
    store.revalidate(path)
    with suppress(NotFound):
        return store.read_bytes(path)
    return None


def _decoded(text: bytes, path: str) -> Record:
    try:
        fields = json.loads(text)
        if (version := fields.pop("version")) != 1:
            raise ValueError(f"its version is {version!r}")
        record = Record(**fields)
        if not [*record.marks.values()]:
            raise ValueError("it marks no config")
        for names in (*record, record.files.values()):
            for name in names:
                to_file_key(name)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(f"it is no record of a model's save ({error})", path=path) from error
    return record
