"""The obstacles that keep a file from true GDS, found without loading CUDA or cuFile.

It names only obstacles that the system's files show, so cuFile may still refuse a file that passes.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gds_store.machine.facts import Machine, read_machine
from gds_store.machine.mounts import (
    BlockDevice,
    Mount,
    find_mount,
    parse_mountinfo,
    read_block_device,
    read_text,
)

ROOT: Path = Path("/")
"""Where /proc, /sys, /run, /dev and /etc are looked for."""

_LOCAL_FILESYSTEMS = ("ext4", "xfs")
# VAST and other appliances are mounted as NFS.
_NETWORK_FILESYSTEMS = ("nfs", "lustre", "wekafs", "gpfs", "beegfs", "scatefs", "panfs")
# These bring their own RDMA: their section of cufile.json, and its key for writes.
_OWN_RDMA = {"wekafs": ("weka", "rdma_write_support"), "gpfs": ("gpfs", "gds_write_support")}
_BEFORE_AMPERE = r"Tesla|Quadro|\b(T4G?|T\d{3,4}|[PV]100)\b"
# NVMe, local or over fabrics, and ScaleFlux.
_DMA_DRIVES = ("nvme", "sfd")

_LOAD_NVIDIA_FS = "Install the nvidia-gds package and run `modprobe nvidia_fs` on the host"
_MOVE_TO_NVME = "Keep the data on ext4 or XFS on an NVMe drive, or on a RAID 0 array of them."


class Obstacle(NamedTuple):
    """Something that rules out GDS. `cause` is a lower-case clause, `fix` a full sentence."""

    cause: str
    fix: str


def gds_obstacle(fd: int, device: int | None = None, *, write: bool = False) -> Obstacle | None:
    """The first thing that keeps an open file from true GDS: in the machine, then in its mount.

    A mount that passes is not examined again. One that does not is, ever more rarely: a system
    file that could not be read, for want of descriptors say, looks like one that is missing.
    `device` is the file's `st_dev`, where that is known.
    """
    key = ROOT, os.fstat(fd).st_dev if device is None else device, write
    obstacle, asked = _verdicts.get(key, (None, 0))
    if not asked or (obstacle and asked.bit_count() == 1):
        obstacle = next(obstacles(read_machine(ROOT), *locate(fd), write=write), None)
    _verdicts[key] = obstacle, asked + 1
    return obstacle


def locate(fd: int) -> tuple[Mount | None, BlockDevice | None]:
    """The mount that holds an open file, and the block device under it."""
    number = os.fstat(fd).st_dev
    try:
        # For an unlinked file this is a made-up name in the right directory.
        path = os.readlink(f"/proc/self/fd/{fd}")
    except OSError:
        path = "/"
    mounts = parse_mountinfo(read_text(ROOT / "proc/self/mountinfo"))
    mount = find_mount(mounts, f"{os.major(number)}:{os.minor(number)}", path)
    return mount, None if mount is None else read_block_device(ROOT, mount)


def locate_path(path: Path) -> tuple[Mount | None, BlockDevice | None]:
    """As `locate`, for a file or directory that need not be readable."""
    fd = os.open(path, getattr(os, "O_PATH", os.O_RDONLY))
    try:
        return locate(fd)
    finally:
        os.close(fd)


# For each mount, its obstacle and how often that was asked for.
_verdicts: dict[tuple[Path, int, bool], tuple[Obstacle | None, int]] = {}


def obstacles(
    machine: Machine, mount: Mount | None, device: BlockDevice | None, *, write: bool = False
) -> Iterator[Obstacle]:
    """Everything that keeps the files of a mount from GDS, the machine's faults first."""
    yield from _machine_obstacles(machine)
    if not (machine.is_wsl or machine.can_use_nvidia_fs):
        yield from _without_nvidia_fs(machine, mount, device)
    if mount is None:
        yield Obstacle("the file's mount is not in /proc/self/mountinfo", "Mount /proc.")
    elif mount.filesystem in _LOCAL_FILESYSTEMS:
        yield from _journal_obstacles(mount)
        yield from _device_obstacles(device) if device else ()
    elif needs_rdma(mount):
        yield from _network_obstacles(machine, mount, write)
    elif mount.filesystem == "virtiofs":
        if machine.can_use_nvidia_fs and (gaps := p2pdma_gaps(machine, "fs.virtiofs")):
            cause = "virtiofs has GDS only by P2PDMA, which is not set up"
            yield Obstacle(cause, f"For P2PDMA, {'; '.join(gaps)}.")
    elif mount.filesystem == "overlay":
        yield Obstacle(
            "the file is on overlayfs, which has no GDS",
            "Keep the data on a volume mounted from the host, as with `docker run -v /data:/data`.",
        )
    else:
        yield Obstacle(f"the file is on {mount.filesystem}, which has no GDS", _MOVE_TO_NVME)


def needs_rdma(mount: Mount) -> bool:
    """Whether this is a network file system whose GDS goes by RDMA."""
    return mount.filesystem.removesuffix("4") in _NETWORK_FILESYSTEMS


def p2pdma_gaps(machine: Machine, *sections: str) -> list[str]:
    """What must be done before cuFile can use P2PDMA for these sections of cufile.json."""
    gaps = []
    needed = (7, 1) if "block.raid" in sections and not machine.is_grace else (6, 2)
    version = re.match(r"(\d{1,4})\.(\d{1,4})", machine.kernel)
    # Red Hat added P2PDMA to the 5.14 kernel of its release 9.
    has = (6, 2) if ".el9" in machine.kernel else version and (int(version[1]), int(version[2]))
    if has and has < needed:
        gaps.append("boot Linux {}.{} or later".format(*needed))
    if not machine.is_grace:
        if machine.gpus and all(re.search(_BEFORE_AMPERE, model) for model in machine.gpus):
            gaps.append("use a GPU of the Ampere generation or later")
        if machine.nvme_multipath and "block.nvme" in sections:
            gaps.append("boot with nvme_core.multipath=N")
        if machine.lacks_static_bar:
            gaps.append('load the nvidia module with NVreg_RegistryDwords="RMForceStaticBar1=1"')
    off = [s for s in ("properties", *sections) if s.split(".")[-1] not in machine.config.p2pdma]
    if off:
        keys = " and ".join(f"{section}.use_pci_p2pdma" for section in off)
        gaps.append(f"set {keys} to true in {machine.config.path}")
    return gaps


def p2pdma_sections(mount: Mount | None, top: BlockDevice | None) -> list[str]:
    """The sections of cufile.json by which some storage gets P2PDMA."""
    if mount and mount.filesystem == "virtiofs":
        return ["fs.virtiofs"]
    devices = top.walk() if top else []
    drives = {"block.nvmeof" if d.over_fabrics else "block.nvme" for d in devices if not d.members}
    raid = ["block.raid"] if any(device.raid_level for device in devices) else []
    return sorted(drives or {"block.nvme"}) + raid


def _machine_obstacles(machine: Machine) -> Iterator[Obstacle]:
    if machine.is_wsl:
        # The driver belongs to Windows, so nothing below would be true or of help.
        yield Obstacle("this is WSL, which has no GDS", "Run on native Linux.")
        return
    if machine.driver is None:
        yield Obstacle(
            "no NVIDIA driver is loaded",
            "Start the container with the host's GPUs, as with `docker run --gpus all`."
            if machine.container
            else "Install NVIDIA's driver, with its open kernel modules.",
        )
    if machine.gpus and all(re.search("GeForce|TITAN", model) for model in machine.gpus):
        yield Obstacle(
            f"the {machine.gpus[0]} is a consumer GPU, which has no GDS",
            "Use a data-centre or workstation GPU.",
        )
    if not machine.has_udev:
        yield Obstacle(
            "there is no /run/udev, where cuFile looks up drives",
            "Start the container with `-v /run/udev:/run/udev:ro`."
            if machine.container
            else "Start udev, or in a container mount the host's /run/udev.",
        )
    if machine.config.is_broken:
        yield Obstacle(
            f"cuFile cannot read {machine.config.path}, which is no valid JSON",
            "Mend it. Comments are allowed, but a comma before a closing bracket is not.",
        )
    if machine.config.forces_compat:
        yield Obstacle(
            "cuFile is set to use its compatibility mode for everything",
            f"Unset CUFILE_FORCE_COMPAT_MODE, and force_compat_mode in {machine.config.path}.",
        )


def _without_nvidia_fs(
    machine: Machine, mount: Mount | None, device: BlockDevice | None
) -> Iterator[Obstacle]:
    if mount and needs_rdma(mount):
        lack, other_way = f"{mount.filesystem} has no P2PDMA", ""
    elif gaps := p2pdma_gaps(machine, *p2pdma_sections(mount, device)):
        lack, other_way = "P2PDMA is not set up", f" Or use P2PDMA: {'; '.join(gaps)}."
    else:
        return
    if machine.nvidia_fs is None:
        cause = f"the nvidia-fs module is not loaded, and {lack}"
        yield Obstacle(cause, f"{_LOAD_NVIDIA_FS}.{other_way}")
    else:
        yield Obstacle(
            "the nvidia-fs module is loaded, but there is no /dev/nvidia-fs0",
            "Start the container with `--device` for each /dev/nvidia-fs* of the host."
            if machine.container
            else "Load the module again, which makes its devices; in a container, pass them in.",
        )


def _journal_obstacles(mount: Mount) -> Iterator[Obstacle]:
    # Ordered is ext4's default, but cuFile goes by the mount table, where a default is left out.
    if mount.filesystem == "ext4" and "data=ordered" not in mount.options:
        mode = next((option for option in mount.options if option.startswith("data=")), None)
        yield Obstacle(
            f"ext4 is mounted with {mode}, and cuFile needs data=ordered"
            if mode
            else "ext4 is mounted without an explicit data=ordered, which cuFile looks for",
            "Boot with rootflags=data=ordered, or keep the data on another mount."
            if mount.point == "/"
            else f"Unmount {mount.source} and mount it with `-o data=ordered`.",
        )


def _device_obstacles(top: BlockDevice) -> Iterator[Obstacle]:
    devices = top.walk()
    for device in devices:
        if device.name.startswith("dm-"):
            yield Obstacle(
                f"{device.name} is a device-mapper volume (LVM or encryption), which has no GDS",
                _MOVE_TO_NVME,
            )
        elif device.raid_level not in ("", "raid0"):
            yield Obstacle(
                f"{device.name} is a {device.raid_level} array, and GDS needs raid0", _MOVE_TO_NVME
            )
    drives = [d.name for d in devices if not (d.members or d.name.startswith(("dm-", "md")))]
    if others := [name for name in drives if not name.startswith(_DMA_DRIVES)]:
        yield Obstacle(f"the drive {others[0]} is not NVMe", _MOVE_TO_NVME)


def _network_obstacles(machine: Machine, mount: Mount, write: bool) -> Iterator[Obstacle]:
    kind = mount.filesystem.removesuffix("4")
    if kind == "nfs" and not {"proto=rdma", "proto=rdma6"}.intersection(mount.options):
        yield Obstacle(
            "the NFS mount does not use RDMA",
            f"Mount {mount.source} with `-o proto=rdma,port=20049`, if the server offers RDMA.",
        )
    if kind in _OWN_RDMA:
        (section, key), config = _OWN_RDMA[kind], machine.config
        if not config.rdma & {"properties", section}:
            yield Obstacle(
                f"{kind} needs RDMA, and cuFile has been given no RDMA device",
                f"List the machine's RDMA addresses as rdma_dev_addr_list in {config.path}.",
            )
        if write and section not in config.rdma_writes:
            yield Obstacle(
                f"cuFile writes to {kind} through host memory",
                f"Set fs.{section}.{key} to true in {config.path}, if the client supports it.",
            )
