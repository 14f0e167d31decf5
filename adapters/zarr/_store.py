"""Zarr's keys and values, as the paths and objects of a store."""

from __future__ import annotations

import builtins
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from zarr.abc.store import ByteRequest
from zarr.abc.store import Store as ZarrStore
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype
from zarr.core.common import concurrent_map

from gds_store import AlreadyExists, Entry, IsADirectory, NotFound, Store, Unsupported
from gds_store.raw import Allocator, Array, StrPath, io_depth, offload, to_key

from ._reading import NO_SUCH_KEY, Dispatcher, allocator_for, read, read_ranges

Requests = Sequence[ByteRequest | None]


class GdsStore(ZarrStore):
    """A Zarr store. Values go to the GPU if Zarr's buffer prototype says so, else to the host.

    Args:
        url: The root: a path, a URL, a `gds_store.Store`, or a `(store, path)` pair.
        read_only: Refuse writes and deletions.
        durable: Sync each value as it is written. Either way it is replaced whole.
    """

    supports_writes = True
    supports_deletes = True
    supports_listing = True

    def __init__(
        self,
        url: StrPath | Store | tuple[Store, StrPath],
        *,
        read_only: bool = False,
        durable: bool = False,
    ) -> None:
        super().__init__(read_only=read_only)
        match url:
            case (Store() as store, path):
                root = to_key(path)
            case tuple():
                raise TypeError("a pair is a gds_store.Store and a path within it")
            case _:
                store, root = url if isinstance(url, Store) else Store(url), ""
        self._store = store.files_only()
        self._prefix = f"{root}/" if root else ""
        self._durable = durable
        self._dispatcher = Dispatcher()
        service = store.service
        self._place = repr(service)
        self._identity = service.identity(f"{self._prefix}zarr.json") or (service, root)

    def with_read_only(self, read_only: bool = False) -> Self:
        return type(self)((self._store, self._prefix), read_only=read_only, durable=self._durable)

    def __repr__(self) -> str:
        below = f", {self._prefix[:-1]!r}" if self._prefix else ""
        return f"GdsStore({self._place}{below})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GdsStore) and self._identity == other._identity

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        prototype = prototype or default_buffer_prototype()
        path, target = self._prefix + key, allocator_for(prototype)
        array = await self._dispatcher.read(self._store, path, byte_range, target)
        return None if array is None else prototype.buffer.from_array_like(array)

    def get_sync(
        self,
        key: str,
        *,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        prototype = prototype or default_buffer_prototype()
        array = read(self._store, self._prefix + key, byte_range, allocator_for(prototype))
        return None if array is None else prototype.buffer.from_array_like(array)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[Buffer | None]:
        """The ranges of one key are one transfer."""
        wanted, places = list(key_ranges), defaultdict(builtins.list)
        for place, (key, _) in enumerate(wanted):
            places[key].append(place)
        found: builtins.list[Buffer | None] = [None] * len(wanted)

        async def get_all(key: str) -> None:
            requests = [wanted[place][1] for place in places[key]]
            if len(requests) == 1:
                found[places[key][0]] = await self.get(key, prototype, requests[0])
            elif buffers := await self._ranges_later(key, requests, prototype):
                for place, buffer in zip(places[key], buffers, strict=True):
                    found[place] = buffer

        await concurrent_map([(key,) for key in places], get_all, limit=io_depth())
        return found

    async def get_ranges(
        self, key: str, byte_ranges: Requests, *, prototype: BufferPrototype, **tuning: object
    ) -> AsyncIterator[Sequence[tuple[int, Buffer | None]]]:
        """Zarr's newer releases ask so for the chunks of a shard."""
        yield _numbered(key, await self._ranges_later(key, byte_ranges, prototype))

    def get_ranges_sync(
        self, key: str, byte_ranges: Requests, *, prototype: BufferPrototype, **tuning: object
    ) -> Sequence[tuple[int, Buffer | None]]:
        return _numbered(key, self._ranges(key, byte_ranges, prototype, allocator_for(prototype)))

    async def _ranges_later(
        self, key: str, requests: Requests, prototype: BufferPrototype
    ) -> builtins.list[Buffer] | None:
        read = partial(self._ranges, key, requests, prototype, allocator_for(prototype))
        return await offload(read, remote=self._store.remote)

    def _ranges(
        self, key: str, requests: Requests, prototype: BufferPrototype, target: Allocator
    ) -> builtins.list[Buffer] | None:
        arrays = read_ranges(self._store, self._prefix + key, requests, target)
        return None if arrays is None else [*map(prototype.buffer.from_array_like, arrays)]

    async def exists(self, key: str) -> bool:
        try:
            await self.getsize(key)
        except NotFound:
            return False
        return True

    async def getsize(self, key: str) -> int:
        with suppress(*NO_SUCH_KEY):
            if not (metadata := await self._store.aio.stat(self._prefix + key)).is_dir:
                return metadata.size
        raise NotFound("there is no such key", operation="stat", path=self._prefix + key)

    async def getsize_prefix(self, prefix: str) -> int:
        return sum([entry.metadata.size async for entry in self._entries(prefix, recursive=True)])

    async def set(self, key: str, value: Buffer) -> None:
        await self._store.aio.write(self._prefix + key, self._data(value), durable=self._durable)

    def set_sync(self, key: str, value: Buffer) -> None:
        self._store.write(self._prefix + key, self._data(value), durable=self._durable)

    async def set_if_not_exists(self, key: str, value: Buffer) -> None:
        path, data = self._prefix + key, self._data(value)
        try:
            with suppress(AlreadyExists):
                await self._store.aio.write(path, data, if_not_exists=True, durable=self._durable)
        except Unsupported:  # Zarr creates groups by this, and settles for looking first.
            await super().set_if_not_exists(key, value)

    def _data(self, value: Buffer) -> object:
        self._check_writable()
        if not isinstance(value, Buffer):
            raise TypeError(f"a value is a Zarr Buffer, not {type(value).__name__}")
        array: Array = value.as_array_like()
        return array if array.flags.c_contiguous else array.copy()

    async def delete(self, key: str) -> None:
        places = self._store.engine.order.places(to_key(self._prefix + key))
        await offload(self.delete_sync, key, remote=self._store.remote, places=places)

    def delete_sync(self, key: str) -> None:
        self._check_writable()
        try:
            self._store.delete(self._prefix + key)
        except IsADirectory:  # Only now, since in a bucket recursion costs a listing.
            self._store.delete(self._prefix + key, recursive=True)

    async def delete_dir(self, prefix: str) -> None:
        self._check_writable()
        if folder := to_key(prefix):
            await self._store.aio.delete(f"{self._prefix}{folder}/", recursive=True)
        else:
            for path in [entry.path async for entry in self._entries("", recursive=False)]:
                await self._store.aio.delete(path, recursive=True)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        """The keys below a directory. As in Zarr's `LocalStore`, a prefix is whole names."""
        async for entry in self._entries(prefix, recursive=True):
            if not entry.metadata.is_dir:
                yield entry.path.removeprefix(self._prefix)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        async for entry in self._entries(prefix, recursive=False):
            yield entry.path.rpartition("/")[2]

    async def _entries(self, prefix: str, *, recursive: bool) -> AsyncIterator[Entry]:
        with suppress(*NO_SUCH_KEY):
            path = self._prefix + prefix.rstrip("/")
            async for entry in self._store.aio.list(path, recursive=recursive):
                yield entry


def _numbered(key: str, buffers: list[Buffer] | None) -> list[tuple[int, Buffer | None]]:
    if buffers is None:
        raise ExceptionGroup("there is no such key", [NotFound("there is no such key", path=key)])
    return list(enumerate(buffers))
