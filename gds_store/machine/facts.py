"""The facts about a machine that bear on GDS, read from system files alone."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from gds_store.machine.mounts import list_names, read_text

_NVIDIA_CPU = "jep106:036b:"
_JSON_STRING_OR_COMMENT = r'(?s)("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/'


class CufileConfig(NamedTuple):
    """cuFile's configuration, from cufile.json and its environment variables.

    Attributes:
        path: The file that cuFile reads.
        is_broken: It is there, and is no JSON.
        forces_compat: cuFile is told to use POSIX I/O for everything.
        p2pdma: The sections that turn P2PDMA on: "properties" is the main switch, and each kind
            of storage, such as "nvme" or "raid", has its own.
        rdma: The sections that name the addresses of RDMA devices.
        rdma_writes: The sections of the file systems that write by RDMA.
    """

    path: str
    is_broken: bool
    forces_compat: bool
    p2pdma: frozenset[str]
    rdma: frozenset[str]
    rdma_writes: frozenset[str]


class Machine(NamedTuple):
    """A machine's kernel, GPUs and drivers.

    `driver` and `nvidia_fs` are versions: None if the module is not loaded, and empty if unknown.
    """

    kernel: str
    container: str | None
    driver: str | None
    gpus: tuple[str, ...]
    has_udev: bool
    nvidia_fs: str | None
    has_nvidia_fs_nodes: bool
    nvme_multipath: bool
    is_grace: bool
    lacks_static_bar: bool
    config: CufileConfig

    @property
    def is_wsl(self) -> bool:
        return "microsoft" in self.kernel.lower()

    @property
    def can_use_nvidia_fs(self) -> bool:
        return self.nvidia_fs is not None and self.has_nvidia_fs_nodes


def read_machine(root: Path) -> Machine:
    """Examine the system files below `root`. What is missing or garbled counts as absent."""
    gpus, parameters = _gpu_models(root), read_text(root / "proc/driver/nvidia/params")
    return Machine(
        kernel=read_text(root / "proc/sys/kernel/osrelease"),
        container=_container(root),
        driver=_module_version(root, "nvidia", also="dev/nvidiactl"),
        gpus=gpus,
        has_udev=os.path.isdir(root / "run/udev"),
        nvidia_fs=_module_version(root, "nvidia-fs", also="dev/nvidia-fs0"),
        has_nvidia_fs_nodes=any(name.startswith("nvidia-fs") for name in list_names(root / "dev")),
        nvme_multipath=read_text(root / "sys/module/nvme_core/parameters/multipath") == "Y",
        is_grace=read_text(root / "sys/devices/soc0/soc_id").startswith(_NVIDIA_CPU)
        or any(re.search(r"\bG[HB]\d00", model) for model in gpus),
        lacks_static_bar=bool(parameters)
        and not re.search("(?i)RMForceStaticBar1=(0x)?[12]", parameters),
        config=_cufile_config(root),
    )


def _container(root: Path) -> str | None:
    marks = {
        "run/secrets/kubernetes.io": "Kubernetes",
        ".dockerenv": "Docker",
        "run/.containerenv": "Podman",
        ".singularity.d": "Apptainer",
    }
    found = (name for mark, name in marks.items() if os.path.exists(root / mark))
    return next(found, read_text(root / "run/systemd/container") or None)


def _module_version(root: Path, name: str, *, also: str) -> str | None:
    # Containers and sandboxes hide some of these signs, so any one of them counts.
    in_sys = root / "sys/module" / name.replace("-", "_")
    in_proc = root / "proc/driver" / name
    if not any(map(os.path.exists, (in_sys, in_proc, root / also))):
        return None
    text = read_text(in_sys / "version") or read_text(in_proc / "version")
    version = re.search(r"\d+(\.\d+)+", text)
    return version[0] if version else ""


def _gpu_models(root: Path) -> tuple[str, ...]:
    folder = root / "proc/driver/nvidia/gpus"
    texts = (read_text(folder / address / "information") for address in list_names(folder))
    return tuple(model for text in texts for model in re.findall(r"(?m)^Model:[ \t]*(.+)", text))


def _cufile_config(root: Path) -> CufileConfig:
    path = os.environ.get("CUFILE_ENV_PATH_JSON")
    # The variable names a file of the user's, which is no part of the system's tree.
    text = read_text(Path(path) if path else root / "etc/cufile.json")
    settings = _parse_commented_json(text)
    properties = _section(settings, "properties")
    kinds = {**_section(settings, "fs"), **_section(settings, "block"), "properties": properties}

    def having(*keys: str) -> set[str]:
        return {name for name in kinds if any(map(_section(kinds, name).get, keys))}

    p2pdma = having("use_pci_p2pdma") - {"properties"}
    if _switch("CUFILE_USE_PCIP2PDMA", properties.get("use_pci_p2pdma")):
        p2pdma.add("properties")
    return CufileConfig(
        path=path or "/etc/cufile.json",
        is_broken=bool(text) and settings is None,
        forces_compat=_switch("CUFILE_FORCE_COMPAT_MODE", properties.get("force_compat_mode")),
        p2pdma=frozenset(p2pdma),
        rdma=frozenset(having("rdma_dev_addr_list", "mount_table")),
        rdma_writes=frozenset(having("rdma_write_support", "gds_write_support")),
    )


def _parse_commented_json(text: str) -> object:
    import json  # Only device transfers need it, and importing the package must stay quick.

    try:
        bare = re.sub(_JSON_STRING_OR_COMMENT, lambda match: match[1] or "", text)
        return json.JSONDecoder(strict=False).raw_decode(bare.lstrip())[0]
    except (ValueError, RecursionError):
        return None


def _section(settings: object, name: str) -> dict[str, Any]:
    section = settings.get(name) if isinstance(settings, dict) else None
    return section if isinstance(section, dict) else {}


def _switch(variable: str, setting: object) -> bool:
    value = os.environ.get(variable)
    return value.lower() == "true" if value else setting is True
