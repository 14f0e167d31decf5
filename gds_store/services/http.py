"""A read-only service for HTTP and HTTPS, which leaves a presigned URL's query alone."""

from __future__ import annotations

import base64
import copy
import hashlib
import os
import re
import threading
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

from gds_store import core
from gds_store.errors import (
    Changed,
    InvalidPath,
    NotFound,
)
from gds_store.plans import Plans, Remote, Request
from gds_store.services import curl
from gds_store.services.contract import Metadata, Reader, Service, by_requests
from gds_store.services.http_responses import Body, Version, WrongRange
from gds_store.services.identities import strong
from gds_store.services.secrets import redact

OPTIONS = ("username", "password", "token")

# The parts of a query that sign a URL for S3 or GCS, and differ each time that is done.
_SIGNING = re.compile(
    r"(?i)x-(amz|goog)-(algorithm|credential|date|expires|security-token|signature|signedheaders)="
)


class HttpService(Service):
    """Paths are appended to the URL's path, and the path "" is the URL itself."""

    remote = True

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
        self._timeout_seconds: float | None = None
        self._headers = {"Accept-Encoding": "identity"}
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

    def limited(self, attempts: int, timeout_seconds: float) -> Service:
        limited = copy.copy(self)
        limited._timeout_seconds = timeout_seconds
        return limited

    def identity(self, key: str) -> str:
        # A query or a token may choose the object, and may be a secret.
        query = [pair for pair in self._query[1:].split("&") if pair and not _SIGNING.match(pair)]
        login = self._headers.get("Authorization", "")
        asker = repr((query, login if login.startswith("Bearer") else self._user))
        return f"{hashlib.sha256(asker.encode()).hexdigest()} {self._url(key)}"

    def _url(self, key: str) -> str:
        return f"{self._base.removesuffix('/')}/{quote(os.fsencode(key))}" if key else self._base

    def stat(self, key: str) -> Metadata:
        return self._look(key)[0].metadata()

    def reader(self, key: str) -> Reader:
        return _Reader(self, key, *self._look(key))

    def _look(self, key: str) -> tuple[Version, bool]:
        """The current version, and whether ranges work. A presigned URL refuses HEAD."""
        with curl.translating(self.host), Body(self.get(key, 0, 1)) as body:
            if body.end == 1:
                body.fill(memoryview(bytearray(1)))  # so that the connection can be used again
            if body.version.size or not body.ranged:
                return body.version, body.ranged
        # A refused range means an empty object, or a server that dislikes ranges.
        with curl.translating(self.host), Body(self.get(key, 0, None)) as body:
            return body.version, body.ranged

    def get(self, key: str, offset: int, nbytes: int | None) -> core.Response:
        wanted = {} if nbytes is None else {"Range": f"bytes={offset}-{offset + nbytes - 1}"}
        return curl.get(self._url(key) + self._query, self._headers | wanted, self._timeout_seconds)

    @classmethod
    def known_reader(
        cls, url: str, headers: Mapping[str, str], metadata: Metadata, timeout_seconds: float | None
    ) -> Reader:
        """A reader of the version that has this size and ETag, which costs no request to open."""
        service = cls(url, {})
        service._headers |= headers
        service._timeout_seconds = timeout_seconds
        return _Reader(service, "", Version(metadata.size, metadata.etag, None), ranged=True)


class _Reader(Reader):
    """Every response must be of the version that the first one was."""

    def __init__(self, service: HttpService, key: str, version: Version, ranged: bool) -> None:
        self.size = version.size
        self._service = service
        self._key = key
        self._version = version
        self._ranged = ranged
        self._lock = threading.Lock()
        self._unfinished: Body | None = None

    def version_tag(self) -> str | None:
        return strong(self._version.etag)

    def locate(self, request: Request) -> Plans:
        if self._ranged:
            yield from super().locate(request)
        else:
            how = "one stream, as the server ignores ranges"
            yield by_requests(Remote(self.read), request, how)._replace(workers=1)

    def read(self, offset: int, out: memoryview) -> None:
        with curl.translating(self._service.host):
            while out:
                body = self._body_at(offset, len(out))
                try:
                    body.skip_to(offset)
                    nbytes = min(len(out), body.end - offset)
                    body.fill(out[:nbytes])
                except BaseException:
                    body.close()
                    raise
                offset, out = offset + nbytes, out[nbytes:]
                # From a server that ignores ranges, the rest is what the next read wants.
                if body.position == body.end:
                    body.close()
                elif previous := self._swap(body):
                    previous.close()

    def close(self) -> None:
        if body := self._swap(None):
            body.close()

    def _swap(self, body: Body | None) -> Body | None:
        with self._lock:
            previous, self._unfinished = self._unfinished, body
        return previous

    def _body_at(self, offset: int, nbytes: int) -> Body:
        if body := self._swap(None):
            if not self._ranged and body.position <= offset < body.end:
                return body
            body.close()
        try:
            body = Body(self._service.get(self._key, offset, nbytes))
        except NotFound:
            raise Changed("the object was deleted while it was read") from None
        if not self._version.matches(body.version):
            body.close()
            raise Changed("the object was replaced while it was read")
        if not body.position <= offset < body.end:
            body.close()
            raise WrongRange("the server sent another range than the one asked for")
        return body
