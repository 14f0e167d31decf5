"""The writers of local files: one that replaces a file whole, and one that appends in place."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from gds_store.core import Access, Registration
from gds_store.errors import AlreadyExists, IsADirectory, PermissionDenied, Unsupported
from gds_store.ranges import Ranges
from gds_store.runtime.workers import check_cancelled, io_depth
from gds_store.services.contract import Writer
from gds_store.services.fs import directories, syscalls
from gds_store.services.fs.drafts import Draft
from gds_store.transfer.plans import Extent, Plan, ToFile, Tuning

_RESERVED_FROM_BYTES = 1 << 20
_LARGE_BYTES = 4 << 20


class FileWriter(Writer):
    """A writer that fills a draft, and renames it into place at the commit."""

    def __init__(self, path: str, *, if_not_exists: bool, durable: bool) -> None:
        self._path = path
        self._replace = not if_not_exists
        self._diverted = False
        self._durable = durable
        self._registration = Registration()
        old = _replaceable(path, if_not_exists)
        self._is_new = not old or stat.S_ISLNK(old.st_mode)
        # Missing parents are made at the commit, so that a failed write leaves none.
        self._draft = Draft(directories.nearest(os.path.dirname(path)))
        try:
            if old and stat.S_ISLNK(old.st_mode):
                with suppress(OSError):  # It may lead nowhere.
                    restrict(self._draft.fd, os.stat(path))
            elif old:
                inherit(self._draft.fd, path, old)
        except BaseException:
            self.close()
            raise

    def descriptor(self) -> int:
        return self._draft.fd

    def resemble(self, path: str, source: os.stat_result, *, wholly: bool) -> None:
        """A moved file keeps its mode and owner. A new copy is no more open than its source."""
        if wholly:
            inherit(self._draft.fd, path, source)
        elif self._is_new:
            restrict(self._draft.fd, source)

    def divert(self, key: str) -> bool:
        self._path = os.path.join(os.path.dirname(self._path), key.rpartition("/")[2])
        self._replace, self._diverted = False, True
        return True

    def plan(self, offset: int, nbytes: int, tuning: Tuning) -> Plan:
        if nbytes >= _RESERVED_FROM_BYTES:
            syscalls.reserve(self._draft.fd, offset, nbytes)
        direct, why = self._bypasses(nbytes, tuning.page_cache)
        access = Access.DIRECT if direct else Access.BUFFERED
        place = ToFile(self._draft.fd, access, self._draft.link, self._registration)
        how = f"{'O_DIRECT' if direct else 'buffered I/O'}, as {why}"
        # File systems let one buffered write at a time into a file.
        workers = (tuning.threads or io_depth()) if direct else 1
        return Plan([Extent(place, Ranges.one(offset, nbytes), how)], workers)

    def _bypasses(self, nbytes: int, page_cache: str) -> tuple[bool, str]:
        if page_cache != "auto":
            return page_cache == "bypass", f'page_cache="{page_cache}"'
        if nbytes < _LARGE_BYTES:
            return False, "the write is small"
        if not self._durable:
            return False, "the write need not be durable"
        return True, "the write is large and durable"

    def commit(self) -> None:
        self._registration.close()
        if self._durable:
            syscalls.sync(self._draft.fd)
        syscalls.flush(self._draft.fd)
        check_cancelled()
        changed = directories.make(os.path.dirname(self._path))
        try:
            self._draft.publish(self._path, replace=self._replace)
        except Unsupported:  # Without hard links, the look that chose the name has to do.
            if not self._diverted:
                raise
            self._draft.publish(self._path, replace=True)
        if self._durable:
            directories.sync(*changed)

    def close(self) -> None:
        self._registration.close()
        self._draft.close()


class FileAppender(Writer):
    """A writer that appends to a file in place."""

    note = "buffered I/O, as it appends"

    def __init__(self, path: str) -> None:
        with suppress(FileNotFoundError):
            _require_regular(os.stat(path))
        self._changed = directories.make(os.path.dirname(path))
        self._file = syscalls.Descriptor(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._fd = self._file.fd
        try:
            self.size = os.fstat(self._fd).st_size
        except BaseException:
            self.close()
            raise

    def write(self, data: memoryview) -> None:
        while data:
            if not (written := os.write(self._fd, data)):
                raise OSError(errno.EIO, "the file system accepts no bytes")
            data = data[written:]

    def commit(self) -> None:
        os.fsync(self._fd)
        syscalls.flush(self._fd)
        directories.sync(*self._changed)

    def close(self) -> None:
        self._file.close()


def _require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectory("it is a directory")
    if not stat.S_ISREG(status.st_mode):
        raise Unsupported("it is a pipe, a socket or a device, not a regular file")


def _replaceable(path: str, if_not_exists: bool) -> os.stat_result | None:
    """The file or link that a write would replace. Raises now what would fail it later."""
    try:
        old = os.lstat(path)
    except FileNotFoundError:
        return None
    if if_not_exists and not stat.S_ISDIR(old.st_mode):
        raise AlreadyExists("it exists already")
    if stat.S_ISLNK(old.st_mode):
        return old
    _require_regular(old)
    if not os.access(path, os.W_OK, effective_ids=True) and os.path.exists(path):
        raise PermissionDenied("the file is read-only")
    return old


def inherit(fd: int, path: str, old: os.stat_result) -> None:
    """Give a draft what writing in place would have kept, as far as this user may."""
    new = os.fstat(fd)
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        for owner in (old.st_uid, -1):
            with suppress(OSError):
                os.fchown(fd, owner, old.st_gid)
                break
    with suppress(AttributeError, OSError):
        for name in os.listxattr(path):
            if name != "security.capability":  # A write takes privileges away, as it does set-uid.
                with suppress(OSError):
                    os.setxattr(fd, name, os.getxattr(path, name))
    change_mode(fd, old.st_mode)


def restrict(fd: int, like: os.stat_result) -> None:
    """Allow the group and others no more than another file does."""
    change_mode(fd, os.fstat(fd).st_mode & (like.st_mode | 0o700))


def change_mode(fd: int, mode: int) -> None:
    try:
        os.fchmod(fd, mode & 0o777)
    except OSError as error:
        # Some file systems have no modes.
        if error.errno not in (errno.EPERM, *syscalls.MISSING_CALL):
            raise
