"""The executor, which chains a flow's stages, runs them, closes them and reports."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise, takewhile
from time import perf_counter
from typing import Any, TypeVar

from gds_store.flow.contract import Item, Operator, Run, StageReport
from gds_store.flow.operators import Shard, Skip
from gds_store.flow.report import Meter, Report, delays
from gds_store.flow.sinks import Labels
from gds_store.flow.sources.feed import Feed, Source
from gds_store.memory.caller import Caller
from gds_store.runtime.workers import and_finally

T = TypeVar("T")
Items = Generator[Item, None, None]
OnReport = Callable[[Report], object]


class Executor:
    """One run of a flow. Nothing happens until `drain` is called or `values` is drawn."""

    def __init__(
        self,
        source: Source,
        operators: tuple[Operator, ...],
        consumer: str,
        progress: bool,
        on_report: OnReport | None,
    ) -> None:
        if on_report is not None and not callable(on_report):
            raise TypeError(f"on_report must be callable, not {type(on_report).__name__}")
        self._source = source
        self._operators = operators
        self._consumer = consumer
        self._progress = progress
        self._on_report = on_report
        self._closers: list[Callable[[], object]] = []  # Each may be called twice.
        self._runs: list[Run] = []
        self._meters: list[Meter] = []

    def drain(self, sink: Callable[[Iterator[Item], Labels], T]) -> T:
        try:
            return and_finally(lambda: sink(self._start(), self._feed.label), self._close)
        finally:
            self._report()

    def values(self) -> Generator[Any, None, None]:
        try:
            for value, _ in self._start():
                yield value
        finally:
            and_finally(self._close, self._close)
            self._report()

    def _start(self) -> Items:
        if self._progress:
            from gds_store.flow.progress import Bar  # Rich is slow to import.

        self._started, caller = perf_counter(), Caller()
        self._feed = feed = self._source.open()
        self._closers.append(feed.close)
        opening_seconds = perf_counter() - self._started

        self._share, self._operators = _share_of(feed, self._operators)
        operators = self._operators
        as_parts = bool(operators) and operators[0].takes_parts
        items = feed.items(self._share, as_parts, caller)
        # The bar stands at the last point where an item is still one of the source's.
        bar_after = len(list(takewhile(lambda operator: operator.keeps_count, operators)))
        for position, operator in enumerate((None, *operators)):
            if operator:
                run = Run(feed.device, feed.framework, feed.stays_on_thread, caller, feed.label)
                self._runs.append(run)
                items = _joined(partial(operator.run, run=run), items, caller)
            if self._progress and position == bar_after:
                bar = Bar(self._source.name, feed.total(self._share))
                self._closers.append(bar.close)
                items = _joined(bar, items)
            if self._on_report is not None:
                self._meters.append(meter := Meter(0 if operator else opening_seconds))
                items = _joined(meter, items)
        self._closers.append(items.close)
        return items

    def _close(self) -> None:
        while self._closers:
            self._closers[-1]()
            self._closers.pop()

    def _report(self) -> None:
        if self._on_report is None or len(meters := self._meters) <= len(self._operators):
            return  # Nobody asked, or the source did not open.
        seconds = perf_counter() - self._started
        threads = [meter.thread for meter in meters]
        overlapped = [False, *(a != b for a, b in pairwise(threads)), False]
        held_up = delays([*(meter.seconds for meter in meters), seconds], overlapped)

        stages = [self._feed.report(self._source.name, meters[0].items, meters[0].seconds)]
        steps = zip(self._operators, self._runs, pairwise(meters), strict=True)
        for operator, run, (before, after) in steps:
            report = run.report() if run.report else StageReport(operator.name, 0)
            report = replace(report, items=after.items)
            if not (report.computing_seconds or report.shares):
                report = replace(report, computing_seconds=max(after.seconds - before.seconds, 0))
            stages.append(replace(report, waiting_seconds=report.waiting_seconds or before.seconds))
        last = StageReport(self._consumer, meters[-1].items, waiting_seconds=meters[-1].seconds)
        if self._consumer == "write":
            stages.append(replace(last, copying_seconds=held_up[-1]))
        else:
            stages.append(replace(last, computing_seconds=held_up[-1]))
        stages = [replace(s, held_up=d / seconds) for s, d in zip(stages, held_up, strict=True)]
        self._on_report(Report(last.items, seconds, tuple(stages)))


def _share_of(feed: Feed, steps: tuple[Operator, ...]) -> tuple[slice, tuple[Operator, ...]]:
    """Leading shards and skips as one slice, so that the source need read no more; and the rest."""
    if steps and isinstance(first := steps[0], Shard) and first.any_order:
        steps = Shard(*feed.divide(first.index, first.count)), *steps[1:]
    numbers = range(1 << 62 if feed.count is None else feed.count)
    while steps and isinstance(step := steps[0], Shard | Skip):
        if isinstance(step, Skip):
            numbers = numbers[step.items :]
        elif step.even and feed.count is None:
            break
        else:
            end = len(numbers) - len(numbers) % step.count if step.even else len(numbers)
            numbers = numbers[step.index : end : step.count]
        steps = steps[1:]
    return slice(numbers.start, None if feed.count is None else numbers.stop, numbers.step), steps


def _joined(step: Callable[[Items], Items], items: Items, caller: Caller | None = None) -> Items:
    """A step's results. Closing them closes the step, and then its input."""
    drawn = _as_caller(items, caller) if caller else items
    try:
        yield from step(drawn)
    finally:
        # A step's own thread may be stuck in an iterable of the user's, and closes it afterwards.
        if not drawn.gi_running:  # type: ignore[attr-defined]
            drawn.close()


def _as_caller(items: Items, caller: Caller) -> Items:
    """A step that draws on a thread of its own takes all the steps before it to that thread."""
    with nullcontext() if caller.is_here else caller.adopted():
        yield from items
