"""Made-up /proc, /sys, /run, /dev and /etc trees, to stand in for `platform.ROOT`.

Each builder fills an empty directory. Its one mount is "/", so that it holds every real file.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Self

# No real device has this major number, so a real file never matches a made-up mount by number.
MAJOR = 4000

P2PDMA_JSON = """{
    // NOTE: "use_pci_p2pdma": false was the default.
    "logging": {"dir": "/var//log"},  /* no comment starts within a string */
    "properties": {"use_pci_p2pdma": true},
    "block": {"nvme": {"use_pci_p2pdma": true}}
}"""


class Tree:
    """A machine in the making. Each method adds a part, and returns the tree."""

    def __init__(self, root: Path, kernel: str = "6.8.0-45-generic") -> None:
        self.root = root
        self._minors: dict[str, int] = {}
        self.write("proc/sys/kernel/osrelease", kernel).write("run/udev/control")

    def write(self, name: str, content: str | bytes = "") -> Self:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(content))
        return self

    def remove(self, pattern: str) -> Self:
        for path in list(self.root.glob(pattern)):
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
        return self

    def gpus(self, *models: str) -> Self:
        banner = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.95.05  Release Build"
        for bus, model in enumerate(models):
            information = f"Model: \t\t {model}\nIRQ:   \t\t 16\n"
            self.write(f"proc/driver/nvidia/gpus/0000:{bus:02x}:00.0/information", information)
        return self.write("proc/driver/nvidia/version", banner).write("dev/nvidiactl")

    def nvidia_fs(self) -> Self:
        return self.write("sys/module/nvidia_fs/version", "2.26.6\n").write("dev/nvidia-fs0")

    def drive(self, name: str, *, partition: str = "") -> Self:
        self._block(name)
        if partition:
            (self._block(f"{name}/{partition}") / "partition").write_text("1\n")
        return self

    def volume(self, name: str, *members: str, raid_level: str = "") -> Self:
        """An md array or a device-mapper volume, over block devices that are already there."""
        slaves = self._block(name) / "slaves"
        slaves.mkdir()
        for member in members:
            (slaves / member).symlink_to((self.root / "sys/class/block" / member).resolve())
        return self.write(f"sys/devices/block/{name}/md/level", raid_level) if raid_level else self

    def mount(self, filesystem: str, source: str, options: str = "rw") -> Self:
        """Make this the one mount. A `source` below /dev must have been added."""
        number = f"{MAJOR}:{self._minors.get(source.removeprefix('/dev/'), 999)}"
        line = f"25 1 {number} / / rw,relatime shared:1 - {filesystem} {source} {options}\n"
        return self.write("proc/self/mountinfo", line)

    def _block(self, place: str) -> Path:
        folder = self.root / "sys/devices/block" / place
        folder.mkdir(parents=True)
        minor = self._minors[folder.name] = len(self._minors)
        for link in (f"sys/class/block/{folder.name}", f"sys/dev/block/{MAJOR}:{minor}"):
            (self.root / link).parent.mkdir(parents=True, exist_ok=True)
            (self.root / link).symlink_to(folder)
        return folder


def laptop(root: Path) -> Tree:
    """No GPU, and an encrypted disk."""
    tree = Tree(root).drive("nvme0n1", partition="nvme0n1p3").volume("dm-0", "nvme0n1p3")
    return tree.mount("ext4", "/dev/dm-0")


def geforce_desktop(root: Path) -> Tree:
    tree = Tree(root).gpus("NVIDIA GeForce RTX 4090").drive("sda", partition="sda2")
    return tree.mount("xfs", "/dev/sda2")


def wsl(root: Path) -> Tree:
    tree = Tree(root, "5.15.167.4-microsoft-standard-WSL2").write("dev/dxg").drive("sdc")
    return tree.mount("ext4", "/dev/sdc", "rw,discard,data=ordered")


def dgx(root: Path) -> Tree:
    """nvidia-fs, and ext4 on a RAID 0 array of NVMe drives: GDS works."""
    tree = Tree(root, "5.15.0-1063-nvidia").gpus(*["NVIDIA H100 80GB HBM3"] * 8).nvidia_fs()
    tree.write("sys/module/nvme_core/parameters/multipath", "Y\n")
    tree.drive("nvme1n1").drive("nvme2n1", partition="nvme2n1p1")
    tree.volume("md1", "nvme1n1", "nvme2n1p1", raid_level="raid0")
    return tree.mount("ext4", "/dev/md1", "rw,stripe=256,data=ordered")


def p2pdma_host(root: Path) -> Tree:
    """No nvidia-fs, and XFS on one NVMe drive: GDS works."""
    tree = Tree(root).gpus("NVIDIA L40S").write("etc/cufile.json", P2PDMA_JSON)
    tree.write("sys/module/nvme_core/parameters/multipath", "N\n")
    return tree.drive("nvme0n1", partition="nvme0n1p1").mount("xfs", "/dev/nvme0n1p1")


def docker_for_gds(root: Path) -> Tree:
    """A container on a DGX that was given /run/udev, the devices and a volume: GDS works."""
    return dgx(root).write(".dockerenv")


def plain_docker(root: Path) -> Tree:
    """A container on a DGX that was given the GPUs and nothing else."""
    tree = docker_for_gds(root).remove("run/udev").remove("dev/nvidia-fs*")
    return tree.mount("overlay", "overlay", "rw,lowerdir=/a:/b,upperdir=/c")


def nfs_over_rdma(root: Path) -> Tree:
    return dgx(root).mount("nfs", "filer:/data", "rw,vers=3,proto=rdma,port=20049,mountproto=tcp")


def nfs_over_tcp(root: Path) -> Tree:
    return dgx(root).mount("nfs4", "filer:/data", "rw,vers=4.2,proto=tcp")


def lustre(root: Path) -> Tree:
    return dgx(root).mount("lustre", "mds@o2ib:/scratch", "rw,flock,lazystatfs")
