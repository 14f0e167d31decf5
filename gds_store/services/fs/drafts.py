"""Drafts: temporary files that appear only when whole, and that `kill -9` does not leave behind.

A draft has no name where the file system allows that, and the kernel frees it with its process.
When it needs one, it lives in a hidden folder and holds a lock. Each writer that uses the folder
removes the drafts whose lock is free, and then the folder if that is empty.
"""

from __future__ import annotations

import errno
import fcntl
import functools
import os
import time
from contextlib import closing, suppress

from gds_store import system
from gds_store.errors import StorageFailure, Unsupported
from gds_store.runtime.process import Process
from gds_store.services.fs import syscalls

# No path of a user's may begin a name with this.
RESERVED = ".gds-store-drafts-"

# On a shared file system another machine's lock may not show here, so its drafts get this long.
_FOREIGN_LIFE_SECONDS = 24 * 3600
_ATTEMPTS = 1000
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class Draft:
    """A new, empty file in the file system of `directory`."""

    def __init__(self, directory: str) -> None:
        self._folder = os.path.join(directory, f"{RESERVED}{os.geteuid()}")
        self._name: str | None = None
        self._used_folder = False
        self._process = Process()
        self._file = _open_unnamed(directory)
        if self._file is None:
            try:
                self.link()
            except BaseException:
                self.close()
                raise

    @property
    def fd(self) -> int:
        return self._file.fd if self._file else -1

    def link(self) -> str:
        """The draft's name, which it gets now if it has none."""
        if self._name is None:
            self._used_folder = True
            sweep(self._folder)
            for _ in range(_ATTEMPTS):
                # Another writer's sweep may take the folder, or a draft that is not yet locked.
                with suppress(FileExistsError):
                    os.mkdir(self._folder, 0o700)
                with suppress(FileNotFoundError):
                    self._name = self._enter(f"{self._folder}/{_boot_id()}-{os.urandom(8).hex()}")
                    return self._name
            raise StorageFailure(f"{self._folder} keeps vanishing", errno=errno.EBUSY)
        return self._name

    def _enter(self, name: str) -> str:
        if self.fd >= 0:
            _lock(self.fd)
            _link_descriptor(self.fd, name)
            return name
        file = syscalls.Descriptor(name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        try:
            _lock(file.fd)
            os.stat(name)
        except BaseException:
            with suppress(OSError):
                os.unlink(name)
            file.close()
            raise
        self._file = file
        return name

    def publish(self, path: str, *, replace: bool) -> None:
        """Give the draft its real name in one step, or raise `FileExistsError`."""
        if self._name is None:
            try:
                return _link_descriptor(self.fd, path)
            except FileExistsError:
                if not replace:
                    raise
        if replace:
            replace_file(self.link(), path)
            self._name = None
            return None
        try:
            return os.link(self.link(), path)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            cause = "this file system has no hard links, which if_not_exists needs"
            fix = "If it is a mounted bucket, use the bucket's own URL."
            raise Unsupported(cause, fix=fix) from error

    def close(self) -> None:
        ours = self._process.is_current  # A forked child leaves its parent's draft alone.
        if ours and self._name:
            with suppress(OSError):
                os.unlink(self._name)
        if self._file:
            self._file.close()
        if ours and self._used_folder:
            with suppress(OSError):
                os.rmdir(self._folder)


def replace_file(old: str, new: str) -> None:
    try:
        os.replace(old, new)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP):
            raise
        raise Unsupported(
            "this file system cannot rename, so it cannot replace a file as a whole",
            fix='If it is a mounted bucket, use the bucket\'s own URL, such as "s3://...". '
            "Otherwise write elsewhere, and copy the file here.",
        ) from error


def sweep(folder: str) -> None:
    """Remove the drafts in a hidden folder whose writers are dead."""
    with suppress(OSError):
        if os.path.islink(folder):
            return
        for name in os.listdir(folder):
            with suppress(OSError):
                _remove_if_dead(f"{folder}/{name}", is_local=name.startswith(_boot_id()))


def _remove_if_dead(path: str, *, is_local: bool) -> None:
    with closing(syscalls.Descriptor(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        if is_local or time.time() - os.fstat(file.fd).st_mtime > _FOREIGN_LIFE_SECONDS:
            fcntl.flock(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(path)


def _lock(fd: int) -> None:
    with suppress(OSError):  # Where there are no locks, no sweep gets one either.
        fcntl.flock(fd, fcntl.LOCK_EX)


def _open_unnamed(directory: str) -> syscalls.Descriptor | None:
    if hasattr(os, "O_TMPFILE") and _has_proc():
        # If this is more than a missing feature, the named draft meets it too and reports it.
        with suppress(OSError):
            return syscalls.Descriptor(directory, os.O_TMPFILE | os.O_RDWR)
    return None


def _link_descriptor(fd: int, path: str) -> None:
    # The absolute path ignores src_dir_fd, but without one Python would not call linkat.
    os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd, follow_symlinks=True)


@functools.cache
def _has_proc() -> bool:
    return os.path.isdir("/proc/self/fd")


def _boot_id() -> str:
    return system.boot_id() or os.uname().nodename
