"""The ways of moving bytes that are compared. Each opens its file anew for every transfer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from gds_store import Store, StoreError, Transfer
from gds_store.cli.bench.buffers import Buffers
from gds_store.memory.allocators import Array

_GDS: dict[str, Literal["never", "require"]] = {
    "host": "never",
    "bounce": "never",
    "cufile": "require",
}


class Contender(Protocol):
    """Of a `path`, only the name counts where the folder is remote."""

    name: str
    description: str
    buffers: Buffers

    def read(self, path: Path, offset: int, out: Array) -> Array:
        """The bytes from `offset` on, as many as `out` has: in `out`, or in a new array."""

    def write(self, path: Path, data: Array) -> None: ...


class Route:
    """A store that is held to one route."""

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
        self._store = Store(folder, device=buffers.device, gds=_GDS[name], options=options)

    def read(self, path: Path, offset: int, out: Array) -> Array:
        self._check(self._store.read_into(path.name, out, offset=offset))
        return out

    def write(self, path: Path, data: Array) -> None:
        self._check(self._store.write(path.name, data))

    def _check(self, transfer: Transfer) -> None:
        if transfer.route != self.name:
            raise StoreError(
                f"a transfer for {self.name} took the {transfer.route} route ({transfer.reason})"
            )


class Plain:
    """What a program does without this library. It reads into a new array, and not into `out`."""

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

    def write(self, path: Path, data: Array) -> None:
        with open(path, "wb") as file:
            file.write(self.buffers.to_host(data).data)
            file.flush()
            os.fsync(file.fileno())
