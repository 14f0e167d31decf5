"""Any fsspec filesystem as a service. Nothing here imports fsspec."""

from __future__ import annotations

import errno
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any

from gds_store.errors import (
    AlreadyExists,
    Changed,
    IsADirectory,
    NotADirectory,
    NotFound,
    PermissionDenied,
    StorageFailure,
    Unsupported,
)
from gds_store.memory import host
from gds_store.services import identities
from gds_store.services.contract import Entry, Metadata, Reader, Service, Writer
from gds_store.services.fsspec.failures import translating
from gds_store.services.fsspec.sites import site_of
from gds_store.services.hooks import by_requests
from gds_store.services.http.resource import Limits, Target
from gds_store.services.http.signed import VALID_SECONDS, SignedReader
from gds_store.services.metadata import Version
from gds_store.services.secrets import redact
from gds_store.transfer.plans import Plans, Remote, Request

# Each filesystem has its own words for these.
_TAGS = ("ETag", "etag", "generation", "sha", "CRC")
_TIMES = ("LastModified", "Last-Modified", "last_modified", "mtime", "updated", "created")

_ONE_REQUEST_BYTES = 8 << 20


class FsspecService(Service):
    """The objects below `root`, a path of `filesystem`.

    Only an asynchronous filesystem is known to bear concurrent calls. Others get one at a time.
    """

    limits = Limits(timeout_seconds=20.0)
    content_type: str | None = None

    def __init__(self, filesystem: Any, root: str = "") -> None:
        if getattr(filesystem, "asynchronous", False):
            raise ValueError("a filesystem made with asynchronous=True takes no blocking calls")
        self._kind = type(_innermost(filesystem))
        self.remote = bool(self._kind.async_impl)
        self._filesystem = filesystem
        self._root = root
        self._prefix = root and root.removesuffix("/") + "/"
        self._turn = nullcontext() if self.remote else threading.RLock()
        self._credentials_tag = identities.credentials_tag(
            sorted(filesystem.storage_options.items()),
            filesystem.storage_args,
            identities.cloud_variables(),
        )
        self._is_s3fs = "s3a" in type(filesystem).protocol

    def __repr__(self) -> str:
        return f"{type(self._filesystem).__name__}({redact(self._root)!r})"

    def __reduce__(self) -> tuple[object, ...]:
        state = {"limits": self.limits, "content_type": self.content_type}
        return type(self), (self._filesystem, self._root), state

    def limited(self, attempts: int, timeout_seconds: float) -> Service:
        return self._with(limits=Limits(attempts, timeout_seconds))

    def typed(self, content_type: str) -> Service:
        """The same service of s3fs, whose new objects have this Content-Type."""
        return self._with(content_type=content_type)

    def _with(self, **changes: object) -> Service:
        changed = object.__new__(type(self))  # A copy would be made anew, with another lock.
        vars(changed).update(vars(self), **changes)
        return changed

    def _path(self, key: str) -> str:
        return self._prefix + key if key else self._root

    @cached_property
    def _site(self) -> str | None:
        return site_of(self._filesystem)

    def identity(self, key: str) -> str | None:
        return self._site and self._site + self._path(key)

    def credentials_tag(self) -> str:
        return self._credentials_tag

    @contextmanager
    def calling(self) -> Iterator[Any]:
        with self._turn, translating(self._filesystem):
            yield self._filesystem

    def forget(self, path: str) -> None:
        """Drop the filesystem's cached listings that hold a path."""
        with self.calling() as fs:
            fs.invalidate_cache(path)
            fs.invalidate_cache(fs._parent(path))

    def info(self, path: str) -> Mapping[str, Any]:
        self.forget(path)
        with self.calling() as fs:
            return dict(fs.info(path))

    def stat(self, key: str) -> Metadata:
        return _metadata(self.info(self._path(key)))

    def found(self, path: str) -> Metadata | None:
        with suppress(NotFound, NotADirectory):
            return _metadata(self.info(path))
        return None

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        if not self.stat(key).is_dir:
            raise NotADirectory("it is a file")
        with self.calling() as fs:
            listing = fs.ls(self._path(key), detail=True)
        for info in listing:
            entry = Entry(info["name"].removeprefix(self._prefix).rstrip("/"), _metadata(info))
            if entry.path != key:
                yield entry
                if recursive and entry.metadata.is_dir and not info.get("islink"):
                    with suppress(NotFound):  # It was deleted meanwhile.
                        yield from self.list(entry.path, recursive)

    def delete(self, key: str, recursive: bool) -> None:
        # Not by `rm`, which would take "*" in a name for a pattern.
        if found := self.found(self._path(key)):
            self._delete(Entry(key, found), recursive)

    def _delete(self, entry: Entry, recursive: bool) -> None:
        path = self._path(entry.path)
        try:
            is_folder = entry.metadata.is_dir and not self.info(path).get("islink")
            children = tuple(self.list(entry.path, False)) if is_folder else ()
        except NotFound:  # It was deleted meanwhile.
            return
        for child in children:
            if not recursive:
                raise IsADirectory("the directory is not empty", fix="Pass recursive=True.")
            self._delete(child, recursive)
        with suppress(NotFound), self.calling() as fs:
            try:
                (fs.rmdir if is_folder else fs.rm_file)(path)
            except FileExistsError:  # In a bucket an empty directory is an object.
                fs.rm_file(f"{path}/")

    def create_dir(self, key: str) -> None:
        if (found := self.found(self._path(key))) and not found.is_dir:
            raise AlreadyExists("a file has this path")
        self._make(self._path(key))

    def make_parents(self, path: str) -> None:
        if not self.remote:  # In a bucket it would make the bucket.
            self._make(self._filesystem._parent(path))

    def _make(self, folder: str) -> None:
        try:
            with self.calling() as fs:
                fs.makedirs(folder, exist_ok=True)
        except AlreadyExists as error:  # A caller would take that for a lost `if_not_exists`.
            raise NotADirectory("one of its parents is a file") from error

    def reader(self, key: str) -> Reader:
        # All who open a file of memory:// share one position, even with an append under way.
        path = self._path(key)
        if not (self.remote or self._kind.protocol == "memory"):
            return _OpenFile(self, path)
        own = _Ranges(self, path)
        if not (self._is_s3fs and own.size and own.version_tag()):
            return own
        stat, sign = partial(self.stat, key), partial(self._sign, path)
        return SignedReader(own, own.metadata, stat, sign, self.limits)

    def _sign(self, path: str) -> Target:
        options = self._filesystem.storage_options
        own = {*(options.get("config_kwargs") or ()), *(options.get("client_kwargs") or ())}
        if own & {"proxies", "verify", "client_cert"}:
            raise Unsupported("s3fs has its own proxies or certificates")
        with self.calling() as fs:
            return Target(fs.url(path, VALID_SECONDS))

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        # The commit decides. Without the right to list, a bucket denies what is missing.
        with suppress(*[PermissionDenied] * self._is_s3fs):
            if if_not_exists and self.found(self._path(key)):
                raise AlreadyExists("it exists already")
        # Many filesystems take autocommit=False and publish all the same. s3fs keeps its word.
        kind = _Multipart if self._is_s3fs else _Spooled
        return kind(self, self._path(key), "create" if if_not_exists else "overwrite")

    def appender(self, key: str) -> tuple[Writer, int]:
        found = self.found(self._path(key))
        if found and self._is_s3fs and set("*?[") & set(self._path(key)):
            # It would take the name for a pattern, fail, and then empty the object.
            raise Unsupported('s3fs cannot append to an object with "*", "?" or "[" in its path')
        self.make_parents(self._path(key))
        return _Appender(self, self._path(key)), found.size if found else 0


def _innermost(filesystem: Any) -> Any:
    """DirFileSystem's class is asynchronous, whatever it passes its calls on to."""
    return _innermost(filesystem.fs) if type(filesystem).protocol == "dir" else filesystem


def _metadata(info: Mapping[str, Any]) -> Metadata:
    tag, time = (next(filter(None, map(info.get, names)), None) for names in (_TAGS, _TIMES))
    stamp = time.timestamp() if isinstance(time, datetime) else time
    modified = datetime.fromtimestamp(stamp, UTC) if isinstance(stamp, int | float) else None
    if info["type"] == "directory":
        return Metadata(0, True, modified, None)
    if info["size"] is None:
        raise Unsupported("the filesystem does not know the file's size")
    return Metadata(info["size"], False, modified, str(tag or stamp or "") or None)


class _Ranges(Reader):
    """A reader by ranges. fsspec pins no version, so each unsigned transfer ends in a check."""

    def __init__(self, service: FsspecService, path: str) -> None:
        self._service, self._path = service, path
        self.metadata = _metadata(info := service.info(path))
        # A time or a CRC is too coarse to tell versions apart.
        self._tagged = any(info.get(name) for name in _TAGS if name != "CRC")
        if self.metadata.is_dir:
            raise IsADirectory("it is a directory")
        self.size = self.metadata.size

    def version_tag(self) -> str | None:
        return identities.strong(self.metadata.etag) if self._tagged else None

    def version(self, keep: bool = False) -> Version:
        return Version.of(self.metadata)._replace(strong=self.version_tag() is not None)

    def _fetch(self, fs: Any, start: int, end: int) -> Any:
        return fs.cat_file(self._path, start=start, end=end)

    def locate(self, request: Request) -> Plans:
        # Long requests would need staging.
        request = request._replace(tuning=request.tuning._replace(request_bytes=None))
        yield by_requests(Remote(self.read), request, "ranged requests through fsspec")

    def read(self, offset: int, out: memoryview) -> None:
        for at in range(0, len(out), _ONE_REQUEST_BYTES):
            self._read_piece(offset + at, out[at : at + _ONE_REQUEST_BYTES])

    def _read_piece(self, offset: int, out: memoryview) -> None:
        # With one byte more, an object shows if it is longer than it was said.
        end = offset + len(out)
        try:
            with self._service.calling() as fs:
                data = self._fetch(fs, offset, end + (end == self.size))
            if len(data) != len(out):
                raise StorageFailure(f"{len(data)} bytes came for a range of {len(out)}")
        except OSError as error:
            if not isinstance(error, ConnectionError | TimeoutError):
                self.verify()
            raise
        host.copy(out, memoryview(data))

    def verify(self) -> None:
        with suppress(NotFound, NotADirectory):
            now = _metadata(self._service.info(self._path))
            if (now.size, now.etag) == (self.metadata.size, self.metadata.etag):
                return
        raise Changed("it was replaced or deleted during the read")


class _OpenFile(_Ranges):
    """One file, read in order: opening it for each range would unpack an archive each time."""

    def __init__(self, service: FsspecService, path: str) -> None:
        super().__init__(service, path)
        with service.calling() as fs:
            self._file = fs.open(path, "rb")

    def _fetch(self, fs: Any, start: int, end: int) -> Any:
        self._file.seek(start)
        return self._file.read(end - start)

    def locate(self, request: Request) -> Plans:
        return super().locate(request._replace(tuning=request.tuning._replace(threads=1)))

    def close(self) -> None:
        with self._service.calling():
            self._file.close()


class _Spooled(Writer):
    """A writer that uploads at the commit. A large object waits in a temporary file."""

    note = "uploaded when complete"

    def __init__(self, service: FsspecService, path: str, mode: str) -> None:
        self._service, self._path, self._mode = service, path, mode
        self._options = {"ContentType": service.content_type} if service.content_type else {}
        self._head = bytearray()
        self._file: Any = None

    def write(self, data: memoryview) -> None:
        if self._file is None and len(self._head) + len(data) <= _ONE_REQUEST_BYTES:
            self._head += data
            return
        with self._service.calling() as fs:
            if self._file is None:
                self._file = self._open(fs)
                self._file.write(self._head)
                self._head.clear()
            self._file.write(data)

    def commit(self) -> None:
        try:
            self._service.make_parents(self._path)
            with self._service.calling() as fs:
                if self._file is None:
                    fs.pipe_file(self._path, bytes(self._head), mode=self._mode, **self._options)
                else:
                    self._publish(fs)
        except StorageFailure as error:
            # How s3fs reports the failed condition, for a server that does not name it.
            refused = self._mode == "create" and error.errno == errno.EINVAL
            if refused and self._service.found(self._path):
                raise AlreadyExists("it exists already") from error
            raise
        finally:
            self._service.forget(self._path)

    def _open(self, fs: Any) -> Any:
        return tempfile.NamedTemporaryFile(prefix="gds-store-")

    def _publish(self, fs: Any) -> None:
        self._file.flush()
        fs.put_file(self._file.name, self._path, mode=self._mode)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class _Multipart(_Spooled):
    note = "uploaded in parts"

    def _open(self, fs: Any) -> Any:
        # `open` would also enter the file in the filesystem's own transaction.
        mode = "xb" if self._mode == "create" else "wb"
        return fs._open(self._path, mode, autocommit=False, **self._options)

    def _publish(self, fs: Any) -> None:
        self._file.close()
        self._file.commit()
        self._file = None

    def close(self) -> None:
        if self._file is not None:
            self._file.closed = True  # Or it would upload its buffer when it is collected.
            with suppress(OSError), self._service.calling():
                self._file.discard()


class _Appender(Writer):
    note = "appended"

    def __init__(self, service: FsspecService, path: str) -> None:
        self._service = service
        with service.calling() as fs:
            self._file = fs.open(path, "ab")

    def write(self, data: memoryview) -> None:
        with self._service.calling():
            self._file.write(data)

    def commit(self) -> None:
        with self._service.calling():
            self._file.close()

    close = commit
