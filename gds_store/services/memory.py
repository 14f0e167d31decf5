"""A service that keeps its objects in this process's memory."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, TypeAlias

import numpy as np

from gds_store import system
from gds_store.errors import InvalidPath, IsADirectory
from gds_store.memory import host
from gds_store.memory.regions import HostRegion
from gds_store.ranges import Ranges
from gds_store.runtime.process import fork_safe_lock
from gds_store.services.contract import Entry, Metadata, Reader, Service, Writer
from gds_store.services.metadata import DIRECTORY
from gds_store.transfer.plans import Extent, Plan, Plans, Request, Tuning

_NOTE = "copied in memory"

# One lock for all trees, so that a fork can wait for it and leave none half changed.
_lock = fork_safe_lock()


class _File(NamedTuple):
    """One version. Its blocks never change, so readers and copies share them."""

    blocks: tuple[host.Bytes, ...]
    metadata: Metadata


_Directory: TypeAlias = "dict[str, _File | _Directory]"


class MemoryService(Service):
    """Objects in this process. Each instance is a tree of its own, and pickling copies it."""

    def __init__(self) -> None:
        self._root: _Directory = {}

    def __repr__(self) -> str:
        return "'memory://'"

    def __getstate__(self) -> dict[str, _Directory]:
        with _lock:
            return {"_root": _snapshot(self._root)}

    def stat(self, key: str) -> Metadata:
        return _metadata(self._find(key))

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        pending = [(f"{key}/" if key else "", self._directory(key))]
        while pending:
            prefix, directory = pending.pop()
            for name, node in directory.copy().items():
                if recursive and isinstance(node, dict):
                    pending.append((f"{prefix}{name}/", node))
                yield Entry(prefix + name, _metadata(node))

    def delete(self, key: str, recursive: bool) -> None:
        parent, _, name = key.rpartition("/")
        with _lock, suppress(FileNotFoundError, NotADirectoryError):
            node = self._find(key)
            if isinstance(node, dict) and node and not recursive:
                raise IsADirectory("the directory is not empty", fix="Pass recursive=True.")
            del self._directory(parent)[name]

    def reader(self, key: str) -> Reader:
        return _Reader(self._file(key))

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        self._check_target(key, if_not_exists)
        return _Writer(lambda blocks: self._put(key, _version(blocks), if_not_exists))

    def appender(self, key: str) -> tuple[Writer, int]:
        def append(blocks: Sequence[host.Bytes]) -> None:
            with _lock:
                with suppress(FileNotFoundError):
                    old = self._file(key).blocks
                    if not blocks:
                        return
                    blocks = [*old, *blocks]
                    # Joining like with like keeps the blocks few, and each byte's copies too.
                    while len(blocks) > 1 and len(blocks[-2]) <= len(blocks[-1]):
                        blocks[-2:] = [np.concatenate(blocks[-2:])]
                self._put(key, _version(blocks))

        with _lock:
            append([])
            return _Appender(append), self.stat(key).size

    def create_dir(self, key: str) -> None:
        with _lock:
            with suppress(FileNotFoundError):
                if isinstance(self._find(key), _File):
                    raise _error(errno.EEXIST)
            self._make(key)

    def copy(self, source: str, target: str) -> None:
        self._put(target, _version(self._file(source).blocks))

    def rename(self, source: str, target: str) -> None:
        with _lock:
            node = self._find(source)
            if source == target:
                return
            if isinstance(node, _File):
                self._check_target(target, if_not_exists=False)
            elif target.startswith(f"{source}/"):
                raise InvalidPath("a directory cannot move into itself")
            else:
                with suppress(FileNotFoundError):
                    if self._directory(target):
                        raise _error(errno.ENOTEMPTY)
            self.delete(source, recursive=True)
            parent, _, name = target.rpartition("/")
            self._make(parent)[name] = node

    def _find(self, key: str) -> _File | _Directory:
        node: _File | _Directory = self._root
        with _lock:
            for name in filter(None, key.split("/")):
                if not isinstance(node, dict):
                    raise _error(errno.ENOTDIR)
                if name not in node:
                    raise _error(errno.ENOENT)
                node = node[name]
        return node

    def _file(self, key: str) -> _File:
        if isinstance(node := self._find(key), dict):
            raise _error(errno.EISDIR)
        return node

    def _directory(self, key: str) -> _Directory:
        if not isinstance(node := self._find(key), dict):
            raise _error(errno.ENOTDIR)
        return node

    def _make(self, key: str) -> _Directory:
        directory = self._root
        for name in filter(None, key.split("/")):
            if not isinstance(node := directory.setdefault(name, {}), dict):
                raise _error(errno.ENOTDIR)
            directory = node
        return directory

    def _check_target(self, key: str, if_not_exists: bool) -> None:
        with suppress(FileNotFoundError):
            if self._file(key) and if_not_exists:
                raise _error(errno.EEXIST)

    def _put(self, key: str, file: _File, if_not_exists: bool = False) -> None:
        parent, _, name = key.rpartition("/")
        with _lock:
            self._check_target(key, if_not_exists)
            self._make(parent)[name] = file


class _Reader(Reader):
    def __init__(self, file: _File) -> None:
        self._bytes = HostRegion([block.data for block in file.blocks])
        self.size = self._bytes.nbytes
        self._etag = file.metadata.etag

    def version_tag(self) -> str | None:
        return self._etag

    def locate(self, request: Request) -> Plans:
        yield _plan(self._bytes, request.ranges, request.tuning)


def _plan(place: HostRegion, ranges: Ranges, tuning: Tuning) -> Plan:
    return Plan([Extent(place, ranges, _NOTE)], tuning.threads or system.cores())


class _Writer(Writer):
    def __init__(self, publish: Callable[[Sequence[host.Bytes]], None]) -> None:
        self._publish = publish
        self._blocks: list[host.Bytes] = []

    def plan(self, offset: int, nbytes: int, tuning: Tuning) -> Plan:
        self._blocks.append(block := host.empty(nbytes))
        return _plan(HostRegion([block.data]), Ranges.one(0, nbytes), tuning)

    def commit(self) -> None:
        self._publish(self._blocks)


class _Appender(Writer):
    note = _NOTE

    def __init__(self, append: Callable[[Sequence[host.Bytes]], None]) -> None:
        self._append = append

    def write(self, data: memoryview) -> None:
        self._append([np.array(data)])

    def commit(self) -> None:
        """Every byte was published as it came."""


def _version(blocks: Sequence[host.Bytes]) -> _File:
    size = sum(map(len, blocks))
    return _File(tuple(blocks), Metadata(size, False, datetime.now(UTC), os.urandom(8).hex()))


def _metadata(node: _File | _Directory) -> Metadata:
    return DIRECTORY if isinstance(node, dict) else node.metadata


def _snapshot(directory: _Directory) -> _Directory:
    return {name: _snapshot(n) if isinstance(n, dict) else n for name, n in directory.items()}


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
