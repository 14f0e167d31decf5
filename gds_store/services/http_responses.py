"""What an HTTP response says of an object, and the bytes that it holds."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import TYPE_CHECKING, NamedTuple

from gds_store.errors import (
    NotFound,
    PermissionDenied,
    StorageFailure,
    TimedOut,
    Unreachable,
    Unsupported,
)
from gds_store.services.contract import Metadata
from gds_store.workers import check_cancelled

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

_STEP_BYTES = 4 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class WrongRange(StorageFailure):
    """The server sent other bytes than those asked for."""


class Version(NamedTuple):
    size: int
    etag: str | None
    last_modified: str | None

    def metadata(self) -> Metadata:
        modified = None
        with suppress(ValueError):
            modified = parsedate_to_datetime(self.last_modified or "")
            modified = modified.replace(tzinfo=modified.tzinfo or UTC).astimezone(UTC)
        return Metadata(self.size, False, modified, self.etag)

    def matches(self, other: Version) -> bool:
        # Mirrors of one version may differ in their dates.
        return self[:2] == other[:2] and (bool(self.etag) or self == other)


class Body:
    """A response, which holds the object's bytes from `position` to `end`."""

    def __init__(self, response: BaseHTTPResponse) -> None:
        self._response = response
        # urllib3's own readinto goes by way of a copy.
        self._stream: HTTPResponse = response._fp  # type: ignore[attr-defined]
        try:
            self.position, self.end, size = _extent(response)
        except BaseException:
            self._drop()
            raise
        self.ranged = response.status != HTTPStatus.OK
        headers = response.headers
        self.version = Version(size, headers.get("ETag"), headers.get("Last-Modified"))

    def fill(self, out: memoryview) -> None:
        while out:
            check_cancelled()
            try:
                received = self._stream.readinto(out[:_STEP_BYTES])
            except TimeoutError:
                raise TimedOut("the server did not answer in time") from None
            except (OSError, HTTPException):
                received = 0
            if not received:
                raise Unreachable("the server's answer ended early")
            out, self.position = out[received:], self.position + received

    def skip_to(self, offset: int) -> None:
        while self.position < offset:
            self.fill(memoryview(bytearray(min(offset - self.position, _STEP_BYTES))))

    def close(self) -> None:
        if self.position == self.end and self._stream.isclosed():
            self._response.release_conn()
        else:
            self._drop()

    def _drop(self) -> None:
        self._response.close()
        self._response.release_conn()

    def __enter__(self) -> Body:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _extent(response: BaseHTTPResponse) -> tuple[int, int, int]:
    """Where the body starts and ends in the object, and the object's size."""
    status, content_range = response.status, response.headers.get("Content-Range", "")
    if status == HTTPStatus.PARTIAL_CONTENT:
        first, last, size = (
            map(int, m.groups()) if (m := _CONTENT_RANGE.match(content_range)) else (1, 0, 0)
        )
        if not first <= last < size or response.length_remaining not in (None, last + 1 - first):
            raise WrongRange(f"the server sent the senseless range {content_range!r}")
        return first, last + 1, size
    if status == HTTPStatus.OK:
        if response.length_remaining is None:
            raise Unsupported("the server neither serves ranges nor tells the object's size")
        return 0, response.length_remaining, response.length_remaining
    if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        # Even the first byte of an empty object is out of range.
        told = content_range.removeprefix("bytes */")
        return 0, 0, int(told) if told.isdecimal() else 0

    cause = f"the server answered {status}"
    with suppress(ValueError):
        cause += f" {HTTPStatus(status).phrase}"
    if status in (401, 403):
        raise PermissionDenied(cause, fix="Check the credentials, or whether the URL has expired.")
    if status in (404, 410):
        raise NotFound(cause)
    raise Unreachable(cause) if status in _PASSING_STATUSES else StorageFailure(cause)
