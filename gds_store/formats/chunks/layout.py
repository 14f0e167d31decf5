"""What the library that owns a format tells of an array in chunks, and does for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import numpy as np

from gds_store.formats.arrays.destinations import Destination
from gds_store.formats.arrays.index import Picks
from gds_store.formats.arrays.read import Read
from gds_store.formats.chunks.batch import Batch, Chunk
from gds_store.formats.chunks.encoding import Encoding
from gds_store.formats.chunks.result import Result
from gds_store.memory.host import Bytes
from gds_store.store.handle import Handle

# As `Extent.skipped`: only the owner knows how this chunk is encoded.
UNKNOWN_STEPS = -1


class Layout(ABC):
    """The chunks of one array. It pickles, and threads may use it at once.

    Attributes:
        owner: The library's name.
        encoding: With an obstacle it has no steps, and describes a chunk as the owner gives it.
        obstacle: Why the owner decodes all chunks.
        is_chunked: False if the chunks are only the parts in which the owner is asked.
        is_one_file: All chunks lie in the array's own file, and so have its version.
    """

    owner: str
    encoding: Encoding
    obstacle: str | None
    is_chunked = True
    is_one_file = False

    @abstractmethod
    def batches(self, file: Handle, chunks: list[Chunk]) -> Generator[Batch, None, None]:
        """The chunks with their places, which can be read until the next batch is drawn."""

    @abstractmethod
    def decode(
        self, file: Handle, chunks: Sequence[Chunk], datas: Sequence[Bytes | None]
    ) -> Iterable[np.ndarray[Any, Any]]:
        """The owner's array for each of them, of a whole chunk's shape, from its stored bytes."""

    def reads(
        self, file: Handle, picks: Picks, dest: Destination, by_gpu: Callable[[int], bool]
    ) -> list[Read]:
        """Reads of just the selected bytes, straight into place, if that is the better way.

        `by_gpu` says whether a GPU would put so many whole chunks together.
        """
        return []

    def fill(self, file: Handle, picks: Picks, result: Result, is_wanted: bool) -> bool:
        """Have the owner read it all, if it must; or if that `is_wanted`, and is the quicker."""
        return False

    def unchanged(self, file: Handle, work: Callable[[], object]) -> None:
        """Do the work of a read, and raise `Changed` if the array has become another."""
        work()
