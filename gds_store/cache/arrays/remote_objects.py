"""The objects of a remote tier, by name: many at once, and within a time limit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from time import monotonic

import numpy as np

from gds_store.cache.arrays import remote_format
from gds_store.cache.arrays.remote_health import Limit, each, lock
from gds_store.errors import Changed, Operation, TimedOut
from gds_store.layers import Retry
from gds_store.memory import host
from gds_store.memory.allocators import NUMPY
from gds_store.memory.host import Bytes
from gds_store.paths import to_key
from gds_store.ranges import Ranges
from gds_store.services import urls
from gds_store.services.contract import Reader
from gds_store.services.hooks import MISSING
from gds_store.store.locations import Location, locate
from gds_store.store.store import Store

# How long a request may make no progress. Somebody waits for a read, and nobody for an upload.
READ_SECONDS, WRITE_SECONDS = 2.0, 5.0
# The fewest bytes a second that a read may average. A client notices a stall by itself, so it can
# bear a slow link. Nothing but this ends the wait for a lost mount.
_SLOWEST_LINK, _SLOWEST_FOLDER = 1 << 20, 16 << 20
# The most that one call of `read` holds, unless a single object is larger.
ROUND_BYTES = 256 << 20
_ROUND_OBJECTS = 1024
# The room for an object until one has been seen, and the most that goes in a single request.
_FIRST_BYTES, _SHORT_BYTES = 1 << 20, 16 << 20

_GONE = FileNotFoundError, IsADirectoryError, Changed


class Objects:
    """What lies in the tier's own folder of a store."""

    def __init__(self, location: Location) -> None:
        if isinstance(location, tuple) or urls.parse(location).scheme == "memory":
            store, path = locate(location)
        else:
            store, path = Store(location, device="cpu"), ""
        root = to_key(path)
        self._label = repr(store.service) + f", {root!r}" * bool(root)
        self._folder = f"{root}/{remote_format.FOLDER}".lstrip("/")
        # Without its caches, which could give a replaced array.
        service = store.service.growing().files_only()
        self._reads, self._writes = (
            Store(service, device="cpu", layers=[Retry(attempts=2, timeout_seconds=seconds)])
            for seconds in (READ_SECONDS, WRITE_SECONDS)
        )
        self._object_bytes = _FIRST_BYTES

    def __repr__(self) -> str:
        return f"({self._label})"

    def probe(self) -> None:
        """Raise what a listing does, which tells a missing bucket from a missing object."""

        def look(folder: str) -> None:
            with suppress(FileNotFoundError):
                self._reads.list(folder)

        # It loads the client, and finds the credentials.
        each(look, [self._folder], Limit(seconds=2 * WRITE_SECONDS))

    def read(self, names: Sequence[str]) -> dict[str, Bytes | None]:
        """Some of these objects, at least one, and None for those that are missing."""
        most_bytes = self._object_bytes
        names = names[: min(_ROUND_OBJECTS, ROUND_BYTES // most_bytes)]
        found: dict[str, Bytes | None] = {}
        sizes: list[int] = []
        service, limit = self._reads.service, Limit(len(names))
        rate = _SLOWEST_LINK if service.remote else _SLOWEST_FOLDER
        limit.extend(len(names) * most_bytes / rate)

        def read_together(paths: list[str]) -> None:
            started = monotonic()
            datas = service.read_short(paths, most_bytes, len(paths) if service.remote else 16)
            if monotonic() - started >= 2 * READ_SECONDS and all(data is None for data in datas):
                raise TimedOut("the storage did not answer in time")  # Nor would it for each alone.
            for name, data in zip(names, datas, strict=True):
                if data is not None:
                    found[name] = None if data is MISSING else data
                    sizes.append(len(data))

        def has_room(nbytes: int) -> bool:
            with lock:
                if fits := not any(sizes) or sum(sizes) + nbytes <= ROUND_BYTES:
                    sizes.append(nbytes)
                    limit.extend(max(nbytes - most_bytes, 0) / rate)
                return fits

        def read_alone(name: str) -> None:
            """It is long, or it failed and this says why."""
            try:
                opened = service.open_or_read(self._path(name), 0, None, _FIRST_BYTES)
                if isinstance(opened, np.ndarray):
                    if has_room(len(opened)):
                        found[name] = opened
                    return
                with closing(opened):
                    if has_room(opened.size):
                        found[name] = self._first(opened, opened.size)
            except _GONE:
                found[name] = None

        with Operation("get", None):
            each(read_together, [list(map(self._path, names))], limit)
            each(read_alone, [name for name in names if name not in found], limit)
        if any(sizes):  # The next are likely to be like these.
            self._object_bytes = min(max(sizes) + 4096, _SHORT_BYTES)
        return found

    def heads(
        self, names: Sequence[str], nbytes: Callable[[str], int]
    ) -> dict[str, tuple[Bytes, int]]:
        """The first bytes and the size of each object that exists."""
        found = {}

        def look(name: str) -> None:
            with suppress(*_GONE), closing(self._reads.service.reader(self._path(name))) as reader:
                found[name] = self._first(reader, min(nbytes(name), reader.size)), reader.size

        with Operation("look up", None):
            each(look, names, Limit(len(names)))
        return found

    def write(self, name: str, pieces: list[memoryview]) -> None:
        # The checksum shows what a loss of power has left unfinished.
        self._writes.write(self._path(name), pieces, durable=False)

    def delete(self, names: Sequence[str]) -> None:
        def delete_one(name: str) -> None:
            with Operation("delete", path := self._path(name)):
                self._writes.service.delete_file(path)

        each(delete_one, names, Limit(seconds=math.inf))

    def names(self) -> list[str]:
        """Only those that a key could have."""
        skip = len(self._folder) + 1
        try:
            entries = self._writes.list(self._folder, recursive=True)
            found = [entry.path[skip:] for entry in entries if not entry.metadata.is_dir]
        except FileNotFoundError:
            return []
        return list(filter(remote_format.is_name, found))

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def _first(self, reader: Reader, nbytes: int) -> Bytes:
        if not nbytes:
            return host.empty(0)
        data: Bytes = self._reads.engine.fill(reader, Ranges.one(0, nbytes), NUMPY)[1]
        return data
