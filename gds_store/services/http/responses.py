"""HTTP responses: what they say of an object, and the errors for those that will not do."""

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

_PAST_THE_END = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_OVERLOADED_STATUSES = (429, 503)
# As in: RateLimit: "resolvers";r=0;t=55
_RATE_LIMIT_RESET = re.compile(r"\b(?:t|reset)=(\d{1,9})", re.A)


class Contradiction(StorageFailure):
    """The server's answers do not agree with each other, or with what was asked for."""


class Validators(NamedTuple):
    """The headers that tell versions apart. `size` and `encoding` are None if unknown."""

    size: int | None
    etag: str | None
    last_modified: str | None = None
    encoding: str | None = None

    def metadata(self) -> Metadata:
        assert self.size is not None
        return Metadata(self.size, False, _date(self.last_modified), self.etag)


def headers_of(answer: core.Answer) -> dict[str, str]:
    fields = (line.partition(":") for line in answer.head.split("\n") if line)
    return {name.lower(): value.strip() for name, _, value in fields}


def error_of(fault: core.Fault, answer: core.Answer, known: Validators | None) -> StoreError:
    """The error for an answer that the core would not count, as one of the `known` version."""
    match fault:
        case core.Fault.SENSELESS_RANGE:
            told = headers_of(answer).get("content-range", "")
            return Contradiction(f"the server sent the senseless range {told!r}")
        case core.Fault.NO_LENGTH:
            return Unsupported("the server tells no length, so a cut answer would pass for whole")
        case core.Fault.OTHER_RANGE:
            # S3's 416 does not tell the size.
            if known and (answer.size not in (None, known.size) or answer.end == 0):
                return Changed(f"the object no longer has {known.size} bytes")
            # MinIO tells no size when a range lies past the end.
            if known and answer.size is None and answer.status == _PAST_THE_END:
                return Changed(f"the object had {known.size} bytes, and now has fewer")
            return Contradiction("the server sent another range than the one asked for")
        case core.Fault.REPLACED:
            return Changed("the object was replaced while it was read")
        case core.Fault.OTHER_SIZE if known:
            sizes = f"{known.size} bytes, and then {answer.size}"
            if strong(known.etag):
                return Contradiction(f"the server said that one version has {sizes}")
            return Changed(f"the object had {sizes}")
        case core.Fault.OTHER_ENCODING:
            return Contradiction("the server compressed some of its answers, and not others")
        case core.Fault.TOO_LONG:
            return Contradiction("the server sent more bytes than its range holds")
        case core.Fault.TOO_SHORT:
            return Unreachable("the server's answer ended early")
    return StorageFailure("the object is longer than this request can take")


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
    return with_pause(Unreachable(cause), status, headers)


def with_pause(fault: Unreachable, status: int, headers: dict[str, str]) -> Unreachable:
    """The fault, with what its answer says about when to come back."""
    asked = headers.get("retry-after", "")
    reset = _RATE_LIMIT_RESET.search(headers.get("ratelimit", ""))
    if reset and not asked and status == HTTPStatus.TOO_MANY_REQUESTS:
        asked = reset[1]
    if asked and not fault.retry_after_seconds:
        fault = unreachable(fault.cause, asked)
    fault.overloaded = status in _OVERLOADED_STATUSES
    return fault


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
