"""The calls that move several files, side by side where the target bears that."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK

from gds_store.raw import for_each, io_depth

from ._tree import Tree

# Each file under way holds buffers and a descriptor.
_USUAL_BATCH_FILES = 32


class Batches(Tree):
    """The part of the filesystem that turns `get`, `put` and `pipe` into calls for one file."""

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        """Copy files to this machine, `batch_size` at a time."""
        found = _Pairs(self)
        AbstractFileSystem.get(found, rpath, lpath, recursive, maxdepth=maxdepth, **options)
        self._copy_each(self.get_file, found.pairs, callback, batch_size, **options)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        """Copy files from this machine, `batch_size` at a time."""
        found = _Pairs(self)
        AbstractFileSystem.put(found, lpath, rpath, recursive, maxdepth=maxdepth, **options)
        self._copy_each(self.put_file, found.pairs, callback, batch_size, **options)

    def pipe(
        self, path: Any, value: Any = None, batch_size: int | None = None, **options: Any
    ) -> None:
        """Write a file, or those of a dict, `batch_size` at a time."""
        # An array may be waiting for work on this thread's stream, which no other thread sees.
        if isinstance(path, dict) and all(isinstance(data, bytes) for data in path.values()):
            workers = self._workers(self._spell(list(path)), batch_size)
            for_each(lambda name: self.pipe_file(name, path[name], **options), path, workers)
        else:
            super().pipe(path, value, **options)

    def _copy_each(
        self,
        copy: Callable[..., None],
        pairs: list[tuple[Any, Any]],
        callback: Any,
        batch_size: int | None,
        **options: Any,
    ) -> None:
        counting = threading.Lock()

        def copy_one(pair: tuple[Any, Any]) -> None:
            with callback.branched(*pair) as child:
                copy(*pair, callback=child, **options)
            with counting:
                callback.relative_update(1)

        callback.set_size(len(pairs))
        for_each(copy_one, pairs, self._workers([target for _, target in pairs], batch_size))

    def _workers(self, targets: list[Any], batch_size: int | None) -> int:
        """One where the order matters: in a transaction, and for two writes to one path."""
        is_ordered = self._intrans or len(set(targets)) < len(targets)
        if is_ordered or not type(self.target.filesystem).async_impl:
            return 1
        most = batch_size if batch_size and batch_size > 0 else min(io_depth(), _USUAL_BATCH_FILES)
        return min(most, len(targets))


class _Pairs:
    """A stand-in for a filesystem, which notes what fsspec's `get` or `put` would copy where."""

    def __init__(self, filesystem: Tree) -> None:
        self._filesystem = filesystem
        self.pairs: list[tuple[Any, Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._filesystem, name)

    def get_file(self, source: Any, target: Any, **_: Any) -> None:
        self.pairs.append((source, target))

    put_file = get_file
