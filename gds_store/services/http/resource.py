"""The resource: a service's description of one object, for the remote engine."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from gds_store.services.http.responses import refusal


class Limits(NamedTuple):
    """The most attempts at a request, and how long it may make no progress."""

    attempts: int = 1
    timeout_seconds: float | None = None


class Keys(NamedTuple):
    """The credentials that sign a request, by Signature Version 4."""

    access_key: str
    secret_key: str
    token: str | None
    region: str
    service: str = "s3"
    token_header: str = "x-amz-security-token"

    def __repr__(self) -> str:
        return f"Keys(region={self.region!r}, service={self.service!r})"


class Target(NamedTuple):
    """The URL and headers to send a request with now.

    Attributes:
        url: It is sent and signed as it is spelled.
        headers: The engine adds User-Agent and Accept-Encoding if they are missing, and Range.
        keys: To sign the URL and the headers with.
        good_for_seconds: After that the resource is asked again, also amid a transfer.
        authorities: A file or folder of those to trust; True for Python's; False for no check.
        proxy: None for the environment's, and "" for none.
    """

    url: str
    headers: Mapping[str, str] = MappingProxyType({})
    keys: Keys | None = None
    good_for_seconds: float = math.inf
    authorities: str | bool = True
    proxy: str | None = None

    def __repr__(self) -> str:
        return "Target(...)"  # Any part may be a secret.


class Response(NamedTuple):
    """A server's answer.

    Attributes:
        headers: Their names are in lower case.
        body: Its first 64 KiB, unless it is an object's.
        target: What the resource gave for the request.
        turn: How often `Resource.refused` has had this request sent again.
    """

    status: int
    headers: dict[str, str]
    body: bytes
    target: Target
    turn: int


class Resource:
    """One object at a server. Threads call it at once, and other requests go on meanwhile."""

    limits = Limits()

    def target(self) -> Target:
        """Called for each transfer, and each time that a request is sent again."""
        raise NotImplementedError

    def refused(self, response: Response) -> None:
        """For an answer that is no success. Return to have the request sent again at once.

        A `ConnectionError` or `TimeoutError` that this raises is retried within the limits. Many
        requests may be refused for one cause, each with the target that it had.
        """
        raise refusal(response.status, response.headers)

    def accept(self, response: Response) -> None:
        """Sees the first answer to a read, or the answer to a write, and may raise."""
