"""Plans: plain values that say where the bytes of a transfer lie, and how to get at them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import NamedTuple, TypeAlias

from gds_store import core
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import Region
from gds_store.memory.rings import STAGING_BYTES
from gds_store.ranges import Ranges

# Makes a call that moves so many bytes, and may watch it or repeat it.
Around: TypeAlias = Callable[[int, Callable[[], None]], None]

PIECE_BYTES = 4 << 20
# A range this long is worth a request of its own.
LONG_BYTES = 512 << 10
# Fetching a gap this long costs about as much as one more request among many.
GAP_BYTES = 128 << 10


class Tuning(NamedTuple):
    """The store's options that bear on how bytes are moved.

    Attributes:
        request_bytes: Fetch a single range for the host in requests this long, and so in few.
        batch_bytes: Of all the reads that run side by side. Each is routed as one of that size.
    """

    page_cache: str = "auto"
    threads: int | None = None
    staging_bytes: int = STAGING_BYTES
    request_bytes: int | None = None
    batch_bytes: int = 0


class Request(NamedTuple):
    """The ranges that a reader is asked to make plans for, and where they will go.

    Attributes:
        gpu: Where the bytes go, if not to the host.
        files: "wanted" if cuFile might take what lies in local files, "needed" if it must take all.
        out: The memory that gets the bytes, if it is on the host and nobody else can write it.
    """

    ranges: Ranges
    tuning: Tuning
    gpu: Gpu | None = None
    files: str | None = None
    out: memoryview | None = None


class InFile(NamedTuple):
    """A local file to read.

    Attributes:
        cached: The page cache is known to hold the bytes.
        expendable: A failure invalidates the file and is not raised. Its owner has another way.
    """

    file: core.File
    access: core.Access = core.Access.BUFFERED
    cached: bool = False
    expendable: bool = False


class ToFile(NamedTuple):
    """A local file to write. `name` gives it a path, which cuFile needs."""

    fd: int
    access: core.Access
    name: Callable[[], str]
    registration: core.Registration


class Remote(NamedTuple):
    """Storage that is read by calls of `read`. Ranges less than `gap_bytes` apart go as one."""

    read: Callable[[int, memoryview], None]
    gap_bytes: int = GAP_BYTES


class Stream(NamedTuple):
    """Storage that takes its bytes in order."""

    write: Callable[[memoryview], None]


class Batch(NamedTuple):
    """Storage that the core's remote engine reaches, which takes all the ranges in one call.

    `move` shows that call to the plan's layers, and returns the bytes that it moved.
    """

    move: Callable[[Ranges, Plan, Region], int]


# Where the bytes of an extent lie, or go. A `Region` is memory on the host or on a GPU.
Place: TypeAlias = InFile | ToFile | Region | Remote | Stream | Batch


class Extent(NamedTuple):
    """Some of a transfer's bytes. The offsets of the ranges are those in the place.

    Attributes:
        how: How the storage is used, and why, for the reason of the transfer.
        origin: Whose the place is, if it is not simply the object.
    """

    place: Place
    ranges: Ranges
    how: str = ""
    origin: str = ""

    @property
    def is_direct(self) -> bool:
        """Whether the bytes would bypass the page cache."""
        return isinstance(self.place, InFile | ToFile) and self.place.access != core.Access.BUFFERED


class Plan(NamedTuple):
    """One step of a transfer: extents that are moved together, or else branches of more plans.

    Attributes:
        workers: How many concurrent calls suit them.
        piece_bytes: The most that one call should move; a multiple of a page.
        around: The layers, which see each request, and each large window of the rest.
        into: Memory of a cache's, which is filled instead of the caller's.
        counted: If not, another plan moves the same bytes. Reports then skip this one, and further
            layers see calls of no bytes.
        branches: In place of extents, series of plans, of which `workers` run at a time.
    """

    extents: list[Extent]
    workers: int = 1
    piece_bytes: int = PIECE_BYTES
    around: Around | None = None
    into: Region | None = None
    counted: bool = True
    branches: Sequence[Plans] = ()

    def call(self, nbytes: int, call: Callable[[], None]) -> None:
        """Make a call that moves so many bytes, where the layers see it."""
        self.around(nbytes, call) if self.around else call()

    def within(self, outer: Around) -> Plan:
        """The same, with one more layer around its calls."""

        def around(nbytes: int, call: Callable[[], None]) -> None:
            outer(nbytes if self.counted else 0, lambda: self.call(nbytes, call))

        return self._replace(around=around)

    def redirected(self, into: Region | None, *, counted: bool) -> Plan:
        """The same, to fill other memory than the caller's, unless it has some already."""
        return self._replace(into=self.into or into, counted=self.counted and counted)


# Each is run before the next is drawn, and what it names is leased until then. Close it at the end.
Plans: TypeAlias = Generator[Plan, None, None]


def amended(plans: Plans, amend: Callable[[Plan], Plan]) -> Plans:
    """The same plans, each changed by `amend`. Closing these closes those."""
    with closing(plans):
        yield from map(amend, plans)
