"""Ranges of an object by the remote engine, at a URL that the service's own client signs.

Such clients hand over each range as new `bytes`, and check no more than its length. The engine
receives straight into place without the GIL, and checks every answer.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TypeAlias

from gds_store.errors import Changed, NotFound, StoreError, Unsupported
from gds_store.services.contract import Metadata, Reader
from gds_store.services.http.reader import HttpReader, open_reader
from gds_store.services.http.resource import Limits, Resource, Response, Target
from gds_store.services.http.responses import Contradiction
from gds_store.services.metadata import Version
from gds_store.transfer.plans import Plans, Request

VALID_SECONDS = 3600
# A URL ends with the temporary credentials that signed it, which are renewed 10 minutes ahead.
_USED_SECONDS = 300
_EXPIRED_STATUSES = (400, 401, 403)
_REPLACED = "the object was replaced or deleted while it was read"

# Raises a `StoreError` that says why, if there is no URL to be had.
Sign: TypeAlias = Callable[[], Target]


class _SignedUrl(Resource):
    def __init__(self, sign: Sign, limits: Limits) -> None:
        self.limits = limits
        self._sign = sign
        self._signed: tuple[Target, float] | None = None
        self._has_worked = False

    def target(self) -> Target:
        signed = self._signed
        if not signed or time.monotonic() > signed[1]:
            target = self._sign()._replace(good_for_seconds=_USED_SECONDS / 2)
            signed = self._signed = target, time.monotonic() + _USED_SECONDS / 2
        return signed[0]

    def accept(self, response: Response) -> None:
        self._has_worked = True

    def refused(self, response: Response) -> None:
        if response.status not in _EXPIRED_STATUSES or response.turn or not self._has_worked:
            super().refused(response)
        if (signed := self._signed) and signed[0] is response.target:
            self._signed = None


class SignedReader(Reader):
    """A reader of one version, at a signed URL.

    The first transfer decides whether the engine or the client reads, and each one says which.

    Args:
        own: The client's reader of the version that has this `metadata`.
        stat: Asks the client which version is current.
    """

    def __init__(
        self,
        own: Reader,
        metadata: Metadata,
        stat: Callable[[], Metadata],
        sign: Sign,
        limits: Limits,
    ) -> None:
        self.size = own.size
        self._own, self._metadata, self._stat = own, metadata, stat
        self._url = _SignedUrl(sign, limits)
        # The engine's reader, or why there is none. Of threads that race, the first one counts.
        self._choices: list[Reader | str] = []

    def version_tag(self) -> str | None:
        return self._own.version_tag()

    def version(self, keep: bool = False) -> Version:
        return self._own.version(keep)

    def locate(self, request: Request) -> Plans:
        reader, how = self._choose(0, 0)
        return _remarked(reader.locate(request), how)

    def plans(self, request: Request) -> Plans:
        for _, offset, nbytes in request.ranges.parts[:1].tolist():
            reader, how = self._choose(offset, nbytes)
            yield from _remarked(reader.plans(request), how)

    def read(self, offset: int, out: memoryview) -> None:
        self._choose(offset, len(out))[0].read(offset, out)

    def verify(self) -> None:
        if self._choices and isinstance(self._choices[0], str):
            self._own.verify()

    def close(self) -> None:
        for reader in (*self._choices, self._own):
            if isinstance(reader, Reader):
                reader.close()

    def _choose(self, offset: int, nbytes: int) -> tuple[Reader, str]:
        if not self._choices:
            self._choices.append(self._open(offset, nbytes))
        choice = self._choices[0]
        if isinstance(choice, str):
            return self._own, f", as libcurl has no URL that works ({choice})"
        return choice, " by libcurl"

    def _open(self, offset: int, nbytes: int) -> Reader | str:
        try:
            with ExitStack() as undo:
                reader = undo.enter_context(closing(open_reader(self._url, offset, nbytes)))
                if not isinstance(reader, HttpReader) or not reader.version_tag():
                    raise Unsupported("its answers have no ranges, or no ETag")
                self._require_same(reader)
                undo.pop_all()
                return reader
        except (Changed, Contradiction, ConnectionError, TimeoutError):
            raise
        except StoreError as error:
            return error.cause

    def _require_same(self, reader: HttpReader) -> None:
        # Google has another ETag for a signed URL. A second look shows whether the version held.
        if (reader.seen.etag or "").strip('"') != (self._metadata.etag or "").strip('"'):
            try:
                if self._stat() != self._metadata:
                    raise Changed(_REPLACED)
            except NotFound:
                raise Changed(_REPLACED) from None
        if reader.size != self.size:
            sizes = f"{self.size} bytes, and then {reader.size}"
            raise Contradiction(f"the server said that one version has {sizes}")


def _remarked(plans: Plans, remark: str) -> Plans:
    with closing(plans):
        for plan in plans:
            extents = [extent._replace(how=extent.how + remark) for extent in plan.extents]
            yield plan._replace(extents=extents)
