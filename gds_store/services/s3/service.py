"""A prefix of an S3 bucket behind our contract."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any

from gds_store.errors import (
    AlreadyExists,
    IsADirectory,
    NotADirectory,
    NotFound,
    PermissionDenied,
    Unsupported,
)
from gds_store.runtime.process import per_process
from gds_store.services import identities
from gds_store.services.contract import Entry, Metadata, Writer
from gds_store.services.http.reader import FIRST_BYTES, PresumedReader
from gds_store.services.http.resource import Resource
from gds_store.services.http.service import ResourceService
from gds_store.services.http.streams import UrlReader
from gds_store.services.metadata import DIRECTORY, with_directories
from gds_store.services.s3 import conditions, copies, deletion, options
from gds_store.services.s3.bucket import Answer, Bucket
from gds_store.services.s3.objects import Get, checked
from gds_store.services.s3.session import log_in
from gds_store.services.s3.settings import Settings
from gds_store.services.s3.writer import S3Writer

# A bucket remembers its region and keeps its connections, so stores share it.
_buckets = per_process(lambda: functools.lru_cache(maxsize=64)(Bucket))


class S3Service(ResourceService):
    """Directories are prefixes. A name that is both an object and a prefix counts as the object.

    It pickles as its settings. Each process finds the credentials for itself.
    """

    # Whether a read that misses looks for a directory, which costs a listing.
    looks_for_directories = True
    # That of the objects that it writes.
    content_type: str | None = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pairs = tuple(settings.options.items())
        self._session = log_in(settings.options)

    def __repr__(self) -> str:
        return repr(self._settings)

    @property
    def _bucket(self) -> Bucket:
        name, endpoint = self._settings.bucket, self._settings.endpoint
        return _buckets()(self._session(), name, endpoint, self._pairs, self.limits)

    def _key(self, key: str) -> str:
        return checked(self._settings.prefix + key)

    def _folder(self, key: str) -> str:
        return self._key(key and f"{key}/")

    def files_only(self) -> S3Service:
        # Without an identity, a cache would not see that the two hold the same objects.
        if not (self.looks_for_directories and self._settings.identity):
            return self
        service = copy.copy(self)
        service.looks_for_directories = False
        return service

    def identity(self, key: str) -> str | None:
        return self._settings.identity and f"{self._settings.identity}/{key}"

    def credentials_tag(self) -> str:
        settings = sorted(self._options_with_keys().items())
        return identities.credentials_tag(settings, self._session().variables)

    def options_for_opendal(self) -> dict[str, str]:
        """Those that lead OpenDAL to the same objects, for as long as the current keys last."""
        found = self._options_with_keys()
        found.pop("role_arn", None)  # The keys are the role's already.
        return found | {"bucket": self._settings.bucket, "root": f"/{self._settings.prefix}"}

    def keys(self) -> options.Secrets | None:
        """Those that it signs with now."""
        return self._session().keys()

    def _options_with_keys(self) -> dict[str, str]:
        return self._settings.options | options.of_keys(self.keys())

    def resource(self, key: str) -> Resource:
        if not key:
            fix = "For one object, give its folder to the store and its name to this call."
            raise IsADirectory("a store's root is a directory", fix=fix)
        return Get(self._bucket, self._key(key))

    def open(self, key: str, offset: int, size: int | None) -> UrlReader:
        try:
            return super().open(key, offset, size)
        except NotFound:
            if self.looks_for_directories and self._is_prefix(key):
                raise IsADirectory("it is a directory") from None
            raise

    def presumed_reader(self, key: str, offset: int, size: int) -> UrlReader | None:
        # A bucket is sure to take ranges, and does not send each request on to another server.
        return PresumedReader(self.resource(key), offset + size) if size > FIRST_BYTES else None

    def stat(self, key: str) -> Metadata:
        if not key:
            self._first_keys(key)  # A missing bucket or a bad login is an error.
            return DIRECTORY
        try:
            return self.stat_file(key)
        except (NotFound, PermissionDenied):  # A policy for "folder/*" does not cover "folder".
            if self._is_prefix(key):
                return DIRECTORY
            raise

    def stat_file(self, key: str) -> Metadata:
        head = self._bucket.head(self._key(key))
        return _metadata(head["ContentLength"], head)

    def _is_object(self, key: str) -> bool | None:
        """None if the server will not say: without the right to list, missing is "denied"."""
        try:
            return bool(self._bucket.head(self._key(key)))
        except NotFound:
            return False
        except PermissionDenied:
            return None

    def _is_prefix(self, key: str) -> bool:
        with suppress(PermissionDenied):  # The user need not have the right to list.
            return bool(self._first_keys(key))
        return False

    def _first_keys(self, key: str) -> list[str]:
        """Up to two of what the directory holds, which may be its own marker."""
        found = self._scan(self._folder(key), Delimiter="/", MaxKeys=3)
        return [name for name, _ in islice(found, 2)]

    def _scan(self, prefix: str, **parameters: Any) -> Iterator[tuple[str, Metadata]]:
        """Whole keys. That of a directory ends in "/"."""
        for page in self._bucket.pages(prefix, **parameters):
            for folder in page.get("CommonPrefixes", ()):
                yield folder["Prefix"], DIRECTORY
            for item in page.get("Contents", ()):
                is_marker = item["Key"].endswith("/")
                yield item["Key"], DIRECTORY if is_marker else _metadata(item.get("Size", 0), item)

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        listed = self._scan(self._folder(key), **({} if recursive else {"Delimiter": "/"}))
        if first := next(listed, None):
            skip = self._settings.prefix
            below = ((name.removeprefix(skip), found) for name, found in chain([first], listed))
            yield from with_directories(key, below)
        elif key:
            self.stat_file(key)
            raise NotADirectory("it is a file")

    def names(self, key: str, prefix: str) -> Iterable[str]:
        folder = self._folder(key)
        # A directory bucket lists only by a prefix that ends in "/".
        start = folder if self._bucket.is_directory_bucket else folder + prefix
        found = (name[len(folder) :].rstrip("/") for name, _ in self._scan(start, Delimiter="/"))
        return [name for name in found if name and name.startswith(prefix)]

    def delete(self, key: str, recursive: bool) -> None:
        bucket, folder = self._bucket, self._folder(key)
        is_object = self._is_object(key)
        if is_object or (is_object is None and not recursive):
            bucket.call("delete_object", Key=self._key(key))
        if recursive:
            deletion.delete_prefix(bucket, folder)
        elif is_object is False and (held := self._first_keys(key)):
            if held != [folder]:
                raise IsADirectory("the directory is not empty", fix="Pass recursive=True.")
            bucket.call("delete_object", Key=folder)

    def delete_file(self, key: str) -> None:
        with suppress(NotFound):
            self._bucket.call("delete_object", Key=self._key(key))

    def delete_dir(self, key: str) -> None:
        with suppress(NotFound):
            self._bucket.call("delete_object", Key=self._folder(key))

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        if if_not_exists:
            if self._is_object(key):  # The commit decides. This spares an upload that cannot win.
                raise AlreadyExists("it exists already")
            conditions.require(self._bucket, self._key(key))
        return S3Writer(self._bucket, self._key(key), if_not_exists, nbytes, self.content_type)

    def create_dir(self, key: str) -> None:
        if not key:
            return
        if self._is_object(key):
            raise AlreadyExists("a file has this path")
        with closing(S3Writer(self._bucket, self._folder(key), False, 0)) as marker:
            marker.commit()

    def copy(self, source: str, target: str) -> None:
        try:
            head = self._bucket.head(self._key(source))
        except NotFound:
            if self._is_prefix(source):
                raise IsADirectory("it is a directory") from None
            raise
        if source != target:
            copies.copy(self._bucket, self._key(source), head, self._key(target))

    def rename(self, source: str, target: str) -> None:
        raise Unsupported("S3 cannot rename", fix="Copy, and then delete.")


def _metadata(size: int, described: Answer) -> Metadata:
    modified: datetime | None = described.get("LastModified")
    # Some servers list fractions of a second, which no header has.
    modified = modified and modified.astimezone(UTC).replace(microsecond=0)
    return Metadata(size, False, modified, described.get("ETag"))
