"""The backend of an operator. The operators only bind streams and devices, and call it."""

from __future__ import annotations

import asyncio
import functools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

from gds_store import Store, Transfer
from gds_store.raw import Allocator, Array, Memory, StrPath, offload
from gds_store.raw.clients import Service

from ._errors import translating
from ._paths import file_key_of, key_of
from .capability import Capability

# How many of a verb's first arguments are paths that take a turn in the order of writes. The real
# package, which serves the remote schemes, keeps no order.
_CHANGED_PATHS = {"write": 1, "delete": 1, "remove_all": 1, "copy": 2, "rename": 2}


class Backend(ABC):
    """OpenDAL's verbs for one scheme, with OpenDAL's arguments. It is immutable and picklable."""

    store: Store
    remote = True
    guard: AbstractContextManager[None] = translating  # around the calls of a reading file

    @abstractmethod
    def call(self, verb: str, *arguments: Any, **options: Any) -> Any:
        """Do a verb, and wait for it."""

    def start(self, verb: str, *arguments: Any, **options: Any) -> Awaitable[Any]:
        """Begin a verb. As in OpenDAL, it runs whether or not it is awaited."""
        work = functools.partial(self.call, verb, *arguments, **options)

        async def run() -> Any:
            changed = () if self.remote else arguments[: _CHANGED_PATHS.get(verb, 0)]
            places = self.store.engine.order.places(*map(key_of, changed)) if changed else ()
            return await offload(work, remote=self.remote, places=places)

        return asyncio.get_running_loop().create_task(run())

    def in_thread(self, work: Callable[..., Any], *arguments: Any) -> Awaitable[Any]:
        return asyncio.get_running_loop().create_task(offload(work, *arguments, remote=self.remote))

    @abstractmethod
    def layer(self, layer: Any) -> Backend: ...

    @abstractmethod
    def capability(self) -> Capability: ...

    @abstractmethod
    def storage(self) -> Service:
        """What a `Store` opens to reach the same objects."""

    @abstractmethod
    def describe(self) -> str:
        """The bracketed part of the operator's `repr`."""

    def read_array(self, path: StrPath, offset: int, size: int | None, target: Allocator) -> Array:
        with translating:
            return self.store.read_as(target, file_key_of(path), offset, size)

    def read_into(self, path: StrPath, offset: int, out: Memory) -> Transfer:
        with translating:
            return self.store.read_into(file_key_of(path), out, offset=offset)
