"""The source of `from_iter`: any iterable."""

from __future__ import annotations

import gc
import hashlib
import io
import itertools
import os
from collections.abc import Collection, Generator, Iterable, Sized
from types import ModuleType
from typing import Any

import numpy as np

from gds_store.errors import FlowError
from gds_store.flow.contract import Item, StageReport
from gds_store.flow.sources.feed import Feed
from gds_store.memory.borrow import is_instance
from gds_store.memory.caller import Caller
from gds_store.runtime.process import Process

_NEAREST = 1000


class Opener:
    """A function that opens an iterable for each run, and an iterator for the first alone."""

    def __init__(self, iterable: Iterable[object]) -> None:
        if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
            raise TypeError(f"from_iter takes an iterable, not {type(iterable).__name__}")
        self._iterable = iterable
        self._first_run, self._process = [True], Process()

    @property
    def is_iterator(self) -> bool:
        return hasattr(self._iterable, "__next__") and iter(self._iterable) is self._iterable

    @property
    def is_counted(self) -> bool:
        """The length of what can only be iterated, such as a DataLoader, may be a guess."""
        is_indexed = isinstance(self._iterable, Sized) and hasattr(self._iterable, "__getitem__")
        return is_indexed or isinstance(self._iterable, Collection)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_iterable": _in_order(self._iterable)}

    def __call__(self) -> Feed:
        if self.is_iterator:
            if not self._process.is_current and _holds_open_file(self._iterable):
                raise FlowError(
                    "from_iter reads a file that was opened before a fork. The processes share "
                    "its position, so each would miss what the others read",
                    fix="Open it in each process: FlowDataset(lambda epoch: Flow.from_iter(...)).",
                )
            try:
                self._first_run.pop()
            except IndexError:
                raise FlowError(
                    f"from_iter was given a {type(self._iterable).__name__}, "
                    "and an earlier run has drawn from it",
                    fix="Give it something that can be iterated again, or make a new flow.",
                ) from None
        return _IterableFeed(_in_order(self._iterable))


def _holds_open_file(iterator: object) -> bool:
    """Looks at the objects nearest to it, as a generator, a `map` or a CSV reader wraps a file."""
    found, seen = [iterator], set[int]()
    for value in itertools.islice(found, _NEAREST):
        if isinstance(value, io.FileIO) and not value.closed and value.readable():
            return True
        if id(value) not in seen and not (callable(value) or isinstance(value, ModuleType)):
            seen.add(id(value))
            found += gc.get_referents(value)[:_NEAREST]
    return False


def _in_order(iterable: Iterable[Any]) -> Iterable[Any]:
    """A set has another order in another process, where its shards would overlap with ours."""
    if not isinstance(iterable, set | frozenset):
        return iterable
    try:
        return sorted(iterable)
    except TypeError:
        return sorted(iterable, key=repr)


def _described(value: object, depth: int = 3) -> object:
    """What is the same of it in every process."""
    if isinstance(value, str | bytes | int | float | range | np.generic):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray) and value.ndim and not value.dtype.hasobject:
        return value.shape, value.dtype.str, value.flat[:: value.size // 256 + 1].tobytes()
    if depth and isinstance(value, list | tuple | dict):
        members = value.items() if isinstance(value, dict) else value
        return len(value), [_described(one, depth - 1) for one in itertools.islice(members, 16)]
    return type(value).__name__


class _IterableFeed(Feed):
    def __init__(self, iterable: Iterable[object]) -> None:
        self._iterable = iterable
        self.stays_on_thread = is_instance(iterable, "sqlite3", "Cursor")  # It refuses any other.

    def items(self, share: slice, as_parts: bool, caller: Caller) -> Generator[Item, None, None]:
        values = iterator = iter(self._iterable)
        if share.start or share.step > 1:
            values = itertools.islice(iterator, share.start, None, share.step)
        try:
            yield from zip(values, itertools.count(share.start, share.step))
        finally:
            if iterator is not self._iterable and isinstance(iterator, Generator):
                iterator.close()

    def total(self, share: slice) -> int | None:
        try:
            return len(range(len(self._iterable))[share])  # type: ignore[arg-type]
        except (TypeError, OverflowError):  # Having a `__len__` is no promise that it works.
            return None

    def identity(self) -> object:
        is_plain, digest = isinstance(self._iterable, list | tuple | dict), hashlib.sha256()
        for value in self._iterable if is_plain else [self._iterable]:
            digest.update(ascii(_described(value)).encode())
        return self.total(slice(None)), digest.digest()

    def label(self, number: int) -> str:
        return f"item {number} of from_iter"

    def report(self, name: str, items: int, awaited_seconds: float) -> StageReport:
        return StageReport(name, items, reading_seconds=awaited_seconds)
