"""What an HTTP response says of an object, checked against itself and against what is known.

Ranges from a web server, from the Hugging Face Hub and from S3 all pass through here.
"""

from __future__ import annotations

import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import NamedTuple

from gds_store import core
from gds_store.errors import (
    Changed,
    NotFound,
    PermissionDenied,
    StorageFailure,
    StoreError,
    Unreachable,
    Unsupported,
)
from gds_store.services.contract import Metadata
from gds_store.services.identities import strong

STEP_BYTES = 4 << 20

_CONTENT_RANGE = re.compile(r"(?:bytes[ =] *)?(\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", re.I | re.A)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Contradiction(StorageFailure):
    """The server's answers do not agree with each other, or with what was asked for."""


class Version(NamedTuple):
    """`size` and `encoding` are None where they are not known."""

    size: int | None
    etag: str | None
    last_modified: str | None = None
    encoding: str | None = None

    def metadata(self) -> Metadata:
        assert self.size is not None
        return Metadata(self.size, False, _date(self.last_modified), self.etag)

    def require_same(self, other: Version) -> None:
        # Mirrors of one version may differ in their dates, but only a strong ETag vouches for that.
        vouched = strong(self.etag)
        if self.etag != other.etag or not (vouched or self.last_modified == other.last_modified):
            raise Changed("the object was replaced while it was read")
        if other.size not in (None, self.size):
            sizes = f"{self.size} bytes, and then {other.size}"
            if vouched:
                raise Contradiction(f"the server said that one version has {sizes}")
            raise Changed(f"the object had {sizes}")
        if self.encoding not in (None, other.encoding):
            raise Contradiction("the server compressed some of its answers, and not others")


class Body:
    """A response, which holds the object's bytes from `position` to `end`, if that is known."""

    def __init__(self, response: core.Response, headers: dict[str, str]) -> None:
        self._response = response
        self._chunked = "chunked" in headers.get("transfer-encoding", "").lower()
        try:
            self.position, self.end, size = _extent(response.status, headers, self._chunked)
        except BaseException:
            self.close()
            raise
        self.ranged = response.status != HTTPStatus.OK or "content-range" in headers
        encoding = headers.get("content-encoding", "").replace("identity", "")
        self.version = Version(size, headers.get("etag"), headers.get("last-modified"), encoding)

    def read(self, out: memoryview) -> int:
        self.position += (count := self._response.read(out))
        return count

    def fill(self, out: memoryview) -> None:
        if self.read(out) < len(out):
            raise Unreachable("the server's answer ended early")
        if self._chunked and self.position == self.end and self.read(memoryview(bytearray(1))):
            raise Contradiction("the server sent more bytes than its range holds")

    def skip_to(self, offset: int) -> None:
        while self.position < offset:
            self.fill(memoryview(bytearray(min(offset - self.position, STEP_BYTES))))

    def close(self) -> None:
        self._response.close()

    def __enter__(self) -> Body:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def headers_of(response: core.Response) -> dict[str, str]:
    fields = (line.decode("latin-1").partition(":") for line in response.header_lines)
    return {name.lower(): value.strip() for name, _, value in fields}


def _extent(
    status: int, headers: dict[str, str], chunked: bool
) -> tuple[int, int | None, int | None]:
    """Where the body starts and ends in the object, and the object's size."""
    content_range, told = headers.get("content-range", ""), headers.get("content-length", "")
    length = int(told) if told.isdecimal() and not chunked else None
    # Some servers send a range with status 200.
    if status == HTTPStatus.PARTIAL_CONTENT or (status == HTTPStatus.OK and content_range):
        if match := _CONTENT_RANGE.fullmatch(content_range):
            first, end = int(match[1]), int(match[2]) + 1
            size = None if match[3] == "*" else int(match[3])
            if first < end <= (end if size is None else size) and length in (None, end - first):
                return first, end, size
        raise Contradiction(f"the server sent the senseless range {content_range!r}")
    if status == HTTPStatus.OK:
        if length is None and not chunked:
            raise Unsupported("the server tells no length, so a cut answer would pass for whole")
        return 0, length, length
    if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        # Even the first byte of an empty object is out of range.
        told = content_range.removeprefix("bytes */")
        return 0, 0, int(told) if told.isdecimal() else None
    raise refusal(status, headers)


def refusal(status: int, headers: dict[str, str], words: str = "") -> StoreError:
    """The error for a status. The names of the headers are in lower case."""
    cause = f"the server answered {status}"
    with suppress(ValueError):
        cause += f" {HTTPStatus(status).phrase}"
    if words := words or headers.get("x-error-message", ""):
        cause += f" ({words[:200]})"
    if status in (401, 403):
        return PermissionDenied(cause, fix="Check the credentials, or whether the URL has expired.")
    if status in (404, 410):
        return NotFound(cause)
    if status not in _PASSING_STATUSES:
        return StorageFailure(cause)
    return unreachable(cause, headers.get("retry-after", ""))


def unreachable(cause: str, retry_after: str) -> Unreachable:
    """`retry_after` is that header's value, a number of seconds or a date, or else empty."""
    date = _date(retry_after)
    seconds = max(date.timestamp() - time.time(), 0) if date else 0.0
    seconds = float(retry_after) if retry_after.isdecimal() else seconds
    fault = Unreachable(f"{cause}, and asked for a pause of {seconds:.0f} s" if seconds else cause)
    fault.retry_after_seconds = seconds
    return fault


def _date(text: str | None) -> datetime | None:
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(text or "")
        return date.replace(tzinfo=date.tzinfo or UTC).astimezone(UTC)
    return None
