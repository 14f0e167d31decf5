"""The pinned ring of each GPU, through which the bounce route moves bytes."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from gds_store import system
from gds_store.errors import DeviceError
from gds_store.memory import host
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceView
from gds_store.memory.stock import Stock

# One huge page. Smaller slots spend more time in CUDA calls, larger ones leave the CPU's caches.
SLOT_BYTES = 2 << 20
LANE_BYTES = 2 * SLOT_BYTES


class Slot:
    """Pinned memory, and the last copy that was queued on it. Use it with its GPU current."""

    def __init__(self, ring: Ring, memory: host.Bytes) -> None:
        self.view = memory.data
        self._address = memory.ctypes.data
        self._ring = ring
        self._runtime = ring.gpu.runtime
        self._copied = self._runtime.eventCreateWithFlags(self._runtime.eventDisableTiming)
        self._busy = False

    def wait(self) -> None:
        if self._busy:
            self._runtime.eventSynchronize(self._copied)
            self._busy = False

    def upload(self, start: int, targets: Iterable[DeviceView]) -> None:
        """Queue copies that fill the targets in turn from `start` on."""
        self._queue(self._ring.uploads, start, targets, upload=True)

    def download(self, start: int, sources: Iterable[DeviceView]) -> None:
        """Queue copies that pack the sources from `start` on."""
        self._queue(self._ring.downloads, start, sources, upload=False)

    def _queue(self, stream: int, start: int, views: Iterable[DeviceView], upload: bool) -> None:
        runtime, here = self._runtime, self._address + start
        try:
            for view in views:
                target, source = (view.address, here) if upload else (here, view.address)
                runtime.memcpyAsync(target, source, view.nbytes, runtime.memcpyDefault, stream)
                here += view.nbytes
            runtime.eventRecord(self._copied, stream)
            self._busy = True
        except BaseException:
            # No event covers these copies, and the slot is about to change hands.
            self._ring.settle(stream)
            raise


class Lane:
    """Two slots for one worker: storage works on one while the other is being copied."""

    def __init__(self, first: Slot, second: Slot) -> None:
        self._slots = [first, second]

    def next_slot(self) -> Slot:
        """The slot that was not used last, once it is free."""
        self._slots.reverse()
        self._slots[0].wait()
        return self._slots[0]


class Ring:
    """Lanes that are pinned when first needed and kept, and a stream for each direction."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.lanes = Stock(self._new_lane)
        self.uploads = gpu.new_stream()
        self.downloads = gpu.new_stream()
        self._node = system.numa_node(gpu.cuda.call(gpu.runtime.deviceGetPCIBusId, gpu.index))

    def settle(self, stream: int) -> None:
        """Wait for a stream's copies while an error is on its way."""
        # If this fails too the context is broken, and copies nothing any more.
        with suppress(*self.gpu.cuda.failures):
            self.gpu.runtime.streamSynchronize(stream)

    def _new_lane(self) -> Lane:
        memory = host.huge_pages(LANE_BYTES, inheritable=False)
        if self._node is not None:
            system.prefer_numa_node(memory.ctypes.data, LANE_BYTES, self._node)
        lane = Lane(Slot(self, memory[:SLOT_BYTES]), Slot(self, memory[SLOT_BYTES:]))
        try:
            self.gpu.runtime.hostRegister(memory.ctypes.data, LANE_BYTES, 0)
        except self.gpu.cuda.failures as error:
            raise DeviceError(
                f"CUDA cannot pin host memory ({error})", fix="Try a smaller staging_bytes."
            ) from error
        return lane


_rings: dict[Gpu, Ring] = {}


def ring_of(gpu: Gpu) -> Ring:
    # Of two racing threads one makes a ring in vain, which has pinned nothing yet.
    return _rings.get(gpu) or _rings.setdefault(gpu, Ring(gpu))
