"""Takes each transfer down its route, and falls back where it may."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextlib import closing

import numpy as np

from gds_store.errors import Changed, GdsUnavailable
from gds_store.memory.cuda import Gpu
from gds_store.memory.host import Bytes
from gds_store.memory.regions import DeviceRegion, HostRegion, Memory, Region
from gds_store.ranges import Ranges, Span, count, window
from gds_store.routes import bounce, cufile, host, platform
from gds_store.routes.choice import HOST, NOT_LOCAL, Choice, DeviceTransfer, choose, combined
from gds_store.routes.held import HeldRead
from gds_store.services.access import Access, Source, Tuning
from gds_store.services.contract import Reader, Writer
from gds_store.services.holdings import parts_of
from gds_store.workers import io_depth

_BYTE = np.dtype(np.uint8)


class Router:
    """The routes, as one store's options shape them."""

    def __init__(self, gds: str, tuning: Tuning) -> None:
        self._gds = gds
        self._tuning = tuning
        self._warned: set[str] = set()

    def read(self, reader: Reader, ranges: Ranges, memory: Memory, *, new: bool = False) -> Choice:
        """Fill the memory from ranges of the same total size. Nobody else has `new` memory yet."""
        memory.wait()
        try:
            choice = _in_turn(
                memory, lambda at, to: self._read(reader, window(ranges, at, to.nbytes), to, new)
            )
        except GdsUnavailable:
            reader.verify()  # cuFile cannot tell a file that shrank from a fault of its own.
            raise
        reader.verify()
        return choice

    def read_small(self, reader: Reader, span: Span) -> tuple[Bytes, Choice]:
        """The host route at its shortest: one call, into a new array."""
        array, source = np.empty(span.nbytes, _BYTE), reader.plan(span, self._tuning)
        try:
            if span.nbytes:
                source.read(span.offset, [array.data])
        finally:
            source.release()
        reader.verify()
        return array, _noted(HOST, source.note)

    def write(self, writer: Writer, offset: int, memory: Memory) -> Choice:
        memory.wait()
        return _in_turn(
            memory, lambda at, of: self._write(writer, Span(offset + at, of.nbytes), of)
        )

    def explain(self, reader: Reader, gpu: Gpu | None) -> Choice:
        """What a read of the whole object would do."""
        span = Span(0, reader.size)
        source = reader.plan(span, self._tuning, rehearsal=True)
        try:
            if gpu is None:
                if source.holdings:
                    source.holdings.foresee(parts_of(span))
                return _noted(HOST, source.note)
            if source.holdings:
                return _noted(self._held(source, gpu).read(span, None), source.note)
            choice = self._choose(reader, source, span.nbytes, runs=1)
            if choice.route == "cufile":
                try:
                    _open_cufile(reader, gpu).close()
                    return choice
                except GdsUnavailable as refusal:
                    choice = self._fall_back(refusal, warn=False)
            return _noted(choice, source.note)
        finally:
            source.release()

    def prefetch(self, reader: Reader, gpu: Gpu | None) -> bool:
        """Have a cache fetch the whole object. False if none would keep it."""
        span = Span(0, reader.size)
        source = reader.plan(span, self._tuning, rehearsal=True)  # It does not count as a use.
        try:
            if not source.holdings:
                return False
            below = source.holdings.prefetch(parts_of(span))
            return (gpu is not None and self._held(source, gpu).prefetch(span)) or below
        finally:
            source.release()

    def _held(self, source: Source, gpu: Gpu) -> HeldRead:
        def by_cufile(
            file: Reader, ranges: Ranges, region: DeviceRegion | None, choice: Choice
        ) -> Choice:
            try:
                with closing(_open_cufile(file, gpu)) as opened:
                    if region:
                        opened.transfer(ranges, region, self._tuning.threads or io_depth())
            except GdsUnavailable as refusal:
                return self._fall_back(refusal, warn=bool(region))
            return choice

        return HeldRead(source, gpu, self._gds, self._tuning, by_cufile)

    def _read(self, reader: Reader, ranges: Ranges, region: Region, new: bool) -> Choice:
        source = reader.plan(ranges, self._tuning)
        try:
            if isinstance(region, HostRegion):
                if source.holdings:
                    source.holdings.private = new
                host.read(source, ranges, region)
                return _noted(HOST, source.note)
            if source.holdings:
                return _noted(self._held(source, region.gpu).read(ranges, region), source.note)
            choice = self._try_cufile(reader, source, ranges, region)
            if choice.route == "cufile":
                return choice
            bounce.read(source, ranges, region, self._tuning.staging_bytes)
            return _noted(choice, source.note)
        finally:
            source.release()

    def _write(self, writer: Writer, span: Span, region: Region) -> Choice:
        sink = writer.plan(span, self._tuning)
        try:
            if isinstance(region, HostRegion):
                host.write(sink, span, region)
                return _noted(HOST, sink.note)
            choice = self._try_cufile(writer, sink, span, region)
            if choice.route == "cufile":
                return choice
            bounce.write(sink, span, region, self._tuning.staging_bytes)
            return _noted(choice, sink.note)
        finally:
            sink.release()

    def _try_cufile(
        self, file: Reader | Writer, access: Access, ranges: Ranges, region: DeviceRegion
    ) -> Choice:
        """Do the transfer if it is one for cuFile; else say why it is left to the bounce route."""
        choice = self._choose(file, access, ranges.nbytes, max(count(ranges), len(region.views)))
        if choice.route == "cufile":
            try:
                with closing(_open_cufile(file, region.gpu)) as opened:
                    workers = self._tuning.threads or io_depth()
                    access.bypass(ranges.nbytes, lambda: opened.transfer(ranges, region, workers))
            except GdsUnavailable as refusal:
                choice = self._fall_back(refusal, warn=True)
        return choice

    def _choose(self, file: Reader | Writer, access: Access, nbytes: int, runs: int) -> Choice:
        fd = file.descriptor()
        obstacle = NOT_LOCAL if fd is None else platform.gds_obstacle(fd)
        return choose(DeviceTransfer(nbytes, runs, access.uncached, obstacle), self._gds)

    def _fall_back(self, refusal: GdsUnavailable, *, warn: bool) -> Choice:
        if self._gds == "require":
            raise refusal
        if warn and refusal.cause not in self._warned and not isinstance(refusal, Changed):
            self._warned.add(refusal.cause)
            warnings.warn(f"taking the bounce route: {refusal}", RuntimeWarning, stacklevel=2)
        return Choice("bounce", f"no GDS: {refusal.cause}")


def _open_cufile(file: Reader | Writer, gpu: Gpu) -> cufile.File:
    if isinstance(file, Writer):
        return cufile.File(file.local_path(), gpu, writable=True)
    # This path is the inode that the reader holds, even if another has taken its name.
    return cufile.File(f"/proc/self/fd/{file.descriptor()}", gpu, writable=False)


@functools.lru_cache(maxsize=256)
def _noted(choice: Choice, note: str) -> Choice:
    return Choice(choice.route, f"{choice.reason}; {note}") if note else choice


def _in_turn(memory: Memory, move: Callable[[int, Region], Choice]) -> Choice:
    """Move each region."""
    if len(memory.regions) == 1:
        return move(0, memory.regions[0])
    moved: dict[Choice, int] = {}
    position = 0
    for region in memory.regions:
        choice = move(position, region)
        moved[choice] = moved.get(choice, 0) + region.nbytes
        position += region.nbytes
    return combined(moved)
