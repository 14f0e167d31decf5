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

# With less, one thread's Python cannot hand slots on as fast as PCIe 5 empties them.
SLOT_BYTES = 4 << 20


class Slot:
    """Pinned memory, and an event to mark its last copy. Use it with its GPU current."""

    def __init__(self, gpu: Gpu, memory: host.Bytes) -> None:
        self.view = memory.data
        self._address = memory.ctypes.data
        self._runtime = runtime = gpu.runtime
        self._event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        try:
            runtime.hostRegister(self._address, SLOT_BYTES, 0)
        except gpu.cuda.failures as error:
            runtime.eventDestroy(self._event)
            raise DeviceError(
                f"CUDA cannot pin host memory ({error})", fix="Try a smaller staging_bytes."
            ) from error

    def upload(self, start: int, targets: Iterable[DeviceView], stream: int) -> None:
        """Queue copies that fill the targets in turn from `start` on."""
        runtime, here = self._runtime, self._address + start
        for view in targets:
            runtime.memcpyAsync(view.address, here, view.nbytes, runtime.memcpyDefault, stream)
            here += view.nbytes

    def download(self, start: int, sources: Iterable[DeviceView], stream: int) -> None:
        """Queue copies that pack the sources from `start` on."""
        runtime, here = self._runtime, self._address + start
        for view in sources:
            runtime.memcpyAsync(here, view.address, view.nbytes, runtime.memcpyDefault, stream)
            here += view.nbytes

    def mark(self, stream: int) -> None:
        """Set the point in the stream that `done` and `wait` speak of."""
        self._runtime.eventRecord(self._event, stream)

    def done(self) -> bool:
        return not self._runtime.eventQuery(self._event)

    def wait(self) -> None:
        self._runtime.eventSynchronize(self._event)


class Ring:
    """Slots that are pinned when first needed and then kept, and a stream for each direction."""

    def __init__(self, gpu: Gpu) -> None:
        self._node = system.numa_node(gpu.cuda.call(gpu.runtime.deviceGetPCIBusId, gpu.index))
        self._unpinned: host.Bytes | None = None
        self.gpu = gpu
        self.slots = Stock(self._new_slot)
        self.uploads = gpu.new_stream()
        self.downloads = gpu.new_stream()

    def _new_slot(self) -> Slot:
        # The memory is never unmapped, so what could not be pinned is kept for the next attempt.
        if self._unpinned is None:
            self._unpinned = host.huge_pages(SLOT_BYTES, permanent=True)
            if self._node is not None:
                system.prefer_numa_node(self._unpinned.ctypes.data, SLOT_BYTES, self._node)
        slot, self._unpinned = Slot(self.gpu, self._unpinned), None
        return slot

    def settle(self, stream: int) -> None:
        """Wait for a stream's copies while an error is on its way."""
        # If this fails too the context is broken, and copies nothing any more.
        with suppress(*self.gpu.cuda.failures):
            self.gpu.runtime.streamSynchronize(stream)


_rings: dict[Gpu, Ring] = {}


def ring_of(gpu: Gpu) -> Ring:
    # Of two racing threads one makes a ring in vain, which has pinned nothing yet.
    return _rings.get(gpu) or _rings.setdefault(gpu, Ring(gpu))
