"""Advice on settings that slow GDS or break it on some machines, and are no sure obstacle."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path

from gds_store.machine.mounts import Mount, list_names, read_text
from gds_store.machine.platform import Obstacle, needs_rdma

_PCI_BRIDGE_CLASS = "0x0604"
_PCI_EXTENDED_CAPABILITIES = 0x100
_ACS_CAPABILITY = 0x000D
_ACS_REDIRECTS = 0b1100  # of peer-to-peer requests, and of their completions


def advice(root: Path, mount: Mount | None, *, in_container: bool = False) -> Iterator[Obstacle]:
    """What to look at if DMA fails or is slow on the machine below `root`."""
    if _iommu_translates(root):
        yield Obstacle(
            "the IOMMU translates DMA addresses, which can slow or break GDS",
            "Boot with iommu=pt, or with intel_iommu=off or amd_iommu=off.",
        )
    if bridges := _redirecting_bridges(root):
        yield Obstacle(
            f"PCIe ACS sends peer-to-peer traffic through the CPU at {', '.join(bridges[:4])}",
            "Turn ACS off in the firmware's settings.",
        )
    limit = re.search(r"Max locked memory +(\d{1,20}) ", read_text(root / "proc/self/limits"))
    if limit and (in_container or (mount and needs_rdma(mount))):
        yield Obstacle(
            f"only {int(limit[1]) >> 10} KiB of memory may be locked, and RDMA can need more",
            "Run `ulimit -l unlimited`, or start the container with `--ulimit memlock=-1`; on "
            "Kubernetes, set LimitMEMLOCK=infinity for the node's container runtime.",
        )


def _iommu_translates(root: Path) -> bool:
    # NVIDIA's Arm machines need their IOMMU, which sysfs lists as smmu.
    if not any(name.startswith(("dmar", "ivhd")) for name in list_names(root / "sys/class/iommu")):
        return False
    groups = root / "sys/kernel/iommu_groups"
    return any(read_text(groups / name / "type").startswith("DMA") for name in list_names(groups))


def _redirecting_bridges(root: Path) -> list[str]:
    devices = root / "sys/bus/pci/devices"
    return [
        address
        for address in list_names(devices)
        if read_text(devices / address / "class").startswith(_PCI_BRIDGE_CLASS)
        and _acs_control(devices / address / "config") & _ACS_REDIRECTS
    ]


def _acs_control(config_space: Path) -> int:
    """The ACS control register; 0 if there is none, or only root may read that far."""
    try:
        config = config_space.read_bytes()
    except OSError:
        return 0
    offset, seen = _PCI_EXTENDED_CAPABILITIES, set()
    while _PCI_EXTENDED_CAPABILITIES <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        capability, link, _, control = struct.unpack_from("<4H", config, offset)
        if capability == _ACS_CAPABILITY:
            return int(control)
        offset = link >> 4
    return 0
