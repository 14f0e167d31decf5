"""What an HTTP response says of an object, and the bytes that it holds."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import NamedTuple

from gds_store import core
from gds_store.errors import (
    NotFound,
    PermissionDenied,
    StorageFailure,
    Unreachable,
    Unsupported,
)
from gds_store.services.contract import Metadata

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

    def __init__(self, response: core.Response) -> None:
        self._response = response
        fields = (line.decode("latin-1").partition(":") for line in response.header_lines)
        headers = {name.lower(): value.strip() for name, _, value in fields}
        try:
            self.position, self.end, size = _extent(response.status, headers)
        except BaseException:
            self.close()
            raise
        self.ranged = response.status != HTTPStatus.OK
        self.version = Version(size, headers.get("etag"), headers.get("last-modified"))

    def fill(self, out: memoryview) -> None:
        self._response.read(out)
        self.position += len(out)

    def skip_to(self, offset: int) -> None:
        while self.position < offset:
            self.fill(memoryview(bytearray(min(offset - self.position, _STEP_BYTES))))

    def close(self) -> None:
        self._response.close()

    def __enter__(self) -> Body:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _extent(status: int, headers: dict[str, str]) -> tuple[int, int, int]:
    """Where the body starts and ends in the object, and the object's size."""
    content_range, told = headers.get("content-range", ""), headers.get("content-length", "")
    length = int(told) if told.isdecimal() and "transfer-encoding" not in headers else None
    if status == HTTPStatus.PARTIAL_CONTENT:
        first, last, size = (
            map(int, m.groups()) if (m := _CONTENT_RANGE.match(content_range)) else (1, 0, 0)
        )
        if not first <= last < size or length not in (None, last + 1 - first):
            raise WrongRange(f"the server sent the senseless range {content_range!r}")
        return first, last + 1, size
    if status == HTTPStatus.OK:
        if length is None:
            raise Unsupported("the server neither serves ranges nor tells the object's size")
        return 0, length, length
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
