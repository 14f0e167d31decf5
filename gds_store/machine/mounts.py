"""Mounts and block devices: which mount holds a file, and which drives hold that mount."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

_MOUNTINFO_LINE = re.compile(r"(\d+) (\d+) (\d+:\d+) \S+ (/\S*) (\S+) .*?- (\S+) (\S*) (\S+)", re.A)
_OCTAL_ESCAPE = re.compile(r"\\([0-3][0-7]{2})")
_MAX_STACKED_DEVICES = 8


class Mount(NamedTuple):
    """One line of mountinfo. `device` is "major:minor"."""

    id: str
    parent_id: str
    device: str
    point: str
    filesystem: str
    source: str
    options: tuple[str, ...]


class BlockDevice(NamedTuple):
    """A whole drive, or a RAID array or device-mapper volume and its members."""

    name: str
    raid_level: str = ""
    members: tuple[BlockDevice, ...] = ()
    over_fabrics: bool = False

    def walk(self) -> list[BlockDevice]:
        """This device and all below it."""
        return [self, *(device for member in self.members for device in member.walk())]


def read_text(path: Path) -> str:
    """The text of a system file, stripped. Empty if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def list_names(folder: Path) -> list[str]:
    """The sorted names in a system directory. Empty if it cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def parse_mountinfo(text: str) -> list[Mount]:
    """The mounts in the text of /proc/self/mountinfo, without lines that make no sense."""
    mounts = []
    for line in text.split("\n"):
        if match := _MOUNTINFO_LINE.match(line):
            own, parent, device, point, flags, filesystem, source, settings = map(
                _unescape, match.groups()
            )
            options = tuple(dict.fromkeys(f"{flags},{settings}".split(",")))
            mounts.append(Mount(own, parent, device, point, filesystem, source, options))
    return mounts


def _unescape(field: str) -> str:
    return _OCTAL_ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)


def find_mount(mounts: list[Mount], device: str, path: str) -> Mount | None:
    """The mount of a file with this device number and real path.

    The number decides where it is listed. Files on Btrfs and overlayfs have numbers that are not.
    """
    same_device = [mount for mount in mounts if mount.device == device]
    by_path = _visible_mount(mounts, path)
    return by_path if by_path in same_device or not same_device else same_device[-1]


def _visible_mount(mounts: list[Mount], path: str) -> Mount | None:
    """Walk down the mounts as a look-up of `path` does: the first one met hides its siblings."""
    on_the_way = [m for m in mounts if f"{path}/".startswith(f"{m.point.rstrip('/')}/")]
    found = None
    while on_the_way:
        ids = {mount.id for mount in on_the_way}
        if found is None:
            choices = [m for m in on_the_way if m.parent_id == m.id or m.parent_id not in ids]
        else:
            choices = [m for m in on_the_way if m.parent_id == found.id]
        if not choices:
            break
        found = min(reversed(choices), key=lambda mount: len(mount.point))
        on_the_way.remove(found)
    return found


def read_block_device(root: Path, mount: Mount) -> BlockDevice | None:
    """What lies under a mount. None if that is no block device, or sysfs does not show it."""
    by_number = root / "sys/dev/block" / mount.device
    by_name = root / "sys/class/block" / os.path.basename(mount.source)
    if os.path.islink(by_number) and os.path.isdir(by_number):
        return _describe(by_number, _MAX_STACKED_DEVICES)
    if mount.source.startswith("/dev/") and os.path.isdir(by_name):
        return _describe(by_name, _MAX_STACKED_DEVICES)
    return None


def _describe(link: Path, depth: int) -> BlockDevice:
    folder = Path(os.path.realpath(link))
    if os.path.exists(folder / "partition"):
        folder = folder.parent
    names = list_names(folder / "slaves") if depth else []
    members = tuple(_describe(folder / "slaves" / name, depth - 1) for name in names)
    # With multipath, an NVMe drive's device is a subsystem, which holds the controllers.
    controllers = [folder / "device", *(folder / "device").glob("nvme[0-9]*")]
    remote = any(read_text(each / "transport") not in ("", "pcie") for each in controllers)
    return BlockDevice(folder.name, read_text(folder / "md/level"), members, remote)
