"""The guard around every call to the real package."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import TypeVar

from gds_store.raw.clients import opendal_forks, scrub

from ._errors import translating

T = TypeVar("T")


class Guard:
    """A context that refuses a forked child, which would hang, and takes secrets out of errors."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self.settings = settings

    def __enter__(self) -> None:
        with translating:
            opendal_forks.check()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (scrub(error.args[0], self.settings),)

    def each(self, items: Iterator[T]) -> Iterator[T]:
        while True:
            with self:
                item = next(items, None)
            if item is None:
                return
            yield item

    async def next_of(self, items: AsyncIterator[T]) -> list[T]:
        """The next item, or none at the end."""
        with self:
            item = await anext(items, None)
        return [] if item is None else [item]
