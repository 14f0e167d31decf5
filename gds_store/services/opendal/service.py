"""An OpenDAL operator behind our contract."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np
import opendal

from gds_store.errors import (
    AlreadyExists,
    FormatError,
    InvalidPath,
    IsADirectory,
    NotADirectory,
    NotFound,
    PermissionDenied,
    StoreError,
    Unsupported,
)
from gds_store.memory.host import Bytes
from gds_store.services import identities
from gds_store.services.contract import Entry, Metadata, Reader, Service, Writer
from gds_store.services.http.resource import Limits, Target
from gds_store.services.http.signed import VALID_SECONDS, SignedReader
from gds_store.services.metadata import DIRECTORY, with_directories
from gds_store.services.opendal import failures, forks
from gds_store.services.opendal.asynchronous import MOST_IN_FLIGHT, Lister, as_completed, wait
from gds_store.services.opendal.reader import GzipReader, ObjectReader
from gds_store.services.opendal.upload import ObjectWriter
from gds_store.services.retry import repeat
from gds_store.services.secrets import redact

T = TypeVar("T")

_PAGE_ENTRIES = 1000
_SLOWEST_COPY_BYTES_PER_SECOND = 1 << 20
# OpenDAL limits a whole wait, which in an upload lasts as long as all the parts in flight take.
_SLOW_WAIT_FACTOR, _PARTS_WAIT_FACTOR = 8, 16


class OpendalService(Service):
    """An OpenDAL service. It pickles as its URI and options, or as the operator it was given.

    It never appends. OpenDAL claims that of every S3 server, but most would overwrite instead.
    """

    remote = True
    most_parts = 9000
    # Whether the cloud's own SDK unpacks what is stored with Content-Encoding: gzip.
    unpacks_gzip = False

    def __init__(self, source: str | opendal.Operator, options: Mapping[str, str]) -> None:
        self._source = source
        self._options = dict(options)
        self._limits: tuple[int, float] | None = None
        self.call(lambda: (self._base, self._root, self._variables))

    def __repr__(self) -> str:
        return repr(redact(self._source)) if isinstance(self._source, str) else repr(self._source)

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("_source", "_options", "_limits")}

    def limited(self, attempts: int, timeout_seconds: float) -> Service:
        limited: OpendalService = copy.copy(self)
        limited._base, limited._limits = self._base, (attempts, timeout_seconds)
        vars(limited).update(_root=self._root, _variables=self._variables)
        return limited

    @cached_property
    def _base(self) -> opendal.Operator:
        forks.check()
        forks.note_use()
        if not isinstance(self._source, str):
            return self._source
        if self._source == "hf://":
            return opendal.Operator("hf", **self._options)
        return opendal.Operator.from_uri(self._source, **self._options)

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
    def _variables(self) -> list[tuple[str, str]]:
        return identities.cloud_variables()

    def credentials_tag(self) -> str:
        settings = sorted(self._options.items())
        return identities.credentials_tag(settings, self._variables)

    @cached_property
    def operator(self) -> opendal.Operator:
        return self._timed(1)

    @cached_property
    def persistent(self) -> opendal.Operator:
        """For listings and the like, whose steps only OpenDAL itself can repeat."""
        return self._retrying(self._timed(_SLOW_WAIT_FACTOR))

    @cached_property
    def uploading(self) -> opendal.Operator:
        return self._retrying(self._timed(_PARTS_WAIT_FACTOR))

    def _retrying(self, operator: opendal.Operator) -> opendal.Operator:
        if self._limits and (retries := self._limits[0] - 1):
            retry = opendal.layers.RetryLayer(retries, jitter=True, min_delay=0.1, max_delay=10)
            return operator.layer(retry)
        return operator

    def _timed(self, io_factor: int, more_seconds: float = 0) -> opendal.Operator:
        if self._limits is None:
            return self._base
        seconds = self._limits[1] + more_seconds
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
        return self._describe(self.call(lambda: self.operator.stat(_exact(key))))

    def stat(self, key: str) -> Metadata:
        metadata = self._describe(theirs) if (theirs := self._find(key)) else DIRECTORY
        if not metadata.is_dir and self._is_packed(theirs):
            # Callers size their buffers and ranges by it, and nothing else tells what reads give.
            with suppress(Unsupported, FormatError, PermissionDenied):  # Then no read gives any.
                return metadata._replace(size=GzipReader(self, key, metadata).size)
        return metadata

    def _is_folder(self, key: str) -> bool:
        return not (theirs := self._find(key)) or self._describe(theirs).is_dir

    def _find(self, key: str) -> Any:
        """OpenDAL's metadata, or None for a directory that only its objects make."""
        if key:
            try:
                return self.call(lambda: self.operator.stat(_exact(key)))
            except NotFound:
                with suppress(PermissionDenied):  # The user need not have the right to list.
                    if self.can.list and self._holds_anything(key, itself=True):
                        return None
                raise
        elif self.can.list:
            self._holds_anything(key, itself=True)  # A missing bucket or a bad key is an error.
        return None

    def _describe(self, theirs: Any) -> Metadata:
        if theirs.is_dir:
            return DIRECTORY
        modified = theirs.last_modified and theirs.last_modified.astimezone(UTC)
        return Metadata(theirs.content_length, False, modified, theirs.etag)

    def _describe_page(self, page: Sequence[Any]) -> Iterator[tuple[str, Metadata]]:
        return ((entry.path, self._describe(entry.metadata)) for entry in page)

    def _holds_anything(self, key: str, *, itself: bool) -> bool:
        folder = _folder(key)
        with suppress(NotFound, NotADirectory):
            found = islice(self._entries(folder, False, few=True), 2)
            return any(itself or path != folder for path, _ in found)
        return False

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        self._require("list", "list")
        listed = self._entries(_folder(key), recursive)
        if first := next(listed, None):
            for path, metadata in with_directories(key, chain([first], listed)):
                bare = not (metadata.is_dir or metadata.size or metadata.modified)
                with suppress(NotFound):  # Some services list names alone.
                    yield Entry(path, self.stat_file(path) if bare else metadata)
        elif not self._is_folder(key):
            raise NotADirectory("it is a file")

    def _entries(
        self, prefix: str, recursive: bool, *, few: bool = False
    ) -> Iterator[tuple[str, Metadata]]:
        """A folder's path ends in "/"."""
        count, limit = (
            (2, 3 if self.can.list_with_limit else None) if few else (_PAGE_ENTRIES, None)
        )
        operator = self.operator if few else self.persistent
        lister = Lister(operator, prefix, recursive=recursive, limit=limit)
        while True:
            page = self.call(lambda: lister.take(count))
            yield from self._describe_page(page)
            if len(page) < count:
                return

    def delete(self, key: str, recursive: bool) -> None:
        self._require("delete", "delete")
        with suppress(NotFound, NotADirectory):
            if not self._is_dir(key, recursive):
                self.call(lambda: self.operator.delete(key))
                # The name may be a prefix too.
                if not (recursive and self.can.list and self._holds_anything(key, itself=True)):
                    return
            if not recursive and self._holds_anything(key, itself=False):
                raise IsADirectory("the directory is not empty", fix="Pass recursive=True.")
            self._delete_folder(key, recursive)

    def delete_file(self, key: str) -> None:
        self._require("delete", "delete")
        with suppress(NotFound, NotADirectory):
            self.call(lambda: self.operator.delete(_exact(key)))

    def _delete_folder(self, key: str, recursive: bool) -> None:
        if recursive:
            self.call(lambda: self.persistent.delete(_folder(key), recursive=True))
        else:
            self.call(lambda: self.operator.delete(_folder(key)))

    def _is_dir(self, key: str, must_know: bool) -> bool:
        """Without the right to list, a bucket answers "denied" for what is missing."""
        with suppress(*[] if must_know else [PermissionDenied]):
            return self._is_folder(key)
        return False

    def _find_file(self, key: str) -> Any:
        if not (theirs := self._find(key)) or self._describe(theirs).is_dir:
            raise IsADirectory("it is a directory")
        return theirs

    def _is_packed(self, theirs: Any) -> bool:
        return self.unpacks_gzip and theirs.content_encoding == "gzip"

    def reader(self, key: str) -> Reader:
        metadata = self._describe(theirs := self._find_file(key))
        if self._is_packed(theirs):
            return GzipReader(self, key, metadata)
        own = ObjectReader(self, key, metadata)
        if not (metadata.size and own.version_tag() and self._may_sign):
            return own
        stat, sign = partial(self.stat_file, key), partial(self._sign, key)
        return SignedReader(own, metadata, stat, sign, Limits(*self._limits or ()))

    @property
    def _may_sign(self) -> bool:
        """A user's operator has layers, which must see every request."""
        return isinstance(self._source, str) and self._source != "hf://" and self.can.presign_read

    def _sign(self, key: str) -> Target:
        def presign() -> Any:
            return self.operator.to_async_operator().presign_read(key, VALID_SECONDS)

        request = self.call(lambda: wait(presign))
        return Target(request.url, request.headers)

    def read_short(
        self, keys: Sequence[str], most_bytes: int, workers: int
    ) -> Sequence[Bytes | None]:
        async def read(number: int) -> bytes | None:
            theirs = await operator.stat(key := _exact(keys[number]))
            # An empty object may stand for a folder.
            if not 0 < theirs.content_length <= most_bytes or self._is_packed(theirs):
                return None
            data = await operator.read(key)
            return data if len(data) == theirs.content_length else None

        found: list[Bytes | None] = [None] * len(keys)
        operator = self.call(lambda: self.operator.to_async_operator())
        batches = as_completed(read, range(len(keys)), min(workers, MOST_IN_FLIGHT))
        with closing(batches):
            for number, answer in chain.from_iterable(batches):
                try:
                    if data := self.call(answer.result):
                        found[number] = np.frombuffer(data, np.uint8).copy()
                except (ConnectionError, TimeoutError):  # The others would fare no better.
                    break
                except StoreError:
                    pass
        return found

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        self._require("write", "write")
        if if_not_exists:
            self._require("write_with_if_not_exists", "create an object only if there is none")
            # The commit decides. This spares an upload that cannot win.
            with suppress(NotFound, PermissionDenied):
                self.stat_file(key)
                raise AlreadyExists("it exists already")
        return ObjectWriter(self, _exact(key), if_not_exists, nbytes)

    def put(self, key: str, data: bytes, conditions: Mapping[str, Any]) -> None:
        """An upload of one request, which we repeat ourselves: OpenDAL ignores Retry-After."""

        def write() -> None:
            self._timed(_SLOW_WAIT_FACTOR).write(key, data, **conditions)

        repeat(lambda: self.call(write), self._limits[0] if self._limits else 1)

    def create_dir(self, key: str) -> None:
        self._require("create_dir", "create directories")
        if key:
            with suppress(NotFound, PermissionDenied):
                if not self.stat_file(key).is_dir:
                    raise AlreadyExists("a file has this path")
            self.call(lambda: self.operator.create_dir(_folder(key)))

    def copy(self, source: str, target: str) -> None:
        self._require("copy", "copy")
        size = self._find_file(source).content_length
        if source != target:
            # OpenDAL cannot tell a server that is copying from a silent one.
            self._copy(source, _exact(target), size, size / _SLOWEST_COPY_BYTES_PER_SECOND)

    def _copy(self, source: str, target: str, size: int, seconds: float) -> None:
        self.call(lambda: self._timed(_SLOW_WAIT_FACTOR, seconds).copy(source, target))

    def rename(self, source: str, target: str) -> None:
        if not self.can.rename:
            raise Unsupported("this service cannot rename", fix="Copy, and then delete.")
        if self._is_folder(source):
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
