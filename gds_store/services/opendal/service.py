"""An OpenDAL operator behind our contract."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import unquote

import opendal

from gds_store.errors import (
    AlreadyExists,
    InvalidPath,
    IsADirectory,
    NotADirectory,
    NotFound,
    Unsupported,
)
from gds_store.services import identities
from gds_store.services.contract import Entry, Metadata, Reader, Service, Writer
from gds_store.services.opendal import failures, forks, objects
from gds_store.services.opendal.asynchronous import Lister
from gds_store.services.secrets import redact

T = TypeVar("T")

_PAGE_ENTRIES = 1000
_DIRECTORY = Metadata(0, True, None, None)


class OpendalService(Service):
    """Made from a URI and options, it pickles as those; made from an operator, as that does.

    It never appends. OpenDAL claims that of every S3 server, but most would overwrite instead.
    """

    remote = True

    def __init__(self, source: str | opendal.Operator, options: Mapping[str, str]) -> None:
        self._source = source
        self._options = dict(options)
        self._limits: tuple[int, float] | None = None
        self.call(lambda: (self._base, self._root))

    def __repr__(self) -> str:
        return repr(redact(self._source)) if isinstance(self._source, str) else repr(self._source)

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("_source", "_options", "_limits")}

    def limited(self, attempts: int, timeout_seconds: float) -> Service:
        limited = copy.copy(self)
        limited._base, limited._limits = self._base, (attempts, timeout_seconds)
        limited._root = self._root
        return limited

    @cached_property
    def _base(self) -> opendal.Operator:
        forks.check()
        forks.note_use()
        if isinstance(self._source, str):
            return opendal.Operator.from_uri(self._source, **self._options)
        return self._source

    @cached_property
    def _root(self) -> str | None:
        """Like the operator it depends on the environment, so the two are made together."""
        if not isinstance(self._source, str):
            return None
        scheme, _, location = self._source.partition("://")
        path = (unquote(location).strip("/"), self._options.get("root", "").strip("/"))
        has_login = scheme != "hf" and "@" in location.partition("/")[0]
        site = None if has_login else identities.site(scheme, self._options)
        return site and site + "/".join(filter(None, path))

    def identity(self, key: str) -> str | None:
        return self._root and f"{self._root}/{key}"

    @cached_property
    def operator(self) -> opendal.Operator:
        return self._timed(1)

    @cached_property
    def persistent(self) -> opendal.Operator:
        """For listings and uploads, whose steps only OpenDAL itself can repeat."""
        # One wait of an upload may last as long as all the parts in flight take together.
        operator = self._timed(objects.PARTS_IN_FLIGHT)
        if self._limits and (retries := self._limits[0] - 1):
            retry = opendal.layers.RetryLayer(retries, jitter=True, min_delay=0.1, max_delay=10)
            return operator.layer(retry)
        return operator

    def _timed(self, io_factor: int) -> opendal.Operator:
        if self._limits is None:
            return self._base
        seconds = self._limits[1]
        return self._base.layer(opendal.layers.TimeoutLayer(seconds, seconds * io_factor))

    @cached_property
    def can(self) -> Any:
        return self.call(lambda: self._base.capability())

    def call(self, work: Callable[[], T]) -> T:
        """Call OpenDAL. Its own exception is dropped, as it may quote a secret."""
        forks.check()
        try:
            return work()
        except Exception as error:
            if not (type(error) is OSError or type(error).__module__.startswith("opendal")):
                raise
            failure = failures.translate(error, self._options)
        raise failure

    def _require(self, capability: str, what: str) -> None:
        if not getattr(self.can, capability):
            raise Unsupported(f"this service cannot {what}")

    def stat_file(self, key: str) -> Metadata:
        return _metadata(self.call(lambda: self.operator.stat(_exact(key))))

    def stat(self, key: str) -> Metadata:
        if key:
            try:
                return self.stat_file(key)
            except NotFound:
                if not (self.can.list and self._holds_anything(key, itself=True)):
                    raise
        elif self.can.list:
            self._holds_anything(key, itself=True)  # A missing bucket or a bad key is an error.
        return _DIRECTORY

    def _holds_anything(self, key: str, *, itself: bool) -> bool:
        folder = _folder(key)
        limit = 3 if self.can.list_with_limit else None

        lister = Lister(self.operator, folder, limit=limit)
        with suppress(NotFound, NotADirectory):
            return any(
                itself or entry.path != folder for entry in self.call(lambda: lister.take(2))
            )
        return False

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        self._require("list", "list")
        folder, found = _folder(key), False
        directories = {key}
        for entry in self._entries(folder, recursive):
            found, path = True, entry.path.removesuffix("/")
            metadata = _metadata(entry.metadata)
            # An object store lists no directories above its objects, and fs lists them all.
            directory = path if metadata.is_dir else path.rpartition("/")[0]
            while directory not in directories and len(directory) > len(key):
                directories.add(directory)
                yield Entry(directory, _DIRECTORY)
                directory = directory.rpartition("/")[0]
            if not metadata.is_dir:
                with suppress(NotFound):  # Some services list names alone.
                    bare = not metadata.size and metadata.modified is None
                    yield Entry(path, self.stat_file(path) if bare else metadata)
        if not found and not self.stat(key).is_dir:
            raise NotADirectory("it is a file")

    def _entries(self, folder: str, recursive: bool) -> Iterator[Any]:
        lister = Lister(self.persistent, folder, recursive=recursive)
        while True:
            yield from (page := self.call(lambda: lister.take(_PAGE_ENTRIES)))
            if len(page) < _PAGE_ENTRIES:
                return

    def delete(self, key: str, recursive: bool) -> None:
        self._require("delete", "delete")
        with suppress(NotFound, NotADirectory):
            if not self.stat(key).is_dir:
                self.call(lambda: self.operator.delete(key))
                # The name may be a prefix too.
                if not (recursive and self.can.list and self._holds_anything(key, itself=True)):
                    return
            if recursive:
                self.call(lambda: self.persistent.delete(_folder(key), recursive=True))
            elif self._holds_anything(key, itself=False):
                raise IsADirectory("the directory is not empty", fix="Pass recursive=True.")
            else:
                self.call(lambda: self.operator.delete(_folder(key)))

    def _file(self, key: str) -> Metadata:
        if (metadata := self.stat(key)).is_dir:
            raise IsADirectory("it is a directory")
        return metadata

    def reader(self, key: str) -> Reader:
        return objects.ObjectReader(self, key, self._file(key))

    def signed_reader(self, key: str, metadata: Metadata) -> Reader | None:
        """A quicker reader, where the operator is for S3 and has no layers of the user's."""
        if not (isinstance(self._source, str) and self._source.startswith("s3://")):
            return None
        from gds_store.services.opendal import presigned  # It loads ssl.

        seconds = self._limits[1] if self._limits else None
        return self.call(lambda: presigned.reader(self._base, key, metadata, seconds))

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        self._require("write", "write")
        if if_not_exists:
            self._require("write_with_if_not_exists", "create an object only if there is none")
            # The commit decides. This spares an upload that cannot win.
            with suppress(NotFound):
                self.stat_file(key)
                raise AlreadyExists("it exists already")
        return objects.ObjectWriter(self, _exact(key), if_not_exists, nbytes)

    def create_dir(self, key: str) -> None:
        self._require("create_dir", "create directories")
        if key:
            with suppress(NotFound):
                if not self.stat_file(key).is_dir:
                    raise AlreadyExists("a file has this path")
            self.call(lambda: self.operator.create_dir(_folder(key)))

    def copy(self, source: str, target: str) -> None:
        self._require("copy", "copy")
        self._file(source)
        if source != target:
            self.call(lambda: self.persistent.copy(source, _exact(target)))

    def rename(self, source: str, target: str) -> None:
        if not self.can.rename:
            raise Unsupported("this service cannot rename", fix="Copy, and then delete.")
        if self.stat(source).is_dir:
            raise Unsupported("this service cannot rename a directory")
        if source != target:
            self.call(lambda: self.operator.rename(source, _exact(target)))


def _exact(key: str) -> str:
    if key != key.strip():
        raise InvalidPath("OpenDAL would trim the white space around this path")
    try:
        key.encode()
    except UnicodeEncodeError:
        raise InvalidPath("OpenDAL takes only paths in UTF-8") from None
    return key


def _folder(key: str) -> str:
    return f"{_exact(key)}/"


def _metadata(theirs: Any) -> Metadata:
    if theirs.is_dir:
        return _DIRECTORY
    modified = theirs.last_modified and theirs.last_modified.astimezone(UTC)
    return Metadata(theirs.content_length, False, modified, theirs.etag)
