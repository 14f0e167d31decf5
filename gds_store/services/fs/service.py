"""The service for a directory of the local file system."""

from __future__ import annotations

import copy
import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime

from gds_store import core
from gds_store.errors import AlreadyExists, Changed, InvalidPath, IsADirectory
from gds_store.memory.host import Bytes
from gds_store.runtime.workers import check_cancelled
from gds_store.services.contract import Entry, Metadata, Reader, Service, Writer
from gds_store.services.fs import directories, drafts, leases, syscalls
from gds_store.services.fs.reader import FileReader, GrowingReader
from gds_store.services.fs.writer import FileAppender, FileWriter
from gds_store.transfer.plans import PIECE_BYTES

_COPY_STEP_BYTES = 64 << 20
_DEAD_ENDS = (errno.ELOOP, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EACCES)


class FsService(Service):
    """The files below one local directory."""

    _reader = FileReader

    def __init__(self, root: str) -> None:
        if "\0" in root:
            raise InvalidPath("a path cannot hold NUL", path=root)
        root = os.path.expanduser(root)
        # Not abspath, which would change the meaning of ".." after a symbolic link.
        absolute = root if os.path.isabs(root) else os.path.join(os.getcwd(), root)
        self._prefix = absolute.rstrip("/") + "/"

    def __repr__(self) -> str:
        return repr(self.path(""))

    def path(self, key: str) -> str:
        if drafts.RESERVED in key and f"/{drafts.RESERVED}" in f"/{key}":
            raise InvalidPath(
                f"names that begin with {drafts.RESERVED!r} are for unfinished writes"
            )
        return self._prefix + key if key else self._prefix[:-1] or "/"

    def identity(self, key: str) -> str:
        return f"file {os.path.realpath(self.path(key))}"

    def credentials_tag(self) -> str:
        return ""  # A cache belongs to one user.

    def has_writer(self, key: str) -> bool:
        with suppress(OSError):  # The read will say what is wrong.
            flags = os.O_RDONLY | os.O_NONBLOCK
            with closing(syscalls.Descriptor(self.path(key), flags)) as file:
                return leases.has_writer(file.fd)
        return False

    def stat(self, key: str) -> Metadata:
        return _metadata(os.stat(self.path(key)))

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        pending = [key]
        while pending:
            folder = pending.pop()
            try:
                children = os.scandir(self.path(folder))
            except (FileNotFoundError, NotADirectoryError):
                if folder == key:
                    raise
                continue
            with children:
                for child in children:
                    if status := _listable(child):
                        path = f"{folder}/{child.name}" if folder else child.name
                        if recursive and child.is_dir(follow_symlinks=False):
                            pending.append(path)
                        yield Entry(path, _metadata(status))

    def names(self, key: str, prefix: str) -> Iterable[str]:
        return [name for name in os.listdir(self.path(key)) if name.startswith(prefix)]

    def delete(self, key: str, recursive: bool) -> None:
        path = self.path(key)
        with suppress(FileNotFoundError, NotADirectoryError):
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                os.unlink(path)
            elif recursive:
                _remove_tree(path)
            else:
                _remove_empty(path)

    def reader(self, key: str) -> Reader:
        return self._reader(core.File(self.path(key)))

    def growing(self) -> Service:
        twin: FsService = copy.copy(self)
        twin._reader = GrowingReader
        return twin

    def open_or_read(
        self, key: str, offset: int, size: int | None, most_bytes: int
    ) -> Reader | Bytes:
        try:
            found = core.open_or_read(self.path(key), offset, size, most_bytes)
        except TypeError:  # The range is negative, huge or no number, which the caller will say.
            return self.reader(key)
        return FileReader(found) if isinstance(found, core.File) else found

    def read_short(
        self, keys: Sequence[str], most_bytes: int, workers: int
    ) -> Sequence[Bytes | None]:
        if drafts.RESERVED in "".join(keys):
            return super().read_short(keys, most_bytes, workers)
        return core.read_files(self._prefix, keys, most_bytes, workers)

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        return FileWriter(self.path(key), if_not_exists=if_not_exists, durable=durable)

    def appender(self, key: str) -> tuple[Writer, int]:
        appender = FileAppender(self.path(key))
        return appender, appender.size

    def create_dir(self, key: str) -> None:
        path = self.path(key)
        if os.path.lexists(path) and not os.path.isdir(path):
            raise AlreadyExists("a file has this path")
        directories.sync(*directories.make(path)[1:])

    def copy(self, source: str, target: str) -> None:
        self._copy(source, target, moves=False)

    def _copy(self, source: str, target: str, *, moves: bool) -> None:
        with (
            closing(FileReader(core.File(self.path(source)))) as reader,
            closing(FileWriter(self.path(target), if_not_exists=False, durable=True)) as writer,
        ):
            writer.resemble(self.path(source), os.fstat(reader.file.fd), wholly=moves)
            _copy_bytes(reader.file.fd, writer.descriptor(), reader.size)
            reader.verify()
            writer.commit()

    def rename(self, source: str, target: str) -> None:
        old, new = self.path(source), self.path(target)
        mode = os.lstat(old).st_mode
        if stat.S_ISDIR(mode) and target.startswith(f"{source}/"):
            raise InvalidPath("a directory cannot move into itself")
        if not stat.S_ISDIR(mode) and os.path.isdir(new) and not os.path.islink(new):
            raise IsADirectory(f"{target!r} is a directory")
        changed = directories.make(os.path.dirname(new))
        try:
            drafts.replace_file(old, new)
        except OSError as error:
            if error.errno != errno.EXDEV or not stat.S_ISREG(mode):
                raise
            self._copy(source, target, moves=True)
            if not os.path.samefile(old, new):  # Two mounts of one directory.
                os.unlink(old)
        if stat.S_ISREG(mode) and _are_two_links(old, new):
            os.unlink(old)  # POSIX makes that rename do nothing.
        directories.sync(*changed, os.path.dirname(old))


def _are_two_links(old: str, new: str) -> bool:
    """Whether these are different directory entries for one file."""
    with suppress(FileNotFoundError):
        (old_folder, old_name), (new_folder, new_name) = os.path.split(old), os.path.split(new)
        same_name = old_name.casefold() == new_name.casefold()
        same_entry = same_name and os.path.samefile(old_folder, new_folder)
        return not same_entry and os.lstat(old).st_nlink > 1 and os.path.samefile(old, new)
    return False


def _metadata(status: os.stat_result) -> Metadata:
    modified = datetime.fromtimestamp(status.st_mtime, UTC)
    if stat.S_ISDIR(status.st_mode):
        return Metadata(0, True, modified, None)
    etag = f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"
    return Metadata(status.st_size, False, modified, etag)


def _listable(child: os.DirEntry[str]) -> os.stat_result | None:
    """None for drafts, for what was deleted meanwhile, and for links that lead nowhere."""
    if child.name.startswith(drafts.RESERVED):
        return None
    try:
        return child.stat()
    except OSError as error:
        if error.errno == errno.ENOENT or (error.errno in _DEAD_ENDS and child.is_symlink()):
            return None
        raise


def _remove_empty(path: str) -> None:
    with os.scandir(path) as children:
        for child in children:
            if not child.name.startswith(drafts.RESERVED):
                break
            drafts.sweep(child.path)
            with suppress(OSError):
                os.rmdir(child.path)
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        raise IsADirectory("the directory is not empty", fix="Pass recursive=True.") from error


def _remove_tree(path: str) -> None:
    """Raises `FileNotFoundError` if another has finished first."""
    import shutil  # It brings three compression libraries along.

    while True:
        try:
            return shutil.rmtree(path)
        except FileNotFoundError:  # Someone else is deleting in there too.
            os.lstat(path)


def _copy_bytes(source: int, target: int, nbytes: int) -> None:
    done = 0
    # Inside the kernel, which shares the blocks where the file system can.
    with suppress(AttributeError, OSError):
        while step := os.copy_file_range(source, target, _step(nbytes - done), done, done):
            done += step
    # The rest, if it would not. A real fault shows here again.
    while done < nbytes:
        if not (data := os.pread(source, min(_step(nbytes - done), PIECE_BYTES), done)):
            raise Changed("the file shrank while it was read")
        syscalls.write_at(target, [memoryview(data)], done)
        done += len(data)


def _step(remaining_bytes: int) -> int:
    check_cancelled()
    return min(remaining_bytes, _COPY_STEP_BYTES)
