"""Replaces a safetensors checkpoint, plain or sharded, whole or not at all.

A reader takes the plain file NAME if it exists, and else NAME.index.json. The order of the steps
here leaves it the old checkpoint or the new one wherever they stop. docs/formats.md has the layout.
"""

from __future__ import annotations

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from gds_store.errors import (
    Changed,
    FormatError,
    IsADirectory,
    NotFound,
    PermissionDenied,
    StoreError,
    Unsupported,
)
from gds_store.formats import safetensors
from gds_store.formats.saving import claims
from gds_store.formats.saving.order import log
from gds_store.formats.saving.parts import Part, write
from gds_store.store import Store
from gds_store.store.versions import distrust_caches
from gds_store.workers import and_finally

_NUMBERED = r"-\d{5,}-of-\d{5,}\.safetensors"
# How far a plain save looks for leftovers where there is no index. If it listed all of a crowded
# folder, filling one would take quadratic time.
_GLANCE_ENTRIES = 256
# How long a sharded save waits for a notice. Its plain save acts within a third of that, or never.
_NOTICE_SECONDS = 30.0
_POLL_SECONDS = 0.02


class Shard(NamedTuple):
    names: list[str]
    parts: list[Part]


class Checkpoint:
    """The files of the checkpoint at one key."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._plain = key
        self._index = key + safetensors.INDEX_SUFFIX
        self._name = key.rpartition("/")[2]
        self._folder = key.removesuffix(self._name)

    def replace_with_file(self, parts: list[Part]) -> None:
        write(self._store, self._plain, parts)
        with self._tidying():
            if not self._store.exists(self._index):
                return self._sweep(most_entries=_GLANCE_ENTRIES)
            adopted = self._adopted()
            self._delete_index()
            return self._sweep(adopted)

    def replace_with_shards(self, shards: Sequence[Shard], total_bytes: int) -> None:
        with suppress(NotFound, PermissionDenied):
            if self._store.stat(self._plain).is_dir:
                raise IsADirectory("it is a directory", operation="save", path=self._plain)
        adopted: list[str] = []
        # Before as well as after, or a job that is killed in every save would fill the disk.
        with self._tidying():
            adopted = self._adopted()
            self._sweep()
        token, settled = claims.new_token(), True

        def save() -> None:
            nonlocal settled
            claims.active.add(token)
            self._store.write(self._claim(token), claims.signature())
            index = self._write_shards(shards, token, total_bytes)
            with suppress(Unsupported, PermissionDenied):  # Then no plain save can see ours either.
                self._await_notices()
            try:
                self._store.write(self._index, index)
            except BaseException as error:
                # If the server may yet take the index, its shards must stay.
                interrupted = self._store.remote and not isinstance(error, Exception)
                settled = not (interrupted or isinstance(error, ConnectionError | TimeoutError))
                raise
            self._delete_plain(token, index)

        def release() -> None:
            claims.active.discard(token)
            if settled:
                with self._tidying():
                    self._store.delete(self._claim(token))
                    self._sweep(adopted)

        and_finally(save, release)

    def _write_shards(self, shards: Sequence[Shard], token: str, total_bytes: int) -> bytes:
        """Returns their index."""
        weight_map: dict[str, str] = {}
        for number, (names, parts) in enumerate(shards, 1):
            name = f"{self._name}-{token}-{number:05}-of-{len(shards):05}.safetensors"
            write(self._store, self._folder + name, parts)
            weight_map |= dict.fromkeys(names, name)
        contents = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        index = json.dumps(contents, indent=2).encode() + b"\n"
        if len(index) > safetensors.MAX_HEADER_BYTES:
            raise ValueError(f"the index would have {len(index)} bytes, more than readers take")
        if not self._store.exists(self._claim(token)):
            cause = "the save was taken for dead, and its shards may have been deleted"
            raise Changed(cause, operation="save", path=self._plain)
        return index

    def _delete_index(self) -> None:
        """Unless a sharded save is under way, which counts on it when it deletes the plain file.

        Each of the two writes a file before it looks for the other's, so one is always seen.
        """
        token, deadline = claims.new_token(), time.monotonic() + _NOTICE_SECONDS / 3

        def delete() -> None:
            claims.active.add(token)
            self._store.write(self._notice(token), claims.signature(), durable=False)
            busy = any(self._stands(self._claim(other), other) for other in self._files_by_token())
            if not busy and self._store.exists(self._plain) and time.monotonic() < deadline:
                self._store.delete(self._index)

        def withdraw() -> None:
            claims.active.discard(token)
            self._store.delete(self._notice(token))

        and_finally(delete, withdraw)

    def _await_notices(self) -> None:
        """Outlast the plain saves that looked before our claim was there."""
        files = self._files_by_token()
        deadline = time.monotonic() + _NOTICE_SECONDS
        for token, paths in files.items():
            if (notice := self._notice(token)) in paths:
                while self._stands(notice, token) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                self._store.delete(notice)

    def _delete_plain(self, token: str, index: bytes) -> None:
        if self._exists(self._plain):
            self._store.delete(self._plain)
            # A durable write syncs the folder, without which a power cut could undo the deletion.
            self._store.write(self._claim(token), claims.signature())
            # A plain save that was held up past its notice may have taken the index meanwhile.
            if not self._exists(self._index):
                self._store.write(self._index, index)

    def _exists(self, path: str) -> bool:
        """Where the user may read but not list, a bucket answers "denied" for what is missing."""
        try:
            return self._store.exists(path)
        except PermissionDenied:
            if not self._store.remote:
                raise
        return False

    def _sweep(self, adopted: Sequence[str] = (), most_entries: int | None = None) -> None:
        """Delete the shards that no index names, or ever will."""
        doomed = list(adopted)
        for token, paths in self._files_by_token(most_entries).items():
            claim = self._notice(token) if self._notice(token) in paths else self._claim(token)
            if not self._stands(claim, token):
                self._store.delete(claim)
                doomed += paths
        # Only now, when none of those saves can commit any more, does the index settle it.
        for path in set(doomed) - self._indexed() if doomed else ():
            self._store.delete(path)

    def _files_by_token(self, most_entries: int | None = None) -> dict[str, list[str]]:
        endings = rf"{_NUMBERED}|\.saving|\.deleting"
        ours = re.compile(rf"{re.escape(self._name)}-([0-9a-f]{{16}})(?:{endings})")
        found = defaultdict(list)
        with suppress(NotFound):
            if most_entries is None:
                names = self._store.names(self._folder, f"{self._name}-")
            else:
                entries = islice(self._store.list(self._folder), most_entries)
                names = [entry.path.removeprefix(self._folder) for entry in entries]
            for match in filter(None, map(ours.fullmatch, names)):
                found[match[1]].append(self._folder + match[0])
        return found

    def _indexed(self) -> set[str]:
        distrust_caches(self._store, self._index)
        try:
            index = self._store.read_bytes(self._index, 0, safetensors.MAX_HEADER_BYTES, clamp=True)
        except NotFound:
            return set()
        shards = safetensors.read_index(lambda offset, nbytes: index, len(index))
        return {self._folder + shard for shard in set(shards.values())}

    def _adopted(self) -> list[str]:
        """The index's shards that bear Hugging Face's names. Any others may be shared."""
        theirs = re.compile(re.escape(self._plain.removesuffix(".safetensors")) + _NUMBERED)
        with suppress(FormatError):
            return [path for path in self._indexed() if theirs.fullmatch(path)]
        return []

    def _claim(self, token: str) -> str:
        return f"{self._plain}-{token}.saving"

    def _notice(self, token: str) -> str:
        return f"{self._plain}-{token}.deleting"

    def _stands(self, path: str, token: str) -> bool:
        return claims.stands(self._store, path, token)

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        """Steps whose failure costs only space, and so does not fail the save."""
        try:
            yield
        except StoreError as error:
            # A store may well let a user write, and not list or delete.
            report = log.info if isinstance(error, Unsupported | PermissionDenied) else log.warning
            report("old shards of %r may be left behind: %s", self._plain, error)
