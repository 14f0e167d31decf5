"""Every error of the library. Each is also the built-in exception that matches it."""

from __future__ import annotations

import errno as codes
from typing import Any, ClassVar, Self


class StoreError(Exception):
    """The base of all errors of the library.

    Attributes:
        cause: What went wrong, in words. A foreign exception behind it is `__cause__`.
        fix: What to do about it, where that is known.
        operation: The verb that failed, such as "read".
        path: The path that it was given.
        target: The second path, for "copy" and "rename".
        errno: The system's code for this kind of failure, if there is one.
    """

    _errno: ClassVar[int | None] = None

    def __init__(
        self,
        cause: str,
        *,
        fix: str | None = None,
        operation: str | None = None,
        path: str | None = None,
        errno: int | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.strerror: str | None = cause
        self.fix = fix
        self.operation = operation
        self.path = path
        self.filename: Any = path
        self.target: str | None = None
        self.errno = self._errno if errno is None else errno

    def __str__(self) -> str:
        paths = (self.path, self.target)
        subject = [self.operation, " to ".join(repr(p) for p in paths if p is not None)]
        where = " ".join(filter(None, subject))
        text = f"{where}: {self.cause}" if where else self.cause
        return f"{text}. {self.fix}" if self.fix else text

    def __reduce__(self) -> tuple[type[Self], tuple[str], dict[str, Any]]:
        # OSError keeps these outside the instance's dictionary.
        slots = {"errno": self.errno, "strerror": self.cause, "filename": self.path}
        return (
            type(self),
            (self.cause,),
            vars(self) | slots,
        )


class NotFound(StoreError, FileNotFoundError):
    """Nothing has this path."""

    _errno = codes.ENOENT


class AlreadyExists(StoreError, FileExistsError):
    """Something has this path, and may not be replaced."""

    _errno = codes.EEXIST


class PermissionDenied(StoreError, PermissionError):
    """The service does not let this user do that."""

    _errno = codes.EACCES


class IsADirectory(StoreError, IsADirectoryError):
    """The path is a directory, and the operation is one for files."""

    _errno = codes.EISDIR


class NotADirectory(StoreError, NotADirectoryError):
    """The path, or one of its parents, is a file where a directory is needed."""

    _errno = codes.ENOTDIR


class InvalidPath(StoreError, ValueError):
    """The path leaves the root, holds NUL, or would not be kept exactly."""

    _errno = codes.EINVAL


class OutOfRange(StoreError, ValueError):
    """A range does not lie within the object."""

    _errno = codes.ERANGE


class Changed(StoreError, OSError):
    """The object changed during a read, which cannot go on with the version that it began."""

    _errno = codes.ESTALE


class FormatError(StoreError, ValueError):
    """The bytes are not in the format that they should be."""


class Unsupported(StoreError, NotImplementedError):
    """The service cannot do this, or cannot do it with the guarantees of the library."""

    _errno = codes.ENOTSUP


class DeviceError(StoreError, RuntimeError):
    """The GPU is missing or unusable, or a CUDA call failed."""


class GdsUnavailable(DeviceError):
    """`gds="require"` was asked for, and this transfer cannot go by cuFile."""


class DeviceFull(DeviceError, MemoryError):
    """The GPU has too little free memory."""

    _errno = codes.ENOMEM


class FlowError(StoreError, RuntimeError):
    """A function or a kernel of a flow failed. Its own exception, if any, is `__cause__`."""


class StorageFailure(StoreError, OSError):
    """Any other failure of the storage, such as a full disk. `errno` says which."""

    retried = False  # by the service's own client, so that no layer need try again


class Unreachable(StorageFailure, ConnectionError):
    """A fault that may pass: the server is down or overloaded, or the connection broke."""

    retry_after_seconds = 0.0  # as the server asked
    overloaded = False  # Or it restarts. Either takes longer to pass than a broken connection.


class TimedOut(StorageFailure, TimeoutError):
    """The server made no progress within the time limit."""

    _errno = codes.ETIMEDOUT


_BY_KIND: dict[type[OSError], type[StoreError]] = {
    FileNotFoundError: NotFound,
    FileExistsError: AlreadyExists,
    PermissionError: PermissionDenied,
    IsADirectoryError: IsADirectory,
    NotADirectoryError: NotADirectory,
    ConnectionError: Unreachable,
    TimeoutError: TimedOut,
}
_BY_ERRNO: dict[int | None, type[StoreError]] = {
    codes.ENOTEMPTY: AlreadyExists,
    codes.EROFS: PermissionDenied,
    codes.ENAMETOOLONG: InvalidPath,
    codes.ESTALE: Changed,
    codes.ENOTSUP: Unsupported,
    codes.ENOSYS: Unsupported,
}


class Operation:
    """A context in which errors learn their operation and path, and an OSError becomes ours."""

    __slots__ = ("_name", "_path", "_target")

    def __init__(self, name: str, path: object, target: object = None) -> None:
        self._name = name
        self._path = path
        self._target = target

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, StoreError):
            self._label(error)
        elif isinstance(error, OSError):
            kinds = (ours for kind, ours in _BY_KIND.items() if isinstance(error, kind))
            ours = next(kinds, None) or _BY_ERRNO.get(error.errno, StorageFailure)
            raise self._label(ours(error.strerror or str(error), errno=error.errno)) from error

    def _label(self, error: StoreError) -> StoreError:
        error.operation = error.operation or self._name
        if error.path is None and self._path is not None:
            error.path = error.filename = str(self._path)
            error.target = None if self._target is None else str(self._target)
        return error
