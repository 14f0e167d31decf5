"""Readers for servers that ignore ranges or tell no size, and what all readers of a URL share."""

from __future__ import annotations

import os
import tempfile

from gds_store import core
from gds_store.errors import Changed, NotFound, StorageFailure
from gds_store.memory.host import Bytes
from gds_store.ranges import Span
from gds_store.services.contract import Reader
from gds_store.services.hooks import by_requests
from gds_store.services.http import responses
from gds_store.services.http.body import Body, Waiting
from gds_store.services.http.resource import Resource
from gds_store.services.http.responses import Contradiction, Validators
from gds_store.services.identities import strong
from gds_store.services.metadata import Version
from gds_store.transfer.plans import Plans, Remote, Request


class UrlReader(Reader):
    """The base of all readers by HTTP.

    Attributes:
        headers: Those of the answer that told the version, with names in lower case.
    """

    def __init__(self, seen: Validators, headers: dict[str, str]) -> None:
        assert seen.size is not None
        self.size, self.seen, self.headers = seen.size, seen, headers

    def version_tag(self) -> str | None:
        return strong(self.seen.etag)

    def version(self, keep: bool = False) -> Version:
        tag = self.seen.etag or self.seen.last_modified
        return Version(self.size, tag, strong=self.version_tag() is not None)

    def take_if_first(self, span: Span) -> Bytes | None:
        return None


class Streamed(UrlReader):
    """A reader of one long body, which stays open between reads, as the next wants its rest."""

    def __init__(self, resource: Resource, first: Body, *, is_open: bool) -> None:
        super().__init__(first.seen, first.headers)
        self._resource = resource
        self._unfinished = Waiting(first if is_open else None)

    def locate(self, request: Request) -> Plans:
        how = "one stream, as the server ignores ranges"
        yield by_requests(Remote(self.read), request, how)._replace(workers=1)

    def read(self, offset: int, out: memoryview) -> None:
        body = self._body_before(offset)
        try:
            body.read(offset, out)
        except BaseException:
            body.close()
            raise
        body.close() if body.position == self.size else self._unfinished.put(body)

    def close(self) -> None:
        if body := self._unfinished.take():
            body.close()

    def _body_before(self, offset: int) -> Body:
        if body := self._unfinished.take():
            if body.position <= offset:
                return body
            body.close()
        try:
            body = Body(self._resource)
        except NotFound:
            raise Changed("the object was deleted while it was read") from None
        fault = body.answer.compare(self.seen)
        if fault is core.Fault.NONE and not body.position and body.end in (None, self.size):
            body.end = self.size
            return body
        body.close()
        if fault is core.Fault.NONE:
            raise Contradiction("the server sent a part, when it was asked for the whole")
        raise responses.error_of(fault, body.answer, self.seen)


class Downloaded(UrlReader):
    """An object whose size shows only at its end. It waits in a temporary file."""

    def __init__(self, body: Body) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            while (piece := body.next_piece()) is not None:
                self._file.write(piece.data)
            self._file.flush()
        except BaseException:
            self.close()
            raise
        super().__init__(body.seen._replace(size=body.position), body.headers)

    @staticmethod
    def unless_as_long(body: Body, asked_bytes: int) -> Downloaded | None:
        """None if it may be just the range that was asked for."""
        with body:
            reader = Downloaded(body)
        if reader.size != asked_bytes:
            return reader
        reader.close()
        return None

    def locate(self, request: Request) -> Plans:
        how = "downloaded whole, as the server tells no size"
        yield by_requests(Remote(self.read), request, how)

    def read(self, offset: int, out: memoryview) -> None:
        if os.preadv(self._file.fileno(), [out], offset) < len(out):
            raise StorageFailure("the temporary copy of the object cannot be read")

    def close(self) -> None:
        self._file.close()
