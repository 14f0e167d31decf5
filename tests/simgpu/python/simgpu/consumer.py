"""A framework that lets go of a borrowed array while its stream still reads it, as XLA has done."""

from __future__ import annotations

import threading
from typing import Any

import cupy


class Consumer:
    """Its stream stands still until a result is asked for."""

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._asked = threading.Semaphore(0)
        self._queued = 0
        self._own: list[Any] = []  # To free any of it would wait for the stream.

    def copy(self, array: Any) -> Any:
        """Queues a copy into memory of its own, and keeps no reference to the array."""
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(array.nbytes), 0)
        self._stream.launch_host_func(lambda _: self._asked.acquire(timeout=30), None)
        self._queued += 1
        self._own.append(memory)
        memory.copy_from_device_async(array.data, array.nbytes, self._stream)
        return cupy.ndarray(array.shape, array.dtype, memory)

    def finish(self) -> None:
        """Lets the stream run, and waits for it."""
        for _ in range(self._queued):
            self._asked.release()
        self._queued = 0
        self._stream.synchronize()
