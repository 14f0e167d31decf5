"""The resources that the system grants this process, and the calls that `os` does not wrap."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")

# Offsets, sizes and addresses at multiples of this suit O_DIRECT and cuFile on any disk.
PAGE_BYTES = max(4096, mmap.PAGESIZE)

libc = ctypes.CDLL(None, use_errno=True)


def cache_folder(name: str) -> Path:
    """Where this user's files of one kind are kept between runs. It may not exist yet."""
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gds_store", name
    )


def cores() -> int:
    """How many cores this process can keep busy, by its affinity and its cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        return max(1, math.ceil(min(len(os.sched_getaffinity(0)), _cpu_quota(ROOT))))
    return os.cpu_count() or 1


def spare_memory_bytes() -> int:
    """How much the page cache could hold for this process."""
    words = _words(ROOT / "proc/meminfo")
    limits = [int(words[words.index("MemAvailable:") + 1]) << 10 if "MemAvailable:" in words else 0]
    for folder in _cgroups(ROOT, "memory"):
        found = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in found if word.isdigit()]
    return min(limits)


@functools.cache
def _cpu_quota(root: Path) -> float:
    quota = math.inf
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in cgroup v1 and v2."""
    for line in _words(root / "proc/self/cgroup"):
        names, _, group = line.partition(":")[2].partition(":")
        if not names or controller in names.split(","):
            relative = Path(group.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield root / "sys/fs/cgroup" / (controller if names else "") / folder


def _words(file: Path) -> list[str]:
    with suppress(OSError):
        return file.read_text(errors="replace").split()
    return []


@functools.cache
def boot_id() -> str | None:
    """What the kernel draws anew at each start, if it tells."""
    return "".join(_words(Path("/proc/sys/kernel/random/boot_id"))) or None


def nvidia_gpu_on_bus() -> bool:
    """Whether the machine has an NVIDIA GPU, with a driver or without."""
    return any(
        _words(device / "vendor") == ["0x10de"] and "".join(_words(device / "class"))[:4] == "0x03"
        for device in (ROOT / "sys/bus/pci/devices").glob("*")
    )


def numa_node(bus_id: str) -> int | None:
    """The NUMA node of a PCI device, if it has one."""
    words = _words(ROOT / "sys/bus/pci/devices" / bus_id.lower() / "numa_node")
    return int(words[0]) if words and words[0].isdigit() else None


def cpus_of_node(node: int) -> list[int]:
    """The CPUs of a NUMA node on which this process may run."""
    folder = ROOT / f"sys/devices/system/node/node{node}"
    return [cpu for cpu in sorted(os.sched_getaffinity(0)) if (folder / f"cpu{cpu}").exists()]


def random_fraction() -> float:
    """From 0 up to 1. It leaves the program's seeded generator alone, and differs after a fork."""
    return int.from_bytes(os.urandom(4)) / 2**32
