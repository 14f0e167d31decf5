"""CUDA behind one lazy door: CuPy, the GPUs, and waiting for streams."""

from __future__ import annotations

import copy
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from gds_store import core, system
from gds_store.errors import DeviceError, DeviceFull, StoreError
from gds_store.memory import driver

_PER_THREAD_STREAM = 2
_OUT_OF_MEMORY = 2


class Cuda:
    """A working driver, and the CuPy that runs on it."""

    def __init__(self, loaded: driver.Driver) -> None:
        self.driver = loaded
        extra = f"cuda{max(12, min(loaded.major_version, 13))}"
        fix = f"Install the {extra} extra of gds-store, or just CuPy: pip install cupy-{extra}x"
        try:
            import cupy

            cupy.cuda.runtime.getDeviceCount()
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
                raise DeviceError("there is a GPU, but CuPy is not installed", fix=fix) from error
            detail = " ".join(str(error).split())
            raise DeviceError(f"CuPy does not work here ({detail})", fix=fix) from error
        self.cupy: Any = cupy
        self.runtime: Any = cupy.cuda.runtime
        self.contexts: Any = cupy.cuda.driver
        self.failures = (
            cupy.cuda.runtime.CUDARuntimeError,
            cupy.cuda.driver.CUDADriverError,
            cupy.cuda.memory.OutOfMemoryError,
        )
        self._gpus: dict[int, Gpu] = {}

    def check_index(self, index: int) -> None:
        if index >= self.driver.gpu_count:
            visible = self.driver.gpu_count
            raise DeviceError(f"there is no cuda:{index}; this process sees {visible} GPU(s)")

    def gpu(self, index: int | None = None) -> Gpu:
        """A GPU by its index, or the calling thread's current one."""
        if index is None:
            index = self.call(self.runtime.getDevice)
        if index not in self._gpus:
            self.check_index(index)
            self._gpus.setdefault(index, Gpu(self, index))
        return self._gpus[index]

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call a function of CuPy that needs no context."""
        try:
            return function(*arguments)
        except self.failures as error:
            raise _translate(error) from error


class Gpu:
    """One GPU. Its context is created when it is first made current."""

    def __init__(self, cuda: Cuda, index: int) -> None:
        self.cuda = cuda
        self.runtime = cuda.runtime
        self.index = index
        self._rings: list[core.Ring] = []

    @functools.cached_property
    def context(self) -> int:
        return self.cuda.driver.primary_context(self.index)

    @property
    def live_context(self) -> int:
        """The context, unless this is a forked child."""
        if _state is not self.cuda:
            raise driver.after_fork()
        return self.context

    @property
    def ring(self) -> core.Ring:
        context = self.live_context
        if not self._rings:
            node = system.numa_node(self.cuda.call(self.runtime.deviceGetPCIBusId, self.index))
            # Of two racing threads one makes a ring in vain, which has pinned nothing yet.
            self._rings.append(core.Ring(context, -1 if node is None else node))
        return self._rings[0]

    def current(self) -> _Current:
        """A block in which this GPU is the thread's, and CUDA's failures are `DeviceError`s."""
        return _Current(self)

    @functools.cached_property
    def handover_stream(self) -> int:
        """The stream that DLPack producers are asked to order their work before.

        It waits for no other. As a bare handle, no forked child tries to free it.
        """
        with self.current():
            return int(self.runtime.streamCreateWithFlags(self.runtime.streamNonBlocking))

    def fence(self, stream: object) -> Fence:
        """For a stream: CuPy's, PyTorch's, or a handle. None means all of them."""
        fence = Fence(self, None if stream is None else _handle(stream), stream)
        # On another thread this handle would mean another stream.
        return fence.marked() if fence.work == _PER_THREAD_STREAM else fence


class Fence(NamedTuple):
    """Earlier work on some memory, which any thread may wait for.

    Attributes:
        work: A stream's handle, a point in a stream, or None for the whole GPU.
        owner: What keeps the stream alive.
    """

    gpu: Gpu
    work: int | core.Mark | None
    owner: object = None

    @property
    def stream(self) -> tuple[Gpu, int | None]:
        """Which one it is of."""
        return self.gpu, None if self.owner is None else _handle(self.owner)

    def marked(self) -> Fence:
        """Only what the stream holds now, and not what it gets before the wait."""
        if isinstance(self.work, int):
            return self._replace(work=core.Mark(self.gpu.live_context, self.work))
        return self

    def has_passed(self) -> bool:
        """False where only a wait would tell."""
        return isinstance(self.work, core.Mark) and self.work.has_passed()

    def wait(self) -> None:
        context = self.gpu.live_context
        if isinstance(self.work, int):
            core.wait_for_stream(context, self.work)
        elif self.work is None:
            core.wait_for_device(context)
        else:
            self.work.wait()


class _Current:
    # CuPy's own `with Device(1)` ends by setting device 0, which creates a context there.
    __slots__ = ("_gpu", "_previous")

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def __enter__(self) -> None:
        self._previous = core.exchange_context(self._gpu.live_context)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A thread without a context is on GPU 0. CuPy gives it one once, and trusts that it stays.
        if self._previous != self._gpu.context and (self._previous or self._gpu.index):
            core.exchange_context(self._previous)
        if isinstance(error, self._gpu.cuda.failures):
            raise _translate(error) from error


def _translate(error: BaseException) -> StoreError:
    if isinstance(error, MemoryError) or getattr(error, "status", None) == _OUT_OF_MEMORY:
        return DeviceFull(f"CUDA is out of memory ({str(error).rstrip('.')})")
    return DeviceError(f"CUDA failed with {error}")


def _handle(stream: Any) -> int:
    for attribute in ("ptr", "cuda_stream"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    raise TypeError(f"stream must be a CuPy or PyTorch stream, or a handle, not {stream!r}")


_state: Cuda | DeviceError | None = None
_lock = threading.Lock()


def probe() -> Cuda | DeviceError:
    """CUDA, or why this process cannot have it. The answer is found once."""
    global _state
    if _state is None:
        with _lock:
            if _state is None:
                try:
                    _state = Cuda(driver.Driver())
                except DeviceError as error:
                    _state = error
    return _state


def load() -> Cuda:
    """CUDA, or a `DeviceError` that names what is missing: the GPU, the driver or CuPy."""
    found = probe()
    if isinstance(found, DeviceError):
        raise copy.copy(found) from found.__cause__
    return found


def _forget_in_child() -> None:
    global _state, _lock
    if isinstance(_state, Cuda) or _lock.locked():
        _state = driver.after_fork()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
