"""The owner, mode and access list that the new files of a checkpoint take from the old ones."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from gds_store.errors import Operation
from gds_store.services.fs.service import FsService
from gds_store.services.fs.writer import inherit
from gds_store.store.base import StoreBase
from gds_store.store.order import bare

_OWNERS_ACCESS = 0o600  # or the next save could not replace the file


class Permissions(NamedTuple):
    """The permissions of the file at `path`, with the mode in `status`."""

    path: str
    status: os.stat_result

    def give(self, fd: int) -> None:
        with Operation("write", self.path):
            inherit(fd, self.path, self.status)


def strictest(store: StoreBase, keys: Iterable[str]) -> Permissions | None:
    """What all of these files allow. None if there is none, or if the store is not local."""
    found = []
    for path in filter(None, (local_path(store, key) for key in keys)):
        with Operation("stat", path), suppress(FileNotFoundError, NotADirectoryError):
            found.append(Permissions(path, os.stat(path)))
    if not found:
        return None
    path, status = min(found, key=lambda each: (each.status.st_mode & 0o077).bit_count())
    mode = status.st_mode
    for each in found:
        mode &= each.status.st_mode
    return Permissions(path, os.stat_result((mode | _OWNERS_ACCESS, *status[1:])))


def local_path(store: StoreBase, key: str) -> str | None:
    """The name that other programs have for it, if the store is a local folder."""
    service = bare(store.service)
    return service.path(key) if isinstance(service, FsService) else None
