"""The half of the filesystem that moves no bytes, which is left to the target."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fsspec.implementations.chained import ChainedFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import stringify_path

from gds_store.raw import Operation, redact
from gds_store.raw.clients import translating_fsspec

from ._targets import Target


def _unprefixed(path: Any) -> Any:
    if isinstance(path, list):
        return [_unprefixed(one) for one in path]
    return (
        stringify_path(path).removeprefix("gds://::").removeprefix("gds::").removeprefix("gds://")
    )


def is_local_url(path: Any) -> bool:
    """Whether it is "gds://" with a path, and no chain."""
    if not (isinstance(path, str) and path.startswith("gds://")):
        return False
    rest = path.removeprefix("gds://").removeprefix("file://").removeprefix("local://")
    return bool(rest) and not rest.startswith("::") and "://" not in rest


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Tree, path: Any, *arguments: Any, **options: Any) -> Any:
        with self._calling(name, path) as filesystem:
            return getattr(filesystem, name)(_unprefixed(path), *arguments, **options)

    method.__name__, method.__doc__ = name, getattr(ChainedFileSystem, name, method).__doc__
    return method


class Tree(ChainedFileSystem):  # type: ignore[misc]
    """The base of the filesystem, with the calls that it passes on to its target."""

    protocol = "gds"
    root_marker = "/"

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.root_marker = target.filesystem.root_marker
        # fsspec asks the class while it parses a URL, and the instance from then on.
        self.__dict__.update(_strip_protocol=self._spell, _parent=self._spell_parent)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        """Leaves "gds://" empty, by which fsspec knows to pass on the path of the next link."""
        if is_local_url(path):  # Listings give absolute paths, and callers cut this one off them.
            return LocalFileSystem._strip_protocol(_unprefixed(path))
        return _unprefixed(path)

    def _spell(self, path: Any) -> Any:
        plain = type(path) is str and path[:1] == "/" != path[-1] and ":/" not in path
        if plain and self.target.is_local:
            return path  # The long way would show in the read of a small file.
        if isinstance(path, list):
            return [self._spell(one) for one in path]
        return self.target.filesystem._strip_protocol(_unprefixed(path))

    def _spell_parent(self, path: Any) -> Any:
        return self.target.filesystem._parent(_unprefixed(path))

    def unstrip_protocol(self, name: str) -> str:
        if self.target.is_local:
            return f"gds://{self._spell(name)}"
        # The same as "gds::" to fsspec, but DuckDB knows a filesystem's names by "gds://".
        return f"gds://::{self.target.filesystem.unstrip_protocol(_unprefixed(name))}"

    def _isfilestore(self) -> bool:
        return bool(self.target.filesystem._isfilestore())

    @contextmanager
    def _calling(self, verb: str, path: Any) -> Iterator[Any]:
        shown = None if isinstance(path, list) else redact(str(_unprefixed(path)))
        with Operation(verb, shown), translating_fsspec(self.target.filesystem):
            yield self.target.filesystem

    ls = _forwarded("ls")
    info = _forwarded("info")
    find = _forwarded("find")
    glob = _forwarded("glob")
    created = _forwarded("created")
    modified = _forwarded("modified")
    ukey = _forwarded("ukey")
    sign = _forwarded("sign")
    mkdir = _forwarded("mkdir")
    makedirs = _forwarded("makedirs")
    rmdir = _forwarded("rmdir")
    rm_file = _forwarded("rm_file")
    rm = _forwarded("rm")
    islink = _forwarded("islink")
    chmod = _forwarded("chmod")

    def mv(self, path1: Any, path2: Any, *arguments: Any, **options: Any) -> None:
        with self._calling("mv", path1) as filesystem:
            filesystem.mv(_unprefixed(path1), _unprefixed(path2), *arguments, **options)

    def link(self, src: Any, dst: Any, **options: Any) -> None:
        with self._calling("link", src) as filesystem:
            filesystem.link(_unprefixed(src), _unprefixed(dst), **options)

    def symlink(self, src: Any, dst: Any, **options: Any) -> None:
        with self._calling("symlink", src) as filesystem:
            filesystem.symlink(_unprefixed(src), _unprefixed(dst), **options)

    def invalidate_cache(self, path: Any = None) -> None:
        self.target.filesystem.invalidate_cache(None if path is None else self._spell(path))

    def exists(self, path: Any, **options: Any) -> bool:
        """Where that cannot be told, the error is raised. So it is in `isfile` and `isdir`."""
        return self._type(path, **options) is not None

    def lexists(self, path: Any, **options: Any) -> bool:
        if self.target.is_local:
            return os.path.lexists(self._spell(path))
        return self.exists(path, **options)

    def isfile(self, path: Any) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: Any) -> bool:
        return self._type(path) == "directory"

    def _type(self, path: Any, **options: Any) -> str | None:
        try:
            return str(self.info(path, **options)["type"])
        except OSError as error:
            if (
                isinstance(error, FileNotFoundError | NotADirectoryError)
                or error.errno == errno.ELOOP
            ):
                return None
            raise
