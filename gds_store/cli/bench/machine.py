"""The machine under test: its description, its free space and its load."""

from __future__ import annotations

import os
import re
import shutil
import sys
from pathlib import Path

from gds_store import __version__, system
from gds_store.machine import platform
from gds_store.machine.mounts import read_text
from gds_store.memory.cuda import Cuda


def describe(path: str, storage: str, cuda: Cuda | None) -> dict[str, str]:
    model = re.search(r"model name\s*: (.+)", read_text(Path("/proc/cpuinfo")))
    uname = os.uname()
    software = f"gds-store {__version__}, {uname.sysname} {uname.release}"
    gpu = "none usable"
    if cuda:
        gpu = cuda.runtime.getDeviceProperties(0)["name"].decode()
        major, minor = divmod(cuda.runtime.driverGetVersion() // 10, 100)
        software += f", CUDA {major}.{minor}, CuPy {cuda.cupy.__version__}"
    return {
        "path": path,
        "storage": storage,
        "CPU": f"{model[1] if model else uname.machine}, {system.cores()} cores",
        "GPU": gpu,
        "software": software,
    }


def storage_of(folder: Path) -> str:
    mount, _ = platform.locate_path(folder)
    return f"{mount.filesystem} on {mount.source}" if mount else "unknown"


def room(folder: Path | None, cuda: Cuda | None) -> tuple[int, str]:
    """The largest scratch file that leaves room to spare, a power of two, and what limits it.

    `folder` is None for a remote service, which has no known limit.
    """
    # The disk holds the file and a written copy. The GPU holds the data, a destination and the
    # plain way's array; the host those, CuPy's staging, and both files in the page cache.
    limits = {"disk space": shutil.disk_usage(folder).free // 3 if folder else sys.maxsize}
    if spare_bytes := system.spare_memory_bytes():
        limits["host memory"] = spare_bytes // 8
    if cuda:
        limits["GPU memory"] = cuda.runtime.memGetInfo()[0] // 4
    scarcest = min(limits, key=limits.__getitem__)
    return 1 << limits[scarcest].bit_length() >> 1, scarcest


class CpuLoad:
    """A meter of the share of this process's CPUs that others have taken since it was made."""

    def __init__(self) -> None:
        self._before = self._seconds()

    def share(self) -> float:
        others, elapsed = (
            now - then for now, then in zip(self._seconds(), self._before, strict=True)
        )
        # The kernel counts in ticks, which a moment has too few of.
        return max(others, 0) / max(elapsed, 5) / len(os.sched_getaffinity(0))

    @staticmethod
    def _seconds() -> tuple[float, float]:
        ours = {f"cpu{index}" for index in os.sched_getaffinity(0)}
        rows = map(str.split, read_text(Path("/proc/stat")).splitlines())
        # User, nice and system time, and what the hypervisor gave to other guests.
        ticks = sum(int(n) for row in rows if row[0] in ours for n in (*row[1:4], *row[8:9]))
        times = os.times()
        return ticks / os.sysconf("SC_CLK_TCK") - sum(times[:4]), times.elapsed
