"""The file that a path means: itself, the index in its place, or the model in a folder."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from contextlib import closing, suppress

from gds_store.errors import (
    Changed,
    FormatError,
    InvalidPath,
    IsADirectory,
    NotADirectory,
    NotFound,
    PermissionDenied,
    StoreError,
    Unsupported,
)
from gds_store.formats.headers import quoted
from gds_store.formats.headers.detection import HEAD_BYTES, format_of, is_json
from gds_store.formats.headers.distributed import METADATA, RANKS_METADATA, RANKS_SAFETENSORS
from gds_store.formats.headers.safetensors import INDEX_SUFFIX
from gds_store.paths import to_key
from gds_store.runtime.workers import for_each
from gds_store.store import Store
from gds_store.store.handle import Handle

_MODEL, _PYTORCH_MODEL = "model.safetensors", "pytorch_model.bin"
_SHARD = re.compile(r"-\d+-of-\d+\b").search
_SUFFIX = re.compile(r"\.[A-Za-z]\w*$").search
_REVISION = re.compile(rb"\w[\w.-]*").fullmatch


def find(store: Store, path: str, *, lasting: bool) -> Handle:
    """Open the file of arrays, or the index, that the path stands for.

    What is read through that file's store, as the shards are, is of the same commit.
    """
    store = store.snapshot()
    finder = _Finder(store, lambda key: Handle(store, key, lasting=lasting, head_bytes=HEAD_BYTES))
    key = to_key(path)
    with closing(finder):
        # In a bucket each miss is a wait or two, so what may be a folder is looked into at once.
        if store.remote and key and not _SUFFIX(key):
            model = posixpath.join(key, _MODEL)
            finder.open_ahead([path, model, model + INDEX_SUFFIX])
        return _find(finder, store, path, key)


def _find(finder: _Finder, store: Store, path: str, key: str) -> Handle:
    try:
        file = finder.open(path)
    except IsADirectory:
        if found := finder.in_folder(key):
            return found
        store.stat(path)  # A repository of the Hub is taken for a folder unasked.
        cause = "the folder holds no safetensors model, pytorch_model.bin or distributed checkpoint"
        raise NotFound(cause, path=path) from None
    except (NotFound, PermissionDenied) as error:
        # Not every service has folders that can be seen. Without the right to list, a bucket
        # answers "denied" for what is missing.
        if isinstance(error, NotFound) or store.remote:
            with suppress(PermissionDenied):
                if found := finder.first(key + INDEX_SUFFIX) or finder.in_folder(key):
                    return found
                finder.require_absent(key)
        raise
    if store.remote and not (format_of(file.head) or is_json(file.head) or b"\0" in file.head):
        with suppress(StoreError):  # A web server answers for a folder with a page.
            if found := finder.in_folder(key):
                file.close()
                return found
    return file


class _Finder:
    def __init__(self, store: Store, open_file: Callable[[str], Handle]) -> None:
        self._store = store
        self._open_file = open_file
        self._opened_ahead: dict[str, Handle | StoreError] = {}

    def open_ahead(self, paths: list[str]) -> None:
        def open_one(path: str) -> None:
            try:
                self._opened_ahead[path] = self._open_file(path)
            except StoreError as error:
                self._opened_ahead[path] = error

        for_each(open_one, paths, len(paths))

    def open(self, path: str) -> Handle:
        found = self._opened_ahead.pop(path, None) or self._open_file(path)
        if isinstance(found, StoreError):
            raise found
        return found

    def close(self) -> None:
        """Close what was opened ahead in vain."""
        while self._opened_ahead:
            if isinstance(found := self._opened_ahead.popitem()[1], Handle):
                found.close()

    def first(self, *keys: str) -> Handle | None:
        denied = [PermissionDenied] if self._store.remote else []
        for key in keys:
            with suppress(NotFound, NotADirectory, IsADirectory, InvalidPath, *denied):
                return self.open(key)
        return None

    def require_absent(self, key: str) -> None:
        """Savers may swap a file for an index and back between our looks. A listing sees one."""
        folder, _, name = key.rpartition("/")
        if name.endswith(".safetensors"):
            with suppress(NotFound, NotADirectory, Unsupported):
                for found in {name, name + INDEX_SUFFIX} & {*self._store.names(folder, name)}:
                    # A link that leads nowhere is listed too.
                    if self._store.exists(posixpath.join(folder, found)):
                        raise Changed("it was replaced while it was looked for")

    def model(self, key: str) -> Handle | None:
        return self.first(key, key + INDEX_SUFFIX)

    def in_folder(self, folder: str) -> Handle | None:
        if found := self.model(posixpath.join(folder, _MODEL)):
            return found
        names = self._names(folder)
        if "snapshots" in names and (snapshot := self._snapshot(folder)):
            return self.in_folder(snapshot)
        files = {name.removesuffix(INDEX_SUFFIX) for name in names}
        # A variant's index is named as in "model.safetensors.index.fp16.json".
        files = {f for f in files if re.search(r"\.safetensors(\.index\.\w+\.json)?$", f)}
        models = sorted(name for name in files if not _SHARD(name))
        if len(models) > 1:
            cause = f"the folder holds several models: {quoted(models)}"
            raise IsADirectory(cause, fix="Name one of them.", path=folder)
        if not models and (ranks := sorted(filter(RANKS_SAFETENSORS, files))):
            return self.open(posixpath.join(folder, ranks[0]))
        if files and not models:
            raise NotFound("the folder holds shards, but not their index", path=folder)
        if models and not (found := self.model(key := posixpath.join(folder, models[0]))):
            self.require_absent(key)
            return self.open(key)  # It was listed, so the cause is worth telling.
        others = [_PYTORCH_MODEL, _PYTORCH_MODEL + INDEX_SUFFIX, METADATA]
        others += filter(RANKS_METADATA, names)
        return found or self.first(*(posixpath.join(folder, name) for name in others))

    def _snapshot(self, folder: str) -> str | None:
        """In a repository's folder of the Hugging Face cache, the current revision's."""
        snapshots = posixpath.join(folder, "snapshots")
        if reference := self.first(posixpath.join(folder, "refs/main")):
            reference.close()
            if not _REVISION(revision := reference.head.strip()):
                raise FormatError("it names no revision", path=reference.path)
            return posixpath.join(snapshots, revision.decode())
        revisions = self._names(snapshots) if "blobs" in self._names(folder) else []
        if len(revisions) > 1:
            cause = f"there is no refs/main to choose among {quoted(sorted(revisions))}"
            raise IsADirectory(cause, fix="Name one of these folders.", path=snapshots)
        return posixpath.join(snapshots, revisions[0]) if revisions else None

    def _names(self, folder: str) -> list[str]:
        """Systems and tools leave hidden files about, such as macOS's "._" twin of each."""
        try:
            names = [posixpath.basename(entry.path) for entry in self._store.list(folder)]
        except (NotFound, NotADirectory, Unsupported):
            return []
        return [name for name in names if not name.startswith((".", "@eaDir"))]
