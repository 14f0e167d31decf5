"""The interfaces between a flow's source, its operators and the executor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeAlias

from gds_store.errors import FlowError
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import Layout
from gds_store.memory.caller import Caller

# A value, and the number of the source's item that it came from.
Item: TypeAlias = tuple[Any, int]

QUEUE_BYTES = 128 << 20
# Nothing can interrupt a user's iterable, and it may be waiting for an item that never comes.
JOIN_TIMEOUT_SECONDS = 1.0


@dataclass(eq=False, repr=False)
class UnreadPart:
    """An array that is still in storage. Whoever is to work on it reads it, on any thread.

    Attributes:
        layout: Its dtype and shape.
        label: Its path and range, without secrets. It is the same in every run and process.
        portable: It pickles small, and on another machine gives the same version or raises.
        read_into: Fills a contiguous NumPy or CuPy array of this layout.
    """

    layout: Layout
    label: str
    portable: bool
    read_into: Callable[[Array], object]


@dataclass(frozen=True)
class StageReport:
    """The report on a source or an operator, for one run. Times are summed over its threads.

    Attributes:
        name: Such as "from_files" or "map_gpu(saxpy)".
        items: How many it handed on.
        batch_sizes: How many batches it made of each number of items.
        shares: The fraction of the items that each processor ran, by its name.
        latency_p50_seconds: From an item's arrival to its result, for `map_gpu`.
        note: Routes and fallbacks, in prose.
        held_up: The fraction of the run that was spent waiting for it.
    """

    name: str
    items: int
    reading_seconds: float = 0.0
    copying_seconds: float = 0.0
    computing_seconds: float = 0.0
    waiting_seconds: float = 0.0
    batch_sizes: Mapping[int, int] = field(default_factory=dict)
    shares: Mapping[str, float] = field(default_factory=dict)
    latency_p50_seconds: float | None = None
    latency_p99_seconds: float | None = None
    note: str = ""
    held_up: float = 0.0


@dataclass
class Run:
    """One iteration of a flow, as one of its operators sees it.

    Attributes:
        device: The source's, as "cpu" or "cuda:N"; None for `from_iter`.
        framework: The source's.
        stays_on_thread: The source should be drawn on the thread that runs the flow.
        caller: The GPU and streams of the thread that runs the flow, for other threads to adopt.
            A thread that draws the items has them from its first draw until it closes the items.
        source_of: Names an item of the source, for an error.
        report: Gives the operator's report once it has ended. The operator may replace it.
        queue_bytes: The most that a queue between two threads may hold, beyond one item.
    """

    device: str | None
    framework: str | None
    stays_on_thread: bool
    caller: Caller
    source_of: Callable[[int], str]
    report: Callable[[], StageReport] | None = None
    queue_bytes: ClassVar[int] = QUEUE_BYTES


class Operator(ABC):
    """An immutable description of one step.

    Attributes:
        name: For errors and reports.
        takes_parts: Right after a source in storage, its values may be `UnreadPart`s.
        keeps_count: It gives one item for each that it takes.
    """

    name: str
    takes_parts = False
    keeps_count = True

    @abstractmethod
    def run(self, items: Iterator[Item], run: Run) -> Generator[Item, None, None]:
        """Its results, in order. Closing the generator ends its threads and frees its buffers.

        It may draw `items` on a thread of its own, and then closes them on that thread.
        """


def item_error(name: str, source: str, error: Exception) -> FlowError:
    """The error for a user's function that raised, to be raised from its own."""
    detail = f": {error}" if str(error) else ""
    return FlowError(f"{name} failed on {source} with {type(error).__name__}{detail}")


def name_of(verb: str, function: object) -> str:
    """Such as "map(decode)". Raises `TypeError` for what cannot be called."""
    if not callable(function):
        raise TypeError(f"{verb} takes a function, not {type(function).__name__}")
    return f"{verb}({function_name(function)})"


def function_name(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
