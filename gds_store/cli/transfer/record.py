"""What `sync` remembers: which version of a target's file has the bytes of which of the source's.

Versions are only ever compared for equality, so neither clocks nor the order of the pushes matter.
An entry stays true whatever happens to the files. Without one, a file is compared or copied.
"""

from __future__ import annotations

import json
import os
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress

from gds_store import Metadata, Store, StoreError, system
from gds_store.cli.locations import Location
from gds_store.cli.transfer import contents, trees
from gds_store.cli.transfer.file_copy import SMALL_BYTES, Copy
from gds_store.paths import to_file_key
from gds_store.services import identities
from gds_store.services.fs import leases, syscalls
from gds_store.services.fs.reader import tick_seconds

_SAMPLE_BYTES = 64 << 10


class Record:
    """That of one source and one target, in the user's cache. Threads may share it."""

    def __init__(self, source: Location, target: Location) -> None:
        self._folder = str(system.cache_folder("sync"))
        self._name = f"{identities.credentials_tag(source.identity, target.identity)}.json"
        # By path: the source's version, each name that a listing may give the target's, and marks.
        self._old: dict[str, list[str]] = {}
        self._new: dict[str, list[str]] = {}
        self._written: list[Metadata] = []
        self._steady = set[str]()
        with suppress(OSError, ValueError, TypeError), open(f"{self._folder}/{self._name}") as file:
            self._old = {path: list(entry) for path, entry in dict(json.load(file)).items()}

    def knows_equal(self, path: str, copy: Copy, present: Metadata) -> bool:
        """By the two listings alone."""
        entry = self._old.get(path, [])
        return entry[:1] == [_source_version(copy.metadata)] and any(
            name in entry[1:] for name in _target_versions(present)[:1]
        )

    def prepare(self, copies: Mapping[str, Copy]) -> None:
        """Before these sources are read: see to it that a later write shows in their versions."""
        _await_tick(
            copy.metadata for copy in copies.values() if _goes_by_time(copy.source, copy.metadata)
        )
        for path, (source, _, _) in copies.items():
            if not (source.local and _may_change_unseen(source.local)):
                self._steady.add(path)

    def finds_equal(self, path: str, copy: Copy, present: Metadata) -> bool:
        """By the contents. A large file is not hashed if the record shows that it has changed."""
        source, target, listed = copy
        if path in self._old and _marks(copy, present) - {*self._old[path]}:
            return False
        etags = contents.bare_etag(listed.etag), contents.bare_etag(present.etag)
        with suppress(StoreError):  # The copy will say what is wrong.
            if not listed.size or contents.are_known_equal(source, etags[0], target, etags[1]):
                self._note(path, copy, present)
                return True
        return False

    def note_copy(self, path: str, copy: Copy, etag: str | None) -> None:
        """`etag` is the server's word for what was written. A later look might see another's."""
        target = copy.target
        with suppress(StoreError, OSError):  # Keys may allow writes alone.
            if target.local:
                written = trees.describe(os.stat(target.local))
            elif contents.bare_etag(etag):
                written = Metadata(copy.metadata.size, False, None, etag)
            else:
                written = target.store.service.stat_file(to_file_key(target.path))
            self._note(path, copy, written)

    def save(self, paths: Iterable[str]) -> None:
        """Keep the entries of these paths. If it cannot, the next run only has more to do."""
        known = self._old | self._new
        if (kept := {path: known[path] for path in paths if path in known}) == self._old:
            return
        _await_tick(self._written)
        with suppress(StoreError, OSError):
            os.makedirs(self._folder, 0o700, exist_ok=True)
            store = Store(self._folder, device="cpu")
            store.write(self._name, json.dumps(kept).encode(), durable=False)

    def _note(self, path: str, copy: Copy, present: Metadata) -> None:
        if path in self._steady and (version := _source_version(copy.metadata)):
            self._new[path] = [version, *_target_versions(present), *_marks(copy, present)]
            if _goes_by_time(copy.target, present):
                self._written.append(present)


def _marks(copy: Copy, present: Metadata) -> set[str]:
    """Signs of a large file's bytes, here and in a bucket. Unlike versions, a copy has them too."""
    source, target, listed = copy
    if listed.size <= SMALL_BYTES or bool(source.local) == bool(target.local):
        return set()
    local, remote = (source, present) if source.local else (target, listed)
    with suppress(StoreError):
        sample = local.store.read_bytes(local.path, offset=listed.size // 2, size=_SAMPLE_BYTES)
        return {f"sample {zlib.crc32(sample)}", f"etag {contents.bare_etag(remote.etag)}"}
    return set()


def _await_tick(files: Iterable[Metadata]) -> None:
    """Until any further write would give these files new times."""
    now, seconds = time.time(), 0.0
    for modified in filter(None, (metadata.modified for metadata in files)):
        tick = tick_seconds(modified.microsecond)
        seconds = max(seconds, min(tick, tick - (now - modified.timestamp())))
    time.sleep(seconds)


def _goes_by_time(place: Location, metadata: Metadata) -> bool:
    return bool(place.local) or not contents.bare_etag(metadata.etag)


def _source_version(metadata: Metadata) -> str:
    """With the time, as other bytes may have been read between two versions of one ETag."""
    return " ".join(_target_versions(metadata))


def _target_versions(metadata: Metadata) -> list[str]:
    """The better name first."""
    names = contents.bare_etag(metadata.etag), metadata.modified and metadata.modified.isoformat()
    return [f"{metadata.size} {name}" for name in names if name]


def _may_change_unseen(path: str) -> bool:
    """A write through a mapping need not change the times."""
    with suppress(OSError), closing(syscalls.Descriptor(path, os.O_RDONLY | os.O_NONBLOCK)) as file:
        return leases.has_writer(file.fd) or leases.is_in_memory(file.fd)
    return True
