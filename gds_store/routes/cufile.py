"""cuFile: its loading, and the check that it would move a GPU's bytes by DMA.

KvikIO finds the library, and its compatibility mode switches the route off. The core makes the
calls: KvikIO's own do without cuFile unannounced, lose the errno, and each need the GIL.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gds_store.errors import GdsUnavailable
from gds_store.machine import ranks
from gds_store.machine.platform import Obstacle
from gds_store.memory.cuda import Gpu

NO_DMA = Obstacle(
    "cuFile reports no DMA path, so it would copy through host memory",
    "Run `gdscheck -p`. nvidia-fs needs the NVMe or NFS driver of DOCA or MLNX_OFED, and P2PDMA "
    "needs its settings in cufile.json and in the GPU's driver.",
)
_SWITCHED_OFF = Obstacle(
    "KvikIO is in compatibility mode", "Unset KVIKIO_COMPAT_MODE, and install cuFile."
)
_OUR_GPUS, _CUDAS_GPUS = "CUFILE_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
# In CUfileDrvProps_t, as 32-bit words: a bit for each kind of storage that has a DMA path.
_PROPERTIES_WORDS, _STORAGE_WORD = 64, 6
_STORAGE_KINDS = 15


def obstacle(gpu: Gpu) -> Obstacle | None:
    """What keeps cuFile from DMA with a GPU. Ask only once the cheap probe has passed."""
    with gpu.current():
        try:
            if load().defaults.is_compat_mode_preferred():
                return _SWITCHED_OFF
        except GdsUnavailable as error:
            return Obstacle(error.cause, error.fix or "")
        return _driver.open(gpu) or (None if _has_dma_path() else NO_DMA)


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


class _Driver:
    """cuFile's session. Opening it makes a context on each GPU that it may see."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gpus: list[int] | None = None
        self._asked = self._code = 0

    def open(self, gpu: Gpu) -> Obstacle | None:
        with self._lock:
            self._asked += 1
            # A try takes up to two seconds, so after a failure they get ever rarer.
            if self._gpus is None and self._asked.bit_count() == 1:
                with _shown(gpu) as gpus:
                    self._code = _library(ctypes.CDLL).cuFileDriverOpen()
                self._gpus = None if self._code else gpus
        if self._gpus is None:
            return Obstacle(
                f"cuFile's driver does not open (error {self._code})",
                "Run gds-store doctor on this path, and see cufile.log.",
            )
        if gpu.index not in self._gpus:
            return Obstacle(
                f"cuFile was opened without cuda:{gpu.index}, as this process is one rank of "
                f"several or {_OUR_GPUS} says so",
                f"List each GPU that the process uses in {_OUR_GPUS}.",
            )
        return None


_driver = _Driver()


@contextmanager
def _shown(gpu: Gpu) -> Iterator[list[int]]:
    """The GPUs that cuFile will take. It reads the variables once, as its driver opens."""
    indexes = list(range(gpu.cuda.driver.gpu_count))
    # cuFile counts as CUDA_VISIBLE_DEVICES does, and ignores its own variable beside UUIDs.
    names = _listed(_CUDAS_GPUS)
    numbered = len(names) >= len(indexes) and all(map(str.isdecimal, names))
    numbers = names if numbered else list(map(str, indexes))
    if chosen := _listed(_OUR_GPUS):
        yield [index for index in indexes if numbers[index] in chosen] or indexes
    elif len(indexes) == 1 or not ranks.is_one_of_several():
        yield indexes
    else:
        renumbered = {_CUDAS_GPUS: ",".join(numbers)} if names and not numbered else {}
        with _environment({_OUR_GPUS: numbers[gpu.index]} | renumbered):
            yield [gpu.index]


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """For C libraries alone: `os.environ` stays as it is."""
    try:
        for name, value in variables.items():
            os.putenv(name, value)
        yield
    finally:
        for name in variables:
            os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)


def _has_dma_path() -> bool:
    """False only on the one answer that is known to mean POSIX I/O: no flag for any storage."""
    library = _library(ctypes.PyDLL)  # These calls are over before the GIL could change hands.
    properties, flags = (ctypes.c_uint32 * _PROPERTIES_WORDS)(), ctypes.c_int()
    if library.cuFileDriverGetProperties(properties) or properties[_STORAGE_WORD]:
        return True
    if not hasattr(library, "cuFileDriverGetP2PFlags"):  # Older releases lack it.
        return False
    ask = library.cuFileDriverGetP2PFlags
    return any(not ask(kind, ctypes.byref(flags)) and flags.value for kind in range(_STORAGE_KINDS))


@functools.cache
def _library(kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    # The one that KvikIO has loaded. ctypes reads the first of CUfileError_t's two ints.
    return kind("libcufile.so.0")
