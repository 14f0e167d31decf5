"""Many short reads for a few system calls, by Linux AIO, which containers allow unlike io_uring.

With O_DIRECT the reads run side by side. Without it they run in turn, but at a quarter of the
cost of a `pread` from Python.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gds_store.memory import host
from gds_store.memory.stock import Stock
from gds_store.ranges import Int64s
from gds_store.services.fs.syscalls import read_exactly
from gds_store.system import syscall

# Every context counts against fs.aio-max-nr, which the whole machine shares.
MAX_CONTEXTS = 6
_DEPTH = 512
_FEWEST_READS = 16

# struct iocb and struct io_event, as little-endian machines lay them out. Opcode 0 reads.
_REQUEST = np.dtype(
    {
        "names": ["index", "fd", "address", "nbytes", "offset"],
        "formats": ["i8", "u4", "i8", "i8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype([("index", "i8"), ("request", "u8"), ("result", "i8"), ("extra", "i8")])
_Events: TypeAlias = NDArray[np.void]


class _Context:
    """A kernel queue. It is kept, because tearing one down takes tens of milliseconds."""

    def __init__(self) -> None:
        self._id = ctypes.c_ulong()

    def open(self) -> None:
        if not self._id.value:
            syscall("io_setup", _DEPTH, ctypes.addressof(self._id))

    def run(self, pointers: Int64s, events: _Events) -> None:
        """Submit every request and collect its event. None is in flight afterwards."""
        self.open()
        context, total = self._id.value, len(pointers)
        requests_at, events_at = pointers.ctypes.data, events.ctypes.data
        sent = done = 0
        try:
            while done < total:
                if room := min(total - sent, _DEPTH - (sent - done)):
                    sent += syscall("io_submit", context, room, requests_at + 8 * sent)
                flying = sent - done
                least = flying if sent == total else min(flying, _DEPTH // 2)
                where = events_at + _EVENT.itemsize * done
                done += syscall("io_getevents", context, least, flying, where, 0)
        except BaseException:
            # However many reads are in flight, this waits for them.
            self._id.value = 0
            syscall("io_destroy", context)
            raise


_contexts = Stock(_Context)
os.register_at_fork(after_in_child=_contexts.reset)


def available() -> bool:
    """Whether this process can have AIO."""
    try:
        _contexts.using(MAX_CONTEXTS, _Context.open)
    except OSError:
        return False
    return True


def read(
    fd: int, offsets: Int64s, sizes: Int64s, out: memoryview, *, end: int, by_aio: bool
) -> None:
    """Read ranges and pack them in `out`. A range need not be filled past the file's `end`."""
    positions = sizes.cumsum() - sizes
    done: Int64s | int = 0
    if by_aio and len(offsets) >= _FEWEST_READS:
        with suppress(OSError):
            events = _submit(fd, offsets, sizes, positions + host.address_of(out))
            if events["result"].sum() == positions[-1] + sizes[-1]:
                return
            done = events["result"][events["index"].argsort()]
    # What is short or failed is read again by itself, which also tells the real error.
    needed = np.minimum(sizes, end - offsets)
    again = np.stack([offsets, sizes, positions, needed], axis=1)[done < needed]
    for offset, size, position, least in again.tolist():
        read_exactly(fd, [out[position : position + size]], offset, least)


def _submit(fd: int, offsets: Int64s, sizes: Int64s, addresses: Int64s) -> _Events:
    indices = np.arange(len(offsets), dtype=np.int64)
    requests = np.zeros(len(indices), _REQUEST)
    requests["index"], requests["fd"] = indices, fd
    requests["address"], requests["nbytes"], requests["offset"] = addresses, sizes, offsets
    events = np.empty(len(indices), _EVENT)
    pointers = requests.ctypes.data + _REQUEST.itemsize * indices
    _contexts.using(MAX_CONTEXTS, lambda context: context.run(pointers, events))
    return events
