"""Uploads by the remote engine: in one PUT, or in parts that are in flight together."""

from __future__ import annotations

import base64
from abc import abstractmethod
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakSet

from gds_store import core, system
from gds_store.errors import StorageFailure, Unreachable, Unsupported
from gds_store.memory import host
from gds_store.memory.copies import copy_parts
from gds_store.memory.regions import DeviceRegion, HostRegion, Region
from gds_store.ranges import Ranges
from gds_store.runtime.process import Process, per_process
from gds_store.runtime.workers import and_finally
from gds_store.services.contract import Writer
from gds_store.services.http.exchange import MOST_QUEUED, Send
from gds_store.services.http.job import Job
from gds_store.services.http.resource import Resource, Response
from gds_store.transfer.plans import Batch, Extent, Plan, Tuning

PART_BYTES = 8 << 20
MOST_PARTS = 10_000
# Where the size is not known at the start. Some servers want all parts of one size, so they grow
# only once half of the numbers are spent, after 78 GiB. Doubling then reaches 5 TiB.
_UNSIZED_PART_BYTES, _EVEN_PARTS, _PARTS_TO_DOUBLE = 16 << 20, 5000, 600
_MOST_PART_BYTES = 5 << 30
# A part takes a connection some 200 ms, so a fast link needs a GiB of them in flight.
_BACKLOG_STAGINGS, _SPARE_SHARE = 8, 16

_open_writers = per_process(WeakSet[object])


class Part(NamedTuple):
    """A part that the server has. Numbers begin at 1, and the checksum is in base64."""

    number: int
    nbytes: int
    crc32c: str
    etag: str


def part_bytes(number: int, object_bytes: int | None) -> int:
    if object_bytes is not None:
        return max(PART_BYTES, -(-object_bytes // (MOST_PARTS << 20)) << 20)
    doublings = max(0, -(-(number - _EVEN_PARTS) // _PARTS_TO_DOUBLE))
    return min(_UNSIZED_PART_BYTES << doublings, _MOST_PART_BYTES)


class _Put(Send):
    def __init__(self, resource: Resource, body: Region, tuning: Tuning, needs_etag: bool) -> None:
        super().__init__(resource, "PUT", body, tuning.staging_bytes)
        self._needs_etag = needs_etag

    def accept(self, response: Response) -> None:
        super().accept(response)
        if self._needs_etag and not response.headers.get("etag"):
            raise Unreachable(f"the server answered {response.status} to an upload, with no ETag")


class MultipartWriter(Writer):
    """A writer that cuts, checksums and sends parts. A service's subclass adds its protocol.

    A long write is sent from the caller's memory, and waits for its parts. Other writes are copied,
    and their parts stay in flight. Those copies of all the process's writers take at most eight
    times `staging_bytes`, and a sixteenth of the spare memory, but each may have two parts.
    """

    note = "uploaded"
    needs_etag = True
    # The answer to the one PUT of a short object, once that is committed.
    answer: Response | None = None

    def __init__(self, nbytes: int | None) -> None:
        if part_bytes(1, nbytes) > _MOST_PART_BYTES:
            raise Unsupported(f"{nbytes} bytes are more than {MOST_PARTS} parts can hold")
        self._object_bytes, self._written_bytes = nbytes, 0
        self._tuning = Tuning()
        self._buffer: host.Bytes | None = None
        self._buffered_bytes = 0
        self._puts: list[tuple[Part, _Put]] = []
        self._job: Job | None = None
        self._process = Process()
        self._is_begun = self._is_broken = False
        _open_writers().add(self)

    @abstractmethod
    def whole(self, crc32c: str) -> Resource:
        """Where the one PUT of a short object goes."""

    @abstractmethod
    def begin(self) -> None:
        """Called before the first part."""

    @abstractmethod
    def part(self, number: int, crc32c: str) -> Resource:
        """Where the PUT of a part goes."""

    @abstractmethod
    def complete(self, parts: list[Part]) -> None:
        """Publish the object."""

    @abstractmethod
    def abort(self) -> None:
        """Discard the parts. It is called after Ctrl-C and cancellation too."""

    def plan(self, offset: int, nbytes: int, tuning: Tuning) -> Plan:
        self._tuning = tuning
        return Plan([Extent(Batch(self._move), Ranges.one(offset, nbytes), self.note)])

    def write(self, data: memoryview) -> None:
        self._write(HostRegion([data]))

    def commit(self) -> None:
        self._require_whole()
        rest = HostRegion(
            [] if self._buffer is None else [self._buffer[: self._buffered_bytes].data]
        )
        whole = None
        if not self._is_begun:
            (crc32c,) = self._checksums([rest])
            whole = self._add(self.whole(crc32c), rest)
        elif rest.nbytes:
            self._send([rest])
        assert self._job
        self._job.finish()
        if whole:
            self.answer = whole.answer
        else:
            self.complete([_with_etag(part, put) for part, put in self._puts])
            self._is_begun = False

    def close(self) -> None:
        self._buffer = None
        _open_writers().discard(self)
        if self._job:
            self._job.close()
        if self._is_begun and self._process.is_current:
            self._is_begun = False
            self.abort()

    def _move(self, ranges: Ranges, plan: Plan, region: Region) -> int:
        plan.call(region.nbytes, partial(self._write, region))
        return region.nbytes

    def _write(self, region: Region) -> None:
        def write() -> None:
            self._is_broken = True
            self._take(region)
            self._is_broken = False

        def stop_if_broken() -> None:
            if self._is_broken and self._job:
                self._job.close()

        self._require_whole()
        and_finally(write, stop_if_broken)

    def _require_whole(self) -> None:
        if self._is_broken:
            raise StorageFailure("an earlier write to this upload failed")

    def _take(self, region: Region) -> None:
        self._written_bytes += region.nbytes
        is_last = self._written_bytes == self._object_bytes
        # The last part of an object that has no other is sent by `commit`, as it publishes.
        has_parts = max(self._written_bytes, self._object_bytes or 0) > self._part_bytes(1)
        lends = has_parts and (is_last or region.nbytes >= self._backlog_bytes())
        position, lent = 0, list[Region]()
        while left := region.nbytes - position:
            nbytes = self._part_bytes(len(self._puts) + len(lent) + 1)
            if lends and self._buffer is None and (left >= nbytes or is_last):
                lent.append(_window(region, position, min(left, nbytes)))
                position += lent[-1].nbytes
            else:
                self._send(lent)
                position += self._buffer_from(region, position, nbytes)
            if has_parts and self._buffer is not None and self._buffered_bytes == nbytes:
                full, self._buffer, self._buffered_bytes = self._buffer, None, 0
                self._send([HostRegion([full.data])])
            if len(lent) >= system.cores():  # Their checksums are found side by side.
                self._send(lent)
        self._send(lent)
        if self._job:
            self._job.finish() if lends else self._job.step(waits=False)
        if is_last:  # It may wait long for its commit, and needs no share of the backlog.
            _open_writers().discard(self)

    def _part_bytes(self, number: int) -> int:
        return part_bytes(number, self._object_bytes)

    def _backlog_bytes(self) -> int:
        most = min(
            _BACKLOG_STAGINGS * self._tuning.staging_bytes, self._spare_bytes // _SPARE_SHARE
        )
        return most // max(1, len(_open_writers()))

    @cached_property
    def _spare_bytes(self) -> int:
        return system.spare_memory_bytes()

    def _buffer_from(self, region: Region, position: int, part_bytes: int) -> int:
        """Copies as much as the part has room for, and returns how much that is."""
        staging_bytes = self._tuning.staging_bytes
        if self._buffer is None:
            if self._job:
                self._job.finish(max(1, self._backlog_bytes() // part_bytes - 1))
            self._buffer = host.empty(part_bytes)
        nbytes = min(region.nbytes - position, part_bytes - self._buffered_bytes)
        room = self._buffer[self._buffered_bytes :][:nbytes]
        parts = Ranges.one(position, nbytes).parts
        copy_parts(region.views, region.gpu, parts, [room], None, staging_bytes)
        self._buffered_bytes += nbytes
        return nbytes

    def _send(self, bodies: list[Region]) -> None:
        """As the next parts. It empties the list."""
        if not bodies:
            return
        if len(self._puts) + len(bodies) > MOST_PARTS:
            raise Unsupported(f"the object needs more than {MOST_PARTS} parts")
        if not self._is_begun:
            self._is_begun = True
            self.begin()
        for body, crc32c in zip(bodies, self._checksums(bodies), strict=True):
            part = Part(len(self._puts) + 1, body.nbytes, crc32c, "")
            self._puts.append((part, self._add(self.part(part.number, crc32c), body)))
        bodies.clear()
        assert self._job
        self._job.finish(MOST_QUEUED)

    def _add(self, resource: Resource, body: Region) -> _Put:
        if self._job is None:
            begun = self._is_begun
            self._job = Job(resource.limits, self._tuning.threads, spreads=begun, was_up=begun)
        self._job.add(put := _Put(resource, body, self._tuning, self.needs_etag))
        return put

    def _checksums(self, bodies: list[Region]) -> list[str]:
        gpu, views = bodies[0].gpu, list[Any](body.views for body in bodies)
        ring = gpu.ring if gpu else None
        sums = core.crc32c(views, ring, self._tuning.staging_bytes, system.cores())
        return [base64.b64encode(crc.to_bytes(4, "big")).decode() for crc in sums]


def _window(region: Region, position: int, nbytes: int) -> Region:
    if isinstance(region, HostRegion):
        return HostRegion(region.window(position, nbytes))
    return DeviceRegion(region.window(position, nbytes), region.gpu)


def _with_etag(part: Part, put: _Put) -> Part:
    assert put.answer is not None
    return part._replace(etag=put.answer.headers.get("etag", ""))
