"""The base of services on the remote engine, and the read-only one for HTTP and HTTPS."""

from __future__ import annotations

import base64
import copy
import hashlib
import operator
import os
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from urllib.parse import quote, unquote, urlsplit

from gds_store.errors import InvalidPath, StoreError
from gds_store.memory.host import Bytes
from gds_store.ranges import Span
from gds_store.services import identities
from gds_store.services.contract import Metadata, Reader, Service
from gds_store.services.http.exchange import read_short
from gds_store.services.http.link import Link
from gds_store.services.http.reader import OPENING_BYTES, open_reader
from gds_store.services.http.resource import Limits, Resource
from gds_store.services.http.streams import UrlReader
from gds_store.services.secrets import redact

OPTIONS = ("username", "password", "token")
_MOST_OFFSET = 1 << 62

# The parts of a query that sign a URL for S3 or GCS, and differ each time that is done.
_SIGNING = re.compile(
    r"(?i)x-(amz|goog)-(algorithm|credential|date|expires|security-token|signature|signedheaders)="
)


class ResourceService(Service):
    """The base of services whose objects the remote engine reads."""

    remote = True
    limits = Limits()

    @abstractmethod
    def resource(self, key: str) -> Resource: ...

    def open(self, key: str, offset: int, size: int | None) -> UrlReader:
        """Every opening of a single object comes here. The range is what will be read first."""
        return open_reader(self.resource(key), offset, size)

    def limited(self, attempts: int, timeout_seconds: float) -> Service:
        limited = copy.copy(self)
        limited.limits = Limits(attempts, timeout_seconds)
        return limited

    def stat(self, key: str) -> Metadata:
        with closing(self.open(key, 0, 0)) as reader:
            return reader.seen.metadata()

    def reader(self, key: str) -> UrlReader:
        return self.open(key, 0, OPENING_BYTES)

    def open_or_read(
        self, key: str, offset: int, size: int | None, most_bytes: int
    ) -> Reader | Bytes:
        offset, size = operator.index(offset), None if size is None else operator.index(size)
        if not 0 <= offset < _MOST_OFFSET or (size or 0) < 0:
            return self.reader(key)
        reader = self.open(key, offset, size)
        try:
            span = Span(offset, reader.size - offset if size is None else size)
            data = reader.take_if_first(span) if 0 < span.nbytes <= most_bytes else None
        except BaseException:
            reader.close()
            raise
        if data is None:
            return reader
        reader.close()
        return data

    def read_short(
        self, keys: Sequence[str], most_bytes: int, workers: int
    ) -> Sequence[Bytes | None]:
        try:
            resources = [self.resource(key) for key in keys]
        except StoreError:
            return [None] * len(keys)
        return read_short(resources, most_bytes, workers)


class HttpService(ResourceService):
    """Paths are appended to the URL's path, and the path "" is the URL itself.

    A presigned URL's query is left alone.
    """

    def __init__(self, url: str, options: Mapping[str, str]) -> None:
        try:
            parts = urlsplit(url)
            usable = bool(parts.hostname) and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise InvalidPath("the URL has no valid host and port", path=redact(url))
        self.host = parts.netloc.rpartition("@")[2]
        self._base = f"{parts.scheme}://{self.host}{parts.path}"
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers: dict[str, str] = {}
        user = options.get("username") or unquote(parts.username or "")
        self._user = user
        if token := options.get("token"):
            if not (token.isascii() and token.isprintable()):
                raise ValueError("the token holds characters that no HTTP header can")
            self._headers["Authorization"] = f"Bearer {token}"
        elif user:
            password = options.get("password") or unquote(parts.password or "")
            login = base64.b64encode(f"{user}:{password}".encode()).decode()
            self._headers["Authorization"] = f"Basic {login}"

    def __repr__(self) -> str:
        return repr(self._base)

    def identity(self, key: str) -> str:
        # A query or a token may choose the object, and may be a secret.
        query = [pair for pair in self._query[1:].split("&") if pair and not _SIGNING.match(pair)]
        login = self._headers.get("Authorization", "")
        asker = repr((query, login if login.startswith("Bearer") else self._user))
        return f"{hashlib.sha256(asker.encode()).hexdigest()} {self._url(key)}"

    def credentials_tag(self) -> str | None:
        is_anonymous = not (self._query or self._headers)
        return "" if is_anonymous else identities.credentials_tag(self._query, self._headers)

    def _url(self, key: str) -> str:
        return f"{self._base.removesuffix('/')}/{quote(os.fsencode(key))}" if key else self._base

    def resource(self, key: str) -> Resource:
        return Link(self._url(key) + self._query, self._headers, self.limits)
