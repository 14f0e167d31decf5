"""What `run` and the import hook set up in a process."""

import subprocess
import sys
from pathlib import Path

import pytest

simgpu = pytest.importorskip("simgpu", reason="needs the simulated GPU: tests/simgpu/run")

RUN = Path(__file__).with_name("run")
MAPPED = """
paths = {line.split()[-1] for line in open("/proc/self/maps")}
print(*sorted(path for path in paths if "/libcufile" in path or "/libcuda." in path))
"""
OBSTACLE = """
from gds_store.machine import platform
with open(platform.__file__) as file:
    obstacle = platform.gds_obstacle(file.fileno())
print(obstacle and obstacle.cause)
"""


def run(*words):
    command = [sys.executable, RUN, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "code", ["import kvikio", "from cuda.bindings import cufile; cufile.get_version()"]
)
def test_only_the_doubles_are_loaded(python, code):
    lib = Path(simgpu.__file__).parents[2] / "lib"
    assert python(code + MAPPED).stdout == f"{lib}/libcuda.so.1 {lib}/libcufile.so.0\n"


def test_the_hook_loads_nothing_at_start(python):
    child = python("import sys; print('cupy' in sys.modules, 'ctypes' in sys.modules)" + MAPPED)
    assert child.stdout == "False False\n\n"


def test_the_probe_accepts_the_machine_with_gds():
    assert run("--gds", sys.executable, "-c", OBSTACLE).stdout == "None\n"


def test_the_probe_misses_nvidia_fs_without_gds():
    assert "nvidia-fs module is not loaded" in run(sys.executable, "-c", OBSTACLE).stdout


def test_the_machine_has_the_gpus_of_the_driver():
    import cupy

    from gds_store.machine import platform

    for device in (0, 1):
        folder = platform.ROOT / "proc/driver/nvidia/gpus" / cupy.cuda.Device(device).pci_bus_id
        name = cupy.cuda.runtime.getDeviceProperties(device)["name"].decode()
        assert name in (folder / "information").read_text()


@pytest.mark.parametrize("mode", [None, "ON", "OFF"])
def test_kvikio_mode_is_left_to_the_caller(monkeypatch, mode):
    monkeypatch.delenv("KVIKIO_COMPAT_MODE", raising=False)
    if mode:
        monkeypatch.setenv("KVIKIO_COMPAT_MODE", mode)
    assert run("--gds", "printenv", "KVIKIO_COMPAT_MODE").stdout.strip() == (mode or "")


def test_reset_restores_the_initial_controls(monkeypatch):
    monkeypatch.setenv("SIMGPU_CUFILE_MODE", "posix")
    code = """
import simgpu
for _ in range(2):
    print(simgpu.delay(1), simgpu.cufile_mode("p2p"), simgpu.short_counts(3))
    simgpu.reset()
"""
    assert run("--delay-us", "7", sys.executable, "-c", code).stdout == "7 posix 0\n" * 2


def test_a_missing_command_is_reported():
    child = run("no-such-command")
    assert child.returncode == 127
    assert "no-such-command" in child.stderr
