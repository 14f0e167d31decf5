"""The listing of all that lies below a directory."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gds_store import InvalidPath, Metadata, NotFound, StoreError, Unsupported
from gds_store.cli.locations import Location, errors_as
from gds_store.cli.transfer.excludes import Excludes
from gds_store.errors import Operation
from gds_store.paths import to_key
from gds_store.services.fs.drafts import RESERVED

# In a target, what has a file's place and none of its bytes: a pipe, or a link to no file.
_NO_FILE = Metadata(-1, False, None, None)


@dataclass
class Tree:
    """Paths are relative to the root. In a bucket, one may be both a file and a directory.

    Attributes:
        excluded: The paths that a pattern has left out.
        links: Those of the symbolic links that were followed.
        errors: By path, why something is missing from the listing.
    """

    root: Location
    files: dict[str, Metadata] = field(default_factory=dict)
    directories: set[str] = field(default_factory=set)
    excluded: set[str] = field(default_factory=set)
    links: list[str] = field(default_factory=list)
    errors: dict[str, StoreError] = field(default_factory=dict)

    def empty_directories(self) -> set[str]:
        """Those that hold nothing at all. The root is ""."""
        held = (*self.files, *self.directories, *self.excluded, *self.errors)
        return {"", *self.directories} - ancestors_of_all(held)


def ancestors(path: str) -> Iterator[str]:
    """The directories above it, from the nearest to ""."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def ancestors_of_all(paths: Iterable[str]) -> set[str]:
    found = set[str]()
    for path in paths:
        for above in ancestors(path):
            if above in found:
                break
            found.add(above)
    return found


def list_source(root: Location, excludes: Excludes | None = None) -> Tree:
    """Links are followed. It raises unless the root itself can be listed."""
    return _list(root, excludes or Excludes(), is_source=True)


def list_target(root: Location, excludes: Excludes | None = None) -> Tree:
    """A link to a directory counts as a file, so no path leads out. A missing root is empty."""
    with suppress(NotFound):
        return _list(root, excludes or Excludes(), is_source=False)
    return Tree(root)


def describe(status: os.stat_result) -> Metadata:
    """A local file, by the time that no program can set. Its ETag is its reader's version."""
    etag = f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    return Metadata(status.st_size, False, datetime.fromtimestamp(status.st_ctime, UTC), etag)


def _list(root: Location, excludes: Excludes, *, is_source: bool) -> Tree:
    tree = Tree(root)
    with errors_as(root.label), Operation("list", None):
        if root.local:
            _list_local(tree, root.local, excludes, is_source)
        else:
            _list_remote(tree, excludes)
    return tree


def _list_remote(tree: Tree, excludes: Excludes) -> None:
    """One listing, which breaks off only by an error."""
    root = tree.root
    prefix = f"{key}/" if (key := to_key(root.path)) else ""
    for whole, metadata in root.store.list(root.path, recursive=True):
        path = whole.removeprefix(prefix)
        if excludes.matches(path, metadata.is_dir) or any(
            above and excludes.matches(above, True) for above in ancestors(path)
        ):
            tree.excluded.add(path)
        elif not whole.startswith(prefix) or "\0" in path or {"", ".", ".."} & {*path.split("/")}:
            if not metadata.is_dir:
                cause = 'a key with "//", "/./" or "/../" would name another file'
                tree.errors[path] = InvalidPath(cause, path=f"{root.label.rstrip('/')}/{path}")
        elif metadata.is_dir:
            tree.directories.add(path)
        else:
            tree.files[path] = metadata
    # Not every service lists the directories above its files.
    tree.directories |= ancestors_of_all(tree.files) - {""}


def _list_local(tree: Tree, root: str, excludes: Excludes, is_source: bool) -> None:
    def scan(folder: str, chain: tuple[os.stat_result, ...]) -> None:
        with os.scandir(os.path.join(root, folder)) as found:
            children = [child for child in found if not child.name.startswith(RESERVED)]
        for child in children:
            path = f"{folder}/{child.name}" if folder else child.name
            try:
                with errors_as((tree.root / path).label), Operation("list", None):
                    add(path, child, chain)
            except StoreError as error:
                tree.errors[path] = error

    def add(path: str, child: os.DirEntry[str], chain: tuple[os.stat_result, ...]) -> None:
        status = _status(child)
        is_dir = bool(status and stat.S_ISDIR(status.st_mode))
        if excludes.matches(path, is_dir):
            tree.excluded.add(path)
            return
        if status and stat.S_ISREG(status.st_mode):
            tree.files[path] = describe(status)
        elif status and is_dir and (is_source or not child.is_symlink()):
            if any(os.path.samestat(status, above) for above in chain):
                raise InvalidPath("it links to a directory that holds it")
            tree.directories.add(path)
            pending.append((path, (*chain, status)))
        elif not is_source:
            tree.files[path] = _NO_FILE
        elif status:
            raise Unsupported("it is a pipe, a socket or a device, not a regular file")
        else:
            raise NotFound("it is a link that leads nowhere")
        if child.is_symlink():
            tree.links.append(path)

    pending: list[tuple[str, tuple[os.stat_result, ...]]] = []
    scan("", (os.stat(root),))
    while pending:
        folder, chain = pending.pop()
        try:
            with errors_as((tree.root / folder).label), Operation("list", None):
                scan(folder, chain)
        except StoreError as error:
            tree.errors[folder] = error
            tree.directories.remove(folder)


def _status(child: os.DirEntry[str]) -> os.stat_result | None:
    """That of what a link leads to, if to anything."""
    try:
        return child.stat()
    except OSError:
        if child.is_symlink():
            return None
        raise
