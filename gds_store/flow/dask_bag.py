"""A flow as a Dask bag, each of whose partitions runs a shard of it."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import takewhile
from typing import Any

import dask.bag

from gds_store import system
from gds_store.errors import Changed
from gds_store.flow.contract import Operator
from gds_store.flow.executor import Executor
from gds_store.flow.operators import Shard, Skip, divided
from gds_store.flow.sources.feed import Source
from gds_store.flow.sources.iterables import Opener
from gds_store.formats.arrays.dask_arrays import Sealed, as_chunk

_Flow = Sealed[tuple[Source, tuple[Operator, ...]]]


def as_bag(source: Source, steps: tuple[Operator, ...], count: int | None) -> Any:
    if isinstance(source.open, Opener) and source.open.is_iterator:
        raise TypeError("an iterator cannot be divided among partitions; give from_iter a list")
    if late := [step.name for step in steps[_leading(steps) :] if isinstance(step, Shard | Skip)]:
        raise ValueError(f"for to_dask, {late[0]} must come right after the source")
    count = count or _workers()
    flow, name = Sealed((source, steps)), f"{source.name}-{uuid.uuid4().hex}"
    version = dask.delayed(_version)(flow, dask_key_name=name)
    shares = dask.bag.from_sequence(range(count), npartitions=count)
    return shares.map(_Share, count, flow, version).flatten()


def _workers() -> int:
    with suppress(ImportError, ValueError):  # There is no default client.
        import distributed

        return sum(distributed.default_client().nthreads().values()) or system.cores()
    return system.cores()


def _leading(steps: tuple[Operator, ...]) -> int:
    return len([*takewhile(lambda step: isinstance(step, Shard | Skip), steps)])


def _version(flow: _Flow) -> object:
    with closing(flow.value[0].open()) as feed:
        return feed.version


class _Share:
    """One partition's shard of a flow. The tasks that Dask fuses with it draw its items."""

    def __init__(self, index: int, count: int, flow: _Flow, version: object) -> None:
        self._share, self._flow, self._version = (index, count), flow, version

    def __iter__(self) -> Iterator[Any]:
        source, steps = self._flow.value

        def open_same() -> Any:
            if (feed := source.open()).version == self._version:
                return feed
            feed.close()
            fix = "All workers must see the same files, and those must not change meanwhile."
            raise Changed("partitions found different sources", fix=fix, operation=source.name)

        steps = divided(steps, *self._share)
        run = Executor(source._replace(open=open_same), steps, "to_dask", False, None)
        with closing(run.values()) as items:
            for item in items:
                yield as_chunk(item) if "cupy" in sys.modules else item
