"""What an argument names: a store, and a path in it."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gds_store import Entry, InvalidPath, Metadata, Store, StoreError
from gds_store.services.urls import local_path, split_scheme


class Location(NamedTuple):
    """A file or a directory, which need not exist.

    Attributes:
        label: How the user wrote it, without any credentials.
        local: Its path in the local file system, if it lies there.
    """

    store: Store
    path: str
    label: str
    local: str | None

    def __truediv__(self, name: str) -> Location:
        if not name:
            return self
        local = self.local and posixpath.join(self.local, name)
        path, label = posixpath.join(self.path, name), posixpath.join(self.label, name)
        return Location(self.store, path, label, local)

    @property
    def name(self) -> str:
        """Its last name. Empty for "." and "..", which have none of their own."""
        name = posixpath.basename((self.local or self.path or self.label).rstrip("/"))
        return "" if name in (".", "..") else name

    @property
    def identity(self) -> str:
        """A text that is the same for all ways to spell it."""
        return os.path.realpath(self.local) if self.local else self.label.rstrip("/")

    def stat(self) -> Metadata:
        with blaming(self.label):
            return self.store.stat(self.path)

    def is_dir(self) -> bool:
        with blaming(self.label):
            return self.store.exists(self.path) and self.stat().is_dir

    def entries(self, *, recursive: bool = False) -> list[Entry]:
        """What the directory holds, sorted, with paths relative to it."""
        skip = len(self.path) + 1 if self.path else 0
        with blaming(self.label):
            found = self.store.list(self.path, recursive=recursive)
            entries = [Entry(path[skip:], metadata) for path, metadata in found]
        return sorted(entries, key=lambda entry: entry.path.split("/"))


def locate(argument: str) -> Location:
    """Open a path or a URL. The store's root is its parent, in which the system resolves ".."."""
    scheme, rest = split_scheme(argument)
    label = argument if scheme in (None, "file", "fs") else _without_credentials(argument)
    with blaming(label):
        local = local_path(scheme, rest) if scheme in (None, "file", "fs") else None
        if not (whole := rest if local is None else local):
            raise InvalidPath("the path is empty")
        root, name = posixpath.split(whole)
        if name in (".", "..") or not (root or local):
            root, name = whole, ""
        url = (root or ".") if local else f"{scheme}://{root}"
        return Location(Store(url, device="cpu"), name, label, local)


def _without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)


@contextmanager
def blaming(label: str) -> Iterator[None]:
    """Errors in the block name the user's path, and not the one within the store."""
    try:
        yield
    except StoreError as error:
        # Only an error fresh from a store has an operation, so the innermost block decides.
        if error.operation or error.path is None:
            error.operation, error.path = None, label
        raise
