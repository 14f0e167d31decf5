"""The files that an index or a checkpoint's metadata names, each opened once."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable

from gds_store.errors import IsADirectory, NotADirectory, NotFound, Operation, PermissionDenied
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store.handle import Handle

# Local shards past so many hold no descriptor between reads.
_HELD_SHARDS = 32


class Shards:
    """The open files beside a manifest, by their paths from its folder."""

    def __init__(self, manifest: Handle, head_bytes: int) -> None:
        self._manifest, self._head_bytes = manifest, head_bytes
        self._files: dict[str, Handle] = {}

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

    def close(self) -> None:
        for file in self._files.values():
            file.close()
