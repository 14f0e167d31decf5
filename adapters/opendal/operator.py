"""The blocking operator, and the one for asyncio."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from gds_store import Transfer
from gds_store.raw import Array, StrPath, allocator, borrow
from gds_store.raw.clients import Service

from . import _keywords, _schemes
from ._backend import Backend
from .capability import Capability
from .file import AsyncFile, File, payload
from .layers import Layer
from .types import Entry, Metadata, PresignedRequest

if TYPE_CHECKING:
    import opendal.layers
    from opendal.config import ServiceConfig
    from opendal.services import Scheme

__all__ = ["AsyncOperator", "Operator"]


class BaseOperator:
    """The members that both kinds of operator share."""

    def __init__(self, scheme: str | Scheme | Backend, **kwargs: str) -> None:
        if not isinstance(scheme, Backend):
            scheme = _schemes.from_scheme(scheme, kwargs)
        self._backend = scheme

    @classmethod
    def from_uri(cls, uri: str, **kwargs: str) -> Self:
        """Open "gds:///data", "s3://bucket/root" and the like. Keywords override the query."""
        return cls(_schemes.from_uri(uri, kwargs))

    @classmethod
    def from_config(cls, config: ServiceConfig | dict[str, Any]) -> Self:
        return cls(_schemes.from_config(config))

    def layer(self, layer: Layer | opendal.layers.Layer) -> Self:
        """A new operator, with the layer around this one."""
        return type(self)(self._backend.layer(layer))

    def capability(self) -> Capability:
        return self._backend.capability()

    def __gds_store__(self) -> Service:
        return self._backend.storage()

    def __repr__(self) -> str:
        return type(self).__name__ + self._backend.describe()


class Operator(BaseOperator):
    """`opendal.Operator`, with arrays and GPU memory. It is thread-safe and picklable.

    Args:
        scheme: "gds" or "fs" for a directory, or any other scheme of OpenDAL.
        kwargs: The service's settings, such as `root`.
    """

    def read(self, path: StrPath, **options: Unpack[_keywords.Read]) -> bytes:
        return cast(bytes, self._backend.call("read", path, **options))

    def read_array(
        self, path: StrPath, *, offset: int = 0, size: int | None = None, device: str | None = None
    ) -> Array:
        """As `Store.read`: a new uint8 array, by default on the current GPU if there is one.

        Raises:
            RangeNotSatisfied: The range does not lie within the object.
        """
        target = allocator("auto" if device is None else device, None)
        return self._backend.read_array(path, offset, size, target)

    def read_into(
        self, path: StrPath, out: object, *, offset: int = 0, stream: object = None
    ) -> Transfer:
        """As `Store.read_into`: fill all of `out`, in host or device memory.

        Raises:
            RangeNotSatisfied: The object ends before `out` is full, which is then untouched.
        """
        return self._backend.read_into(path, offset, borrow(out, writable=True, stream=stream))

    def write(self, path: StrPath, bs: object, **options: Unpack[_keywords.Write]) -> None:
        """Write the bytes of an array, or of a list of arrays, from host or device memory."""
        self._backend.call("write", path, payload(bs), **options)

    def open(self, path: StrPath, mode: str, **kwargs: Unpack[_keywords.Open]) -> File:
        """`mode` is "rb" or "wb"."""
        return File(self._backend.call("open", path, mode, **kwargs), self._backend.guard)

    def stat(self, path: StrPath, **options: Unpack[_keywords.Stat]) -> Metadata:
        return cast(Metadata, self._backend.call("stat", path, **options))

    def exists(self, path: StrPath) -> bool:
        return cast(bool, self._backend.call("exists", path))

    def list(self, path: StrPath, **options: Unpack[_keywords.List]) -> Iterator[Entry]:
        """With a final "/", a directory and its content; without, all that has this prefix."""
        return cast("Iterator[Entry]", self._backend.call("list", path, **options))

    def scan(self, path: StrPath, **options: Unpack[_keywords.Scan]) -> Iterator[Entry]:
        """A recursive `list`."""
        return cast("Iterator[Entry]", self._backend.call("scan", path, **options))

    def create_dir(self, path: StrPath) -> None:
        """`path` must end in "/"."""
        self._backend.call("create_dir", path)

    def delete(self, path: StrPath, **options: Unpack[_keywords.Delete]) -> None:
        """What is missing counts as deleted."""
        self._backend.call("delete", path, **options)

    def remove_all(self, path: StrPath) -> None:
        """A recursive `delete`."""
        self._backend.call("remove_all", path)

    def copy(self, source: StrPath, target: StrPath) -> None:
        self._backend.call("copy", source, target)

    def rename(self, source: StrPath, target: StrPath) -> None:
        self._backend.call("rename", source, target)

    def check(self) -> None:
        """Raise unless the storage can be listed."""
        self._backend.call("check")

    def to_async_operator(self) -> AsyncOperator:
        return AsyncOperator(self._backend)


class AsyncOperator(BaseOperator):
    """`Operator` for asyncio. A verb needs a running loop, begins at once and returns a future.

    The CUDA stream and the GPU that count are those current when the verb is called.
    """

    def read(self, path: StrPath, **options: Unpack[_keywords.Read]) -> Awaitable[bytes]:
        return self._backend.start("read", path, **options)

    def read_array(
        self, path: StrPath, *, offset: int = 0, size: int | None = None, device: str | None = None
    ) -> Awaitable[Array]:
        target = allocator("auto" if device is None else device, None)
        return self._backend.in_thread(self._backend.read_array, path, offset, size, target)

    def read_into(
        self, path: StrPath, out: object, *, offset: int = 0, stream: object = None
    ) -> Awaitable[Transfer]:
        memory = borrow(out, writable=True, stream=stream)
        return self._backend.in_thread(self._backend.read_into, path, offset, memory)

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
        return Operator(self._backend)
