"""A read-only service for HTTP and HTTPS, which leaves a presigned URL's query alone."""

from __future__ import annotations

import copy
import functools
import hashlib
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from gds_store.errors import (
    Changed,
    InvalidPath,
    NotFound,
    StorageFailure,
    TimedOut,
    Unreachable,
)
from gds_store.ranges import Ranges
from gds_store.services.access import Requests, Source, Tuning
from gds_store.services.contract import Metadata, Reader, Service
from gds_store.services.http_responses import Body, Version, WrongRange
from gds_store.services.identities import strong
from gds_store.services.secrets import redact
from gds_store.workers import MAX_THREADS

OPTIONS = ("username", "password", "token")

# The parts of a query that sign a URL for S3 or GCS, and differ each time that is done.
_SIGNING = re.compile(
    r"(?i)x-(amz|goog)-(algorithm|credential|date|expires|security-token|signature|signedheaders)="
)

# Retrying is the layer's job. Credentials are dropped on a redirect to another host.
_ONLY_REDIRECTS = urllib3.Retry(
    total=None, connect=0, read=0, other=0, redirect=10, respect_retry_after_header=False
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
        self._host = parts.netloc.rpartition("@")[2]
        self._base = f"{parts.scheme}://{self._host}{parts.path}"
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
            login = urllib3.make_headers(basic_auth=f"{user}:{password}".encode().decode("latin-1"))
            self._headers["Authorization"] = login["authorization"]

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
        with self.errors(), Body(self.get(key, 0, 1)) as body:
            if body.end == 1:
                body.fill(memoryview(bytearray(1)))  # so that the connection can be used again
            if body.version.size or not body.ranged:
                return body.version, body.ranged
        # A refused range means an empty object, or a server that dislikes ranges.
        with self.errors(), Body(self.get(key, 0, None)) as body:
            return body.version, body.ranged

    def get(self, key: str, offset: int, nbytes: int | None) -> BaseHTTPResponse:
        path = self._url(key)
        wanted = {} if nbytes is None else {"Range": f"bytes={offset}-{offset + nbytes - 1}"}
        return _client(path.partition(":")[0], self._host, os.getpid()).request(
            "GET",
            path + self._query,
            headers=self._headers | wanted,
            timeout=self._timeout_seconds,
            retries=_ONLY_REDIRECTS,
            preload_content=False,
            decode_content=False,
        )

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Translates urllib3's errors. Their own messages quote the URL, so they are dropped."""
        token = _requesting.set(True)
        try:
            yield
        except exceptions.HTTPError as error:
            raise _translate(getattr(error, "reason", None) or error, self._host) from None
        except ValueError:
            raise StorageFailure(f"{self._host} redirects to an invalid URL") from None
        finally:
            _requesting.reset(token)


_requesting = ContextVar("requesting", default=False)


def _hide_queries(record: logging.LogRecord) -> bool:
    """urllib3 logs the URLs of our requests, signatures included."""
    if _requesting.get():
        record.msg, record.args = re.sub(r"\?\S*", "", record.getMessage()), None
    return True


for _name in ("connection", "connectionpool", "poolmanager", "util.retry"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_hide_queries)


def known_reader(
    url: str, headers: Mapping[str, str], metadata: Metadata, timeout_seconds: float | None
) -> Reader:
    """A reader of the version that has this size and ETag, which costs no request to open."""
    service = HttpService(url, {})
    service._headers |= headers
    service._timeout_seconds = timeout_seconds
    return _Reader(service, "", Version(metadata.size, metadata.etag, None), ranged=True)


def _translate(error: BaseException, host: str) -> StorageFailure:
    if isinstance(error, exceptions.NewConnectionError | exceptions.ProxyError):
        detail = getattr(error.__cause__, "strerror", None) or type(error).__name__
        return Unreachable(f"cannot connect to {host} ({detail})")
    if isinstance(error, exceptions.TimeoutError):
        return TimedOut(f"{host} did not answer in time")
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE" in str(error):
        return StorageFailure(f"the certificate of {host} is not trusted ({error})")
    if isinstance(error, exceptions.ProtocolError | exceptions.SSLError):
        return Unreachable(f"the connection to {host} broke")
    if isinstance(error, exceptions.ResponseError):
        return StorageFailure(f"{host} redirects too often")
    return StorageFailure(f"the request to {host} failed ({type(error).__name__})")


@functools.lru_cache(maxsize=16)
def _client(scheme: str, host: str, pid: int) -> urllib3.PoolManager:
    """Connections to share. A forked child must not use its parent's, hence `pid`."""
    proxy = None if proxy_bypass(host) else getproxies().get(scheme)
    if not proxy:
        return urllib3.PoolManager(maxsize=MAX_THREADS)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=MAX_THREADS)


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

    def plan(self, ranges: Ranges, tuning: Tuning, *, rehearsal: bool = False) -> Source:
        if self._ranged:
            return super().plan(ranges, tuning)
        source = Requests(self.read, workers=1, fan=1)
        source.note = "one stream, as the server ignores ranges"
        return source

    def read(self, offset: int, out: memoryview) -> None:
        with self._service.errors():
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
