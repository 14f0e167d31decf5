"""The compiled core, with its codes translated into the library's errors."""

from __future__ import annotations

import errno
import os

from gds_store import errors
from gds_store._core import (
    RELAXED_CAPTURE,
    SLOT_BYTES,
    Access,
    Answer,
    Cause,
    Fault,
    File,
    Job,
    Mark,
    Network,
    Pinned,
    Registration,
    Report,
    ReusedMemory,
    Ring,
    Target,
    aio_workers,
    crc32c,
    create_files,
    encode_strings,
    environment_values,
    exchange_capture_mode,
    exchange_context,
    extend_crc32c,
    file_sizes,
    fill,
    install_hooks,
    move,
    move_blocks,
    move_by_cufile,
    open_files,
    open_or_read,
    read_files,
    rehash_strings,
    taken,
    unshuffle,
    wait_for_stream,
)
from gds_store.runtime.workers import Cancelled, check_cancelled

__all__ = [
    "NO_ROOM",
    "RELAXED_CAPTURE",
    "SLOT_BYTES",
    "Access",
    "Answer",
    "Fault",
    "File",
    "Job",
    "Mark",
    "Network",
    "Pinned",
    "Registration",
    "Report",
    "ReusedMemory",
    "Ring",
    "Target",
    "aio_workers",
    "crc32c",
    "create_files",
    "encode_strings",
    "environment_values",
    "exchange_capture_mode",
    "exchange_context",
    "extend_crc32c",
    "file_sizes",
    "fill",
    "move",
    "move_blocks",
    "move_by_cufile",
    "open_files",
    "open_or_read",
    "read_files",
    "rehash_strings",
    "taken",
    "unshuffle",
    "wait_for_stream",
]

_CUDA_OUT_OF_MEMORY = 2
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_FIRST_CUFILE_CODE = 5000


class _Nameless(errors.GdsUnavailable, errors.Changed):
    """cuFile cannot go on with this version of the file, though the other routes can."""


def _cufile_failure(code: int, action: str) -> Exception:
    if action == "write" and code in NO_ROOM:
        return OSError(code, os.strerror(code))  # No other route would fare better.
    fix = "Run gds-store doctor on this path, and see cufile.log."
    if code > _FIRST_CUFILE_CODE:
        return errors.GdsUnavailable(f"cuFile cannot {action} (error {code})", fix=fix)
    if code in (0, errno.EPERM):  # What cuFile leaves where it has lost the cause.
        return errors.GdsUnavailable(f"cuFile cannot {action}", fix=fix, errno=errno.EIO)
    cause = f"cuFile cannot {action} ({os.strerror(code)})"
    return errors.GdsUnavailable(cause, fix=fix, errno=code)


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
        case Cause.CAPTURED:
            return errors.DeviceError(
                "the stream to wait for is being captured into a CUDA graph, or is ordered with "
                "one that is",
                fix="Make the call outside the capture, and capture on a non-blocking stream.",
            )
        case Cause.CURL:
            return errors.StorageFailure(f"libcurl cannot make the request ({name})")
        case Cause.INHERITED:
            return errors.Unsupported("the transfer is that of the process which forked this one")
        case Cause.CUFILE:
            return _cufile_failure(code, name)
        case Cause.NAMELESS:
            return _Nameless("the file has been replaced or deleted, and cuFile needs its name")
    return Cancelled()


install_hooks(_translate, check_cancelled)
