"""What a process holds at one moment, for the tests that look for leaks."""

import os
from contextlib import suppress

from gds_store import core
from gds_store.memory import cuda, rings
from gds_store.services.fs import drafts

try:
    import simgpu
except ModuleNotFoundError:
    simgpu = None


def descriptors():
    """What each leads to."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the listing's own
            found.append(os.readlink(f"/proc/self/fd/{name}"))
    return sorted(found)


def mappings(folder):
    with open("/proc/self/maps") as file:
        return file.read().count(f" {folder}/")


def taken():
    """How many ring slots, staging buffers and AIO contexts are out, or waited for."""
    return core.taken() + sum(ring.taken for ring in _rings())


def _rings():
    return list(rings.made.values()) if isinstance(cuda._state, cuda.Cuda) else []


def ring_bytes():
    return sum(ring.pinned_bytes for ring in _rings())


def pinned_bytes():
    """Only the simulator can tell what is pinned outside the rings."""
    return simgpu.live_bytes(pinned=True) if simgpu else ring_bytes()


def device_bytes():
    """What arrays use on the current GPU, and what was allocated past CuPy's pool."""
    pool = cuda.load().cupy.get_default_memory_pool()
    return simgpu.live_bytes() - pool.free_bytes() if simgpu else pool.used_bytes()


def drafts_in(folder):
    return [str(path) for path in folder.rglob(f"{drafts.RESERVED}*/*")]
