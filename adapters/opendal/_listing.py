"""A store's listings, as OpenDAL shapes them."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import gds_store as gs

from ._errors import translating
from .types import Entry, EntryMode, Metadata


def metadata(
    found: gs.Metadata, content_type: str | None = None, user_metadata: dict[str, str] | None = None
) -> Metadata:
    mode = EntryMode.Dir if found.is_dir else EntryMode.File
    return Metadata(mode, found.size, found.modified, content_type, user_metadata)


def entries(store: gs.Store, key: str, is_dir: bool, recursive: bool) -> Iterator[Entry]:
    """A directory and what it holds, or else all that begins with `key`. What is missing is empty.

    A recursive listing has each directory after its content, so it can be deleted in order.
    """
    with translating:
        if is_dir:
            yield from _directory(store, key, recursive)
            return
        for found in _children(store, key.rpartition("/")[0], False) or ():
            if not found.path.startswith(key):
                continue
            if recursive and found.metadata.is_dir:
                yield from _directory(store, found.path, True)
            else:
                yield _entry(found)


class AsyncLister(AsyncIterator[Entry]):
    """A listing for asyncio. `anext` gives a future, and cancelling that loses no entry.

    `more` gives the next entries, and none at the end.
    """

    def __init__(self, more: Callable[[], Awaitable[list[Entry]]]) -> None:
        self._more = more
        self._ready: deque[Entry] = deque()
        self._fetch: asyncio.Future[bool] | None = None

    def __anext__(self) -> Awaitable[Entry]:
        if not self._ready:
            return asyncio.ensure_future(self._after_fetch())
        (future := asyncio.get_running_loop().create_future()).set_result(self._ready.popleft())
        return future

    async def _after_fetch(self) -> Entry:
        while not self._ready:
            if self._fetch is None:
                self._fetch = asyncio.ensure_future(self._refill())
            await asyncio.wait([fetch := self._fetch])
            self._fetch = None if self._fetch is fetch else self._fetch
            if not fetch.result():
                raise StopAsyncIteration
        return self._ready.popleft()

    async def _refill(self) -> bool:
        self._ready.extend(found := await self._more())
        return bool(found)


def _directory(store: gs.Store, key: str, recursive: bool) -> Iterator[Entry]:
    if (children := _children(store, key, recursive)) is None:
        return
    itself = Entry(f"{key}/", Metadata(EntryMode.Dir))
    if not recursive:
        yield itself
        yield from map(_entry, children)
        return
    directories = [itself]
    for entry in map(_entry, children):
        if entry.metadata.is_dir:
            directories.append(entry)
        else:
            yield entry
    yield from reversed(directories)


def _children(store: gs.Store, key: str, recursive: bool) -> Iterator[gs.Entry] | None:
    try:
        return store.list(key, recursive=recursive)
    except (gs.NotFound, gs.NotADirectory):
        return None


def _entry(found: gs.Entry) -> Entry:
    return Entry(found.path + "/" * found.metadata.is_dir, metadata(found.metadata))
