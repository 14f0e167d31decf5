"""Memory for the core's tests. They do without CuPy, which the sanitizers would have to run."""

import ctypes
import functools

import numpy as np

from gds_store import core
from gds_store.memory import driver, rings
from tests.support import MIB


class Host:
    ring = None

    def empty(self, nbytes, skew=0):
        block = np.full(nbytes + 8192, 0xEE, "u1")
        return block[-block.ctypes.data % 4096 + skew :][:nbytes].data

    def of(self, payload, skew=0):
        (view := self.empty(len(payload), skew))[:] = payload
        return view

    def to_bytes(self, views):
        return b"".join(views)

    def move(self, extents, views, *, write=False, workers=3, piece_bytes=MIB, staging=16 * MIB):
        """An extent is a place, its parts, and maybe its access."""
        rows = [
            (place, parts_of(parts), *(access or [core.Access.BUFFERED]), False)
            for place, parts, *access in extents
        ]
        return core.move(rows, views, self.ring, write, workers, piece_bytes, staging)


class Allocation:
    def __init__(self, gpu, nbytes, skew):
        self.gpu, self.nbytes, self.start = gpu, nbytes, ctypes.c_void_p()
        gpu.call("cuMemAlloc_v2", ctypes.byref(self.start), ctypes.c_size_t(nbytes + skew + 1))
        self.address = self.start.value + skew

    def __del__(self):
        self.gpu.call("cuMemFree_v2", self.start)


class Gpu(Host):
    def __init__(self):
        self.context = driver.Driver().primary_context(0)
        self.ring = self.new_ring()
        self.library = ctypes.CDLL("libcuda.so.1")

    def new_ring(self, **settings):
        return core.Ring(self.context, rings.DEFAULTS._replace(**settings), -1, [])

    def call(self, name, *arguments):
        previous = core.exchange_context(self.context)
        code = getattr(self.library, name)(*arguments)
        core.exchange_context(previous)
        assert code == 0, name

    def empty(self, nbytes, skew=0):
        return Allocation(self, nbytes, skew)

    def of(self, payload, skew=0):
        view, size = self.empty(len(payload), skew), ctypes.c_size_t(len(payload))
        self.call("cuMemcpyHtoD_v2", ctypes.c_void_p(view.address), payload, size)
        self.call("cuCtxSynchronize")
        return view

    def to_bytes(self, views):
        found = [ctypes.create_string_buffer(view.nbytes) for view in views]
        for out, view in zip(found, views, strict=True):
            self.call("cuMemcpyDtoH_v2", out, *map(ctypes.c_size_t, (view.address, view.nbytes)))
        return b"".join(found)


shared_gpu = functools.cache(Gpu)


def parts_of(rows):
    return np.array(rows, np.int64).reshape(-1, 3)


def packed_parts(ranges):
    """For pairs of an offset and a size, one after another in memory."""
    positions = np.cumsum([0, *(size for _, size in ranges)])
    return [(position, *pair) for position, pair in zip(positions, ranges, strict=False)]
