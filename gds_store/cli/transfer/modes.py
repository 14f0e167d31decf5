"""New local files and directories that are no more open than those that they copy."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from gds_store.errors import Operation
from gds_store.services.fs import directories
from gds_store.services.fs.writer import change_mode


def current_umask() -> int:
    """Reading it changes it for an instant, so no other thread may be making files."""
    os.umask(umask := os.umask(0o077))
    return umask


@contextmanager
def filling(fd: int, *, like: str, umask: int) -> Iterator[None]:
    """A block that fills a new file, which others may never read unless they may read `like`."""
    with Operation("cp", like):
        mode = os.stat(like).st_mode & 0o777 & ~umask
    with Operation("cp", None):
        # Its owner may have to open it again, for O_DIRECT.
        change_mode(fd, mode | stat.S_IRUSR | stat.S_IWUSR)
        yield
        change_mode(fd, mode)


def create_dir(target: str, *, like: str) -> None:
    """Make a new directory with the mode of `like`, except that its owner may fill it."""
    with Operation("cp", target):
        parents = directories.make(os.path.dirname(path := os.path.realpath(target)))
        os.mkdir(path, os.stat(like).st_mode & 0o777 | stat.S_IRWXU)
        directories.sync(*parents)
