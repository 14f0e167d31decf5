"""Every other scheme: the real package does the work, and a store around it moves the arrays."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Mapping
from typing import Any
from urllib.parse import parse_qsl

import opendal

from gds_store import Store
from gds_store.raw import Memory, StrPath, check_cancelled, copy
from gds_store.raw.clients import BYTES, Moment, Service, WriteFile, of_operator, opendal_forks

from ._backend import Backend
from ._errors import translating
from ._foreign_files import AsyncForeignFile, ForeignWriter
from ._guard import Guard
from ._keywords import check_names
from ._listing import AsyncLister
from ._paths import file_key_of
from .capability import Capability
from .file import PIECE_BYTES, File, threaded
from .layers import Layer

_MOST_PARTS = 10_000  # in an upload to S3 and its like
_CONCURRENT_PARTS = 4

# The real classmethod, or None for the constructor, and its arguments.
Recipe = tuple[str | None, Any, Mapping[str, str]]


class Foreign(Backend):
    """The backend of the schemes that the real package serves."""

    guard: Guard

    def __init__(self, real: opendal.Operator, recipe: Recipe, layers: tuple[Layer, ...]) -> None:
        self._real, self._recipe, self._layers = real, recipe, layers
        self._async = real.to_async_operator()
        self.guard = _guard_for(recipe)

    @staticmethod
    def open(recipe: Recipe, layers: tuple[Layer, ...] = ()) -> Foreign:
        method, argument, options = recipe
        construct = getattr(opendal.Operator, method) if method else opendal.Operator
        with _guard_for(recipe):
            opendal_forks.note_use()
            real = construct(argument, **options)
        for layer in layers:
            real = real.layer(layer.real)
        return Foreign(real, recipe, layers)

    def __reduce__(self) -> Any:
        return Foreign.open, (self._recipe, self._layers)

    @functools.cached_property
    def store(self) -> Store:  # type: ignore[override]
        return Store(self.storage())

    def layer(self, layer: Any) -> Foreign:
        with self.guard:
            if isinstance(layer, Layer):
                return Foreign(self._real.layer(layer.real), self._recipe, (*self._layers, layer))
            return Foreign(self._real.layer(layer), self._recipe, self._layers)

    def capability(self) -> Capability:
        return self._real.capability()  # type: ignore[return-value]

    def storage(self) -> Service:
        return of_operator(self._real, self.guard.settings)

    def describe(self) -> str:
        return repr(self._real).removeprefix("Operator")

    def call(self, verb: str, *arguments: Any, **options: Any) -> Any:
        with self.guard:
            if verb == "write" and isinstance(arguments[1], Memory):
                return self._write(*arguments, **options)
            if verb == "open":
                return self._open(*arguments, **_given(options))
            result = getattr(self._real, verb)(*arguments, **options)
        return self.guard.each(result) if verb in ("list", "scan") else result

    def start(self, verb: str, *arguments: Any, **options: Any) -> Awaitable[Any]:
        if verb == "write" and isinstance(arguments[1], Memory):
            return super().start(verb, *arguments, **options)
        loop = asyncio.get_running_loop()
        if verb == "open" and arguments[1] == "wb":
            started = super().start(verb, *arguments, **options)
            return loop.create_task(threaded(started, Moment(), remote=True))
        return loop.create_task(self._call_async(verb, arguments, options))

    def _open(self, path: StrPath, mode: str, /, **options: Any) -> Any:
        real = self._real.open(path, mode, **options)
        if real.readable():
            return real
        writer = ForeignWriter(real, self.guard, self._real.capability().write_can_multi)
        mode = "ab" if options.get("append") else "wb"
        return WriteFile(self.store, file_key_of(path), mode, writer)

    async def _call_async(self, verb: str, arguments: Any, options: dict[str, Any]) -> Any:
        with self.guard:
            if verb == "open":
                file = await self._async.open(*arguments, **_given(options))
                return AsyncForeignFile(file, self.guard)
            result = await getattr(self._async, verb)(*arguments, **options)
        if verb in ("list", "scan"):
            return AsyncLister(functools.partial(self.guard.next_of, aiter(result)))
        return None if result == () else result  # which is how it spells None in asyncio

    def _write(self, path: StrPath, data: Memory, **options: Any) -> None:
        check_names("write", options)
        given = _given(options)
        if data.nbytes <= PIECE_BYTES or not self._real.capability().write_can_multi:
            whole, memory = BYTES.empty(data.nbytes)
            copy(data, memory)
            check_cancelled()
            self._real.write(path, whole, **given)
        elif given.keys() <= {"if_not_exists"}:
            with translating:
                exclusive = given.get("if_not_exists", False)
                self.store.write(file_key_of(path), data, if_not_exists=exclusive)
        else:  # A store knows nothing of content types and the like.
            chunk = max(PIECE_BYTES, data.nbytes // _MOST_PARTS + 1)
            tuning = {"chunk": chunk, "concurrent": _CONCURRENT_PARTS}
            with File(self._open(path, "wb", **tuning | given)) as file:
                file.write(data)
                check_cancelled()


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """The real `open` takes no None, though the other verbs do."""
    return {name: value for name, value in options.items() if value is not None}


def _guard_for(recipe: Recipe) -> Guard:
    _, argument, options = recipe
    inline = argument if isinstance(argument, dict) else parse_qsl(str(argument).partition("?")[2])
    return Guard({str(name): str(value) for name, value in dict(inline, **options).items()})
