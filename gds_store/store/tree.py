"""The verbs that work on a service's tree of names, and bring no bytes into memory."""

from __future__ import annotations

from collections.abc import Iterator

from gds_store.errors import InvalidPath, NotADirectory, NotFound, Operation
from gds_store.paths import StrPath, names_directory, to_file_key, to_key
from gds_store.services import urls
from gds_store.services.contract import Entry, Metadata, Service
from gds_store.store.order import WriteOrder, marker_in


class Tree:
    """A service's files and directories. A change waits for the pending writes at its place."""

    def __init__(self, service: Service, order: WriteOrder) -> None:
        self._service, self._order = service, order

    def stat(self, path: StrPath) -> Metadata:
        with Operation("stat", path):
            metadata = self._service.stat(to_key(path))
            if path != "" and names_directory(path) and not metadata.is_dir:
                raise NotADirectory("it is a file")
            return metadata

    def checked(self, key: str) -> str:
        """The key, unless it is what `Path` leaves of a URL. Reading that fails by itself."""
        if ":/" in key:
            urls.refuse_mangled(key, lambda folder: self.exists(folder[:-1]))
        return key

    def exists(self, path: StrPath) -> bool:
        try:
            self.stat(path)
        except (NotFound, NotADirectory):
            with Operation("exists", path):
                self.checked(to_key(path))
            return False
        return True

    def entries(self, path: StrPath, recursive: bool) -> Iterator[Entry]:
        with Operation("list", path):
            entries = iter(self._service.list(to_key(path), recursive))
            first = next(entries, None)  # so that a bad path fails here, and not in the loop

        def rest() -> Iterator[Entry]:
            if first is not None:
                yield first
                with Operation("list", path):
                    yield from entries

        return rest()

    def create_dir(self, path: StrPath) -> None:
        with Operation("create_dir", path):
            key = self.checked(to_key(path))
            self._order.wait(marker_in(key))
            self._service.create_dir(key)

    def delete(self, path: StrPath, recursive: bool) -> None:
        with Operation("delete", path):
            key = self.checked(_below_root(path))
            self._order.wait(key)
            if not names_directory(path) or self.exists(path):
                self._service.delete(key, recursive)

    def copy(self, source: StrPath, target: StrPath) -> None:
        with Operation("copy", source, target):
            old, new = to_file_key(source), self.checked(to_file_key(target))
            self._order.wait(old, new)
            self._service.copy(old, new)

    def rename(self, source: StrPath, target: StrPath) -> None:
        with Operation("rename", source, target):
            old, new = _below_root(source), self.checked(_below_root(target))
            self._order.wait(old, new)
            if names_directory(source) or names_directory(target):
                self.stat(f"{old}/")
            self._service.rename(old, new)


def _below_root(path: StrPath) -> str:
    if key := to_key(path):
        return key
    raise InvalidPath("the root itself cannot be deleted, moved or replaced")
