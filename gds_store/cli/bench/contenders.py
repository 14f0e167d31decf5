"""The ways of moving bytes that are compared. Each opens its file anew for every transfer."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np

from gds_store import Store, StoreError, Transfer
from gds_store.cli.bench.buffers import Buffers
from gds_store.memory.allocators import Array

_GDS: dict[str, Literal["auto", "never", "require"]] = {
    "host": "never",
    "bounce": "never",
    "cufile": "require",
    "auto": "auto",
}


class PeerFailed(Exception):
    """The error for another library that raised. That costs it the case, and not the run."""


class Contender:
    """A way to read and write. Of a `path`, only the name counts where the folder is remote.

    Attributes:
        route: That of its last transfer, if it is a store.
    """

    name: str
    description: str
    buffers: Buffers
    route = ""

    def read(self, path: Path, offset: int, out: Array) -> Array:
        """The bytes from `offset` on, as many as `out` has: in `out`, or in a new array."""
        raise NotImplementedError

    def read_ranges(self, path: Path, offsets: list[int], out: Array) -> Array:
        """As `read`, for ranges of one size."""
        raise NotImplementedError

    def read_files(self, paths: list[Path]) -> list[Array]:
        raise NotImplementedError

    def write(self, path: Path, data: Array) -> None:
        raise NotImplementedError


class Route(Contender):
    """A store that is held to one route, or with "auto" is left to choose."""

    def __init__(
        self,
        name: str,
        folder: Path | str,
        buffers: Buffers,
        options: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.buffers = buffers
        memory = "host" if buffers.device == "cpu" else "GPU"
        self.description = f'Store(gds="{_GDS[name]}"), to and from {memory} memory'
        self._store = Store(
            folder, device=buffers.device, gds=_GDS[name], options=options, on_transfer=self._note
        )

    def read(self, path: Path, offset: int, out: Array) -> Array:
        self._store.read_into(path.name, out, offset=offset)
        return self._checked(out)

    def read_ranges(self, path: Path, offsets: list[int], out: Array) -> Array:
        self._store.read_ranges(path.name, offsets, len(out) // len(offsets), out=out)
        return self._checked(out)

    def read_files(self, paths: list[Path]) -> list[Array]:
        return list(self._checked(self._store.read_many([path.name for path in paths])))

    def write(self, path: Path, data: Array) -> None:
        self._checked(self._store.write(path.name, data))

    def _note(self, transfer: Transfer) -> None:
        self.route = transfer.route

    def _checked(self, result: Any) -> Any:
        if self.name not in (self.route, "auto"):
            raise StoreError(f"a transfer for {self.name} took the {self.route} route")
        return result


class Kvikio(Contender):
    """KvikIO alone. Its settings are the whole process's, and are left to the caller."""

    name = "kvikio"

    def __init__(self, kvikio: Any, buffers: Buffers) -> None:
        self._kvikio = kvikio
        self.buffers = buffers
        mode = "without" if kvikio.defaults.is_compat_mode_preferred() else "with"
        threads = kvikio.defaults.get("num_threads")
        self.description = f"KvikIO {kvikio.__version__} on {threads} threads, {mode} cuFile"

    def read(self, path: Path, offset: int, out: Array) -> Array:
        with self._opened([path]) as (file,):
            file.read(out, file_offset=offset)
        return out

    def read_ranges(self, path: Path, offsets: list[int], out: Array) -> Array:
        with self._opened([path]) as (file,):
            rows = zip(out.reshape(len(offsets), -1), offsets, strict=True)
            for future in [file.pread(row, file_offset=offset) for row, offset in rows]:
                future.get()
        return out

    def read_files(self, paths: list[Path]) -> list[Array]:
        outs = [self.buffers.empty(path.stat().st_size) for path in paths]
        with self._opened(paths) as files:
            for future in [file.pread(out) for file, out in zip(files, outs, strict=True)]:
                future.get()
        return outs

    def write(self, path: Path, data: Array) -> None:
        with self._opened([path], "w") as (file,):
            file.write(data)
            os.fsync(file.fileno())

    @contextmanager
    def _opened(self, paths: list[Path], mode: str = "r") -> Iterator[list[Any]]:
        try:
            with ExitStack() as files:
                yield [files.enter_context(self._kvikio.CuFile(path, mode)) for path in paths]
        except RuntimeError as error:
            raise PeerFailed(" ".join(str(error).split())) from error


class Plain(Contender):
    """NumPy and CuPy alone. It reads into a new array, and not into `out`."""

    name = "plain"

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self.description = (
            "only its host half, as there is no GPU to use: numpy.fromfile; write and fsync"
            if buffers.device == "cpu"
            else "numpy.fromfile, then cupy.asarray; cupy.asnumpy, then write and fsync"
        )

    def read(self, path: Path, offset: int, out: Array) -> Array:
        return self.buffers.from_host(np.fromfile(str(path), np.uint8, len(out), offset=offset))

    def read_ranges(self, path: Path, offsets: list[int], out: Array) -> Array:
        size = len(out) // len(offsets)
        with open(path, "rb") as file:
            joined = b"".join(os.pread(file.fileno(), size, offset) for offset in offsets)
        return self.buffers.from_host(np.frombuffer(joined, np.uint8))

    def read_files(self, paths: list[Path]) -> list[Array]:
        return [self.buffers.from_host(np.fromfile(str(path), np.uint8)) for path in paths]

    def write(self, path: Path, data: Array) -> None:
        with open(path, "wb") as file:
            file.write(self.buffers.to_host(data).data)
            file.flush()
            os.fsync(file.fileno())
