"""The schemes "gds" and "fs": OpenDAL's verbs on a store. No real operator is ever made."""

from __future__ import annotations

import asyncio
import mimetypes
import operator
import os
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

from opendal import exceptions

import gds_store as gs
from gds_store import Store
from gds_store.raw import Memory, Operation, StrPath, offload
from gds_store.raw.clients import Moment, ReadFile, Service, names_directory

from . import _attributes, _keywords, _listing
from ._backend import Backend
from ._errors import also, translating
from ._listing import AsyncLister
from ._paths import file_key_of, key_of
from .capability import Capability
from .file import threaded
from .layers import CapabilityOverrideLayer, Layer, MimeGuessLayer
from .types import Entry, Metadata

_CAPABILITIES = (
    *("stat", "read", "list", "copy", "rename", "create_dir", "shared"),
    *("delete", "delete_with_recursive", "write", "write_can_append", "write_can_empty"),
    *("write_can_multi", "write_with_if_not_exists", "write_with_user_metadata"),
)
_CONDITIONS = ("version", "if_match", "if_none_match", "if_modified_since", "if_unmodified_since")
_ENTRIES_AT_ONCE = 256


class Local(Backend):
    """The backend of "gds" and "fs".

    Of the options that its verbs ignore, some tune requests and some set HTTP headers.
    """

    remote = False

    def __init__(self, scheme: str, root: str, layers: tuple[Layer, ...] = ()) -> None:
        self._scheme, self._root, self._layers = scheme, root, layers
        self.store = Store(root, layers=[layer.local for layer in layers if layer.local])

    def __reduce__(self) -> Any:
        return Local, (self._scheme, self._root, self._layers)

    def layer(self, layer: Any) -> Local:
        if not isinstance(layer, Layer):
            raise TypeError(
                f"expected a layer from {__package__}.layers, not {type(layer).__name__}; "
                "those of the real package do not tell their settings"
            )
        return Local(self._scheme, self._root, (*self._layers, layer))

    def capability(self) -> Capability:
        values: dict[str, bool | int | None] = dict.fromkeys(_CAPABILITIES, True)
        for layer in self._layers:
            if isinstance(layer, CapabilityOverrideLayer):
                values |= layer.overrides
        return Capability(**values)

    def storage(self) -> Service:
        return self.store.service

    def describe(self) -> str:
        return f'("{self._scheme}", root="{self._root}")'

    def call(self, verb: str, *arguments: Any, **options: Any) -> Any:
        with translating:
            if options:
                _check_options(verb, arguments[0], options)
            return getattr(self, verb)(*arguments, **options)

    def start(self, verb: str, *arguments: Any, **options: Any) -> Awaitable[Any]:
        if verb.startswith("presign"):
            verb, arguments, options = "presign", (), {}
        started = super().start(verb, *arguments, **options)
        if verb == "open":
            return asyncio.create_task(threaded(started, Moment(), remote=False))
        if verb in ("list", "scan"):
            return asyncio.create_task(_lister(started))
        return started

    def read(
        self, path: StrPath, offset: int | None = None, size: int | None = None, **ignored: object
    ) -> bytes:
        return self.store.read_bytes(file_key_of(path), offset or 0, size, clamp=not size)

    def write(self, path: StrPath, data: bytes | Memory, **options: Any) -> None:
        if options.get("append") or options.get("user_metadata"):
            with self.open(path, "wb", **options) as file:
                file.write(data)
        else:
            key, exclusive = file_key_of(path), bool(options.get("if_not_exists"))
            with self._creating(key, exclusive):
                self.store.write(key, data, if_not_exists=exclusive)

    def open(self, path: StrPath, mode: str, /, **options: Any) -> Any:
        if mode not in ("rb", "wb"):
            raise gs.Unsupported(f'mode must be "rb" or "wb", not {mode!r}')
        key = file_key_of(path)
        if mode == "rb":
            offset, size = options.get("offset") or 0, options.get("size")
            return _narrowed(self.store.open(key), offset, size)
        exclusive = bool(options.get("if_not_exists"))
        appending = options.get("append") and not exclusive
        with self._creating(key, exclusive):
            file = self.store.open(key, "xb" if exclusive else "ab" if appending else "wb")
        with ExitStack() as on_failure, Operation("open", key):
            on_failure.push(file)
            if user_metadata := options.get("user_metadata"):
                # On the draft, so that the bytes and their metadata appear together.
                draft = file.descriptor()
                _attributes.update(self._path(key) if appending else draft, user_metadata)
            on_failure.pop_all()
        return file

    def stat(self, path: StrPath, **ignored: object) -> Metadata:
        key = key_of(path)
        found = self.store.stat(key)
        if names_directory(path) and not found.is_dir:
            error = gs.NotADirectory("it is a file", operation="stat", path=os.fspath(path))
            raise also(error, exceptions.NotFound)
        guesses = not found.is_dir and any(isinstance(x, MimeGuessLayer) for x in self._layers)
        content_type = mimetypes.guess_type(f"x{os.path.splitext(key)[1]}")[0] if guesses else None
        with Operation("stat", key):
            return _listing.metadata(found, content_type, _attributes.read(self._path(key)))

    def exists(self, path: StrPath) -> bool:
        with suppress(exceptions.NotFound):
            return self.store.exists(_normalized(path))
        return False

    def list(
        self, path: StrPath, recursive: bool | None = None, **ignored: object
    ) -> Iterator[Entry]:
        return _listing.entries(self.store, key_of(path), names_directory(path), bool(recursive))

    def scan(self, path: StrPath, **ignored: object) -> Iterator[Entry]:
        return self.list(path, recursive=True)

    def create_dir(self, path: StrPath) -> None:
        if not names_directory(path):
            error = gs.NotADirectory('a directory\'s path ends in "/"', path=os.fspath(path))
            raise also(error, exceptions.NotADirectory)
        try:
            self.store.create_dir(key_of(path))
        except gs.AlreadyExists as error:
            raise also(error, exceptions.AlreadyExists) from None

    def delete(self, path: StrPath, recursive: bool | None = None, **ignored: object) -> None:
        if recursive and not key_of(path):
            for entry in self.list("/"):
                if entry.path != "/":
                    self.store.delete(entry.path.removesuffix("/"), recursive=True)
        else:
            self.store.delete(_normalized(path), recursive=bool(recursive))

    def remove_all(self, path: StrPath) -> None:
        self.delete(path, recursive=True)

    def copy(self, source: StrPath, target: StrPath) -> None:
        old, new = _distinct(source, target)
        self.store.stat(old)  # so that only the target's parents can be in the way below
        with self._creating(new):
            self.store.copy(old, new)
        with Operation("copy", old, new):
            _attributes.update(self._path(new), _attributes.read(self._path(old)) or {})

    def rename(self, source: StrPath, target: StrPath) -> None:
        old, new = _distinct(source, target)
        self.store.stat(old)
        with self._creating(new):
            self.store.rename(old, new)

    def check(self) -> None:
        next(self.list("/"), None)

    def presign(self) -> None:
        raise gs.Unsupported("local files have no URL to sign")

    def _path(self, key: str) -> str:
        return os.path.join(self._root, key)

    @contextmanager
    def _creating(self, key: str, exclusive: bool = False) -> Iterator[None]:
        """Names what is in the way of a new file as OpenDAL does."""
        try:
            yield
        except gs.NotADirectory as error:
            if os.path.isfile(os.path.dirname(self._path(key))):
                raise also(error, exceptions.AlreadyExists) from error.__cause__
            raise
        except gs.IsADirectory as error:
            if exclusive:
                raise also(error, exceptions.ConditionNotMatch) from error.__cause__
            raise
        except gs.AlreadyExists as error:
            if not exclusive:
                raise also(error, exceptions.Unexpected) from error.__cause__
            raise


def _check_options(verb: str, path: StrPath, options: Mapping[str, Any]) -> None:
    _keywords.check_names(verb, options)
    for name, value in options.items():
        if value is None:
            continue
        if name in _CONDITIONS:
            if verb in ("read", "write", "open"):
                file_key_of(path)  # OpenDAL tells of a directory first.
            raise gs.Unsupported(f"local files do not support {name}", operation=verb)
        if name in ("offset", "size") and operator.index(value) < 0:
            raise OverflowError(f"{name} cannot be negative")


def _narrowed(file: ReadFile, offset: int, size: int | None) -> ReadFile:
    """A new file, in which a range of the object looks like all of it."""
    length = file.raw.size
    if size and offset + size > length:
        file.close()
        raise gs.OutOfRange(f"the file has {length} bytes", operation="open", path=file.name)
    file.raw.start = min(offset, length)
    file.raw.size = length - file.raw.start if size is None else size
    return file


def _normalized(path: StrPath) -> str:
    """The key, with a final "/" if the path can only mean a directory."""
    key = key_of(path)
    return f"{key}/" if key and names_directory(path) else key


def _distinct(source: StrPath, target: StrPath) -> tuple[str, str]:
    old, new = file_key_of(source), file_key_of(target)
    if old == new:
        error = gs.InvalidPath("the source is the target", path=os.fspath(source))
        raise also(error, exceptions.IsSameFile)
    return old, new


async def _lister(started: Awaitable[Iterator[Entry]]) -> AsyncIterator[Entry]:
    listing = await started
    return AsyncLister(lambda: offload(list, islice(listing, _ENTRIES_AT_ONCE), remote=False))
