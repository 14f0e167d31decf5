"""The blocking operator, and what it shares with the one for asyncio."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from gds_store.memory.allocators import Array, allocator
from gds_store.memory.borrow import borrow
from gds_store.paths import StrPath
from gds_store.services.contract import Service
from gds_store.store.engine import Transfer

from . import _keywords, _schemes
from ._backend import Backend
from ._staging import payload
from .capability import Capability
from .file import File
from .layers import Layer
from .types import Entry, Metadata

if TYPE_CHECKING:
    import opendal.layers
    from opendal.config import ServiceConfig
    from opendal.services import Scheme

    from ._async_operator import AsyncOperator


class BaseOperator:
    def __init__(self, scheme: str | Scheme, **kwargs: str) -> None:
        self._backend = _schemes.from_scheme(scheme, kwargs)

    @classmethod
    def from_uri(cls, uri: str, **kwargs: str) -> Self:
        """Open "gds:///data", "s3://bucket/root" and the like. Keywords override the query."""
        return cls._on(_schemes.from_uri(uri, kwargs))

    @classmethod
    def from_config(cls, config: ServiceConfig | dict[str, Any]) -> Self:
        return cls._on(_schemes.from_config(config))

    @classmethod
    def _on(cls, backend: Backend) -> Self:
        operator = cls.__new__(cls)
        operator._backend = backend
        return operator

    def layer(self, layer: Layer | opendal.layers.Layer) -> Self:
        """A new operator, with the layer around this one."""
        return self._on(self._backend.layer(layer))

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
        return cast(File, self._backend.call("open", path, mode, **kwargs))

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
        from ._async_operator import AsyncOperator  # It imports this module.

        return AsyncOperator._on(self._backend)
