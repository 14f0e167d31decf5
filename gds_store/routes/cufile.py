"""The cufile route: KvikIO and cuFile, straight to and from device memory.

KvikIO's settings are process-wide and left alone, so the parallelism comes from our own threads.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from gds_store import system
from gds_store.errors import Changed, GdsUnavailable
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion, DeviceView
from gds_store.plans import InFile, Plan, ToFile
from gds_store.ranges import Ranges
from gds_store.workers import for_each

# Its calls are longer than a plan's pieces: by default, as long as cuFile's own largest request.
_PIECES_PER_CALL = 4
_LEAST_CALL_BYTES = 2 << 20

_ASK_DOCTOR = "Run gds-store doctor on this path, and see cufile.log."
_OPAQUE_FD = 1


class _Status(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int), ("cuda_code", ctypes.c_int))


class _Description(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("fd", ctypes.c_long), ("operations", ctypes.c_void_p))


def load() -> Any:
    """KvikIO. Call it only once a CUDA context exists: without one cuFile can hang."""
    kvikio = _import_kvikio()
    if isinstance(kvikio, Exception):
        missing = isinstance(kvikio, ModuleNotFoundError) and kvikio.name == "kvikio"
        cause = "KvikIO is not installed" if missing else f"KvikIO does not load ({kvikio})"
        raise GdsUnavailable(cause, fix="Install the cuda12 or cuda13 extra of gds-store.")
    return kvikio


@functools.cache
def _import_kvikio() -> Any:
    try:
        import kvikio
        import kvikio.defaults
    except Exception as error:
        return error
    return kvikio


class File:
    """An open file as cuFile knows it. Whatever cuFile refuses is a `GdsUnavailable`."""

    def __init__(self, place: InFile | ToFile, gpu: Gpu) -> None:
        writable = isinstance(place, ToFile)
        # The second is the inode that the reader holds, even if another has taken its name.
        path = place.name() if isinstance(place, ToFile) else f"/proc/self/fd/{place.file.fd}"
        with ExitStack() as undo:
            with gpu.current():
                try:
                    self._file = undo.enter_context(_open(path, writable))
                except GdsUnavailable:
                    _require_name(path)
                    raise
            _require_name(path)
            undo.pop_all()
        self._call = self._file.raw_write if writable else self._file.raw_read

    def close(self) -> None:
        self._file.close()

    def move(self, runs: Ranges, region: DeviceRegion, workers: int, plan: Plan) -> None:
        """Move runs that each lie in one view, in the direction for which the file was opened."""

        def move_piece(piece: list[int]) -> None:
            position, offset, nbytes = piece
            with region.gpu.current():
                _move(self._call, *region.window(position, nbytes), offset=offset)

        share = -(-runs.nbytes // (workers * _LEAST_CALL_BYTES)) * _LEAST_CALL_BYTES
        pieces = runs.cut(min(_PIECES_PER_CALL * plan.piece_bytes, share) or 1).parts.tolist()
        for_each(move_piece, pieces, min(workers, len(pieces)))


class _Nameless(GdsUnavailable, Changed):
    """cuFile cannot go on with this version of the file, though the other routes can."""


def _require_name(path: str) -> None:
    """cuFile opens a file a second time by its name, so that name must still be this file's."""
    with suppress(OSError):
        if os.path.samefile(path, os.path.realpath(path)):
            return
    raise _Nameless("the file has been replaced or deleted, and cuFile needs its name")


def _open(path: str, writable: bool) -> Any:
    kvikio = load()
    try:
        if not kvikio.defaults.is_compat_mode_preferred():
            with ExitStack() as undo:
                file = undo.enter_context(kvikio.CuFile(path, "r+" if writable else "r"))
                _try_registering(path, os.O_RDWR if writable else os.O_RDONLY)
                undo.pop_all()
            return file
    except GdsUnavailable:
        raise
    except (OSError, RuntimeError) as error:
        cause = f"cuFile cannot open the file ({_essence(error)})"
        raise GdsUnavailable(cause, fix=_ASK_DOCTOR) from error
    raise GdsUnavailable(
        "KvikIO is in compatibility mode", fix="Unset KVIKIO_COMPAT_MODE, and install cuFile."
    )


def _move(call: Callable[..., int], view: DeviceView, *, offset: int) -> None:
    system_errno = _thread_errno()
    while view:
        system_errno.value = 0
        try:
            moved = call(view, len(view), offset)
        except RuntimeError as error:
            raise _failure(error, system_errno.value) from error
        if not 0 < moved <= len(view):
            raise GdsUnavailable(f"cuFile moved no bytes at offset {offset}", fix=_ASK_DOCTOR)
        view, offset = view[moved:], offset + moved


def _failure(error: RuntimeError, code: int) -> Exception:
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # No other route would fare better.
        return OSError(code, os.strerror(code))
    # cuFile reports the system's errors as -1, which KvikIO misreads as EPERM in a read.
    if not any(os.strerror(known) in str(error) for known in (errno.EPERM, code)):
        return GdsUnavailable(f"cuFile failed ({_essence(error)})", fix=_ASK_DOCTOR)
    code = errno.EIO if code in (0, errno.EPERM) else code
    return GdsUnavailable(f"cuFile failed ({os.strerror(code)})", fix=_ASK_DOCTOR, errno=code)


def _thread_errno() -> ctypes.c_int:
    return ctypes.c_int.from_address(_errno_location()())


@functools.cache
def _errno_location() -> Callable[[], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_size_t)(("__errno_location", system.libc))


def _essence(error: Exception) -> str:
    """KvikIO's message, without the place in its source."""
    return re.sub(r"^.*?\.[ch]pp:\d+:? ?", "", " ".join(str(error).split()))


def _try_registering(path: str, access: int) -> None:
    """KvikIO answers a refusal by silently doing without cuFile, so ask cuFile too.

    That comes second, so that whatever KvikIO ran short of, such as descriptors, is still short.
    """
    library, handle = _libcufile(), ctypes.c_void_p()
    fd = os.open(path, access | os.O_DIRECT)
    try:
        description = _Description(_OPAQUE_FD, fd)
        status = library.cuFileHandleRegister(ctypes.byref(handle), ctypes.byref(description))
        if status.code:
            cause = f"cuFile does not register the file (error {status.code})"
            raise GdsUnavailable(cause, fix=_ASK_DOCTOR)
        library.cuFileHandleDeregister(handle)
    finally:
        os.close(fd)


@functools.cache
def _libcufile() -> ctypes.CDLL:
    library = ctypes.CDLL("libcufile.so.0")  # the one that KvikIO has loaded
    library.cuFileHandleRegister.restype = _Status
    library.cuFileHandleDeregister.restype = None
    return library
