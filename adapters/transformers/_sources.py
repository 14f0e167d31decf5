"""The folders that a library is given, and the stored files behind the weights that it finds."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from gds_store import Changed, StoreError
from gds_store.raw import Handle, locate
from gds_store.raw.pytorch import Mirror

from ._weights import WeightFile

# Logs and results may lie beside them, and change at any time.
_is_of_the_model = re.compile(
    r"\.safetensors|model.*\.bin|(config|index|token|vocab).*\.json$|\.model$|(vocab|merges)\.txt$"
).search


class Source(ABC):
    """One version of a model, for one load.

    Attributes:
        folder: What the library is given.
        device: Where transformers' weights go, wherever it asks for them.
        failure: The first error of a read. A library may hide it, or blame the file for it.
    """

    folder: str
    device: Any = None
    failure: StoreError | None = None

    @abstractmethod
    def serves(self, path: str) -> bool:
        """Whether the weights at this local path are ours to read."""

    @abstractmethod
    def weights(self, paths: Sequence[str], may_map: bool) -> list[WeightFile]:
        """The files at paths that it serves."""

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the store still has this version."""

    @abstractmethod
    def finish(self) -> None:
        """After a load: raise `Changed` if it may have mixed two versions."""

    @contextmanager
    def watch(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.failure = self.failure or error
            raise

    @contextmanager
    def raising(self) -> Iterator[None]:
        """A block that ends in the error of a failed read, whatever a library has made of it."""
        try:
            yield
        except Exception:
            if self.failure is None:
                raise
        if self.failure is not None:
            raise self.failure


class InPlace(Source):
    """A local folder, which the library can read by itself. Only transformers' loads are ours."""

    def __init__(self, folder: str, subfolder: str) -> None:
        self.folder, self._subfolder = folder, subfolder
        self._start = os.path.join(os.path.abspath(folder), "")
        self._store, self._path = locate(folder)
        self._stamps = self._stamps_now()

    def serves(self, path: str) -> bool:
        return os.path.abspath(path).startswith(self._start)

    def weights(self, paths: Sequence[str], may_map: bool) -> list[WeightFile]:
        files = []
        for path in paths:
            key = os.path.join(self._path, os.path.abspath(path).removeprefix(self._start))
            file = Handle(self._store, key, lasting=True, head_bytes=4096)
            try:
                files.append(
                    WeightFile(file, self.watch, path if may_map and file.is_cached else None)
                )
            finally:
                file.rest()
        return files

    def is_current(self) -> bool:
        return self._stamps_now() == self._stamps

    def finish(self) -> None:
        if not self.is_current():
            raise Changed("the model was replaced while it was read", path=self._path)

    def _stamps_now(self) -> dict[str, tuple[int, ...]]:
        stamps: dict[str, tuple[int, ...]] = {}
        for folder in {self._start, os.path.join(self._start, self._subfolder, "")}:
            with suppress(OSError):
                for entry in os.scandir(folder):
                    if _is_of_the_model(entry.name):
                        with suppress(OSError):
                            found = entry.stat()
                            stamps[entry.path] = found.st_ino, found.st_size, found.st_mtime_ns
        return stamps


class Mirrored(Source):
    """A mirror, and that of its base model."""

    def __init__(self, mirror: Mirror) -> None:
        self.folder, self.mirror = str(mirror.folder), mirror
        self.mirrors = [mirror, mirror.base] if isinstance(mirror.base, Mirror) else [mirror]

    def serves(self, path: str) -> bool:
        return any(mirror.stand_in_at(path) for mirror in self.mirrors)

    def handles(self, paths: Sequence[str]) -> list[Handle]:
        found: dict[str, Handle] = {}
        for mirror in self.mirrors:
            names = {path: name for path in paths if (name := mirror.stand_in_at(path))}
            with self.watch():
                found |= zip(names, mirror.open([*names.values()]), strict=True)
        return [found[path] for path in paths]

    def weights(self, paths: Sequence[str], may_map: bool) -> list[WeightFile]:
        return [WeightFile(file, self.watch) for file in self.handles(paths)]

    def is_current(self) -> bool:
        return all(mirror.is_current() for mirror in self.mirrors)

    def finish(self) -> None:
        """Each file was held to its version when it was opened."""
