"""A long kernel, which keeps the GPU busy while reads are timed."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# It ends by itself. One that waited for a flag would deadlock with any call that syncs the device.
_SOURCE = """
extern "C" __global__ void keep_busy(float *out, long long steps) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  float x = index;
  for (long long step = 0; step < steps; step++) x = x * 0.999f + 1.0f;
  out[index] = x;
}
"""
_LEAST_SECONDS = 0.05
_BLOCK_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 4


class BusyKernel:
    """Arithmetic on every multiprocessor, in a stream that no other stream waits for."""

    def __init__(self, cupy: Any) -> None:
        multiprocessors = cupy.cuda.runtime.getDeviceProperties(0)["multiProcessorCount"]
        self._blocks = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors
        self._out = cupy.empty(self._blocks * _BLOCK_THREADS, "float32")
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._kernel = cupy.RawKernel(_SOURCE, "keep_busy")
        self._steps = 1
        # The shorter of two runs, as compiling or a stall of the host can lengthen one.
        while min(self._time(), self._time()) < _LEAST_SECONDS:
            self._steps *= 2

    @contextmanager
    def running(self) -> Iterator[Callable[[], bool]]:
        """Launch it, and give a function that asks the driver whether it is still under way."""
        arguments = (self._out, np.int64(self._steps))
        self._kernel((self._blocks,), (_BLOCK_THREADS,), arguments, stream=self._stream)
        try:
            time.sleep(0.001)  # A launch returns before the kernel starts.
            yield lambda: not self._stream.done
        finally:
            self._stream.synchronize()

    def _time(self) -> float:
        started = time.perf_counter()
        with self.running():
            pass
        return time.perf_counter() - started
