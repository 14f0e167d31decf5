"""The flow: a source, the operators after it, and the ways to run them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from gds_store.flow import operators, sinks
from gds_store.flow.contract import Operator
from gds_store.flow.running import OnReport, Running
from gds_store.flow.sources import iterables
from gds_store.flow.sources.feed import Source
from gds_store.flow.stage import name_of
from gds_store.locations import Location, locate

T = TypeVar("T")


class Flow:
    """A lazy, ordered sequence of items. Make one with a `from_` method.

    It is an immutable description, which pickles if its functions do. Each iteration runs it
    anew. A function that raises ends the run with `FlowError`, after the items before its own.
    However a run ends, it leaves no thread or buffer, and no item is overwritten afterwards.
    """

    __slots__ = ("_operators", "_source")

    def __init__(self, source: Source, steps: tuple[Operator, ...] = (), /) -> None:
        if not isinstance(source, Source):
            raise TypeError("make a flow with from_files, from_chunks, from_rows or from_iter")
        self._source = source
        self._operators = steps

    def __repr__(self) -> str:
        return f"<Flow {' | '.join([self._source.name, *(step.name for step in self._operators)])}>"

    @staticmethod
    def from_iter(iterable: Iterable[Any]) -> Flow:
        """The items of an iterable, which may be endless. An iterator serves for one run only."""
        return Flow(Source("from_iter", iterables.Opener(iterable)))

    def shard(self, index: int, count: int) -> Flow:
        """Every `count`-th item, from number `index` on. Right after a source, no other is read."""
        count = _positive("count", count)
        if not 0 <= (index := operator.index(index)) < count:
            raise ValueError(f"index must be from 0 to {count - 1}, not {index}")
        return self._then(operators.Shard(index, count))

    def map(self, f: Callable[[Any], object], *, workers: int = 1) -> Flow:
        """`f(item)` for each item. Several `workers` are threads, which work a few items ahead."""
        return self._then(operators.Map(f, _positive("workers", workers)))

    def filter(self, f: Callable[[Any], object]) -> Flow:
        """The items for which `f(item)` is true."""
        return self._then(operators.Filter(f))

    def flat_map(self, f: Callable[[Any], Iterable[object]]) -> Flow:
        """All that `f(item)` yields, for each item."""
        return self._then(operators.FlatMap(f))

    def batch(self, items: int) -> Flow:
        """Lists of so many items. The last may be shorter."""
        return self._then(operators.Batch(_positive("items", items)))

    def map_gpu(
        self,
        kernel: Any,
        *,
        batching: Any = None,
        schedule: Any = None,
        devices: Any = None,
        pool: Any = None,
    ) -> Flow:
        """A kernel's result for each item. Items are batched, and spread over processors.

        Args:
            batching: One of `gs.batching`; by default `Adaptive`.
            schedule: One of `gs.schedule`; by default `Feedback`.
            devices: The processors of this machine to use; by default the current GPU.
            pool: Further processors, on other machines.
        """
        from gds_store.flow.offload.operator import MapGpu

        return self._then(MapGpu(kernel, batching, schedule, devices, pool))

    def __iter__(self) -> Iterator[Any]:
        return self.iterate()

    def iterate(
        self, *, progress: bool = False, on_report: OnReport | None = None
    ) -> Generator[Any, None, None]:
        """As `iter(flow)`. The run ends when this is exhausted, closed or dropped.

        Args:
            progress: Show a bar on standard error.
            on_report: Called with the run's `Report` when it ends, also by a break or an error.
        """
        return self._run("the loop", progress, on_report).values()

    def collect(self, *, progress: bool = False, on_report: OnReport | None = None) -> list[Any]:
        """Run the flow, and return all its items. The options are those of `iterate`."""
        return self._run("collect", progress, on_report).drain(sinks.collect)

    def fold(
        self,
        initial: T,
        f: Callable[[T, Any], T],
        *,
        progress: bool = False,
        on_report: OnReport | None = None,
    ) -> T:
        """Run the flow, with `total = f(total, item)` for each item, and return the total."""
        run = self._run(name_of("fold", f), progress, on_report)
        return run.drain(partial(sinks.fold, initial, f))

    def write(
        self, url: Location, *, progress: bool = False, on_report: OnReport | None = None
    ) -> int:
        """Run the flow into one object, whole or not at all, and return its size in bytes.

        It holds the items' bytes in C order, with no header. An item is an array, bytes, or a list
        or tuple of them.
        """
        return self._run("write", progress, on_report).drain(partial(sinks.write, *locate(url)))

    def _then(self, step: Operator) -> Flow:
        return Flow(self._source, (*self._operators, step))

    def _run(self, consumer: str, progress: bool, on_report: OnReport | None) -> Running:
        return Running(self._source, self._operators, consumer, progress, on_report)


def _positive(name: str, value: int) -> int:
    if (value := operator.index(value)) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return value
