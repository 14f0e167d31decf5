"""The readers of one object through OpenDAL."""

from __future__ import annotations

import gzip
import zlib
from asyncio import Future
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from gds_store.errors import (
    Changed,
    FormatError,
    NotFound,
    OutOfRange,
    StorageFailure,
    Unreachable,
    Unsupported,
)
from gds_store.memory import host
from gds_store.ranges import Int64s, Ranges, Span
from gds_store.services.contract import Metadata, Reader
from gds_store.services.hooks import by_requests
from gds_store.services.http.responses import Contradiction
from gds_store.services.identities import strong
from gds_store.services.metadata import Version
from gds_store.services.opendal.asynchronous import MOST_IN_FLIGHT, as_completed
from gds_store.transfer.clusters import cluster
from gds_store.transfer.plans import GAP_BYTES, Extent, Plan, Plans, Remote, Request

T = TypeVar("T")

# OpenDAL hands over each range whole, so it takes many short ones to fill a link within staging.
_PIECE_BYTES = 2 << 20
_RETRIES_IN_FLIGHT = 16
_MOST_PACKED_BYTES = 1 << 30
_HOW = "ranged requests through OpenDAL"
_REPLACED = "the object was replaced or deleted while it was read"


class Client(Protocol):
    """The part of a service that a reader needs."""

    @property
    def can(self) -> Any: ...
    @property
    def operator(self) -> Any: ...
    def call(self, work: Callable[[], T]) -> T: ...
    def stat_file(self, key: str) -> Metadata: ...


class ObjectReader(Reader):
    """A reader that pins the ETag where it can, and else looks again after each transfer."""

    def __init__(self, service: Client, key: str, metadata: Metadata) -> None:
        self.size = metadata.size
        self._service = service
        self._key = key
        self._metadata = metadata
        self._etag = self.version_tag() if service.can.read_with_if_match else None
        if not self.size:  # No read would ever put that to the test.
            self._receive(partial(self._ask, service.operator, Span(0, 0)), 0)

    def version_tag(self) -> str | None:
        return strong(self._metadata.etag)

    def version(self, keep: bool = False) -> Version:
        return Version.of(self._metadata)._replace(strong=self.version_tag() is not None)

    def locate(self, request: Request) -> Plans:
        yield by_requests(Remote(self.read), request, _HOW)

    def plans(self, request: Request) -> Plans:
        """OpenDAL's threads fetch the ranges, and each plan places those that have come."""
        groups = cluster(request.ranges, GAP_BYTES, _PIECE_BYTES).groups()
        if len(groups) < 2:
            yield from self.locate(request)
            return
        spans, tuning = list(map(_bounding_span, groups)), request.tuning
        fitting = max(1, tuning.staging_bytes // max(span.nbytes for span in spans))
        in_flight = min(fitting, tuning.threads or MOST_IN_FLIGHT)
        operator = self._service.call(lambda: self._service.operator.to_async_operator())
        answers = as_completed(
            lambda n: self._ask(operator, spans[n]), range(len(spans)), in_flight
        )
        with closing(answers):
            for batch in answers:
                arrived, failed = [], {}
                for number, answer in batch:
                    span, ranges = spans[number], Ranges.of(groups[number])
                    if answer.exception() or len(answer.result()) != span.nbytes:
                        failed[number] = answer
                    else:
                        place = Remote(partial(_copy_out, memoryview(answer.result()), span.offset))
                        arrived.append(Extent(place, ranges, _HOW))
                yield Plan(arrived, 1, 2 * _PIECE_BYTES)
                if failed:
                    again = Remote(partial(self._replay, {spans[n]: failed[n] for n in failed}))
                    ranges = Ranges.of([row for n in failed for row in groups[n]])
                    workers = min(in_flight, _RETRIES_IN_FLIGHT)
                    yield Plan([Extent(again, ranges, _HOW)], workers, _PIECE_BYTES)

    def _replay(self, failures: dict[Span, Future[bytes]], offset: int, out: memoryview) -> None:
        """Fail as the request did, where the layers see it. A retry then asks anew."""
        if failure := failures.pop(Span(offset, len(out)), None):
            self._receive(failure.result, len(out))
        self.read(offset, out)

    def read(self, offset: int, out: memoryview) -> None:
        span = Span(offset, len(out))
        data = self._receive(lambda: self._ask(self._service.operator, span), len(out))
        host.copy(out, memoryview(data))

    def _ask(self, operator: Any, span: Span) -> Any:
        # The last range is left open, so that an object shows if it is longer than it was said.
        size = None if span.offset + span.nbytes == self.size else span.nbytes
        return operator.read(self._key, offset=span.offset or None, size=size, if_match=self._etag)

    def _receive(self, answer: Callable[[], bytes], nbytes: int) -> bytes:
        try:
            data = self._service.call(answer)
        except (Changed, NotFound, OutOfRange):
            raise Changed(_REPLACED) from None
        except StorageFailure as failure:
            if not isinstance(failure, TimeoutError):
                self.verify()
            raise
        if len(data) != nbytes:
            self.verify()
            fault = Unreachable if len(data) < nbytes else Contradiction
            raise fault(f"the service sent {len(data)} bytes, where it had told of {nbytes}")
        return data

    def verify(self) -> None:
        if self._etag is None:
            with suppress(NotFound):
                if self._service.stat_file(self._key) == self._metadata:
                    return
            raise Changed(_REPLACED)


class GzipReader(Reader):
    """An object that is stored with Content-Encoding: gzip, unpacked as the clouds' SDKs do."""

    def __init__(self, service: Client, key: str, metadata: Metadata) -> None:
        if metadata.size > _MOST_PACKED_BYTES:
            raise Unsupported(
                "it is stored with Content-Encoding: gzip, and is too large to unpack in memory",
                fix="Store it as it is.",
            )
        self._etag = strong(metadata.etag)
        data = service.call(lambda: service.operator.read(key, if_match=self._etag))
        # Google has unpacked it already, unless its Cache-Control forbids that.
        if len(data) == metadata.size and data.startswith(b"\x1f\x8b"):
            try:
                data = gzip.decompress(data)
            except (OSError, EOFError, zlib.error) as error:
                raise FormatError(f"it is stored with gzip, and is damaged ({error})") from None
        self._data = memoryview(data)
        self.size = len(data)

    def version_tag(self) -> str | None:
        return self._etag

    def locate(self, request: Request) -> Plans:
        how = "downloaded whole through OpenDAL, as it is stored with gzip"
        yield by_requests(Remote(self.read), request, how)

    def read(self, offset: int, out: memoryview) -> None:
        _copy_out(self._data, 0, offset, out)


def _copy_out(data: memoryview, start: int, offset: int, out: memoryview) -> None:
    host.copy(out, data[offset - start : offset - start + len(out)])


def _bounding_span(parts: Int64s) -> Span:
    start = int(parts[:, 1].min())
    return Span(start, int((parts[:, 1] + parts[:, 2]).max()) - start)
