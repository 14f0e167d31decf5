"""The operators that run a plain function, or none. `offload/` has `map_gpu`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import cycle, islice
from typing import Any

from gds_store.flow.contract import (
    JOIN_TIMEOUT_SECONDS,
    Item,
    Operator,
    Run,
    StageReport,
    item_error,
    name_of,
)
from gds_store.formats.tables.derived import apply, argument, derived
from gds_store.runtime.ahead import Ahead
from gds_store.runtime.workers import check_cancelled


class Shard(Operator):
    """The operator that keeps every `count`-th item. With `any_order` the source picks them."""

    keeps_count = False

    def __init__(self, index: int, count: int, even: bool = False, any_order: bool = False) -> None:
        self.name = f"shard({index}, {count}{', even=True' if even else ''})"
        self.index, self.count, self.even, self.any_order = index, count, even, any_order

    def run(self, items: Iterator[Item], run: Run) -> Generator[Item, None, None]:
        if not self.even:
            yield from islice(items, self.index, None, self.count)
            return
        held = []
        for place, item in zip(cycle(range(self.count)), items):
            if place == self.index:
                held.append(item)
            if place == self.count - 1:
                yield held.pop()


class Skip(Operator):
    """The operator that drops the first so many items."""

    keeps_count = False

    def __init__(self, items: int) -> None:
        self.name, self.items = f"skip({items})", items

    def run(self, items: Iterator[Item], run: Run) -> Generator[Item, None, None]:
        for _ in islice(items, self.items):
            check_cancelled()
        yield from items


def skipping(steps: tuple[Operator, ...], items: int) -> tuple[Operator, ...]:
    """The steps with a skip added, as early as it can be, so that no step works for nothing."""
    at = len(steps)
    while at and ((step := steps[at - 1]).keeps_count or isinstance(step, Batch)):
        at, items = at - 1, items * (step.size if isinstance(step, Batch) else 1)
    return (*steps[:at], Skip(items), *steps[at:]) if items else steps


def divided(steps: tuple[Operator, ...], index: int, count: int) -> tuple[Operator, ...]:
    """The steps for one of `count` consumers, which are to get each item once between them."""
    at = max((i + 1 for i, step in enumerate(steps) if isinstance(step, Shard | Skip)), default=0)
    return (*steps[:at], Shard(index, count, any_order=True), *steps[at:]) if count > 1 else steps


def counted(steps: tuple[Operator, ...], items: int) -> int | None:
    """How many items the steps make of so many, unless their functions decide that."""
    for step in steps:
        if isinstance(step, Shard):
            items = items // step.count if step.even else len(range(step.index, items, step.count))
        elif isinstance(step, Skip):
            items = max(items - step.items, 0)
        elif isinstance(step, Batch):
            items = -(-items // step.size)
        elif not step.keeps_count:
            return None
    return items


class Map(Operator):
    """The operator that applies a function to each item, inline or on threads."""

    def __init__(self, function: Callable[[Any], object], workers: int) -> None:
        self.name = name_of("map", function)
        self._function = function
        self._workers = workers

    def run(self, items: Iterator[Item], run: Run) -> Generator[Item, None, None]:
        return self._inline(items, run) if self._workers == 1 else self._on_threads(items, run)

    def _inline(self, items: Iterator[Item], run: Run) -> Generator[Item, None, None]:
        function = self._function
        for value, number in items:
            try:
                value = apply(function, value)
            except Exception as error:
                raise item_error(self.name, run.source_of(number), error) from error
            yield value, number

    def _on_threads(self, items: Iterator[Item], run: Run) -> Generator[Item, None, None]:
        result_bytes = None

        def call(item: Item) -> Item:
            nonlocal result_bytes
            try:
                value = apply(self._function, item[0])
            except Exception as error:
                raise item_error(self.name, run.source_of(item[1]), error) from error
            result_bytes = _weight(value)
            return value, item[1]

        def weigh(item: Item) -> int:
            # A result is taken to be as large as the latest, and the first ones to be huge.
            return max(_weight(item[0]), run.queue_bytes if result_bytes is None else result_bytes)

        name, workers = self.name, self._workers
        ahead = Ahead(
            call, weigh, run.caller, threads=workers, least=workers + 1, limit_bytes=run.queue_bytes
        )
        note = f"on {workers} threads"
        run.report = lambda: StageReport(name, 0, computing_seconds=ahead.seconds, note=note)
        if run.stays_on_thread or not isinstance(items, Generator):
            yield from ahead.results(items)
        else:
            yield from ahead.prompt_results(items, None if run.device else JOIN_TIMEOUT_SECONDS)


class Filter(Operator):
    """The operator that keeps the items for which a function is true."""

    keeps_count = False

    def __init__(self, function: Callable[[Any], object]) -> None:
        self.name = name_of("filter", function)
        self._function = function

    def run(self, items: Iterator[Item], run: Run) -> Generator[Item, None, None]:
        for item in items:
            try:
                keep = bool(self._function(item[0]))
            except Exception as error:
                raise item_error(self.name, run.source_of(item[1]), error) from error
            if keep:
                yield item
            else:
                check_cancelled()  # No item may ever again reach the thread that draws these.


class FlatMap(Operator):
    """The operator that gives all that a function yields for each item."""

    keeps_count = False

    def __init__(self, function: Callable[[Any], Iterable[object]]) -> None:
        self.name = name_of("flat_map", function)
        self._function = function

    def run(self, items: Iterator[Item], run: Run) -> Generator[Item, None, None]:
        for value, number in items:
            try:
                for result in self._function(given := argument(value)):
                    yield derived(given, result), number
            except Exception as error:
                raise item_error(self.name, run.source_of(number), error) from error
            check_cancelled()


class Batch(Operator):
    """The operator that groups items into lists."""

    keeps_count = False

    def __init__(self, items: int) -> None:
        self.name = f"batch({items})"
        self.size = items

    def run(self, items: Iterator[Item], run: Run) -> Generator[Item, None, None]:
        name, sizes = self.name, dict[int, int]()
        run.report = lambda: StageReport(name, 0, batch_sizes=sizes)

        def packed(group: list[Item]) -> Item:
            sizes[len(group)] = sizes.get(len(group), 0) + 1
            batch = [value for value, _ in group], group[0][1]
            group.clear()
            return batch

        group: list[Item] = []
        try:
            for item in items:
                group.append(item)
                if len(group) == self.size:
                    yield packed(group)
        except Exception:
            if group:
                yield packed(group)
            raise
        if group:
            yield packed(group)


def _weight(value: object, depth: int = 3) -> int:
    """About how many bytes a value keeps alive."""
    if depth and isinstance(value, list | tuple | dict):
        members = value.values() if isinstance(value, dict) else value
        sample = [_weight(member, depth - 1) for member in islice(members, 64)]
        return sum(sample) * len(value) // max(len(sample), 1)
    nbytes = getattr(value, "nbytes", None)
    return nbytes if isinstance(nbytes, int) else sys.getsizeof(value, 0)
