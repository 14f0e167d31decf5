"""New local files and directories that are no more open than those that they copy."""

from __future__ import annotations

import os
import stat

from gds_store import Store
from gds_store.errors import Operation
from gds_store.files import WriteFile
from gds_store.services.contract import Writer
from gds_store.services.fs import directories
from gds_store.services.fs.service import FsService
from gds_store.services.fs.writer import FileWriter, change_mode


def current_umask() -> int:
    """Reading it changes it for an instant, so no other thread may be making files."""
    os.umask(umask := os.umask(0o077))
    return umask


def create_file(target: str, *, like: str, umask: int) -> WriteFile:
    """Open a new file, which others may at no time read unless they may read `like`."""
    with Operation("cp", like):
        mode = os.stat(like).st_mode & 0o777 & ~umask
    folder, name = os.path.split(os.path.join(".", target))
    return Store(_Folder(folder, mode), device="cpu").open(name, "wb")


def create_dir(target: str, *, like: str) -> None:
    """Make a new directory with the mode of `like`, except that its owner may fill it."""
    with Operation("cp", target):
        parents = directories.make(os.path.dirname(path := os.path.realpath(target)))
        os.mkdir(path, os.stat(like).st_mode & 0o777 | stat.S_IRWXU)
        directories.sync(*parents)


class _Folder(FsService):
    """A local folder whose new files get a given mode."""

    def __init__(self, root: str, mode: int) -> None:
        super().__init__(root)
        self._mode = mode

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        return _Writer(self.path(key), self._mode)


class _Writer(FileWriter):
    """A writer of a new file with a given mode."""

    def __init__(self, path: str, mode: int) -> None:
        super().__init__(path, if_not_exists=False, durable=True)
        self._mode = mode
        try:
            # Until the commit, its owner may have to open it again, for O_DIRECT.
            change_mode(self.descriptor(), mode | stat.S_IRUSR | stat.S_IWUSR)
        except BaseException:
            self.close()
            raise

    def commit(self) -> None:
        change_mode(self.descriptor(), self._mode)
        super().commit()
