"""What a machine has of the things that GDS needs, read from system files alone."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from gds_store.machine.mounts import list_names, read_text

_JSON_STRING_OR_COMMENT = r'(?s)("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/'


class CufileConfig(NamedTuple):
    """What cufile.json and cuFile's environment variables say.

    Attributes:
        path: The file that cuFile reads.
        forces_compat: cuFile is told to use POSIX I/O for everything.
        p2pdma: The sections that turn P2PDMA on: "properties" is the main switch, and others,
            such as "raid" or "lustre", extend it beyond single NVMe drives.
    """

    path: str = "/etc/cufile.json"
    forces_compat: bool = False
    p2pdma: frozenset[str] = frozenset()


class Machine(NamedTuple):
    """The facts. `driver` and `nvidia_fs` are versions: None if not loaded, empty if not told."""

    kernel: str
    container: str | None
    driver: str | None
    gpus: tuple[str, ...]
    has_udev: bool
    nvidia_fs: str | None
    has_nvidia_fs_nodes: bool
    nvme_multipath: bool
    config: CufileConfig

    @property
    def is_wsl(self) -> bool:
        return "microsoft" in self.kernel.lower()

    @property
    def can_use_nvidia_fs(self) -> bool:
        return self.nvidia_fs is not None and self.has_nvidia_fs_nodes


def read_machine(root: Path) -> Machine:
    """Examine the system files below `root`. What is missing or garbled counts as absent."""
    return Machine(
        kernel=read_text(root / "proc/sys/kernel/osrelease"),
        container=_container(root),
        driver=_module_version(root, "nvidia", also="dev/nvidiactl"),
        gpus=_gpu_models(root),
        has_udev=os.path.isdir(root / "run/udev"),
        nvidia_fs=_module_version(root, "nvidia-fs", also="dev/nvidia-fs0"),
        has_nvidia_fs_nodes=any(name.startswith("nvidia-fs") for name in list_names(root / "dev")),
        nvme_multipath=read_text(root / "sys/module/nvme_core/parameters/multipath") == "Y",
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
    settings = _parse_commented_json(read_text(Path(path) if path else root / "etc/cufile.json"))
    properties = _section(settings, "properties")
    sections = {**_section(settings, "fs"), **_section(settings, "block")}
    p2pdma = {name for name in sections if _section(sections, name).get("use_pci_p2pdma") is True}
    if _switch("CUFILE_USE_PCIP2PDMA", properties.get("use_pci_p2pdma")):
        p2pdma.add("properties")
    return CufileConfig(
        path=path or "/etc/cufile.json",
        forces_compat=_switch("CUFILE_FORCE_COMPAT_MODE", properties.get("force_compat_mode")),
        p2pdma=frozenset(p2pdma),
    )


def _parse_commented_json(text: str) -> object:
    import json  # Only device transfers need it, and importing the package must stay quick.

    try:
        return json.loads(re.sub(_JSON_STRING_OR_COMMENT, lambda match: match[1] or "", text))
    except (ValueError, RecursionError):
        return None


def _section(settings: object, name: str) -> dict[str, Any]:
    section = settings.get(name) if isinstance(settings, dict) else None
    return section if isinstance(section, dict) else {}


def _switch(variable: str, setting: object) -> bool:
    value = os.environ.get(variable)
    return value.lower() in ("1", "true") if value else setting is True
