"""The store: a root in some storage, and the verbs that read and write below it."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from gds_store import checks
from gds_store.errors import Operation
from gds_store.layers import Retry
from gds_store.memory import devices
from gds_store.memory.allocators import Allocator, Array, normalize
from gds_store.memory.borrow import borrow
from gds_store.memory.regions import Memory
from gds_store.paths import StrPath
from gds_store.routes.choice import Choice
from gds_store.services.contract import Entry, Metadata, Service
from gds_store.services.urls import open_service
from gds_store.store.base import StoreBase
from gds_store.store.engine import Engine, Settings, Transfer
from gds_store.store.read_file import ReadFile
from gds_store.store.write_file import WriteFile
from gds_store.transfer.plans import Tuning

if TYPE_CHECKING:
    from concurrent.futures import Future

    from opendal import AsyncOperator, Operator

    from gds_store.store.aio import AsyncStore


T = TypeVar("T")


class Store(StoreBase):
    """The objects below one root, which it reads and writes to and from host or GPU memory.

    It is thread-safe and picklable. Paths are relative to the root, with "/" between names.

    Args:
        url: A directory; "memory://"; an HTTP URL; any URL or operator of OpenDAL's;
            a filesystem or chained URL of fsspec's; or a service.
        device: Where results go: "cpu", "cuda", "cuda:N", or "auto", which is the calling
            thread's current GPU if there is one, and otherwise the host.
        framework: Whose arrays come back: "torch", "jax", or None for CuPy's and NumPy's.
        gds: "auto" takes cuFile where it works and pays, and "never" does not. Under "require"
            every device transfer goes by cuFile or raises `GdsUnavailable`.
        page_cache: "use", "bypass", or "auto", which asks the kernel what is cached.
        layers: Each wraps the service in another, the first innermost. A remote service gets a
            `Retry` unless there is one.
        options: The service's own settings, under OpenDAL's names.
        threads: The most threads, or remote requests, for one transfer. The default follows the
            machine and the network.
        staging_bytes: The most staging memory to use: 128 MiB by default, and at least 8 MiB.
        on_transfer: Called with the `Transfer` of each read and write, maybe on another thread.

    Raises:
        DeviceError: `device` names a GPU, and the GPU, its driver or CuPy is missing.
    """

    def __init__(
        self,
        url: StrPath | Service | Operator | AsyncOperator,
        *,
        device: str = "auto",
        framework: Literal["torch", "jax"] | None = None,
        gds: Literal["auto", "never", "require"] = "auto",
        page_cache: Literal["auto", "use", "bypass"] = "auto",
        layers: Iterable[Callable[[Service], Service]] = (),
        options: Mapping[str, object] | None = None,
        threads: int | None = None,
        staging_bytes: int | None = None,
        on_transfer: Callable[[Transfer], object] | None = None,
    ) -> None:
        device, library = normalize(device, framework)
        _check_choice("gds", gds, ("auto", "never", "require"))
        _check_choice("page_cache", page_cache, ("auto", "use", "bypass"))
        if on_transfer is not None and not callable(on_transfer):
            raise TypeError(f"on_transfer must be callable, not {type(on_transfer).__name__}")
        if threads is not None:
            threads = checks.positive("threads", threads)
        if staging_bytes is None:
            staging_bytes = Tuning().staging_bytes
        tuning = Tuning(
            page_cache, threads, min(checks.positive("staging_bytes", staging_bytes), 1 << 62)
        )
        devices.check(device)
        service = open_service(url, options or {})
        layers = tuple(layers)
        if service.remote and not any(isinstance(layer, Retry) for layer in layers):
            layers = (Retry(), *layers)
        for layer in layers:
            if not isinstance(service := layer(service), Service):
                raise TypeError(f"a layer must return a service, not {type(service).__name__}")
        settings = Settings(device, library, gds, tuning, on_transfer)
        self._open_engine = Engine(service, settings)

    def close(self) -> None:
        """Refuse further calls. Calls under way finish, and open files stay usable."""
        self._open_engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if engine := self._open_engine:
            return f"Store({engine.service!r}, device={engine.settings.device!r})"
        return "<closed Store>"

    @property
    def aio(self) -> AsyncStore:
        """The same verbs for asyncio."""
        from gds_store.store.aio import AsyncStore  # asyncio is slow to import

        return AsyncStore(self, self.open)

    def stat(self, path: StrPath) -> Metadata:
        """Describe a file or a directory, following symbolic links."""
        return self.engine.tree.stat(path)

    def exists(self, path: StrPath) -> bool:
        """Whether anything has this path. Where that cannot be told, the error is raised."""
        return self.engine.tree.exists(path)

    def read(
        self, path: StrPath, *, offset: int = 0, size: int | None = None, device: str | None = None
    ) -> Array:
        """Read `size` bytes, or all to the end, into a new one-dimensional uint8 array.

        Raises:
            OutOfRange: The range does not lie within the object.
        """
        engine = self.engine
        return engine.read(path, offset, size, engine.allocator(device))

    @overload
    def read_into(
        self,
        path: StrPath,
        out: object,
        *,
        offset: int = 0,
        stream: object = None,
        wait: Literal[True] = True,
    ) -> Transfer: ...
    @overload
    def read_into(
        self,
        path: StrPath,
        out: object,
        *,
        offset: int = 0,
        stream: object = None,
        wait: Literal[False],
    ) -> Future[Transfer]: ...
    def read_into(
        self,
        path: StrPath,
        out: object,
        *,
        offset: int = 0,
        stream: object = None,
        wait: bool = True,
    ) -> Transfer | Future[Transfer]:
        """Fill all of `out`, an array or a list of arrays. On return any stream may use it.

        It first waits for `stream`; without one, for the current stream of the array's library.
        With `wait=False` it returns a future at once. The read then follows the work that the
        stream holds now, and owns `out` until the future is done.

        Raises:
            OutOfRange: The object ends before `out` is full, which is then untouched.
        """
        memory = borrow(out, writable=True, stream=stream)
        if wait:
            return self.engine.read_into(path, offset, memory)
        return _later(self.engine, partial(self.engine.read_into, path, offset), memory)

    def read_ranges(
        self,
        path: StrPath,
        offsets: ArrayLike,
        sizes: ArrayLike,
        *,
        out: object = None,
        device: str | None = None,
        stream: object = None,
        wait: bool = True,
    ) -> Array:
        """Read ranges of one version, packed in the order asked. They may overlap or repeat.

        `sizes` may be one number for all. The result is a new uint8 array, or else `out`, which
        must have exactly as many bytes as the ranges. `stream` and `wait` are as for `read_into`.

        Raises:
            OutOfRange: A range does not lie within the object. Nothing was read.
        """
        engine = self.engine
        target = engine.target(out, device, stream)
        if wait:
            return engine.read_ranges(path, offsets, sizes, target, out)
        ranges = np.array(offsets), np.array(sizes)  # The caller may go on to change its own.
        return _later(engine, partial(engine.read_ranges, path, *ranges, out=out), target)

    def read_many(
        self, paths: Iterable[StrPath], *, device: str | None = None
    ) -> builtins.list[Array]:
        """Read whole objects concurrently, each into its own array, in the order asked."""
        engine = self.engine
        return engine.read_many(paths, engine.allocator(device))

    @overload
    def write(
        self,
        path: StrPath,
        data: object,
        *,
        if_not_exists: bool = False,
        durable: bool = True,
        stream: object = None,
        wait: Literal[True] = True,
    ) -> Transfer: ...
    @overload
    def write(
        self,
        path: StrPath,
        data: object,
        *,
        if_not_exists: bool = False,
        durable: bool = True,
        stream: object = None,
        wait: Literal[False],
    ) -> Future[Transfer]: ...
    def write(
        self,
        path: StrPath,
        data: object,
        *,
        if_not_exists: bool = False,
        durable: bool = True,
        stream: object = None,
        wait: bool = True,
    ) -> Transfer | Future[Transfer]:
        """Replace an object, whole or not at all, with an array or a list of arrays.

        Parents are created. `durable` syncs the file and its directory. `stream` and `wait`
        are as for `read_into`: with `wait=False`, leave `data` alone until the future is done.

        Raises:
            AlreadyExists: `if_not_exists` is set, and another writer came first.
        """
        memory = borrow(data, writable=False, stream=stream)
        if wait:
            return self.engine.write(path, memory, if_not_exists, durable)
        return self.engine.write_later(path, memory, if_not_exists, durable)

    @overload
    def open(self, path: StrPath, mode: Literal["rb"] = "rb") -> ReadFile: ...
    @overload
    def open(self, path: StrPath, mode: Literal["wb", "xb", "ab"]) -> WriteFile: ...
    def open(self, path: StrPath, mode: str = "rb") -> ReadFile | WriteFile:
        """Open one version for reading, or a writer.

        "wb" and "xb" publish the object when they are closed, or dropped after a write, and not
        if their `with` block raises. "ab" is not atomic: its bytes join the object as they are
        flushed.
        """
        if mode == "rb":
            return ReadFile(self, path)
        if mode not in ("wb", "xb", "ab"):
            raise ValueError(f'mode must be "rb", "wb", "xb" or "ab", not {mode!r}')
        with Operation("open", path):
            return WriteFile(self, path, mode)

    def list(self, path: StrPath = "", *, recursive: bool = False) -> Iterator[Entry]:
        """The files and directories in a directory, lazily and in no order.

        A link is listed as what it leads to, but `recursive` does not descend through one.
        """
        return self.engine.tree.entries(path, recursive)

    def create_dir(self, path: StrPath) -> None:
        """Create a directory and its parents, unless it exists."""
        self.engine.tree.create_dir(path)

    def delete(self, path: StrPath, *, recursive: bool = False) -> None:
        """Delete a file, a link or an empty directory; with `recursive`, any directory.

        What is missing counts as deleted. What a link leads to is left alone.
        """
        self.engine.tree.delete(path, recursive)

    def copy(self, source: StrPath, target: StrPath) -> None:
        """Copy a file, as a whole and durable write of `target`."""
        self.engine.tree.copy(source, target)

    def rename(self, source: StrPath, target: StrPath) -> None:
        """Move a file or a directory, creating parents and replacing a file at `target`."""
        self.engine.tree.rename(source, target)

    def explain(self, path: StrPath, *, device: str | None = None) -> Choice:
        """The `route` that `read(path)` would take now, and the `reason`, without reading."""
        engine = self.engine
        return engine.explain(path, engine.allocator(device))


def _later(engine: Engine, work: Callable[[Any], T], target: Allocator | Memory) -> Future[T]:
    from gds_store.runtime.futures import submit  # concurrent.futures is slow to import

    marked = target.marked()
    fences = [fence.marked() for fence in marked.fences]
    return submit(partial(work, marked), remote=engine.service.remote, fences=fences)


def _check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
