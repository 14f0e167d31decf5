"""The requests of one transfer. The core carries them, and this decides about those that fail."""

from __future__ import annotations

import heapq
import itertools
import time
from typing import Any

from gds_store import core, system
from gds_store.errors import Changed, NotFound, StorageFailure, StoreError, Unreachable
from gds_store.memory.regions import Region
from gds_store.ranges import Int64s
from gds_store.runtime.workers import check_cancelled
from gds_store.services import retry
from gds_store.services.http import curl, responses
from gds_store.services.http.resource import Limits, Resource, Response, Target
from gds_store.services.http.responses import Validators

_MOST_TURNS = 10
# A request that got this far before it broke has all its attempts anew.
_PROGRESS_BYTES = 256 << 10
# Ctrl-C is noticed after this, which leaves time to close hundreds of connections within 50 ms.
_LONGEST_WAIT_SECONDS = 0.02


class Request:
    """One HTTP request, through all its attempts. Subclasses say what becomes of its answers."""

    method = "GET"
    known: Validators | None = None

    def __init__(self, resource: Resource) -> None:
        self.resource = resource
        self.failures = self.turns = 0

    def start(self, job: core.Job, target: core.Target) -> int:
        """Hand it to the core, and return its number there."""
        raise NotImplementedError

    def expects(self, report: core.Report) -> bool:
        """Whether this failure is for `hear`, and is not to be raised or retried."""
        return False

    def hear(self, report: core.Report, target: Target) -> None:
        """Take news, or a success. It may raise a fault that passes, to be started again."""

    def explain(self, report: core.Report) -> StoreError:
        """The error for an answer that the core refused."""
        assert report.answer is not None
        return responses.error_of(report.fault, report.answer, self.known)

    def give_up(self, error: Exception) -> None:
        raise error

    def response(self, report: core.Report, target: Target) -> Response:
        answer = report.answer
        assert answer is not None
        headers = responses.headers_of(answer)
        return Response(answer.status, headers, answer.body, target, self.turns)


class _Range(Request):
    """A request that `Job.fetch` made in the core. It gets this object only once it has failed."""

    def __init__(self, resource: Resource, version: Validators) -> None:
        super().__init__(resource)
        self.known = version

    def give_up(self, error: Exception) -> None:
        if isinstance(error, NotFound):
            raise Changed("the object was deleted while it was read") from None
        raise error


class Job:
    """The requests of one transfer, which the core carries in the background.

    One thread at a time drives it. Close it before the memory of its requests is given up.

    Args:
        most_in_flight: A bound below the level that the process has found for the server.
        spreads: It has enough requests to gain by a look-up of the server's addresses.
        was_up: The server has answered before. If it takes no connection now, it is given the time
            to restart.
    """

    def __init__(
        self,
        limits: Limits,
        most_in_flight: int | None = None,
        *,
        spreads: bool = False,
        was_up: bool = False,
    ) -> None:
        timeout_seconds = limits.timeout_seconds or 0
        self.core = core.Job(curl.library(), system.cores(), most_in_flight or 0, timeout_seconds)
        self.close = self.core.close
        self._attempts, self._spreads, self._was_up = limits.attempts, spreads, was_up
        self._environment = curl.environment()
        self._numbers = itertools.count()
        self._targets: dict[int, Target] = {}
        self._requests: dict[int, Request] = {}
        self._fetching: tuple[Resource, Validators] | None = None
        # When, in which order, which request, and its number if the core holds it.
        self._pausing: list[tuple[float, int, Request, int | None]] = []

    @property
    def unfinished(self) -> int:
        return self.core.unfinished + sum(held is None for *_, held in self._pausing)

    def add(self, request: Request) -> None:
        self._requests[request.start(self.core, self._target(request))] = request

    def fetch(
        self,
        resource: Resource,
        version: Validators,
        region: Region,
        staging_bytes: int,
        parts: Int64s,
        bounds: list[int],
        *,
        learns: bool,
    ) -> None:
        """Once for a job: a request for the parts between each two of the bounds."""
        self._fetching = resource, version
        ring = region.gpu.ring if region.gpu else None
        views: list[Any] = region.views
        target = self._target(Request(resource))
        self.core.fetch(target, version, learns, views, ring, staging_bytes, parts, bounds)

    def finish(self, most_unfinished: int = 0) -> None:
        while self.unfinished > most_unfinished:
            self.step(most_unfinished)

    def step(self, most_unfinished: int = 0, *, waits: bool = True) -> None:
        """Wait until so few requests are left or there is other news, and deal with that."""
        check_cancelled()
        seconds = _LONGEST_WAIT_SECONDS if waits else 0
        if self._pausing:
            seconds = min(seconds, self._pausing[0][0] - time.monotonic())
        most_running = most_unfinished - len(self._pausing)
        for report in self.core.wait(seconds, most_running if most_running >= 0 else None):
            self._deal_with(report)
        while self._pausing and self._pausing[0][0] <= time.monotonic():
            _, _, request, held = heapq.heappop(self._pausing)
            self._send_again(request, held)

    def _target(self, request: Request) -> core.Target:
        number = next(self._numbers)
        target = self._targets[number] = request.resource.target()
        return curl.prepare(target, request.method, number, self._environment, self._spreads)

    def _deal_with(self, report: core.Report) -> None:
        number, target = report.request, self._targets[report.target]
        self._was_up = self._was_up or report.answer is not None
        if (request := self._requests.get(number)) is None:
            assert self._fetching
            request = self._requests[number] = _Range(*self._fetching)
        elif report.ended and not self._fetching:
            del self._targets[report.target]
        # The core holds a failed request until `repeat` gives it a new target, or None to drop it.
        held = None if report.fault is core.Fault.NONE else number
        if held is not None and request.expects(report):
            self.core.repeat(held, None)
            held = None
        if held is None and report.ended:
            del self._requests[number]
        try:
            if held is None:
                return request.hear(report, target)
            if report.fault is not core.Fault.EXPIRED:
                self._judge(request, report, target)
        except OSError as error:
            return self._pause_or_give_up(request, held, report, error)
        except StoreError as error:
            return self._give_up(request, held, error)
        return self._send_again(request, held)

    def _judge(self, request: Request, report: core.Report, target: Target) -> None:
        """Raises the failure's error, unless the resource has another target for the request."""
        if report.fault is core.Fault.CURL:
            raise curl.translate(target, report.code, report.words, was_up=self._was_up)
        if report.fault is not core.Fault.STATUS:
            raise request.explain(report)
        request.resource.refused(request.response(report, target))
        request.turns += 1
        if request.turns > _MOST_TURNS:
            raise StorageFailure("the server redirects too often")

    def _pause_or_give_up(
        self, request: Request, held: int | None, report: core.Report, error: OSError
    ) -> None:
        request.failures = 1 if report.progress >= _PROGRESS_BYTES else request.failures + 1
        if report.fault is core.Fault.STATUS and isinstance(error, Unreachable):
            answer = report.answer
            assert answer is not None
            error = responses.with_pause(error, answer.status, responses.headers_of(answer))
        seconds = retry.pause_after(error, request.failures, self._attempts)
        if seconds is None or not report.ended:
            if report.ended and self._attempts > 1 and isinstance(error, StorageFailure):
                error.retried = True
            return self._give_up(request, held, error)
        request.turns = 0
        due = time.monotonic() + seconds
        return heapq.heappush(self._pausing, (due, next(self._numbers), request, held))

    def _give_up(self, request: Request, held: int | None, error: Exception) -> None:
        request.give_up(error)
        if held is not None:
            self.core.repeat(held, None)
            del self._requests[held]

    def _send_again(self, request: Request, held: int | None) -> None:
        if held is None:
            self.add(request)
        else:
            self.core.repeat(held, self._target(request))
