"""Directories: creating them, and syncing them so that their entries are durable."""

from __future__ import annotations

import os
import stat
from contextlib import closing, suppress

from gds_store.errors import NotADirectory, Unsupported
from gds_store.services.fs import syscalls


def nearest(directory: str) -> str:
    """The directory itself, or else the closest of its parents that exists."""
    while True:
        try:
            status = os.stat(directory)
        except FileNotFoundError:
            if os.path.islink(directory):
                raise NotADirectory(f"{directory!r} is a link that leads nowhere") from None
            directory = os.path.dirname(directory)
        else:
            if not stat.S_ISDIR(status.st_mode):
                raise NotADirectory(f"{directory!r} is not a directory")
            return directory


def make(directory: str) -> list[str]:
    """Create a directory and its parents. Return it, and each parent that gained an entry."""
    changed, existing = [directory], nearest(directory)
    while changed[-1] != existing:
        changed.append(os.path.dirname(changed[-1]))
    if directory != existing:
        os.makedirs(directory, exist_ok=True)
    return changed


def sync(*directories: str) -> None:
    for directory in dict.fromkeys(directories):
        try:
            opened = syscalls.Descriptor(directory, os.O_RDONLY | os.O_DIRECTORY)
        except PermissionError:  # A drop box: it may be written, but not read.
            continue
        with closing(opened), suppress(Unsupported):  # Some cannot, and need not.
            syscalls.sync(opened.fd)
