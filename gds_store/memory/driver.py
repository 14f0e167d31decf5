"""The CUDA driver: whether there is one, and its primary contexts, which CuPy does not expose."""

from __future__ import annotations

import ctypes
import functools

from gds_store import system
from gds_store.errors import DeviceError
from gds_store.runtime.process import Process

_LIBRARY = "libcuda.so.1"
_NOT_INITIALIZED = 3
_STUB_LIBRARY = 34
_NO_DEVICE = 100


class NoGpu(DeviceError):
    """The error for a machine with no GPU for this process, as opposed to a broken one."""


def after_fork() -> DeviceError:
    return DeviceError(
        "CUDA does not work in a child that was forked after its parent had used it",
        fix='Start processes with the "spawn" method, or use device="cpu" in them.',
    )


class Driver:
    """An initialised driver with at least one GPU. Making one creates no context."""

    def __init__(self) -> None:
        self._library = _load()
        code = self._library.cuInit(0)
        if code == _NOT_INITIALIZED and not _importer.is_current:
            raise after_fork()
        count = ctypes.c_int()
        if code not in (_NO_DEVICE, _STUB_LIBRARY):
            self._check(code, "Check the driver with nvidia-smi; after an upgrade, reboot.")
            self._check(self._library.cuDeviceGetCount(ctypes.byref(count)))
        if not count.value:
            raise NoGpu(
                "the NVIDIA driver finds no GPU",
                fix="Check CUDA_VISIBLE_DEVICES, and start a container with --gpus all.",
            )
        self.gpu_count = count.value

    @functools.cached_property
    def major_version(self) -> int:
        """The newest major version of CUDA that the driver supports."""
        version = ctypes.c_int()
        self._check(self._library.cuDriverGetVersion(ctypes.byref(version)))
        return version.value // 1000

    def primary_context(self, index: int) -> int:
        """The context that CuPy, PyTorch and JAX share on a GPU. It is kept for good."""
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self._check(self._library.cuDeviceGet(ctypes.byref(device), index))
        self._check(self._library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
        return context.value or 0

    def _check(self, code: int, fix: str | None = None) -> None:
        if code:
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(name))
            text = name.value.decode() if name.value else f"error {code}"
            raise DeviceError(f"the NVIDIA driver failed with {text}", fix=fix)


def _load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError as error:
        fix = "Install NVIDIA's driver; start a container with --gpus all."
        if system.nvidia_gpu_on_bus():
            cause = f"there is an NVIDIA GPU but no driver ({_LIBRARY} cannot be loaded)"
            raise DeviceError(cause, fix=fix) from error
        cause = f"there is no NVIDIA GPU and no driver ({_LIBRARY} cannot be loaded)"
        raise NoGpu(cause, fix=f'Use device="cpu", or a machine with a GPU. {fix}') from error


_importer = Process()
