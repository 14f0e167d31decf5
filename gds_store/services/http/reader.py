"""Reads one version of the object behind a URL."""

from __future__ import annotations

from contextlib import closing, suppress
from functools import partial

import numpy as np

from gds_store.errors import Changed, NotFound
from gds_store.memory.copies import spread
from gds_store.memory.host import Bytes
from gds_store.memory.regions import HostRegion, Region
from gds_store.ranges import NOTHING, Ranges, Span
from gds_store.runtime.workers import and_finally
from gds_store.services.contract import Metadata
from gds_store.services.hooks import by_requests
from gds_store.services.http.body import Body, Waiting
from gds_store.services.http.job import Job
from gds_store.services.http.resource import Resource
from gds_store.services.http.responses import Contradiction, Validators
from gds_store.services.http.streams import Downloaded, Streamed, UrlReader
from gds_store.transfer.clusters import Clusters, cluster, divide, request_bytes
from gds_store.transfer.plans import GAP_BYTES, Batch, Extent, Plan, Plans, Remote, Request, Tuning

# As much as the first request of a long read takes, so that a shorter object is one request.
FIRST_BYTES = 2 << 20
# A cache opens an object for its version alone, so this is what comes with the headers anyway.
OPENING_BYTES = 4 << 10
_SPREAD_FROM_REQUESTS = 8


def open_reader(resource: Resource, offset: int = 0, size: int | None = OPENING_BYTES) -> UrlReader:
    """Open an object by one GET, which tells its size and version, and brings some bytes.

    `offset` and `size` say which. A presigned URL refuses HEAD, so even for none it is a GET.
    """
    # With one byte more, an object that ends there shows that it does.
    nbytes = 1 if size == 0 else min(FIRST_BYTES, FIRST_BYTES if size is None else size + 1)
    first = Body(resource, offset, nbytes)
    try:
        if reader := _reader_from_first(resource, first, Span(offset, nbytes)):
            return reader
    except BaseException:
        first.close()
        raise
    first.close()
    if offset and not first.end:  # It lies past the end, which is for the store to say.
        return open_reader(resource, 0, 0)
    with Body(resource) as whole:
        if whole.end is None:
            return Downloaded(whole)
        if whole.position or whole.end != whole.seen.size:
            raise Contradiction("the server sent a part, when it was asked for the whole")
    if first.ranged and first.end:
        return HttpReader(resource, whole.seen, headers=whole.headers)
    return Streamed(resource, whole, is_open=False)


def _reader_from_first(resource: Resource, first: Body, asked: Span) -> UrlReader | None:
    """A reader, unless the size that was told may be just that of what was asked for."""
    size, end = first.seen.size, first.end
    if end is None:
        return None if asked.offset else Downloaded.unless_as_long(first, asked.nbytes)
    if not end or size is None:
        return None
    if not first.ranged:
        is_whole = size > asked.nbytes or (size < asked.nbytes and not asked.offset)
        return Streamed(resource, first, is_open=True) if is_whole else None
    if not first.position <= asked.offset < end:
        raise Contradiction("the server sent another range than the one asked for")
    if size == end == asked.offset + asked.nbytes:
        return None
    if end - first.position > asked.nbytes:
        first.close()
        return HttpReader(resource, first.seen, headers=first.headers)
    return HttpReader(resource, first.seen, headers=first.headers, first=first)


def stat(resource: Resource) -> Metadata:
    with closing(open_reader(resource, 0, 0)) as reader:
        return reader.seen.metadata()


class HttpReader(UrlReader):
    """A reader whose ranges the remote engine fetches. Every answer must be of its version.

    If the version has no ETag and did not come with `headers`, the first answer fixes the ETag.
    """

    _learns = False

    def __init__(
        self,
        resource: Resource,
        version: Validators,
        *,
        headers: dict[str, str] | None = None,
        first: Body | None = None,
    ) -> None:
        super().__init__(version, headers or {})
        self._resource = resource
        self._pinned = [version] if version.etag or headers is not None else []
        # The first answer, until a thread takes its bytes. Then they are the head.
        self._coming = Waiting(first)
        self._head_span = Span(first.position, (first.end or 0) - first.position) if first else None
        self._head: Bytes | None = None

    def locate(self, request: Request) -> Plans:
        tuning, ranges = request.tuning, request.ranges
        place = Batch(partial(self._move, tuning))
        # The workers tell a cache that it may run several such plans side by side.
        workers = by_requests(Remote(self.read), request, "").workers
        piece_bytes = tuning.request_bytes or request_bytes(ranges.nbytes)
        yield Plan([Extent(place, ranges, "ranged requests")], workers, piece_bytes)

    def read(self, offset: int, out: memoryview) -> None:
        plan = Plan([], 1, request_bytes(len(out)))
        self._move(Tuning(), Ranges.one(offset, len(out)), plan, HostRegion([out]))

    def take_if_first(self, span: Span) -> Bytes | None:
        """The bytes, if they are what the first answer brings. The reader does not keep them."""
        known = self._head_span
        if not known or known.offset != span.offset or known.nbytes < span.nbytes:
            return None
        head, self._head = self._wait_for_head(), None
        return None if head is None else head[: span.nbytes]

    def close(self) -> None:
        self._head = None
        if first := self._coming.take():
            first.close()

    def _move(self, tuning: Tuning, ranges: Ranges, plan: Plan, region: Region) -> int:
        """The mover of its `Batch`. A `Job` fetches what the opening GET does not bring."""
        at_hand, rest = NOTHING, ranges
        if (span := self._head_span) and (self._head is not None or self._coming):
            at_hand, rest = divide(ranges, span)
        clusters = cluster(rest, GAP_BYTES, plan.piece_bytes)

        def move() -> None:
            self._fetch(clusters, region, tuning)
            if not at_hand.nbytes:
                return
            if span and (head := self._wait_for_head()) is not None:
                parts = at_hand.parts - np.array([0, span.offset, 0])
                spread([head], parts, region, tuning.staging_bytes)
            else:
                again = cluster(at_hand, GAP_BYTES, plan.piece_bytes)
                self._fetch(again, region, tuning)

        plan.call(nbytes := clusters.nbytes + at_hand.nbytes, move)
        return nbytes

    def _fetch(self, clusters: Clusters, region: Region, tuning: Tuning) -> None:
        if not clusters.nbytes:
            return
        resource, version = self._resource, self._required_version()
        spreads = len(clusters.bounds) > _SPREAD_FROM_REQUESTS
        job = Job(resource.limits, tuning.threads, spreads=spreads, was_up=not self._learns)

        def run() -> None:
            parts, bounds, _ = clusters
            job.fetch(
                resource, version, region, tuning.staging_bytes, parts, bounds, learns=self._learns
            )
            job.finish()

        and_finally(run, job.close)

    def _wait_for_head(self) -> Bytes | None:
        """The opening GET's bytes. None if it broke, or another thread or process waits for it."""
        if first := self._coming.take():
            with first, suppress(ConnectionError, TimeoutError):
                self._head = first.next_piece()
        return self._head

    def _required_version(self) -> Validators:
        """The version that every answer must have. If none is known yet, the server is asked."""
        if not self._pinned:
            try:
                with closing(open_reader(self._resource, 0, 0)) as found:
                    if found.size != self.size:
                        raise Changed(f"the object had {self.size} bytes, and then {found.size}")
                    self._pinned.append(found.seen)
            except NotFound:
                raise Changed("the object was deleted while it was read") from None
        return self._pinned[0]


class PresumedReader(HttpReader):
    """A reader of an unopened object, for one transfer whose requests all start at once.

    `size` is only what that needs. The first answer fixes the version. No byte of an object that
    is shorter is written.
    """

    _learns = True

    def __init__(self, resource: Resource, least_bytes: int) -> None:
        super().__init__(resource, Validators(least_bytes, None), headers={})
