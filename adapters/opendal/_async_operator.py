"""The operator for asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import Unpack

from gds_store.memory.allocators import Array, allocator
from gds_store.memory.borrow import borrow
from gds_store.paths import StrPath
from gds_store.store.aio import offload
from gds_store.store.engine import Transfer

from . import _keywords
from ._operator import BaseOperator, Operator
from ._staging import payload
from .file import AsyncFile
from .types import Entry, Metadata, PresignedRequest


class AsyncOperator(BaseOperator):
    """`Operator` for asyncio. A verb needs a running loop, begins at once and returns a future.

    The CUDA stream and the GPU that count are those current when the verb is called.
    """

    def read(self, path: StrPath, **options: Unpack[_keywords.Read]) -> Awaitable[bytes]:
        return self._backend.start("read", path, **options)

    def read_array(
        self, path: StrPath, *, offset: int = 0, size: int | None = None, device: str | None = None
    ) -> Awaitable[Array]:
        loop = asyncio.get_running_loop()
        target = allocator("auto" if device is None else device, None)
        return loop.create_task(
            offload(
                self._backend.read_array, path, offset, size, target, remote=self._backend.remote
            )
        )

    def read_into(
        self, path: StrPath, out: object, *, offset: int = 0, stream: object = None
    ) -> Awaitable[Transfer]:
        loop = asyncio.get_running_loop()
        memory = borrow(out, writable=True, stream=stream)
        return loop.create_task(
            offload(self._backend.read_into, path, offset, memory, remote=self._backend.remote)
        )

    def write(
        self, path: StrPath, bs: object, **options: Unpack[_keywords.Write]
    ) -> Awaitable[None]:
        """An array is not copied, so leave it unchanged until the write is over."""
        return self._backend.start("write", path, payload(bs), **options)

    def open(
        self, path: StrPath, mode: str, **kwargs: Unpack[_keywords.Open]
    ) -> Awaitable[AsyncFile]:
        return self._backend.start("open", path, mode, **kwargs)

    def stat(self, path: StrPath, **options: Unpack[_keywords.Stat]) -> Awaitable[Metadata]:
        return self._backend.start("stat", path, **options)

    def exists(self, path: StrPath) -> Awaitable[bool]:
        return self._backend.start("exists", path)

    def list(
        self, path: StrPath, **options: Unpack[_keywords.List]
    ) -> Awaitable[AsyncIterator[Entry]]:
        return self._backend.start("list", path, **options)

    def scan(
        self, path: StrPath, **options: Unpack[_keywords.Scan]
    ) -> Awaitable[AsyncIterator[Entry]]:
        return self._backend.start("scan", path, **options)

    def create_dir(self, path: StrPath) -> Awaitable[None]:
        return self._backend.start("create_dir", path)

    def delete(self, path: StrPath, **options: Unpack[_keywords.Delete]) -> Awaitable[None]:
        return self._backend.start("delete", path, **options)

    def remove_all(self, path: StrPath) -> Awaitable[None]:
        return self._backend.start("remove_all", path)

    def copy(self, source: StrPath, target: StrPath) -> Awaitable[None]:
        return self._backend.start("copy", source, target)

    def rename(self, source: StrPath, target: StrPath) -> Awaitable[None]:
        return self._backend.start("rename", source, target)

    def check(self) -> Awaitable[None]:
        return self._backend.start("check")

    def presign_stat(
        self, path: StrPath, expire_second: int, **options: Unpack[_keywords.Stat]
    ) -> Awaitable[PresignedRequest]:
        return self._backend.start("presign_stat", path, expire_second, **options)

    def presign_read(
        self, path: StrPath, expire_second: int, **options: Unpack[_keywords.Stat]
    ) -> Awaitable[PresignedRequest]:
        return self._backend.start("presign_read", path, expire_second, **options)

    def presign_write(
        self, path: StrPath, expire_second: int, **options: Unpack[_keywords.Upload]
    ) -> Awaitable[PresignedRequest]:
        return self._backend.start("presign_write", path, expire_second, **options)

    def presign_delete(
        self, path: StrPath, expire_second: int, **options: Unpack[_keywords.Versioned]
    ) -> Awaitable[PresignedRequest]:
        return self._backend.start("presign_delete", path, expire_second, **options)

    def to_operator(self) -> Operator:
        return Operator._on(self._backend)
