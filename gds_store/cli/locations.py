"""The locations that the commands' arguments name: a store, and a path in it."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from gds_store import (
    Entry,
    InvalidPath,
    Metadata,
    NotADirectory,
    NotFound,
    Store,
    StoreError,
    Unsupported,
)
from gds_store.layers import Cache
from gds_store.paths import to_key
from gds_store.services import identities, urls


class Location(NamedTuple):
    """A file or a directory, which need not exist.

    Attributes:
        label: How the user wrote it, without any credentials.
        local: Its path in the local file system, if it lies there.
        site: Stands for a remote store's URL and options: one URL may be on two servers.
    """

    store: Store
    path: str
    label: str
    local: str | None
    site: str = ""

    def __truediv__(self, name: str) -> Location:
        if not name:
            return self
        local = self.local and posixpath.join(self.local, name)
        path, label = posixpath.join(self.path, name), posixpath.join(self.label, name)
        return self._replace(path=path, label=label, local=local)

    @property
    def parent(self) -> Location:
        """The directory of a file."""
        local = self.local and (posixpath.dirname(self.local) or ".")
        path, label = posixpath.dirname(self.path), posixpath.dirname(self.label)
        return self._replace(path=path, label=label, local=local)

    @property
    def name(self) -> str:
        """Its last name. Empty for "." and "..", which have none of their own."""
        name = posixpath.basename((self.local or self.path or self.label).rstrip("/"))
        return "" if name in (".", "..") else name

    @property
    def identity(self) -> tuple[str, ...]:
        """Its server, if any, and the names that lead to it, however it was spelt."""
        if self.local:
            return "", *filter(None, os.path.realpath(self.local).split("/"))
        with errors_as(self.label):
            key = to_key(self.path)
        return identities.place_of(self.store.service.identity(key) or f"{self.site}/{key}")

    def holds(self, other: Location) -> bool:
        """Whether the other is this, or lies anywhere below it."""
        ours, theirs = self.identity, other.identity
        if theirs[: len(ours)] == ours:
            return True
        if self.local and other.local:  # One directory may be mounted in two places.
            for depth in range(len(theirs), 1, -1):
                with suppress(OSError):
                    if os.path.samefile(self.local, "/".join(theirs[:depth])):
                        return True
        return False

    def snapshot(self) -> Location:
        """On the Hub, all that is listed and read through it is of one commit."""
        return self._replace(store=self.store.snapshot())

    def stat(self) -> Metadata:
        with errors_as(self.label):
            try:
                return self.store.stat(self.path)
            except NotADirectory:
                # In a bucket "d/" may hold objects though "d" is one. Else this fails as well.
                with suppress(Unsupported):
                    self.store.list(self.path)
                    return Metadata(0, True, None, None)
                raise

    def is_dir(self) -> bool:
        with suppress(NotFound, NotADirectory):
            return self.stat().is_dir
        return False

    def entries(self, *, recursive: bool = False) -> list[Entry]:
        """What the directory holds, sorted, with paths relative to it."""
        with errors_as(self.label):
            skip = len(key) + 1 if (key := to_key(self.path)) else 0
            found = self.store.list(self.path, recursive=recursive)
            entries = [Entry(path[skip:], metadata) for path, metadata in found]
        return sorted(entries, key=lambda entry: entry.path.split("/"))


def is_remote(argument: str) -> bool:
    """Whether it is a URL of anything but the local file system."""
    with errors_as(urls.label(argument)):
        return urls.parse(argument).scheme is not None


def local_path(argument: str) -> str:
    """The path that a plain path or a file:// URL names."""
    with errors_as(argument):
        if path := urls.local_path(argument):
            return path
        raise InvalidPath("the path is empty")


def locate(argument: str, options: Mapping[str, str]) -> Location:
    """Open a path or a URL. The options are for a remote service, and a local path ignores them."""
    label = urls.label(argument)
    with errors_as(label):
        if is_remote(argument):
            url, path = urls.split(argument)
            site = identities.credentials_tag(url, *sorted(options.items()))
            return Location(open_store(url, options), path, label, None, site)
        # The store's root is the parent, in which the system resolves "..".
        root, name = posixpath.split(local := local_path(argument))
        if name in ("", ".", ".."):
            root, name = local, "."
        return Location(open_store(posixpath.join(".", root), {}), name, label, local)


def open_store(url: str, options: Mapping[str, str], caches: Sequence[Cache] = ()) -> Store:
    """A store for host memory. A bad option is a `StoreError` like any other."""
    try:
        return Store(url, device="cpu", options=options, layers=caches)
    except StoreError:
        raise
    except ValueError as error:
        raise StoreError(str(error)) from error


@contextmanager
def errors_as(label: str) -> Iterator[None]:
    """A block whose errors name the user's path, and not the one within the store."""
    try:
        yield
    except StoreError as error:
        # Only an error fresh from a store has an operation, so the innermost block decides.
        if error.operation or error.path is None:
            error.operation, error.path = None, label
        raise
