"""A read-only service for HTTP and HTTPS, which leaves a presigned URL's query alone."""

from __future__ import annotations

import base64
import copy
import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import closing
from urllib.parse import quote, unquote, urlsplit

from gds_store.errors import InvalidPath
from gds_store.services import identities
from gds_store.services.contract import Metadata, Service
from gds_store.services.http.reader import Downloaded, HttpReader, Link, open_link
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

    def credentials_tag(self) -> str:
        is_anonymous = not (self._query or self._headers)
        return "" if is_anonymous else identities.credentials_tag(self._query, self._headers)

    def _url(self, key: str) -> str:
        return f"{self._base.removesuffix('/')}/{quote(os.fsencode(key))}" if key else self._base

    def stat(self, key: str) -> Metadata:
        with closing(self.reader(key)) as reader:
            return reader.seen.metadata()

    def reader(self, key: str) -> HttpReader | Downloaded:
        return open_link(Link(self._url(key) + self._query, self._headers, self._timeout_seconds))
