"""The memory that contenders read into and write from, handled without the code under test."""

from __future__ import annotations

from typing import Any

import numpy as np

from gds_store.cli.bench.timing import LEAST_TURNS, Figure, timed
from gds_store.memory import host
from gds_store.memory.allocators import Array
from gds_store.memory.host import Bytes

_LINK_BYTES = 64 << 20


class HostBuffers:
    """Buffers on the host. `data` has the scratch file's bytes, and `destination` room for them."""

    device = "cpu"

    def __init__(self, data: Bytes) -> None:
        self.data: Array = data
        self.destination: Array = host.huge_pages(len(data))

    def wipe(self, array: Array) -> None:
        if array.flags.writeable:  # opendal's bytes are not.
            array.fill(0)

    def empty(self, nbytes: int) -> Array:
        return host.empty(nbytes)

    def from_host(self, array: Bytes) -> Array:
        return array

    def to_host(self, array: Array) -> Bytes:
        return array  # type: ignore[no-any-return]


class GpuBuffers:
    """Buffers on the first GPU. Each call returns once the GPU has done its part."""

    device = "cuda:0"

    def __init__(self, data: Bytes, cupy: Any) -> None:
        self._cupy = cupy
        self.data: Array = cupy.empty(len(data), "uint8")
        self.data.set(data)
        self.destination: Array = cupy.empty(len(data), "uint8")
        # CuPy's pool keeps this block and splits it, so no sample pays for cudaMalloc.
        cupy.empty(len(data), "uint8")
        self._wait()

    def wipe(self, array: Array) -> None:
        array.data.memset(0, array.nbytes)
        self._wait()

    def empty(self, nbytes: int) -> Array:
        return self._cupy.empty(nbytes, "uint8")

    def link_gb_per_second(self) -> Figure:
        """What a copy from pinned memory gets, with no storage behind it."""
        out = self.destination[:_LINK_BYTES]
        memory = self._cupy.cuda.PinnedMemory(len(out))
        (pinned := np.asarray(host.view_at(memory.ptr, len(out), memory))).fill(1)

        def copy() -> None:
            out.set(pinned)
            self._wait()

        sample, _ = timed([copy] * (1 + 2 * LEAST_TURNS))
        return Figure.of(len(out) / 1e9 / seconds for seconds in sample.latencies[1:])

    def from_host(self, array: Bytes) -> Array:
        on_gpu = self._cupy.asarray(array)
        self._wait()
        return on_gpu

    def to_host(self, array: Array) -> Bytes:
        return self._cupy.asnumpy(array)  # type: ignore[no-any-return]

    def _wait(self) -> None:
        # Not for the whole device, on which a long kernel may be running.
        self._cupy.cuda.get_current_stream().synchronize()


Buffers = HostBuffers | GpuBuffers
