"""The made-up /proc, /sys, /run and /dev of a server with the simulated GPUs."""

from __future__ import annotations

from pathlib import Path

# src/driver/devices.cpp puts the boards on the same buses.
BUS_IDS = ("0000:17:00.0", "0000:27:00.0")
DRIVER_VERSION = "595.45.04"
NVIDIA_FS_VERSION = "2.26.6"
DRIVE = "sys/devices/pci0000:16/0000:18:00.0/nvme/nvme0/nvme0n1"


def system_files(*, gds: bool) -> dict[str, str]:
    """The content of each file, by its path below the root."""
    files = {
        "proc/sys/kernel/osrelease": "6.8.0-simgpu",
        "proc/self/mountinfo": "21 1 259:0 / / rw,relatime - ext4 /dev/nvme0n1 rw,data=ordered",
        "proc/driver/nvidia/version": (
            f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {DRIVER_VERSION}"
        ),
        "sys/module/nvidia/version": DRIVER_VERSION,
        "sys/module/nvme_core/parameters/multipath": "N",
        f"{DRIVE}/dev": "259:0",
        "proc/modules": "nvidia 1 0 - Live 0x0",
        "run/udev/data/b259:0": "E:ID_FS_USAGE=filesystem\nE:ID_FS_TYPE=ext4",
        "dev/nvidiactl": "",
        "dev/nvme0n1": "",
    }
    for board, bus_id in enumerate(BUS_IDS):
        files[f"dev/nvidia{board}"] = ""
        files[f"sys/bus/pci/devices/{bus_id}/numa_node"] = "0"
        files[f"proc/driver/nvidia/gpus/{bus_id}/information"] = (
            f"Model: \t\t Simulated GPU {board}\nBus Location: \t {bus_id}"
        )
    if gds:
        files["proc/driver/nvidia-fs/version"] = NVIDIA_FS_VERSION
        files["sys/module/nvidia_fs/version"] = NVIDIA_FS_VERSION
        files |= {f"dev/nvidia-fs{index}": "" for index in range(16)}
    return files


def write_machine(root: Path, *, gds: bool) -> None:
    """Writes a machine on which every path is on ext4 on NVMe; with `gds`, it has nvidia-fs."""
    for name, text in system_files(gds=gds).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text and f"{text}\n")
    for link in ("sys/dev/block/259:0", "sys/class/block/nvme0n1"):
        (root / link).parent.mkdir(parents=True)
        (root / link).symlink_to(f"../../../{DRIVE}")
