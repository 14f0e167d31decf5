"""Lets vLLM's wheel for GPUs start on a CPU, in this process and in its children."""

import os
import sys
from pathlib import Path

PLATFORM = """
from vllm.platforms.cpu import CpuPlatform

class Platform(CpuPlatform):
    check_and_update_config = classmethod(lambda cls, config: None)
"""


def install_platform(plugins: Path) -> None:
    """Call it with an empty folder, before vLLM is imported."""
    (plugins / "cpu-0.dist-info").mkdir()
    (plugins / "cpu-0.dist-info/METADATA").write_text("Name: cpu\nVersion: 0\n")
    points = "[vllm.platform_plugins]\ntest = cpu_plugin:name\n"
    (plugins / "cpu-0.dist-info/entry_points.txt").write_text(points)
    (plugins / "cpu_plugin.py").write_text("def name(): return 'cpu_platform.Platform'")
    (plugins / "cpu_platform.py").write_text(PLATFORM)
    sys.path.append(str(plugins))
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(plugins)])),
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        AWS_EC2_METADATA_DISABLED="true",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOGGING_LEVEL="ERROR",
        GLOO_SOCKET_IFNAME="lo",
    )
