"""The compiled core, with its codes translated into the library's errors."""

from __future__ import annotations

import os

from gds_store import errors
from gds_store._core import (
    SLOT_BYTES,
    Access,
    Cause,
    File,
    Mark,
    Response,
    Ring,
    aio_workers,
    exchange_context,
    fill,
    install_hooks,
    move,
    open_files,
    open_or_read,
    read_files,
    taken,
    wait_for_device,
    wait_for_stream,
)
from gds_store.workers import Cancelled, check_cancelled

__all__ = [
    "SLOT_BYTES",
    "Access",
    "CurlError",
    "File",
    "Mark",
    "Response",
    "Ring",
    "aio_workers",
    "exchange_context",
    "fill",
    "move",
    "open_files",
    "open_or_read",
    "read_files",
    "taken",
    "wait_for_device",
    "wait_for_stream",
]

_CUDA_OUT_OF_MEMORY = 2


class CurlError(Exception):
    """Its arguments are libcurl's code and words. The HTTP service knows what to make of them."""


def _translate(cause: Cause, code: int, name: str) -> BaseException:
    match cause:
        case Cause.SYSTEM:
            return OSError(code, os.strerror(code))
        case Cause.IRREGULAR:
            return errors.Unsupported("it is a pipe, a socket or a device, not a regular file")
        case Cause.SIZELESS:
            return errors.Unsupported("the file does not know its size, like those in /proc")
        case Cause.SHRANK:
            return errors.Changed("the file shrank while it was read")
        case Cause.MODIFIED:
            return errors.Changed("the file was modified in place while it was open for reading")
        case Cause.CUDA if code == _CUDA_OUT_OF_MEMORY:
            return errors.DeviceFull(f"CUDA is out of memory ({name})")
        case Cause.CUDA:
            return errors.DeviceError(f"CUDA failed with {name}")
        case Cause.PINNING:
            fix = "Try a smaller staging_bytes."
            return errors.DeviceError(f"CUDA cannot pin host memory ({name})", fix=fix)
        case Cause.CURL:
            return CurlError(code, name)
    return Cancelled()


install_hooks(_translate, check_cancelled)
