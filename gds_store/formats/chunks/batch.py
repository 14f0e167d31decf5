"""The chunks that an index selects, and the interface of what decodes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Protocol

from gds_store.errors import IsADirectory, NotADirectory, NotFound
from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.selection import Axis
from gds_store.formats.chunks.encoding import Encoding
from gds_store.runtime.workers import MAX_THREADS, for_each
from gds_store.store.handle import Handle

# A directory is no chunk, and nor is anything below a file.
ABSENT = NotFound, IsADirectory, NotADirectory
_HEAD_BYTES = 2 << 20


class Extent(NamedTuple):
    """A chunk's stored bytes in an open file. `skipped` is as for `Encoding.taken`."""

    file: Handle
    offset: int
    nbytes: int
    skipped: int = 0


class Box(NamedTuple):
    """Items in memory. Each lies at `offset` plus one offset from every axis, all in bytes.

    A step may be negative or zero, and any of the axes may have a table.
    """

    offset: int
    axes: tuple[Axis, ...]


class Chunk(NamedTuple):
    """A selected chunk.

    Attributes:
        coordinates: In the grid of chunks.
        stored: Its bytes; or the path of an object that is the chunk, and may not exist; or None
            if it is missing.
        source: The selected items among its decoded bytes. It allows for `Encoding.order`.
        target: Their places in the result's `flat`, by axes of the same lengths.
    """

    coordinates: tuple[int, ...]
    stored: Extent | str | None
    source: Box
    target: Box


class Batch(NamedTuple):
    """Chunks of one array, each once.

    Attributes:
        file: The array's file or its metadata, in whose store the paths lie.
    """

    file: Handle
    encoding: Encoding
    chunks: Sequence[Chunk]

    @contextmanager
    def opened(
        self, chunks: Sequence[Chunk], is_due: Callable[[Chunk], bool] = lambda chunk: False
    ) -> Iterator[list[Extent | None]]:
        """Where these lie, or None for a missing one. Each path takes a descriptor meanwhile.

        The request that opens a remote object brings its first bytes too, if it `is_due`.
        """
        store = self.file.store
        # They are reported when they are used.
        opener = store.variant(on_transfer=None) if store.settings.on_transfer else store
        extents = [None if isinstance(c.stored, str) else c.stored for c in chunks]
        paths = [(i, c.stored) for i, c in enumerate(chunks) if isinstance(c.stored, str)]

        def open_one(job: tuple[int, str]) -> None:
            head_bytes = _HEAD_BYTES if store.remote and is_due(chunks[job[0]]) else 0
            try:
                file = closing.enter_context(Handle(opener, job[1], head_bytes=head_bytes))
            except ABSENT:
                return
            extents[job[0]] = Extent(file.through(store), 0, file.size)

        with ExitStack() as closing:
            for_each(open_one, paths, min(len(paths), MAX_THREADS) if store.remote else 1)
            yield extents


class Decoder(Protocol):
    """What reads chunks and puts their values in place on a GPU."""

    def decode(self, batch: Batch, dest: Destination) -> list[Chunk]:
        """Fill the chunks' targets, in bounded memory. On return any stream may use them.

        It is called on the thread whose streams are meant. `dest.dtype` is that of the values,
        in this machine's byte order.

        Returns:
            The chunks that are not as expected, whose targets may hold anything. The host's
            decoder gets them.

        Raises:
            FormatError: A chunk claims more bytes than the array's chunks have.
        """
