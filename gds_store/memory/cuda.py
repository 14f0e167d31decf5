"""CUDA, loaded on first use: CuPy, the GPUs, and waiting for streams."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from gds_store import core, system
from gds_store.errors import DeviceError, DeviceFull, StoreError
from gds_store.memory import driver, pytorch, rings
from gds_store.runtime.process import after_fork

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
        self._spare_streams: list[int] = []

    @functools.cached_property
    def context(self) -> int:
        return self.cuda.driver.primary_context(self.index)

    @property
    def live_context(self) -> int:
        """The context, unless this is a forked child."""
        if _state is not self.cuda:
            raise driver.after_fork()
        return self.context

    @functools.cached_property
    def numa_node(self) -> int | None:
        return system.numa_node(self.cuda.call(self.runtime.deviceGetPCIBusId, self.index))

    @property
    def ring(self) -> core.Ring:
        context = self.live_context
        return rings.made.get(self.index) or rings.make(
            self.index, context, self.numa_node, self.cuda.driver.gpu_count
        )

    def current(self, selects: bool = True) -> _Current:
        """A block in which this GPU is the thread's, and CUDA's failures are `DeviceError`s.

        Its waits and allocations spoil no graph that another thread is capturing.

        Args:
            selects: If false, the block selects the GPU by itself, and that stays so.
        """
        return _Current(self, selects)

    @functools.cached_property
    def handover_stream(self) -> int:
        """The stream that DLPack producers are asked to order their work before.

        It waits for no other. As a bare handle, no forked child tries to free it.
        """
        return self.take_stream()

    def take_stream(self) -> int:
        """The handle of a stream that waits for no other, and that nobody else has.

        It is never destroyed, as PyTorch's allocator remembers each stream that it has seen.
        """
        with suppress(IndexError):
            return self._spare_streams.pop()
        with self.current():
            return int(self.runtime.streamCreateWithFlags(self.runtime.streamNonBlocking))

    def give_back_stream(self, handle: int) -> None:
        self._spare_streams.append(handle)

    def fence(self, stream: object) -> Fence:
        """For a stream: CuPy's, PyTorch's, or a handle."""
        fence = Fence(self, _handle(stream), stream)
        # On another thread this handle would mean another stream.
        return fence.marked() if fence.work == _PER_THREAD_STREAM else fence

    def current_fences(self) -> list[Fence]:
        """For work whose stream nobody names: the default stream, CuPy's and PyTorch's.

        To wait for the whole GPU would spoil any graph that another thread is capturing.
        """
        streams = 0, self.cuda.cupy.cuda.get_current_stream(self.index)
        found = [*streams, pytorch.current_stream(self.index) or 0]
        return [*map(self.fence, {_handle(stream): stream for stream in found}.values())]


class Fence(NamedTuple):
    """Earlier work on some memory, which any thread may wait for.

    Attributes:
        work: A stream's handle, or a point in a stream.
        owner: The stream as it was named, which keeps it alive.
    """

    gpu: Gpu
    work: int | core.Mark
    owner: object

    @property
    def stream(self) -> tuple[Gpu, int]:
        """Which one it is of."""
        return self.gpu, _handle(self.owner)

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
        else:
            self.work.wait()


class _Current:
    # CuPy's own `with Device(1)` ends by setting device 0, which creates a context there.
    __slots__ = ("_capture_mode", "_gpu", "_previous", "_selects")

    def __init__(self, gpu: Gpu, selects: bool) -> None:
        self._gpu, self._selects = gpu, selects

    def __enter__(self) -> None:
        context = self._gpu.live_context
        self._previous = core.exchange_context(context) if self._selects else context
        self._capture_mode = core.exchange_capture_mode(core.RELAXED_CAPTURE)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        core.exchange_capture_mode(self._capture_mode)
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


after_fork(_forget_in_child)
