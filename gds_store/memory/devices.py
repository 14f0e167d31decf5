"""The names of devices, and the GPU that each means."""

from __future__ import annotations

import warnings
from numbers import Integral
from typing import Any

from gds_store.errors import DeviceError
from gds_store.memory import cuda, pytorch
from gds_store.memory.driver import NoGpu

_warned: set[str] = set()


def parse(device: Any) -> tuple[str, int | None]:
    """The kind of a device ("auto", "cpu" or "cuda"), and the index that it names.

    It takes a GPU's number too, and PyTorch's and CuPy's devices.
    """
    if type(device) is str and device in ("auto", "cpu", "cuda"):
        return device, None
    number = device.id if type(device).__module__.startswith("cupy") else device
    is_number = isinstance(number, Integral) and not isinstance(number, bool)
    kind, colon, index = (f"cuda:{number}" if is_number else str(device)).partition(":")
    if kind in ("cpu", "cuda") and (not colon or (index.isascii() and index.isdigit())):
        return kind, int(index) if index and kind == "cuda" else None
    raise ValueError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}')


def name_of(device: Any) -> str:
    """Our own spelling."""
    kind, index = parse(device)
    return kind if index is None else f"{kind}:{index}"


def check(device: str) -> None:
    """Raise `DeviceError` if a GPU is asked for by name and cannot be had. Creates no context."""
    kind, index = parse(device)
    if kind == "cuda":
        cuda.load().check_index(index or 0)


def resolve(device: str, framework: str | None = None) -> cuda.Gpu | None:
    """The GPU that a device means for the calling thread and a framework, or None for the host."""
    kind, index = parse(device)
    if kind == "cpu":
        return None
    if kind == "auto" and isinstance(problem := cuda.probe(), DeviceError):
        if not isinstance(problem, NoGpu):
            warn_of_host(problem)
        return None
    if index is None and framework == "torch":
        index = pytorch.current_index()
    return cuda.load().gpu(index)


def warn_of_host(problem: DeviceError) -> None:
    """Say, once, why "auto" does not use a GPU that is there."""
    if problem.cause not in _warned:
        _warned.add(problem.cause)
        warnings.warn(f'device="auto" uses host memory: {problem}', RuntimeWarning, stacklevel=2)
