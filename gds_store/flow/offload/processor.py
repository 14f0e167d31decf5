"""The interface of a processor, which runs batches: the CPU's cores, a GPU, or a node of a pool."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gds_store.errors import DeviceError
from gds_store.flow.kernel import Kernel
from gds_store.flow.offload.batch import REMOTE, Batch
from gds_store.memory.allocators import Array


class ProcessorLost(DeviceError):
    """The error for a processor that is gone, through no fault of the batch."""


class Timings(NamedTuple):
    """The times that one batch took. The network counts as copying, and queueing as nothing."""

    reading_seconds: float = 0.0
    copying_seconds: float = 0.0
    computing_seconds: float = 0.0


class Outcome(NamedTuple):
    """A kernel's results for a batch, and their timings.

    Attributes:
        results: A contiguous NumPy or CuPy array with a row for each item, or a tuple of them. They
            are complete, and nothing writes to them again.
    """

    results: Array | tuple[Array, ...]
    timings: Timings = Timings()


class Processor(ABC):
    """A device or node that runs one kernel on batches, for one run of a flow.

    A remote one sends its node a portable batch's parts, or else the arrays. The node keeps a
    processor from `local.local_processor(kernel)`, and answers with the outcome of its `run`.

    Attributes:
        name: Unique in the run; the report and `Static` use it. A remote processor gets the same
            `UnreadPart`s for as long as it has the same name.
        memory: Where it holds batches: "cpu", "cuda:N" or `REMOTE`.
        depth: How many batches it wants in flight, so that transfers overlap its work.
        is_optional: Nobody said that the kernel runs here. If it fails, the others take over.
    """

    name: str
    memory: str = REMOTE
    depth: int = 3
    is_optional = False

    @abstractmethod
    def run(self, batch: Batch) -> Outcome:
        """Block until the batch is done. Each batch in flight has a thread of its own.

        A long wait should call `workers.check_cancelled()` now and then, which raises once the
        flow has ended.

        Raises:
            ProcessorLost: It gets nothing more, and the batch goes to another processor.
            MemoryError: The batch is split, and tried again.
            Exception: The kernel's own, which becomes the cause of a `FlowError`. Parts of the
                batch may first be run again, to find the item at fault.
        """

    def new_peers(self) -> Sequence[Processor]:
        """Others of its kind that have become available. Each is named once, by any of them."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Free what it holds. No `run` is in progress. It may be called again."""


class ProcessorPool(Protocol):
    """A source of remote processors, such as an `AcceleratorPool`."""

    def __gds_processors__(self, kernel: Kernel) -> Sequence[Processor]:
        """New processors for one run, which closes them."""
