"""New host memory that is quick to touch and fit for O_DIRECT. `blocks.py` reuses it."""

from __future__ import annotations

import ctypes
import mmap
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gds_store.system import PAGE_BYTES, libc

Bytes: TypeAlias = NDArray[np.uint8]

HUGE_PAGE_BYTES = 2 << 20
SMALL_BYTES = 64 << 10
# Below this malloc reuses freed blocks, which beats even huge pages.
_MAPPED_FROM_BYTES = 32 << 20
# From here a copy is long enough to be worth releasing the GIL, as NumPy does.
_LONG_COPY_BYTES = 64 << 10

MADV_HUGEPAGE, MADV_NOHUGEPAGE = 14, 15
MADV_POPULATE_WRITE = 23  # from Linux 5.14

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def empty(nbytes: int) -> Bytes:
    """Uninitialised memory. All but small arrays begin on a page."""
    if nbytes < SMALL_BYTES:
        return np.empty(nbytes, np.uint8)
    if nbytes < _MAPPED_FROM_BYTES:
        return aligned(nbytes, PAGE_BYTES)
    return huge_pages(nbytes)


def aligned(nbytes: int, alignment: int) -> Bytes:
    block = np.empty(nbytes + alignment, np.uint8)
    skip = -block.ctypes.data % alignment
    return block[skip : skip + nbytes]


def huge_pages(nbytes: int) -> Bytes:
    """A mapping of its own, which faults in 2 MiB at a time where the kernel allows that."""
    try:
        mapping = mmap.mmap(-1, nbytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes} bytes of host memory") from error
    block = np.frombuffer(mapping, np.uint8)
    skip = -block.ctypes.data % HUGE_PAGE_BYTES
    advise(block[skip : skip + nbytes - nbytes % HUGE_PAGE_BYTES], MADV_HUGEPAGE)
    return block[skip : skip + nbytes]


class Arena:
    """An allocator of blocks from slabs of huge pages. A slab is freed with its last block."""

    def __init__(self, slab_bytes: int) -> None:
        self._slab_bytes = slab_bytes
        self._rest = empty(0)

    def take(self, nbytes: int) -> Bytes:
        """At most a slab. It begins on a page."""
        rest = self._rest if len(self._rest) >= nbytes else huge_pages(self._slab_bytes)
        self._rest = rest[nbytes + -nbytes % PAGE_BYTES :]
        return rest[:nbytes]


def advise(array: Bytes, advice: int) -> None:
    """`madvise` for the array's pages. A kernel may refuse, which costs only speed."""
    start = array.ctypes.data & -PAGE_BYTES
    libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(len(array)), advice)


def empty_bytes(nbytes: int) -> tuple[bytes, memoryview]:
    """An uninitialised `bytes`, and a writable view to fill it by before anyone else sees it."""
    result: bytes = _new_bytes(None, nbytes)
    if nbytes >= _MAPPED_FROM_BYTES:
        advise(np.frombuffer(result, np.uint8), MADV_HUGEPAGE)
    return result, view_at(address_of(memoryview(result)), nbytes, result)


def view_at(address: int, nbytes: int, owner: object) -> memoryview:
    """A writable view of memory, which keeps the memory's owner alive."""
    if not nbytes:
        return memoryview(bytearray())
    layout = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner)).data


def address_of(view: memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data


def copy(target: memoryview, source: memoryview) -> None:
    if len(source) < _LONG_COPY_BYTES:
        target[:] = source
    else:
        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
