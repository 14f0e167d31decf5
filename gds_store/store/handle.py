"""An open version of an object, through which formats, flows and adapters read."""

from __future__ import annotations

import copy
import os
from contextlib import closing
from itertools import pairwise
from time import perf_counter
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from gds_store.errors import GdsUnavailable, Operation
from gds_store.memory.allocators import BYTES, NUMPY, Allocator, Array
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import Memory
from gds_store.paths import StrPath, to_readable_key
from gds_store.ranges import Ranges, ranges_within, span_within
from gds_store.routes.choice import HOST, Choice
from gds_store.services.metadata import Version
from gds_store.store.base import StoreBase
from gds_store.store.held_reader import HeldReader
from gds_store.transfer.plans import InFile, Request, Tuning


class Handle:
    """An open version of an object. Reads give that version or raise `Changed`.

    Threads may read at once. A pickled copy opens the object again, and is lasting. Where the
    service has no tags for versions, only a lasting handle can be pickled.

    Args:
        fresh: Ask the origin which version is current, even if a cache's has time to live.
        lasting: It can still be read after `rest`, `close` or a fork, by opening the object again
            and comparing the versions. It is fresh too.
        head_bytes: Read so many first bytes at once, and keep them.

    Attributes:
        store: A copy of the store, which stays open when that is closed.
        path: As it was given. Errors name it.
        size: In bytes.
        head: The first bytes.
        staging: The route and the reason that `via_host` has given it, or None.
    """

    def __init__(
        self,
        store: StoreBase,
        path: StrPath,
        *,
        fresh: bool = False,
        lasting: bool = False,
        head_bytes: int = 0,
    ) -> None:
        self.store, self.path = copy.copy(store), os.fspath(path)
        self.lasting = lasting
        self.staging: Choice | None = None
        with Operation("open", path):
            key = to_readable_key(path)
            self._held = HeldReader(
                store.service, key, fresh=fresh, lasting=lasting, head_bytes=head_bytes
            )
        self.size = self._held.size
        self.head = b""
        try:
            if head_bytes:
                self.head = self.read(0, head_bytes)
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"head": b""}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def version(self) -> Version:
        """Which one is open. If it has a tag, another machine can tell it from other files."""
        with Operation("read", self.path):
            return self._held.version()

    @property
    def requires_gds(self) -> bool:
        """Whether `via_host` refuses bytes for a GPU, so that any direct way is the better one."""
        return self.store.settings.gds == "require"

    @property
    def is_stream(self) -> bool:
        """Whether its remote bytes come in order, so that reads out of order fetch them again."""
        request = Request(Ranges.one(0, self.size), Tuning())
        with Operation("read", self.path), closing(self._held.reader.locate(request)) as plans:
            return any(plan.workers == 1 for plan in plans)

    @property
    def is_cached(self) -> bool:
        """Whether it is a local file that the page cache is known to hold all of."""
        request = Request(Ranges.one(0, self.size), Tuning())
        with Operation("read", self.path), closing(self._held.reader.locate(request)) as plans:
            places = [extent.place for plan in plans for extent in plan.extents]
        return all(isinstance(place, InFile) and place.cached for place in places)

    def via_host(self, reason: str, *, to_gpu: bool = True) -> Self:
        """The same version, for bytes that have to pass through host memory for this reason.

        Its transfers give the reason, and the route "bounce" if the bytes then go `to_gpu`.

        Raises:
            GdsUnavailable: They go to a GPU, and the store has `gds="require"`.
        """
        if to_gpu and self.requires_gds:
            raise GdsUnavailable(f"{reason}, so cuFile cannot read it", fix='Use gds="auto".')
        twin = copy.copy(self)
        twin.staging = Choice("bounce" if to_gpu else "host", reason)
        return twin

    def through(self, store: StoreBase) -> Self:
        """The same version, read with the settings of a variant of its store."""
        twin = copy.copy(self)
        twin.store = store
        return twin

    def read(self, offset: int, nbytes: int) -> bytes:
        """Bytes, as of a header. They stop at the end of the object."""
        nbytes = max(min(nbytes, self.size - offset), 0)
        if not nbytes or 0 <= offset <= len(self.head) - nbytes:
            return self.head[offset : offset + nbytes]
        data: bytes = self.read_as(BYTES, offset, nbytes)
        return data

    def read_into(self, out: object, offset: int = 0) -> None:
        """Fill all of `out`, which is as for `Store.read_into`."""
        memory = borrow(out, writable=True)
        self.read_as(memory, offset, memory.nbytes)

    def read_as(self, target: Allocator | Memory, offset: int, nbytes: int) -> Array:
        """A range as an allocator's new array of bytes, or else into memory of its size."""
        if not 0 <= offset <= offset + nbytes <= self.size:
            with Operation("read", self.path):
                span_within(self.size, offset, nbytes)
        return self._transfer(Ranges.one(offset, nbytes), target)

    def read_ranges(self, offsets: ArrayLike, sizes: ArrayLike, out: object) -> Array:
        """Pack ranges in `out`, as `Store.read_ranges` does; or in an allocator's new array."""
        with Operation("read_ranges", self.path):
            ranges = ranges_within(self.size, offsets, sizes)
        target = out if isinstance(out, Allocator) else borrow(out, writable=True)
        return self._transfer(ranges, target)

    def read_list(
        self, offsets: ArrayLike, sizes: ArrayLike, allocator: Allocator = NUMPY
    ) -> list[Array]:
        """An array of bytes for each range. They are views of one block, from one transfer."""
        block = self.read_ranges(offsets, sizes, allocator)
        ends = np.broadcast_to(sizes, np.shape(offsets)).cumsum().tolist()
        return [block[start:end] for start, end in pairwise([0, *ends])]

    def verify(self) -> None:
        """Raise `Changed` if the open object is known to have been modified in place."""
        with Operation("read", self.path):
            self._held.reader.verify()

    def catch_up(self) -> None:
        """In a `growing` store: have `size` count what was appended, whatever the name is now."""
        with Operation("read", self.path):
            (reader := self._held.reader).catch_up()
        self.size = reader.size

    def rest(self) -> None:
        """Of a lasting handle: hold no descriptor between reads."""
        self._held.rest()

    def close(self) -> None:
        """Let go of the object, once the reads under way are over. Its variants share that."""
        self._held.close()

    def _transfer(self, ranges: Ranges, target: Allocator | Memory) -> Array:
        started, engine = perf_counter(), self.store.engine
        with Operation("read", self.path):
            nbytes, array, choice = self._held.fill(engine, ranges, target)
        if engine.settings.on_transfer is not None:
            if staging := self.staging:
                how = choice.reason.removeprefix(HOST.reason)
                choice = Choice(staging.route, staging.reason + how)
            engine.report(nbytes, started, choice)
        return array
