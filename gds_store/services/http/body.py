"""The answer to a GET of an object of which nothing is known yet, taken in order."""

from __future__ import annotations

from collections import deque

from gds_store import core
from gds_store.errors import Unreachable
from gds_store.memory import host
from gds_store.runtime.process import per_process
from gds_store.services.http import curl
from gds_store.services.http.job import Job, Request
from gds_store.services.http.resource import Resource, Target
from gds_store.services.http.responses import Contradiction, Validators

_ENDED_EARLY = "the server's answer ended early"


class _Stream(Request):
    def __init__(self, resource: Resource, offset: int, nbytes: int) -> None:
        super().__init__(resource)
        self.answer: core.Answer | None = None
        self.headers: dict[str, str] = {}
        self.pieces: deque[host.Bytes] = deque()
        self.ending: tuple[core.Report, Target] | None = None
        self._offset, self._nbytes = offset, nbytes

    def start(self, job: core.Job, target: core.Target) -> int:
        return job.collect(target, self._offset, self._nbytes, self._nbytes, True)

    def expects(self, report: core.Report) -> bool:
        # Servers differ in what they make of a range of an empty object.
        no_range = report.fault in (core.Fault.OTHER_RANGE, core.Fault.SENSELESS_RANGE)
        return self.answer is not None or (no_range and self._nbytes > 0)

    def hear(self, report: core.Report, target: Target) -> None:
        if self.answer is None:
            response = self.response(report, target)
            if report.fault is core.Fault.NONE:
                self.resource.accept(response)
            self.answer, self.headers = report.answer, response.headers
        if (piece := report.take_bytes()) is not None and len(piece):
            self.pieces.append(piece)
        if report.ended:
            self.ending = report, target


class Body:
    """A response's body. It exists once the headers are in, and keeps coming in the background.

    A body that is no longer than what was asked for comes as one piece.

    Attributes:
        position: Where in the object the next byte lies.
        end: Where the body ends, if that is known; 0 if the server had no such range.
        ranged: The server spoke of a range.
    """

    def __init__(self, resource: Resource, offset: int = 0, nbytes: int = 0) -> None:
        """Without `nbytes` it asks for the whole object."""
        self._job = Job(resource.limits)
        self.close = self._job.close
        self._stream = _Stream(resource, offset, nbytes)
        try:
            self._job.add(self._stream)
            while (answer := self._stream.answer) is None:
                self._job.step()
        except BaseException:
            self.close()
            raise
        self.answer, self.headers = answer, self._stream.headers
        self.position, self.end, self.ranged = answer.first, answer.end, answer.ranged
        if answer.ranged and answer.end is None:
            self.end = 0
        tags = self.headers.get("etag"), self.headers.get("last-modified")
        self.seen = Validators(answer.size, *tags, answer.encoding)

    def next_piece(self) -> host.Bytes | None:
        """None at the body's true end."""
        stream = self._stream
        while not stream.pieces and stream.ending is None:
            self._job.step()
        if stream.pieces:
            self.position += len(stream.pieces[0])
            return stream.pieces.popleft()
        assert stream.ending is not None
        report, target = stream.ending
        if report.fault is core.Fault.CURL:
            raise curl.translate(target, report.code, report.words)
        if report.fault is core.Fault.TOO_LONG:
            raise stream.explain(report)
        if report.fault is not core.Fault.NONE:  # It may be that of a second request for the rest.
            raise Unreachable(_ENDED_EARLY)
        return None

    def read(self, offset: int, out: memoryview) -> None:
        """Skip to the offset, and fill `out`."""
        while out:
            at, piece = self.position, self.next_piece()
            if piece is None:
                raise Unreachable(_ENDED_EARLY)
            wanted = piece[offset - at :][: len(out)]
            host.copy(out[: len(wanted)], wanted.data)
            offset, out = offset + len(wanted), out[len(wanted) :]
            if self.position > offset:
                self._stream.pieces.appendleft(piece[offset - at :])
                self.position = offset
        # Only its end shows that a body in chunks was no longer.
        if self.position == self.end and self.next_piece() is not None:
            raise Contradiction("the server sent more bytes than the object had")

    def __enter__(self) -> Body:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Waiting:
    """A body that no thread is reading. One thread can take it, and a forked child cannot."""

    def __init__(self, body: Body | None) -> None:
        self._held = per_process(dict[None, Body])
        if body:
            self.put(body)

    def __bool__(self) -> bool:
        return bool(self._held())

    def take(self) -> Body | None:
        return self._held().pop(None, None)

    def put(self, body: Body) -> None:
        """It is closed if there is one already."""
        if self._held().setdefault(None, body) is not body:
            body.close()
