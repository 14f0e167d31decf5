"""The targets behind the filesystem: another filesystem for names, and stores for bytes."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import stringify_path

from gds_store import NotFound, Store, StoreError, Unsupported
from gds_store.raw import redact
from gds_store.raw.clients import DRAFT_PREFIX, WriteFile, local_path, of_filesystem, restrict

T = TypeVar("T")


class Target:
    """A filesystem, whose own spelling of a path the methods take."""

    filesystem: Any
    is_local = False

    def locate(self, path: str) -> tuple[Store, str]:
        raise NotImplementedError

    def typed(self, content_type: str) -> Target:
        """The same target, whose new objects have a Content-Type if it keeps one."""
        return self

    def copy(self, source: str, target: str) -> None:
        try:
            self.filesystem.cp_file(source, target)
        except OSError:
            # A recursive copy names directories too. In a bucket they are no objects to copy.
            if not self.filesystem.isdir(source):
                raise

    def call(self, verb: Callable[..., T], path: str, *arguments: Any, **options: Any) -> T:
        """Call a verb of the path's store. An error names the path as the caller knows it."""
        try:
            return verb(*self.locate(path), *arguments, **options)
        except StoreError as error:
            error.path = error.filename = redact(path)
            raise

    def write(self, verb: Callable[..., T], path: str, *arguments: Any, **options: Any) -> T:
        """`call` a verb that writes."""
        if "://" in path and not self.is_local:
            raise Unsupported("a URL is read-only", operation="write", path=redact(path))
        return self.call(verb, path, *arguments, **options)


class Wrapped(Target):
    """Another fsspec filesystem as the target."""

    def __init__(self, filesystem: Any, settings: dict[str, Any], service: Any = None) -> None:
        self.filesystem = filesystem
        self._settings = settings
        self._service: Any = service or of_filesystem(filesystem, "")
        self._relative, self._absolute = Store(self._service, **settings), self._store("/")
        self._typed: dict[str, Target] = {}

    def typed(self, content_type: str) -> Target:
        if content_type not in self._typed:
            service = self._service.typed(content_type)
            self._typed[content_type] = Wrapped(self.filesystem, self._settings, service)
        return self._typed[content_type]

    def _store(self, root: str) -> Store:
        return Store(of_filesystem(self.filesystem, root), **self._settings)

    def locate(self, path: str) -> tuple[Store, str]:
        if "://" in path:  # A URL is no path within a store, but it can be the root of one.
            return self._store(path), ""
        return (self._absolute, path[1:]) if path.startswith("/") else (self._relative, path)


class Local(Target):
    """The local file system as the target."""

    is_local = True

    def __init__(self, settings: dict[str, Any]) -> None:
        self.filesystem = _WithoutDrafts(auto_mkdir=True)
        self._store = Store("/", **settings)

    def locate(self, path: str) -> tuple[Store, str]:
        if "//" in path:
            path = re.sub("/+", "/", path)
        if "/.." in path:
            # Not normpath, which would change the meaning of ".." after a symbolic link.
            head, climb, tail = f"{path}/".rpartition("/../")
            path = os.path.join(os.path.realpath(head + climb), tail).rstrip("/") if climb else path
        return self._store, path[1:]

    def copy(self, source: str, target: str) -> None:
        if os.path.isdir(source):
            self.filesystem.cp_file(source, target)
        else:
            require_existing(source)
            self.call(Store.copy, source, self.locate(target)[1])


def require_existing(path: str) -> None:
    """fsspec's copies pass over what is missing, and that includes a path through a file."""
    try:
        os.stat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise NotFound(os.strerror(errno.ENOENT), path=path) from error


def keep_private(file: object, path: str, source: str) -> None:
    """Make a new local copy, which is being written, no more open than its source."""
    fd = file.descriptor() if isinstance(file, WriteFile) else None
    if fd is not None and not os.path.exists(path):
        restrict(fd, os.stat(source))


def spell_local(path: Any) -> str:
    """A path of this machine, as `get` and `put` take it."""
    return str(_WithoutDrafts._strip_protocol(stringify_path(path).removeprefix("gds://")))


class _WithoutDrafts(LocalFileSystem):  # type: ignore[misc]
    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if ":/" in (text := stringify_path(path)) and not text.startswith(("file:", "local:")):
            local_path(text)  # fsspec would make a folder "s3:" of a URL.
        return super()._strip_protocol(path)

    def ls(self, path: str, detail: bool = False, **options: Any) -> list[Any]:
        entries = super().ls(path, detail=detail, **options)
        return [e for e in entries if f"/{DRAFT_PREFIX}" not in (e["name"] if detail else e)]
