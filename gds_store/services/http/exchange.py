"""Requests whose answer is wanted whole: a short object, or the reply to a HEAD or a PUT."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from gds_store import core
from gds_store.errors import NotFound, StoreError
from gds_store.memory.host import Bytes
from gds_store.memory.regions import HostRegion, Region
from gds_store.runtime.workers import and_finally
from gds_store.services.hooks import MISSING
from gds_store.services.http.job import Job, Request
from gds_store.services.http.resource import Resource, Response, Target

# Twice what can be in flight. With more, their signatures would grow old while they wait.
MOST_QUEUED = 512
_SPREAD_FROM_REQUESTS = 8


class Send(Request):
    """A request of any method, with a body from the host or a GPU.

    Attributes:
        answer: The server's, once it has been accepted.
    """

    def __init__(
        self, resource: Resource, method: str, body: Region, staging_bytes: int = 0
    ) -> None:
        super().__init__(resource)
        self.method = method
        self.answer: Response | None = None
        self._body, self._staging_bytes = body, staging_bytes

    def start(self, job: core.Job, target: core.Target) -> int:
        ring = self._body.gpu.ring if self._body.gpu else None
        views: list[Any] = self._body.views
        return job.send(target, self.method, views, ring, self._staging_bytes)

    def hear(self, report: core.Report, target: Target) -> None:
        self.accept(response := self.response(report, target))
        self.answer, self._body = response, HostRegion([])

    def accept(self, response: Response) -> None:
        self.resource.accept(response)


class _Unfollowed(Send):
    def expects(self, report: core.Report) -> bool:
        return report.answer is not None and report.answer.status // 100 == 3


def request(
    resource: Resource, method: str = "HEAD", body: bytes = b"", *, redirects: bool = True
) -> Response:
    """One small request. Without `redirects`, a 3xx is returned and does not count as a refusal."""
    send = (Send if redirects else _Unfollowed)(resource, method, HostRegion([memoryview(body)]))
    job = Job(resource.limits)

    def run() -> None:
        job.add(send)
        job.finish()

    and_finally(run, job.close)
    assert send.answer is not None
    return send.answer


class _Short(Request):
    """A plain GET, which leaves no doubt about the size. It is dropped if the object is long."""

    def __init__(self, resource: Resource, most_bytes: int) -> None:
        super().__init__(resource)
        self.data: Bytes | None = None
        self._most_bytes = most_bytes

    def start(self, job: core.Job, target: core.Target) -> int:
        return job.collect(target, 0, 0, self._most_bytes, False)

    def hear(self, report: core.Report, target: Target) -> None:
        self.resource.accept(response := self.response(report, target))
        if not (answer := report.answer) or answer.first or answer.end != answer.size:
            return
        # SeaweedFS answers a plain GET of a directory with no bytes, and an empty ETag.
        if answer.size or response.headers.get("etag") != '""':
            self.data = report.take_bytes()

    def give_up(self, error: Exception) -> None:
        if isinstance(error, ConnectionError | TimeoutError):  # The others would fare no better.
            raise error
        if isinstance(error, NotFound):
            self.data = MISSING


def read_short(
    resources: Iterable[Resource], most_bytes: int, most_in_flight: int | None
) -> list[Bytes | None]:
    """Whole objects, all at once. None for one that is long or fails: its own read will say how.

    One that does not exist is `MISSING`.
    """
    requests = [_Short(resource, most_bytes) for resource in resources]
    if not requests:
        return []
    spreads = len(requests) >= _SPREAD_FROM_REQUESTS
    job = Job(requests[0].resource.limits, most_in_flight, spreads=spreads)

    def run() -> None:
        for count, short in enumerate(requests):
            if count % (MOST_QUEUED // 4) == 0:
                job.finish(MOST_QUEUED)
            job.add(short)
        job.finish()

    with suppress(StoreError, OSError):
        and_finally(run, job.close)
    return [short.data for short in requests]
