"""The files that an index or a checkpoint's metadata names, each opened once."""

from __future__ import annotations

import math
import posixpath
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime

from gds_store.errors import (
    Changed,
    IsADirectory,
    NotADirectory,
    NotFound,
    Operation,
    PermissionDenied,
    Unsupported,
)
from gds_store.paths import to_file_key
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store.handle import Handle

# Local shards past so many hold no descriptor between reads.
_HELD_SHARDS = 32
# The clouds refuse the requests of a clock that is a quarter of this off.
_CLOCK_SLACK_SECONDS = 3600


class Shards:
    """The open files beside a manifest, by their paths from its folder."""

    def __init__(self, manifest: Handle, head_bytes: int) -> None:
        self._manifest, self._head_bytes = manifest, head_bytes
        self._files: dict[str, Handle] = {}
        self._began = time.time()
        # So many of the files are known to be of one model, and the manifest then had this time.
        self._confirmed: tuple[int, datetime | None] = 1, None

    def visit(
        self, keys: Iterable[str], look: Callable[[str, Handle], None], *, optional: bool = False
    ) -> None:
        """Call `look` with each key and its file, side by side. Missing ones may be `optional`."""
        keys, manifest = list(keys), self._manifest
        store, folder = manifest.store, posixpath.dirname(manifest.path)
        new = [key for key in keys if key not in self._files]
        resting = () if store.remote else set(new[max(_HELD_SHARDS - len(self._files), 0) :])
        absent: dict[str, OSError] = {}

        def visit(key: str) -> None:
            path, lasting = posixpath.join(folder, key), manifest.lasting or key in resting
            try:
                # Other savers use their names again, and a cache may remember just some shards.
                file = self._files.get(key) or Handle(
                    store, path, fresh=True, lasting=lasting, head_bytes=self._head_bytes
                )
            except (NotFound, NotADirectory, IsADirectory) as error:
                absent[path] = error
                return
            except PermissionDenied:
                if optional:
                    return
                raise
            self._files[key] = file
            with Operation("open", path):
                look(key, file)
            if key in resting:
                file.rest()

        for_each(visit, keys, min(len(keys), io_depth()))
        if absent and not optional:  # The first in order, whichever thread was quickest.
            path = min(absent)
            store.revalidate(manifest.path)
            naming = "metadata" if manifest.path.endswith(".metadata") else "index"
            cause = f"the {naming} names this shard, which is missing"
            raise NotFound(cause, path=path) from absent[path]

    def require_one_version(self) -> None:
        """Raise `Changed` if the open files may be of two models whose shards have the same names.

        `gds-store sync` and `cp` take the index away while they replace such shards. So while there
        is an index, the shards beside it belong together. Its bytes may be the same in both models.
        """
        manifest, files = self._manifest, [*self._files.values()]
        store, (count, seen) = manifest.store, self._confirmed
        if len(files) <= count:
            return
        store.revalidate(manifest.path)
        try:
            with Operation("stat", manifest.path):
                modified = store.service.stat_file(to_file_key(manifest.path)).modified
        except (NotFound, PermissionDenied, Unsupported):  # Some servers allow only a GET.
            modified = None
            _require_current(manifest)
        long_ago = self._began - _CLOCK_SLACK_SECONDS if store.remote else -math.inf
        if not modified or (modified != seen and modified.timestamp() > long_ago):
            workers = min(len(files) + 1, io_depth()) if store.remote else 1
            for_each(_require_current, [manifest, *files], workers)
        self._confirmed = len(files), modified

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def _require_current(file: Handle) -> None:
    # Without the right to list, a bucket answers "denied" for what is missing.
    with (
        suppress(NotFound, PermissionDenied),
        Handle(file.store, file.path, fresh=True, lasting=file.lasting) as now,
    ):
        if now.version == file.version:
            return
    raise Changed("the model was replaced while it was opened", path=file.path)
